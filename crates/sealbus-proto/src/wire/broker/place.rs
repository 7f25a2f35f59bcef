//! The saved position of a broker's subscriber, and the updates to it. `broker/place.rs` has the logic.
//!
//! The subscriber keeps its position and the broker keeps nothing, so the broker's host has nothing to roll back.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use sealbus_model::{NodeId, RunId, SignerId, Time, ViewId};
use serde::{Deserialize, Serialize};

use crate::wire::data::Bookmark;
use crate::wire::position::{InitialAccess, Position, RunHistory, Start};

/// A subscriber's saved position in a brokered stream, also called its *place*. The broker encrypts the entry for each
/// run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerPosition {
    /// The part that is in clear. It has each publisher's history, and no runs.
    pub(crate) position: Position,
    pub(crate) runs: BTreeMap<RunId, SealedRun>,
    /// The last event that was delivered of each run, where that lies beyond the rest of the place.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) ahead: BTreeMap<RunId, LastEvent>,
}

/// The order of a run's last delivered event, and the view in which that is counted.
pub(crate) type LastEvent = ((u64, u32), ViewId);

/// One run's entry in a [`BrokerPosition`]: when its last batch was sealed, and its encrypted publisher and position.
pub(crate) type SealedRun = (Time, Bytes);

/// An update from the broker to a [`BrokerPosition`], which holds what has changed since the last one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub(crate) bookmarks: BTreeMap<NodeId, Bookmark>,
    /// The subscriber's access when it began. `None` in an update that goes to all live subscribers.
    pub(crate) access: Option<InitialAccess>,
    /// Additions to the position's `reported_absent`.
    pub(crate) reported_absent: BTreeSet<(RunId, bool)>,
    /// The runs that have moved on.
    pub(crate) runs: Vec<(RunId, SealedRun)>,
    /// The number of the next batch of each of `runs`.
    #[serde(default)]
    pub(crate) next_batches: Vec<u64>,
    /// The numbered runs that have ended, which `histories` now stand for.
    pub(crate) ended: Vec<RunId>,
    /// The publishers whose histories have changed.
    pub(crate) histories: Vec<(SignerId, RunHistory)>,
    /// Where the subscription starts. `None` in an update that goes to all live subscribers.
    pub(crate) beginning: Option<Beginning>,
    /// When the broker made the update.
    pub(crate) as_of: Time,
    /// Runs that were last heard from up to this time are to be forgotten.
    pub(crate) forget_through: Time,
}

/// The fields of a position that say where its subscription starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Beginning {
    pub(crate) start: Start,
    pub(crate) since: Time,
    pub(crate) accept_from: Time,
    pub(crate) forgotten_through: Option<Time>,
}
