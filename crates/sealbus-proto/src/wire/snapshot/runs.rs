//! What the authority records about runs: the recent ones, and where a publisher's were cut off.

use sealbus_crypto::Digest;
use sealbus_crypto::batch::Ticks;
use sealbus_model::{NodeId, RunId, Time, ViewId};
use serde::{Deserialize, Serialize};

/// The cutoff of a publisher's runs: how far each had come when the publisher lost a right. Subscribers accept nothing
/// beyond it under that right.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cutoff {
    /// When the authority recorded it. All that it covers was in the log by then.
    pub at: Time,
    pub ends: Vec<RunEnd>,
}

/// The point that one run had reached.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunEnd {
    pub run: RunId,
    pub last_batch: u64,
    pub policy: u64,
    pub views: Vec<ViewEnd>,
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
    pub publisher: NodeId,
    pub run: RunId,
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
}
