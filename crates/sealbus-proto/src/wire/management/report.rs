//! What a node tells its authority about its own activity.

use std::time::Duration;

use sealbus_crypto::Stack;
use sealbus_model::{FixedBytes, NodeId, NodeName, RunId, StreamId, Time, ViewId};
use serde::{Deserialize, Serialize};

use super::logs::StorageReport;
#[cfg(feature = "full")]
use crate::wire::mesh::PeerReport;
use crate::wire::routing::{RouteRequirements, RouteRole};

/// The most publishers, and the most subscriptions, that one process reports.
pub const MAX_REPORTED: usize = 1024;
/// A change in a link's round trip that is too small to report, however short that is.
const MIN_JITTER: Duration = Duration::from_millis(2);

/// The counts of one process's events on one stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    pub stream: StreamId,
    pub published: Count,
    pub delivered: Count,
    /// How many notices of loss it gave.
    pub losses: Count,
    /// The latency of delivery. Zero if it has not been measured.
    pub latency_micros: Count,
}

/// A number whose encoding has a fixed length. A varying length would leak a shaped subscription's traffic on the
/// management link.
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

/// The present state of one process: its snapshot, publishers, subscriptions and links.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// The revision of the snapshot that everything in the process has put into effect.
    pub revision: u64,
    pub publishing: Vec<RunReport>,
    pub subscribing: Vec<SubscriptionReport>,
    /// A running relay's links to its neighbours. `None` from any other process.
    pub links: Option<Vec<LinkReport>>,
    /// A running relay's or broker's logs. `None` from any other process.
    #[serde(default)]
    pub storage: Option<StorageReport>,
    /// The process's mesh peers.
    #[cfg(feature = "full")]
    #[serde(default)]
    pub peers: Vec<PeerReport>,
}

/// The state of a relay's link to one neighbour.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkReport {
    pub neighbour: NodeId,
    pub is_down: bool,
    pub round_trip: Option<Duration>,
    /// The bytes of stream data sent to that neighbour since the relay started.
    pub bytes_sent: u64,
}

impl LinkReport {
    /// Whether it says the same as an earlier report, but for jitter in the round trip.
    pub fn is_like(&self, earlier: &Self) -> bool {
        let is_close = |(new, old): (Duration, Duration)| new.abs_diff(old) <= MIN_JITTER.max(old / 4);
        let is_jitter = self.round_trip.zip(earlier.round_trip).is_some_and(is_close);
        *earlier == Self { round_trip: if is_jitter { earlier.round_trip } else { self.round_trip }, ..*self }
    }
}

/// The health of one route, as its subscriber measures it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PathReport {
    pub relays: Vec<NodeName>,
    pub duty: RouteRole,
    /// Whether the route is connected. `None` while it is not being read.
    pub is_up: Option<bool>,
    /// Whether it has brought a batch that was malformed or failed its checks.
    #[serde(rename = "has_lied")]
    pub is_faulty: bool,
    /// How many batches it has brought.
    pub batches: u64,
    /// How many batches it should have brought.
    pub batches_due: u64,
    /// The mean time from sealing to arrival, which includes the difference between two clocks. `None` until it is
    /// measured.
    pub latency: Option<Duration>,
}

/// The state of one subscription.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SubscriptionReport {
    pub stream: StreamId,
    /// The newest stack under which it has accepted a batch. `None` before the first batch.
    pub stack: Option<Stack>,
    /// The view and key version of that batch.
    #[serde(default)]
    pub key: Option<(ViewId, u32)>,
    pub need: RouteRequirements,
    pub paths: Vec<PathReport>,
    /// Messages on a carrier that no member of the stream sent.
    pub foreign_messages: u64,
}

/// The state of one run of a publisher.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunReport {
    pub stream: StreamId,
    pub run: RunId,
    /// Which of a reusable invite's nodes has it. Zero for a home. The authority sets this itself.
    #[serde(default)]
    pub instance: u64,
    /// Its number, or zero if it has none.
    #[serde(default)]
    pub serial: u64,
    pub began_at: Time,
    /// The policy version under which the run is sealing.
    pub policy: u64,
    pub stack: Stack,
    pub key_versions: Vec<(ViewId, u32)>,
    /// For each view, how many opaque events its field list has kept out.
    pub withheld: Vec<(ViewId, u64)>,
    pub stage: RunStage,
}

/// The stage that a run has reached.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum RunStage {
    /// No relay has acknowledged any of it.
    Starting,
    /// Some of it has been acknowledged, and its end has not.
    Live,
    /// Its signed end has been acknowledged.
    Finished { end_sealed_at: Time },
}

impl RunStage {
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Finished { .. })
    }
}
