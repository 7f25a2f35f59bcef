//! TODO

use std::time::Duration;

use sealbus_crypto::Stack;
use sealbus_model::{FixedBytes, NodeId, NodeName, RunId, StreamId, Time, ViewId};
use serde::{Deserialize, Serialize};

use crate::wire::mesh::PeerReport;
use crate::wire::routing::{Duty, Need};

/// Publishers, and subscriptions, that one process reports.
pub const MAX_REPORTED: usize = 1024;

/// What one process has done on one stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    pub stream: StreamId,
    pub published: Count,
    pub delivered: Count,
    /// Notices of loss.
    pub losses: Count,
    /// Zero if it has not been measured.
    pub latency_micros: Count,
}

/// It has one length whatever its value, which the link would otherwise show of a shaped subscription.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Count(FixedBytes<8>);

impl Count {
    pub fn new(value: u64) -> Self {
        Self(FixedBytes(value.to_be_bytes()))
    }

    pub fn get(self) -> u64 {
        u64::from_be_bytes(self.0.0)
    }
}

/// What one process is really doing.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// The snapshot that everything in the process has put into effect.
    pub revision: u64,
    pub publishing: Vec<RunReport>,
    pub subscribing: Vec<SubscriptionReport>,
    /// From a relay that is running.
    pub links: Option<Vec<LinkReport>>,
    pub peers: Vec<PeerReport>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkReport {
    pub neighbour: NodeId,
    pub is_down: bool,
    pub round_trip: Option<Duration>,
    /// Of streams, to that neighbour, since the relay started.
    pub bytes_sent: u64,
}

/// One route, as its subscriber has found it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PathReport {
    pub relays: Vec<NodeName>,
    pub duty: Duty,
    /// `None` while it is not being read.
    pub is_up: Option<bool>,
    pub has_lied: bool,
    pub batches: u64,
    pub batches_due: u64,
    /// From sealing to arrival, so it includes the difference between two clocks.
    pub latency: Option<Duration>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SubscriptionReport {
    pub stream: StreamId,
    /// The newest under which it has accepted a batch.
    pub stack: Option<Stack>,
    /// The view and key version of that batch.
    #[serde(default)]
    pub key: Option<(ViewId, u32)>,
    pub need: Need,
    pub paths: Vec<PathReport>,
    /// Messages on a carrier that no member of the stream sent.
    pub foreign_messages: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunReport {
    pub stream: StreamId,
    pub run: RunId,
    pub began_at: Time,
    pub policy: u64,
    pub stack: Stack,
    pub key_versions: Vec<(ViewId, u32)>,
    /// How many opaque events each view's field list has kept from it.
    pub withheld: Vec<(ViewId, u64)>,
    pub stage: RunStage,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum RunStage {
    /// No relay has acknowledged any of it.
    Starting,
    Live,
    /// Its signed end has been acknowledged.
    Finished {
        end_sealed_at: Time,
    },
}

impl RunStage {
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Finished { .. })
    }
}
