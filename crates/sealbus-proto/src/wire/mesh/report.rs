//! TODO

use sealbus_model::{Action, NodeId, StreamId};
use serde::{Deserialize, Serialize};

use super::contact::Nonce;

/// One publisher or subscription. The directory is made of these.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerReport {
    pub stream: StreamId,
    pub nonce: Nonce,
    pub address: String,
    pub action: Action,
    /// Its virtual peers that have found their places.
    #[serde(rename = "seats")]
    pub virtual_peers: Vec<VirtualPeerReport>,
    pub children: u32,
    pub counters: Counters,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct VirtualPeerReport {
    pub tree: u8,
    /// `None` for a root, which publishers send to.
    pub parent: Option<NodeId>,
    /// A root's is 1.
    pub depth: u32,
    pub children: u32,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    /// Sealed, by a publisher; or by all publishers, as far as a subscriber has been told.
    pub events: u64,
    /// Those among them that were the first under their capsule.
    pub capsules: u64,
    /// Events that matched one of its credentials.
    pub received: u64,
    /// Events that it was sent although they matched none.
    pub false_positives: u64,
    pub duplicates: u64,
    pub forwarded: u64,
    /// Frames that were forged, malformed, expired, denied or over a quota.
    pub rejected: u64,
    /// For routing and joining.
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
