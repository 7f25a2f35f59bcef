//! The parts of a node's record that concern its member, and those of a reusable invite.

use std::collections::{BTreeMap, BTreeSet};

use sealbus_crypto::{Secret, SigningKeys, digest};
use sealbus_model::{Attributes, RoleName, Time};
use sealbus_proto::wire;
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use crate::state::Record;

/// What a member has beside its roles. Each of its nodes has a copy.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Profile {
    pub attributes: Attributes,
    pub is_operator: bool,
    /// When its roles or these were last set, if that was after its invite.
    pub(crate) changed_at: Option<Time>,
    /// When it last lost one of them, if it has.
    pub(crate) narrowed_at: Option<Time>,
    /// The hashes of those that were given after a recovery, each with the epoch in which that last was.
    pub(crate) given: BTreeMap<u64, Time>,
}

impl Profile {
    /// A short hash of each role, each attribute, and being an operator. A head lists them for a member that has lost
    /// one.
    pub(crate) fn digests(&self, roles: &BTreeSet<RoleName>) -> BTreeSet<u64> {
        let own = roles.iter().map(role_digest).chain(self.attributes.iter().map(attribute_digest));
        own.chain(self.is_operator.then_some(OPERATOR_DIGEST)).collect()
    }

    /// Drops whatever is not among the hashes that a head of this epoch has, unless it was given in a later one.
    pub(crate) fn retain(&mut self, roles: &mut BTreeSet<RoleName>, kept: &BTreeSet<u64>, epoch: Time) {
        let later = self.given.iter().filter(|(_, given_in)| **given_in > epoch).map(|(digest, _)| digest);
        let kept: BTreeSet<u64> = kept.iter().chain(later).copied().collect();
        roles.retain(|role| kept.contains(&role_digest(role)));
        self.attributes.retain(|key, value| kept.contains(&attribute_digest((key, value))));
        self.is_operator &= kept.contains(&OPERATOR_DIGEST);
    }
}

const OPERATOR_DIGEST: u64 = 0;

fn role_digest(role: &RoleName) -> u64 {
    short_digest(&wire::encode(role))
}

fn attribute_digest(attribute: (&String, &String)) -> u64 {
    short_digest(&wire::encode(&attribute))
}

fn short_digest(bytes: &[u8]) -> u64 {
    u64::from_be_bytes(*digest(&[bytes]).0.first_chunk().expect("a digest has 32 bytes"))
}

/// The terms and the secret of a reusable invite. The nodes that join with it have no records: the invite's stands for
/// all.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Reusable {
    /// How many of its nodes may be connected to one server.
    pub max_nodes: u32,
    /// When joins stop, if they do before it is revoked.
    pub expires_at: Option<Time>,
    /// The keys that sign its admissions and certify its nodes.
    pub(in crate::identity) keys: SigningKeys,
    /// The secret from which each node's pad derives.
    pub(in crate::identity) pad_seed: Secret,
}

/// How many nodes have joined with one reusable invite. It is a record of its own, because nobody need be told of it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct JoinCount {
    pub(crate) total: u64,
    /// How many of them the audit log has told of, and when it last did.
    pub(in crate::identity) logged: u64,
    pub(in crate::identity) logged_at: Option<Time>,
}

impl Record for JoinCount {
    type Tag = ();
}

impl Stored for JoinCount {
    const KIND: [u8; 4] = *b"join";
}
