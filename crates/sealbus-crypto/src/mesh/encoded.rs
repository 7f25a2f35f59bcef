//! The mesh's keys, capsules and tags as the bytes that messages carry. Nothing here computes on the curve.

use std::fmt;

use bytes::Bytes;
use sealbus_model::FixedBytes;
use serde::{Deserialize, Serialize};
use zeroize::Zeroize;

/// The length of the random seed that comes before a capsule's content.
pub(super) const SEED_BYTES: usize = 32;
/// The longest content of a capsule. With its seed, it is as much as HKDF can mask.
pub const MAX_CONTENT_BYTES: usize = 8160 - SEED_BYTES;

/// A compressed point of G1.
pub(super) type G1Bytes = FixedBytes<48>;
/// A compressed point of G2.
pub(super) type G2Bytes = FixedBytes<96>;
/// An element of the target group, as twelve big-endian field elements.
pub(super) type GtBytes = FixedBytes<576>;

/// The public parameters of one generation, as they are sent. The names are those of docs/wire-format.md.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublishedParameters {
    pub(super) y: GtBytes,
    pub(super) b1: G2Bytes,
    pub(super) b2: G2Bytes,
    pub(super) p: G2Bytes,
}

/// A key and a few bytes of content, encrypted under one hidden label in each slot. Its points are checked when they
/// are used.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capsule {
    pub(super) slots: Vec<G1Bytes>,
    pub(super) c2: G2Bytes,
    pub(super) c3: G2Bytes,
    pub(super) check: FixedBytes<16>,
    pub(super) body: Bytes,
}

/// A subscriber's key, which opens the capsules that have one label from each of its clauses. The clauses hold shares
/// of the master secret that add up only with one another, so keys cannot be pooled.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SubscriptionKey {
    pub(super) d: G2Bytes,
    pub(super) clauses: Vec<Vec<Row>>,
}

/// The part of a subscription key that matches one label.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Row {
    pub(super) slot: usize,
    pub(super) e: G1Bytes,
    pub(super) f: G1Bytes,
}

/// A route key or a join key, for one node of an attribute's tree. Neither opens a capsule, and anyone who has one can
/// find its node by guessing.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct NodeKey(pub(super) G1Bytes);

/// The searchable tags of a capsule, one for each tree node that contains it. A route key tests one of them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tags {
    pub(super) u: G2Bytes,
    pub(super) tags: Vec<FixedBytes<16>>,
}

/// A secret that a joining peer's ancestors can learn, masked once for each level of a tree. Levels finer than the
/// joiner's own hold random bytes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JoinToken {
    pub(super) u: G2Bytes,
    pub(super) levels: Vec<FixedBytes<48>>,
}

impl Drop for Row {
    fn drop(&mut self) {
        self.e.0.zeroize();
        self.f.0.zeroize();
    }
}

impl fmt::Debug for SubscriptionKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SubscriptionKey(..)")
    }
}

impl Drop for NodeKey {
    fn drop(&mut self) {
        self.0.0.zeroize();
    }
}

impl fmt::Debug for NodeKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("NodeKey(..)")
    }
}
