//! TODO

use std::collections::{BTreeMap, BTreeSet};

use sealbus_crypto::Digest;
use sealbus_model::{NodeId, RunId, Time};
use serde::{Deserialize, Serialize};

use super::data::Bookmark;
use super::notice::StoredNotice;
use super::snapshot::AccessInterval;
use super::stored::Stored;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// Whatever was sealed from here on must be delivered or accounted for.
    pub(crate) since: Time,
    /// Whatever was sealed before this is skipped.
    pub(crate) accept_from: Time,
    /// By origin.
    pub(crate) bookmarks: BTreeMap<NodeId, Bookmark>,
    /// `None` until a subscription has begun here.
    pub(crate) access: Option<InitialAccess>,
    pub(crate) publishers: BTreeMap<NodeId, PublisherPosition>,
    /// Runs that the authority lists, of which nothing arrived, and that a notice has named (`true`: as a gap).
    pub(crate) reported_absent: BTreeSet<(RunId, bool)>,
    /// Notices about what lies behind this position, which the application has yet to be given.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) unreported: Vec<StoredNotice>,
}

/// The member's access as it was when the subscription began.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct InitialAccess {
    pub(crate) granted_since: u64,
    /// History that is granted later lies behind the bookmark, and is not owed.
    pub(crate) first_policy: u64,
    /// The stream's policy version then. What had already been withdrawn is not owed either.
    #[serde(default)]
    pub(crate) began_policy: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PublisherPosition {
    pub(crate) runs: BTreeMap<RunId, RunPosition>,
    /// Runs sealed up to here have been forgotten, so an unknown run that old is a replay.
    pub(crate) forgotten_through: Option<Time>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RunPosition {
    #[serde(rename = "hold")]
    pub(crate) interval: AccessInterval,
    pub(crate) next_seq: u64,
    pub(crate) next_batch: u64,
    /// It only rises, so no one can take a run back to a stack that has been replaced.
    pub(crate) policy: u64,
    /// What the next chunk must state as its `prior`.
    pub(crate) link: Digest,
    /// Of the last chunk, in a stream with a rate.
    pub(crate) tick: Option<i64>,
    pub(crate) sealed_at: Time,
    pub(crate) state: RunState,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum RunState {
    Open,
    /// A notice has said that it is silent.
    Silent,
    /// A notice has said that its publisher was revoked, or that its end is missing.
    CutShort,
    Ended,
}

impl Stored for Position {
    const KIND: [u8; 4] = *b"posn";
}
