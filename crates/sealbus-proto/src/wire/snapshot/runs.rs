//! TODO

use sealbus_crypto::Digest;
use sealbus_crypto::batch::Ticks;
use sealbus_model::{NodeId, RunId, Time, ViewId};
use serde::{Deserialize, Serialize};

/// Where a publisher's runs stood when it lost a right.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pin {
    /// When the authority recorded it. All that it covers was in the log by then.
    pub at: Time,
    pub ends: Vec<RunEnd>,
}

/// How far one run had come.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunEnd {
    pub run: RunId,
    pub last_batch: u64,
    pub policy: u64,
    pub views: Vec<ViewEnd>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ViewEnd {
    pub view: ViewId,
    pub next: u64,
    /// Commits to every chunk of the view so far.
    pub link: Digest,
    /// These tell a subscriber at a lower rate whether it wanted any of the last chunks.
    pub ticks: Option<Ticks>,
}

/// A run that its publisher reported to the authority.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListedRun {
    pub publisher: NodeId,
    pub run: RunId,
    pub began_at: Time,
    pub policy: u64,
    /// When it finished, or the authority lost touch with it.
    pub ended_at: Option<Time>,
    /// When its signed end was sealed, if that has been acknowledged.
    pub end_sealed_at: Option<Time>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct AwaitedEnds {
    pub publisher: NodeId,
    pub closed_policy: u64,
    pub closed_at: Time,
}
