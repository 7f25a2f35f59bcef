//! The keepsake: a domain's present policy and stream keys, sealed as its backups are. A few nodes keep one that they
//! cannot open, and hand it to a restored authority. It holds no pad, and not the root's key.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sealbus_crypto::Digest;
use sealbus_crypto::backup::{BackupKey, Sealed};
use sealbus_crypto::certificate::{Algorithm, fingerprint};
use sealbus_crypto::module::{Approver, ModuleId, Succession};
use sealbus_model::{Domain, Grant, NodeId, NodeName, StreamId, Time};
use serde::{Deserialize, Serialize};

use super::attestation::Allowance;
use super::incarnations::Incarnations;
use super::members::Guest;
use super::partners::{HeardAt, Partner};
use super::records::{Node, RecentRuns, Stream};
use super::state::State;
use sealbus_proto::wire::routing::Link;
use sealbus_proto::wire::stored::Stored;

const PURPOSE: &str = "sealbus/v1/keepsake";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct RecoveryCopy {
    pub(super) revision: u64,
    pub(super) made_at: Time,
    #[serde(rename = "life")]
    pub(super) incarnation: Time,
    #[serde(rename = "earlier_lives")]
    pub(super) earlier_incarnations: Incarnations,
    pub(super) streams: Vec<Stream>,
    pub(super) runs: BTreeMap<StreamId, Arc<RecentRuns>>,
    pub(super) partners: BTreeMap<Domain, Arc<Partner>>,
    pub(super) heard_at: BTreeMap<Domain, Arc<HeardAt>>,
    pub(super) guests: BTreeMap<NodeId, Arc<Guest>>,
    pub(super) grants: BTreeMap<u64, Grant>,
    pub(super) grants_made: u64,
    /// Nodes, and the links of partnerships that have ended.
    pub(super) revoked: BTreeSet<NodeId>,
    /// Those revoked since a restore. A later backup than that restore's may have them under other ids.
    pub(super) revoked_names: BTreeSet<NodeName>,
    pub(super) joined: BTreeMap<NodeId, NodeName>,
    pub(super) invited: BTreeMap<NodeId, NodeName>,
    pub(super) root: (Algorithm, Digest),
    pub(super) approver: Approver,
    pub(super) successions: Vec<Succession>,
    pub(super) banned: BTreeSet<ModuleId>,
    pub(super) links: Vec<Link>,
    pub(super) allowances: Vec<Allowance>,
}

impl Stored for RecoveryCopy {
    const KIND: [u8; 4] = *b"keep";
    const VERSION: u16 = 2;
}

impl RecoveryCopy {
    pub(super) fn open(sealed: &Sealed, key: &BackupKey) -> Option<Self> {
        Self::from_stored(&key.open(sealed, PURPOSE).ok()?).ok()
    }

    pub(super) fn knows(&self, node: NodeId) -> bool {
        self.joined.contains_key(&node) || self.invited.contains_key(&node) || self.revoked.contains(&node)
    }
}

impl State {
    /// With its size. `None` until the domain has a backup key.
    pub(super) fn recovery_copy(&self, now: Time) -> Option<(Sealed, usize)> {
        let (lock, settings) = (self.backup_lock()?, &self.settings);
        let ended = self.all_partners().filter(|partner| partner.ended_at.is_some()).map(|partner| partner.link);
        let dialled = self.partners().filter(|partner| partner.is_uplink).map(|one| (one.link, one.name.clone()));
        let restore = self.backups.restore.as_ref();
        let ended = ended.chain(restore.into_iter().flat_map(|restore| restore.revoked.iter().copied()));
        let invited = self.nodes().filter(|node| node.revoked_at.is_none() && !node.has_joined());
        let is_revoked_since = |node: &&Node| restore.is_some_and(|restore| node.revoked_at >= Some(restore.at));
        let recovery_copy = RecoveryCopy {
            revision: self.revision,
            made_at: now,
            incarnation: self.backups.incarnation(),
            earlier_incarnations: restore.map(|restore| restore.incarnations.clone()).unwrap_or_default(),
            streams: self.streams().cloned().collect(),
            runs: self.runs.clone(),
            partners: self.partners.clone(),
            heard_at: self.heard_at.clone(),
            guests: self.guests.clone(),
            grants: self.grants(now).map(|grant| (grant.id, grant.clone())).collect(),
            grants_made: settings.grants_made,
            revoked: self.nodes().filter(|node| node.revoked_at.is_some()).map(|node| node.id).chain(ended).collect(),
            revoked_names: self.nodes().filter(is_revoked_since).map(|node| node.name.clone()).collect(),
            joined: self.linked_nodes().map(|node| (node.id, node.name.clone())).chain(dialled).collect(),
            invited: invited.map(|node| (node.id, node.name.clone())).collect(),
            root: self.root_in_outline(),
            approver: settings.approver,
            successions: settings.successions.clone(),
            banned: settings.banned.clone(),
            links: settings.links.clone(),
            allowances: settings.allowances.clone(),
        };
        let stored = recovery_copy.to_stored();
        Some((lock.seal(stored.to_vec(), PURPOSE), stored.len()))
    }

    pub(super) fn root_in_outline(&self) -> (Algorithm, Digest) {
        let certificate = &self.settings.root.certificate;
        (certificate.algorithm, fingerprint(&certificate.der))
    }
}
