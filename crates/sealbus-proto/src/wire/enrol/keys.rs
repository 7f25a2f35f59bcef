//! A node's public keys, and the messages by which it replaces them.
//!
//! ```text
//! authority  KeyStatus   in each snapshot: the keys that it knows, and any order to replace them
//! node       KeyChange   new keys, saved first, and signed by the ones before
//! authority  KeyStatus   names the new keys, with a certificate for them
//! node       KeysInUse   that snapshot is saved; then relays refuse the old certificate
//! ```
//!
//! Each message follows from what its sender has saved, so one that is lost is sent again after the next snapshot.

use bytes::Bytes;
use sealbus_crypto::certificate::CertifiedKeys;
use sealbus_crypto::exchange::KeyShare;
use sealbus_crypto::{Digest, KeyId, PublicKeys, SigningKeys, digest};
use sealbus_model::{FixedBytes, NodeId};
use serde::{Deserialize, Serialize};

use crate::wire;

/// How many replacements of a node's keys are remembered, for an authority that has missed them.
pub const MAX_SUCCESSIONS: usize = 16;
/// The largest that a node's keys may be. Honest ones take a third of this.
const MAX_KEYS_BYTES: usize = 24 << 10;

/// The random id of one order to replace a node's keys.
pub type OrderId = FixedBytes<16>;

/// The public halves of a node's keys.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeKeys {
    pub certified: CertifiedKeys,
    pub signing: PublicKeys,
    pub mailbox: KeyShare,
}

impl NodeKeys {
    /// The hash of the keys, which `grant --pin` names.
    pub fn fingerprint(&self) -> Digest {
        digest(&[b"sealbus/v1/node-keys", &wire::encode(self)])
    }

    pub fn id(&self) -> KeyId {
        self.signing.id()
    }

    /// Whether the keys are small enough to be stored.
    pub fn is_within_limit(&self) -> bool {
        wire::encode(self).len() <= MAX_KEYS_BYTES
    }
}

/// What an authority knows of a node's keys.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyStatus {
    /// The keys that the node's certificate is for.
    pub id: KeyId,
    /// The operator's order to replace them, until it has been carried out.
    pub order: Option<OrderId>,
    /// Whether the certificate before is still accepted, since the node has yet to say that it has this one.
    pub awaits_use: bool,
}

/// One set of a node's keys, and its signature on the next. It shows that one holder had both.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeySuccession {
    pub from: NodeKeys,
    signature: Bytes,
}

impl KeySuccession {
    pub(super) fn sign(node: NodeId, from: NodeKeys, key: &SigningKeys, next: &NodeKeys) -> Self {
        Self { from, signature: key.sign_succession(&statement(node, next)) }
    }

    /// The end of `chain`, from the keys with this id on. `None` if they are not in it.
    pub fn since(chain: &[Self], id: KeyId) -> Option<&[Self]> {
        Some(&chain[chain.iter().position(|one| one.from.id() == id)?..])
    }

    /// Whether `chain` leads from the `known` keys of a node to the `new` ones.
    pub fn proves(chain: &[Self], node: NodeId, known: &NodeKeys, new: &NodeKeys) -> bool {
        let successors = chain.iter().skip(1).map(|one| &one.from).chain([new]);
        chain.len() <= MAX_SUCCESSIONS
            && chain.first().is_some_and(|first| first.from == *known)
            && chain.iter().zip(successors).all(|(one, next)| {
                next.is_within_limit()
                    && next.id() != known.id()
                    && one.from.signing.verify_succession(&statement(node, next), &one.signature).is_ok()
            })
    }
}

/// A node's newest keys, for an authority that knows others.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyChange {
    /// The keys that the authority knew. If it has moved on since, this message is stale.
    pub known: KeyId,
    pub keys: NodeKeys,
    /// The way from the known keys to the new ones. Empty if the home never had the known ones.
    pub successions: Vec<KeySuccession>,
    /// The order for which the keys were made.
    pub order: Option<OrderId>,
}

fn statement(node: NodeId, next: &NodeKeys) -> Vec<u8> {
    [&node.as_bytes()[..], &next.fingerprint().0].concat()
}
