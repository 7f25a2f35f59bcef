//! The head of an authority's history, by which a rollback is noticed.

use bytes::Bytes;
use sealbus_crypto::Digest;
use sealbus_crypto::head::{HeadKey, HeadSignature};
use sealbus_model::Time;
use serde::{Deserialize, Serialize};

use crate::wire;

/// An authority's statement of how far its history has come, and of what it has revoked so far.
///
/// A node cannot read it. The node keeps the latest, and shows it whenever it connects.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PolicyHead {
    pub rank: HeadRank,
    /// The content, encrypted and authenticated under a key of the present root, and again under each of the last few
    /// roots. So a copy of the authority from before a change of root can check it too.
    pub sealed: Vec<Bytes>,
    pub signature: HeadSignature,
}

/// A head's place in the order of all heads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct HeadRank {
    /// When a recovery was last confirmed. It counts first, so a confirmation outranks every earlier head.
    pub epoch: Time,
    /// How many heads the authority has made.
    pub number: u64,
}

impl Default for HeadRank {
    fn default() -> Self {
        Self { epoch: Time::from_unix_nanos(0), number: 0 }
    }
}

impl PolicyHead {
    pub fn sign(rank: HeadRank, sealed: Vec<Bytes>, key: &HeadKey) -> Self {
        Self { signature: key.sign(&wire::encode(&(rank, &sealed))), rank, sealed }
    }

    pub(crate) fn is_signed_by(&self, signer: Digest) -> bool {
        self.signature.signs(&wire::encode(&(self.rank, &self.sealed)), signer)
    }

    /// The rank of a head. Having none ranks lowest.
    pub fn rank_of(head: &Option<Self>) -> HeadRank {
        head.as_ref().map(|head| head.rank).unwrap_or_default()
    }

    /// Replaces `held` if `other` outranks it.
    pub fn raise(held: &mut Option<Self>, other: &Option<Self>) {
        if Self::rank_of(other) > Self::rank_of(held) {
            held.clone_from(other);
        }
    }
}
