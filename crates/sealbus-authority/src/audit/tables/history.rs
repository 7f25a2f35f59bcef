//! The history of heads, and what each head holds.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use sealbus_crypto::Digest;
use sealbus_crypto::certificate::Algorithm;
use sealbus_crypto::module::{ModuleId, Succession};
use sealbus_model::{Domain, NodeId, NodeName};
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use crate::federation::tables::Exclusions;
use crate::modes::tables::Allowance;
use crate::policy::tables::RepeatedErasure;
use crate::state::Record;

/// The nonces of consecutive heads, by their numbers.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct HistoryPage(pub(in crate::audit) BTreeMap<u64, u64>);

impl Record for HistoryPage {
    type Tag = ();
}

impl Stored for HistoryPage {
    const KIND: [u8; 4] = *b"hist";
}

/// What a head holds inside its encryption.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct HeadContent {
    /// A random number, which tells this head from one with the same rank in a history that was lost.
    pub(crate) nonce: u64,
    pub(crate) narrowings: Narrowings,
}

impl Stored for HeadContent {
    const KIND: [u8; 4] = *b"hcon";
}

/// All the access that a domain had taken away, as of one head.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Narrowings {
    /// The nodes that are revoked, the first nodes of their members, and the links of partnerships that have ended.
    pub(crate) revoked: BTreeSet<NodeId>,
    /// The nodes that are revoked, of members that stayed.
    #[serde(default)]
    pub(crate) revoked_alone: BTreeSet<NodeId>,
    /// For each member that has lost a role or an attribute, or stopped being an operator: the hashes of what it still
    /// has.
    #[serde(default)]
    pub(crate) narrowed_members: BTreeMap<NodeId, BTreeSet<u64>>,
    /// The numbers of the grants that have ended.
    pub(crate) ended_grants: Vec<Range<u64>>,
    /// Each partner's present link, with its members that are excluded.
    pub(crate) partners: BTreeMap<Domain, (NodeId, BTreeMap<NodeName, Exclusions>)>,
    /// The latest erasures.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) erased: Vec<RepeatedErasure>,
    pub(crate) banned: BTreeSet<ModuleId>,
    /// The code that brokers may still run.
    pub(crate) allowances: Vec<Allowance>,
    pub(crate) successions: Vec<Succession>,
    /// The root's algorithm and fingerprint.
    pub(crate) root: (Algorithm, Digest),
    /// The highest number that any grant, policy, key or view had.
    pub(crate) highest_counter: u64,
}
