//! What a recovery copy holds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sealbus_crypto::certificate::Algorithm;
use sealbus_crypto::module::{ModuleId, Succession};
use sealbus_crypto::{Digest, PublicKeys};
use sealbus_model::{Domain, Grant, NodeId, NodeName, RoleName, StreamId, Time};
use sealbus_proto::wire::routing::Link;
use sealbus_proto::wire::snapshot::PolicyHead;
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use crate::federation::tables::{ForeignMember, LastContact, Partner};
use crate::identity::tables::Profile;
use crate::modes::tables::Allowance;
use crate::policy::tables::{RecentRuns, RemovedStream, Stream};

/// A domain's present policy and stream keys, encrypted.
///
/// A few nodes hold one, which they cannot open, and hand it to an authority in recovery. It has no pad in it, and not the
/// root's key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RecoveryCopy {
    pub(in crate::recovery) revision: u64,
    pub(in crate::recovery) made_at: Time,
    /// `None` in a copy of version 1 or 2.
    #[serde(default)]
    pub(in crate::recovery) head: Option<PolicyHead>,
    /// The names and signing keys of the latest members to be given a right to publish.
    #[serde(default)]
    pub(in crate::recovery) publishers: BTreeMap<NodeId, (NodeName, PublicKeys)>,
    pub(in crate::recovery) streams: Vec<Stream>,
    #[serde(default)]
    pub(in crate::recovery) removed_streams: Vec<RemovedStream>,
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
    pub(in crate::recovery) joined: BTreeMap<NodeId, NodeName>,
    pub(in crate::recovery) invited: BTreeMap<NodeId, NodeName>,
    /// The roles and the profile of each member that has been changed since its invite, or has had a second node, by
    /// its id.
    #[serde(default)]
    pub(in crate::recovery) members: BTreeMap<NodeId, (BTreeSet<RoleName>, Profile)>,
    /// The root's algorithm and fingerprint.
    pub(in crate::recovery) root: (Algorithm, Digest),
    pub(in crate::recovery) successions: Vec<Succession>,
    pub(in crate::recovery) banned: BTreeSet<ModuleId>,
    pub(in crate::recovery) links: Vec<Link>,
    pub(in crate::recovery) allowances: Vec<Allowance>,
}

impl Stored for RecoveryCopy {
    const KIND: [u8; 4] = *b"keep";
    const VERSION: u16 = 3;
}
