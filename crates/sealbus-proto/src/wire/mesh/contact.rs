//! The pseudonyms and addresses by which peers know each other.

use sealbus_crypto::digest;
use sealbus_crypto::mesh::Verifier;
use sealbus_model::{FixedBytes, NodeId};
use serde::{Deserialize, Serialize};

use crate::wire::{self, is_address};

/// A random value from which a peer's pseudonym is made. A process chooses it, and tells only its authority.
pub type PeerNonce = FixedBytes<16>;

/// The pseudonym of one publisher or subscription, which is also a publisher's run id. No other member can get the same
/// one.
pub fn peer_id(member: NodeId, nonce: &PeerNonce) -> NodeId {
    let hash = digest(&[b"sealbus/v1/mesh/peer", member.as_bytes(), &nonce.0]);
    NodeId::from_bytes(*hash.0.first_chunk().expect("a digest has 32 bytes"))
}

/// The nonce of a publisher. It commits to the publisher's key, so that the publisher cannot show peers two keys for
/// one run.
pub fn publisher_nonce(salt: &PeerNonce, key: &Verifier) -> PeerNonce {
    let hash = digest(&[b"sealbus/v1/mesh/publisher", &salt.0, &wire::encode(key)]);
    FixedBytes(*hash.0.first_chunk().expect("a digest has 32 bytes"))
}

/// A peer's pseudonym, and where to dial it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    pub id: NodeId,
    #[serde(deserialize_with = "address")]
    pub address: String,
}

pub(super) fn address<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Some(String::deserialize(deserializer)?)
        .filter(|text| is_address(text))
        .ok_or(serde::de::Error::custom("no address"))
}
