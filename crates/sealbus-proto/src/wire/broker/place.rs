//! TODO

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use sealbus_model::{NodeId, RunId, Time};
use serde::{Deserialize, Serialize};

use crate::wire::data::Bookmark;
use crate::wire::position::{InitialAccess, Position};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// It has no runs.
    pub(crate) position: Position,
    pub(crate) runs: BTreeMap<RunId, SealedRun>,
}

/// When the run was last heard from, and its publisher and position.
pub(crate) type SealedRun = (Time, Bytes);

/// How a place has moved on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub(crate) bookmarks: BTreeMap<NodeId, Bookmark>,
    /// Only when it is for one subscriber.
    pub(crate) access: Option<InitialAccess>,
    pub(crate) reported_absent: BTreeSet<(RunId, bool)>,
    pub(crate) runs: Vec<(RunId, SealedRun)>,
    pub(crate) as_of: Time,
    pub(crate) forget_through: Time,
}
