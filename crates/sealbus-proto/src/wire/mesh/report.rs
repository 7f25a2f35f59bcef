//! What a peer tells its authority about itself.

use sealbus_model::{Action, NodeId, StreamId};
use serde::{Deserialize, Serialize};

use super::contact::PeerNonce;

/// The state of one publisher or subscription in a mesh. The directory is made from these.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerReport {
    pub stream: StreamId,
    pub nonce: PeerNonce,
    pub address: String,
    pub action: Action,
    /// Its virtual peers that have joined their trees.
    #[serde(rename = "seats")]
    pub virtual_peers: Vec<VirtualPeerReport>,
    pub children: u32,
    pub counters: Counters,
}

/// The place of one virtual peer in its tree.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct VirtualPeerReport {
    pub tree: u8,
    /// The parent's pseudonym. `None` for a root, which publishers send to.
    pub parent: Option<NodeId>,
    /// The level in the tree, which is 1 for a root.
    pub depth: u32,
    pub children: u32,
}

/// The running totals of one peer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    /// Events sealed: by this publisher, or by all publishers as far as this subscriber has been told.
    pub events: u64,
    /// Those events that were the first under their capsule.
    pub capsules: u64,
    /// Events that matched one of its credentials.
    pub received: u64,
    /// Events that it was sent although they matched none.
    pub false_positives: u64,
    pub duplicates: u64,
    pub forwarded: u64,
    /// Frames that were forged, malformed, expired, denied or over a quota.
    pub rejected: u64,
    /// Pairings computed for routing and joining.
    pub pairings: u64,
    /// Parents that it lost or left.
    pub repairs: u64,
}

impl Counters {
    /// The share of events that needed no new capsule.
    pub fn hit_rate(&self) -> Option<f64> {
        (self.events > 0).then(|| self.events.saturating_sub(self.capsules) as f64 / self.events as f64)
    }
}
