//! The domain's root, and keeping each node's certificate fresh.

use std::ops::Range;
use std::time::Duration;

use sealbus_crypto::certificate::{Algorithm, Certificate, Root, Subject, fingerprint};
use sealbus_model::{NodeId, Time};
use sealbus_proto::wire::enrol::{NodeKeys, NodeKind};
use sealbus_proto::wire::snapshot::Roots;

use super::tables::{Enrolment, Node, OWNER, RetiringRoot};
use crate::modes::certify_brokers_again;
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

/// Each joined node that is not revoked, with its keys and when its certificate is to be renewed. One that was issued
/// within `postdated` is due at once.
pub(crate) fn renewal_times(state: &State, postdated: Range<Time>) -> impl Iterator<Item = (&Node, &NodeKeys, Time)> {
    let half_life = certificate_lifetime(state) / 2;
    state.nodes().filter(|node| node.revoked_at.is_none()).filter_map(move |node| match &node.enrolment {
        Enrolment::Joined { keys, certificate } if postdated.contains(&certificate.issued_at) => {
            Some((node, keys, Time::MIN))
        }
        Enrolment::Joined { keys, certificate } => {
            Some((node, keys, (certificate.expires_at - half_life).min(certificate.issued_at + half_life)))
        }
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
    let has_change = draft.needs_reconcile || !draft.changes.is_empty();
    let latest = if has_change { Time::MAX } else { draft.now + certificate_lifetime(&draft.state) / 4 };
    let due = renewal_times(&draft.state, draft.now + MAX_POSTDATING..latest).filter(|(.., due)| *due <= time);
    let renewed: Vec<_> = due
        .map(|(node, keys, _)| (node.clone(), keys.clone(), certify_node(&draft.state, node, keys, draft.now)))
        .collect();
    for (node, keys, certificate) in renewed {
        draft.changes.push(Change::CertificateRenewed { name: node.name.clone(), expires_at: certificate.expires_at });
        draft
            .state
            .nodes
            .edit(OWNER)
            .insert(node.id, Node { enrolment: Enrolment::Joined { keys, certificate }, ..node }.into());
    }
}

/// How long a node's certificate lasts. It is renewed at half-life, so by default one in hand outlasts any lease in
/// hand.
fn certificate_lifetime(state: &State) -> Duration {
    let longest_lease = state.streams().map(|stream| stream.settings.lease).max().unwrap_or_default();
    state.settings.certificate_lifetime.unwrap_or(DEFAULT_CERTIFICATE_LIFETIME.max(longest_lease * 2))
}
