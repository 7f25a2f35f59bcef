//! What a recovery copy holds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sealbus_crypto::Digest;
use sealbus_crypto::certificate::Algorithm;
use sealbus_crypto::module::{Approver, ModuleId, Succession};
use sealbus_model::{Domain, Grant, NodeId, NodeName, StreamId, Time};
use sealbus_proto::wire::routing::Link;
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use super::incarnations::Incarnations;
use crate::federation::tables::{ForeignMember, LastContact, Partner};
use crate::modes::tables::Allowance;
use crate::policy::tables::{RecentRuns, Stream};

/// A domain's present policy and stream keys, sealed as its backups are.
///
/// A few nodes hold one, which they cannot open, and hand it to a restored authority. It has no pad in it, and not the
/// root's key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RecoveryCopy {
    pub(in crate::recovery) revision: u64,
    pub(in crate::recovery) made_at: Time,
    #[serde(rename = "life")]
    pub(in crate::recovery) incarnation: Time,
    #[serde(rename = "earlier_lives")]
    pub(in crate::recovery) earlier_incarnations: Incarnations,
    pub(in crate::recovery) streams: Vec<Stream>,
    pub(in crate::recovery) runs: BTreeMap<StreamId, Arc<RecentRuns>>,
    pub(in crate::recovery) partners: BTreeMap<Domain, Arc<Partner>>,
    #[serde(rename = "heard_at")]
    pub(in crate::recovery) last_contact: BTreeMap<Domain, Arc<LastContact>>,
    #[serde(rename = "guests")]
    pub(in crate::recovery) foreign_members: BTreeMap<NodeId, Arc<ForeignMember>>,
    pub(in crate::recovery) grants: BTreeMap<u64, Grant>,
    pub(in crate::recovery) grants_made: u64,
    /// The nodes that are revoked, and the links of partnerships that have ended.
    pub(in crate::recovery) revoked: BTreeSet<NodeId>,
    /// The names of the nodes revoked since a restore. A later backup than that restore's may have them under other
    /// ids.
    pub(in crate::recovery) revoked_names: BTreeSet<NodeName>,
    pub(in crate::recovery) joined: BTreeMap<NodeId, NodeName>,
    pub(in crate::recovery) invited: BTreeMap<NodeId, NodeName>,
    /// The root's algorithm and fingerprint.
    pub(in crate::recovery) root: (Algorithm, Digest),
    pub(in crate::recovery) approver: Approver,
    pub(in crate::recovery) successions: Vec<Succession>,
    pub(in crate::recovery) banned: BTreeSet<ModuleId>,
    pub(in crate::recovery) links: Vec<Link>,
    pub(in crate::recovery) allowances: Vec<Allowance>,
}

impl Stored for RecoveryCopy {
    const KIND: [u8; 4] = *b"keep";
    const VERSION: u16 = 2;
}

impl RecoveryCopy {
    /// Whether the copy has this node as joined, invited or revoked.
    pub(in crate::recovery) fn knows(&self, node: NodeId) -> bool {
        self.joined.contains_key(&node) || self.invited.contains_key(&node) || self.revoked.contains(&node)
    }
}
