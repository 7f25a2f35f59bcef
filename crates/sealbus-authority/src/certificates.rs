//! The domain's root, and keeping each node's certificate fresh.

use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::certificate::{Algorithm, Certificate, Root, Subject, fingerprint};
use sealbus_model::{NodeId, Time};

use super::change::Change;
use super::draft::Draft;
use super::records::{Enrolment, Node, RetiringRoot};
use super::state::State;
use sealbus_proto::wire::enrol::{NodeKeys, NodeKind};
use sealbus_proto::wire::snapshot::Roots;

pub(super) const ROOT_LIFETIME: Duration = Duration::from_secs(40 * 365 * 86_400);
pub const MAX_OVERLAP: Duration = Duration::from_secs(366 * 86_400);
const DEFAULT_CERTIFICATE_LIFETIME: Duration = Duration::from_secs(7 * 86_400);

impl State {
    /// A certificate is renewed at half-life, so one in hand outlasts any lease in hand.
    fn certificate_lifetime(&self) -> Duration {
        let longest_lease = self.streams().map(|stream| stream.settings.lease).max().unwrap_or_default();
        self.settings.certificate_lifetime.unwrap_or(DEFAULT_CERTIFICATE_LIFETIME.max(longest_lease * 2))
    }

    pub(super) fn renewal_times(&self) -> impl Iterator<Item = (&Node, &NodeKeys, Time)> {
        let half_life = self.certificate_lifetime() / 2;
        self.nodes().filter(|node| node.revoked_at.is_none()).filter_map(move |node| match &node.enrolment {
            Enrolment::Joined { keys, certificate } => {
                Some((node, keys, (certificate.expires_at - half_life).min(certificate.issued_at + half_life)))
            }
            Enrolment::Invited { .. } => None,
        })
    }

    pub(super) fn roots(&self) -> Roots {
        let (present, retiring) = (&self.settings.root.certificate.der, self.settings.retiring_root.as_ref());
        Roots {
            certificates: [present].into_iter().chain(retiring.map(|old| &old.der)).cloned().collect(),
            overlap_until: retiring.map(RetiringRoot::until),
        }
    }

    pub(super) fn certify(&self, node: &Node, keys: &NodeKeys, now: Time) -> Certificate {
        // A broker's host has these keys, so they must stand for nobody. Attestation certifies others.
        let id = if node.kind == NodeKind::Broker { NodeId::from_bytes([0; 16]) } else { node.id };
        let subject = Subject { node: id, keys: &keys.certified, is_server: node.kind == NodeKind::Relay, unit: None };
        self.settings.root.issue(&subject, now..now + self.certificate_lifetime())
    }
}

impl Draft<'_> {
    /// Makes a new root and certifies every node under it. The old root's key is dropped at once, and its certificates
    /// are trusted for `overlap`. An overlap that was still running ends.
    pub fn rotate_root(&mut self, algorithm: Option<Algorithm>, overlap: Duration) {
        let (settings, now) = (Arc::make_mut(&mut self.state.settings), self.now);
        let algorithm = algorithm.unwrap_or(settings.root.certificate.algorithm);
        let root = Root::generate(&settings.domain, algorithm, now..now + ROOT_LIFETIME, self.entropy);
        let old = std::mem::replace(&mut settings.root, root);
        settings.retiring_root = (!overlap.is_zero()).then(|| RetiringRoot {
            der: old.certificate.der.clone(),
            endorsement: old.endorse(&settings.root, now..now + overlap),
        });
        self.changes.push(Change::RootReplaced { algorithm, fingerprint: fingerprint(&settings.root.certificate.der) });
        self.renew_certificates_due_by(Time::MAX);
        self.certify_brokers_again();
    }

    pub(super) fn renew_certificates(&mut self) {
        if self.state.settings.retiring_root.as_ref().is_some_and(|old| old.until() <= self.now) {
            Arc::make_mut(&mut self.state.settings).retiring_root = None;
        }
        self.renew_certificates_due_by(self.now);
    }

    fn renew_certificates_due_by(&mut self, time: Time) {
        let due = self.state.renewal_times().filter(|(.., due)| *due <= time);
        let renewed: Vec<_> =
            due.map(|(node, keys, _)| (node.clone(), keys.clone(), self.state.certify(node, keys, self.now))).collect();
        for (node, keys, certificate) in renewed {
            self.changes
                .push(Change::CertificateRenewed { name: node.name.clone(), expires_at: certificate.expires_at });
            self.state
                .nodes
                .insert(node.id, Node { enrolment: Enrolment::Joined { keys, certificate }, ..node }.into());
        }
    }
}
