//! What the authority records about runs: the recent ones, and where a publisher's were cut off.

use sealbus_crypto::Digest;
use sealbus_crypto::batch::Ticks;
use sealbus_model::{NodeId, RunId, SignerId, TagPath, Time, ViewId};
use serde::{Deserialize, Serialize};

/// How many of a publisher's numbered runs are remembered once they are over, by its home and by the authority.
pub const REMEMBERED_RUNS: usize = 8;
/// The most runs that one relay reports for a cutoff.
pub const MAX_CUTOFF_RUNS: usize = 100_000;

/// The most lanes that it lists for those of them that have many.
pub const MAX_CUTOFF_LANES: usize = 1 << 17;

/// The cutoff of a publisher's runs: how far each had come when the publisher lost a right. Subscribers accept nothing
/// beyond it under that right.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cutoff {
    /// When the authority recorded it. All that it covers was in the log by then.
    pub at: Time,
    /// The ends, sorted by run. Where relays differ about a run, its latest end comes first.
    pub ends: Vec<RunEnd>,
}

impl Cutoff {
    pub(crate) fn ends_of(&self, run: RunId) -> impl Iterator<Item = &RunEnd> {
        self.ends[self.ends.partition_point(|end| end.run < run)..].iter().take_while(move |end| end.run == run)
    }
}

/// The point that one run had reached.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunEnd {
    pub run: RunId,
    pub last_batch: u64,
    pub policy: u64,
    pub views: Vec<ViewEnd>,
    /// `None` unless the stream is partitioned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tail: Option<Tail>,
}

/// The point that the lanes of a partitioned run had reached.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tail {
    /// The run had ended, and its end has this Merkle root.
    Ended(Digest),
    /// Its lanes in the order of their paths, and its last loss of unknown partitions.
    Lanes { lanes: Vec<LaneEnd>, last_loss: Option<(u64, Time)> },
    /// It has too many lanes to list.
    Unlisted,
}

/// The point that one lane of a run had reached.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaneEnd {
    pub path: TagPath,
    pub next: u64,
    pub link: Digest,
    /// When its last chunk was sealed, and under which policy version.
    pub last: (Time, u64),
}

/// The point that one view of a run had reached.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ViewEnd {
    pub view: ViewId,
    /// The sequence number of the next event.
    pub next: u64,
    /// The hash that commits to every chunk of the view so far.
    pub link: Digest,
    /// The ticks after the last chunk, in a stream with a rate. They tell a subscriber at a lower rate whether it
    /// wanted any of the last chunks.
    pub ticks: Option<Ticks>,
}

/// A run that its publisher reported to the authority.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListedRun {
    /// The node that made it.
    pub publisher: SignerId,
    pub run: RunId,
    /// Its number, or zero if it has none.
    #[serde(default)]
    pub serial: u64,
    pub began_at: Time,
    pub policy: u64,
    /// When it finished, or the authority lost touch with it. `None` while it is live.
    pub ended_at: Option<Time>,
    /// When its signed end was sealed, if that has been acknowledged.
    pub end_sealed_at: Option<Time>,
}

/// The authority's request for a cutoff: how far a publisher's runs had come when it lost a right.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct CutoffRequest {
    pub publisher: NodeId,
    /// The policy version at which the right ended.
    pub closed_policy: u64,
    pub closed_at: Time,
    /// The latest run that was known to be finished by then. All that was stored before its end counts, whatever the
    /// clocks say.
    #[serde(default)]
    pub last_finished: Option<RunId>,
}
