//! The domain's root, and keeping each node's certificate fresh.

use std::collections::BTreeMap;
use std::time::Duration;

use sealbus_crypto::certificate::{Algorithm, Certificate, Root, Subject, fingerprint};
use sealbus_model::{NodeId, Time};
use sealbus_proto::wire::enrol::{NodeKeys, NodeKind};
use sealbus_proto::wire::snapshot::Roots;

use super::tables::{Enrolment, Node, NodeTag, OWNER, RetiringRoot};
use crate::modes::certify_brokers_again;
use crate::policy::tables::StreamTag;
use crate::state::{Change, Draft, State};

pub(crate) const ROOT_LIFETIME: Duration = Duration::from_secs(40 * 365 * 86_400);
/// The longest that a replaced root's certificates can stay trusted.
pub const MAX_OVERLAP: Duration = Duration::from_secs(366 * 86_400);
const DEFAULT_CERTIFICATE_LIFETIME: Duration = Duration::from_secs(7 * 86_400);

/// How far ahead a certificate may be dated. It is valid from an hour before its date.
const MAX_POSTDATING: Duration = Duration::from_secs(30 * 60);
/// How many changes of root a copy of the authority can lack, and still check the heads that nodes show it.
const MAX_FORMER_ROOTS: usize = 4;

impl Draft<'_> {
    /// Makes a new root and certifies every node under it. The old root's key is dropped at once, and its certificates
    /// are trusted for `overlap`. An overlap that was still running ends.
    pub fn rotate_root(&mut self, algorithm: Option<Algorithm>, overlap: Duration) {
        let (settings, now) = (&mut self.state.settings, self.now);
        let algorithm = algorithm.unwrap_or(settings.root.certificate.algorithm);
        let root = Root::generate(&settings.domain, algorithm, now..now + ROOT_LIFETIME, self.entropy);
        let old = std::mem::replace(settings.edit_root(OWNER), root);
        let former_keys = settings.edit_former_recovery_keys(OWNER);
        former_keys.truncate(MAX_FORMER_ROOTS - 1);
        former_keys.insert(0, old.recovery_key());
        *settings.edit_retiring_root(OWNER) = (!overlap.is_zero()).then(|| RetiringRoot {
            der: old.certificate.der.clone(),
            endorsement: old.endorse(&settings.root, now..now + overlap),
        });
        self.changes.push(Change::RootReplaced { algorithm, fingerprint: fingerprint(&settings.root.certificate.der) });
        renew_certificates_due_by(self, Time::MAX);
        certify_brokers_again(self);
    }
}

/// Renews the certificates that are due, and drops a retiring root whose time is up.
pub(crate) fn renew_certificates(draft: &mut Draft<'_>) {
    if draft.state.settings.retiring_root.as_ref().is_some_and(|old| old.until() <= draft.now) {
        *draft.state.settings.edit_retiring_root(OWNER) = None;
    }
    renew_certificates_due_by(draft, draft.now);
}

/// The root certificates that nodes are to trust.
pub(crate) fn trusted_roots(state: &State) -> Roots {
    let (present, retiring) = (&state.settings.root.certificate.der, state.settings.retiring_root.as_ref());
    Roots {
        certificates: [present].into_iter().chain(retiring.map(|old| &old.der)).cloned().collect(),
        overlap_until: retiring.map(RetiringRoot::until),
    }
}

/// When the next certificate is to be renewed. `None` if no node has one.
pub(crate) fn next_renewal(state: &State) -> Option<Time> {
    let half_life = certificate_lifetime(state) / 2;
    let first = |tag: fn(Time) -> NodeTag| certified_between(state, tag, Time::MIN, Time::MAX).next();
    let by_age = first(NodeTag::Issued).map(|(_, certificate)| certificate.issued_at + half_life);
    by_age.into_iter().chain(first(NodeTag::Expires).map(|(_, certificate)| certificate.expires_at - half_life)).min()
}

/// The nodes whose certificates have a time of issue, or of expiry, from `first` up to and without `end`.
fn certified_between(
    state: &State,
    tag: fn(Time) -> NodeTag,
    first: Time,
    end: Time,
) -> impl Iterator<Item = (&Node, &Certificate)> {
    state.nodes.tagged_between(tag(first), tag(end)).filter_map(|(.., node)| match &node.enrolment {
        Enrolment::Joined { certificate, .. } => Some((node, certificate)),
        Enrolment::Invited { .. } => None,
    })
}

pub(super) fn certify_node(state: &State, node: &Node, keys: &NodeKeys, now: Time) -> Certificate {
    // A broker's host has these keys, so they must stand for nobody. Attestation certifies others.
    let id = if node.kind == NodeKind::Broker { NodeId::from_bytes([0; 16]) } else { node.id };
    let subject = Subject { node: id, keys: &keys.certified, is_server: node.kind == NodeKind::Relay, unit: None };
    state.settings.root.issue(&subject, now..now + certificate_lifetime(state))
}

fn renew_certificates_due_by(draft: &mut Draft<'_>, time: Time) {
    // Peers refuse a certificate from a fast clock. One from a very fast clock is replaced only along with a change, since
    // a server with that clock would find the new one due at once.
    let (state, now) = (draft.state.clone(), draft.now);
    let (lifetime, end) = (certificate_lifetime(&state), time + Duration::from_nanos(1));
    let latest = if draft.reviews_all || !draft.changes.is_empty() { Time::MAX } else { now + lifetime / 4 };
    let due = certified_between(&state, NodeTag::Issued, now + MAX_POSTDATING, latest)
        .chain(certified_between(&state, NodeTag::Issued, Time::MIN, end - lifetime / 2))
        .chain(certified_between(&state, NodeTag::Expires, Time::MIN, end + lifetime / 2));
    for (id, node) in due.map(|(node, _)| (node.id, node)).collect::<BTreeMap<_, _>>() {
        let Some(keys) = node.keys().cloned() else { continue };
        let certificate = certify_node(&state, node, &keys, now);
        draft.changes.push(Change::CertificateRenewed { name: node.name.clone(), expires_at: certificate.expires_at });
        draft.state.nodes.edit(OWNER).update(&id, |node| node.enrolment = Enrolment::Joined { keys, certificate });
    }
}

/// How long a node's certificate lasts. It is renewed at half-life, so by default one in hand outlasts any lease in
/// hand.
fn certificate_lifetime(state: &State) -> Duration {
    let mut leases = state.streams.tagged_between(StreamTag::Lease(Duration::ZERO), StreamTag::Lease(Duration::MAX));
    let longest_lease = leases.next_back().map(|(.., stream)| stream.settings.lease).unwrap_or_default();
    state.settings.certificate_lifetime.unwrap_or(DEFAULT_CERTIFICATE_LIFETIME.max(longest_lease * 2))
}
