//! A subscriber's position in a stream, as it is saved and sent. `subscribe/position.rs` has the logic.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use sealbus_crypto::Digest;
use sealbus_model::{NodeId, RunId, SignerId, Tag, TagPath, Time, ViewId};
use serde::{Deserialize, Serialize};

use super::data::Bookmark;
use super::demand::Lane;
use super::notice::StoredNotice;
use super::snapshot::AccessInterval;
use super::stored::Stored;

/// A subscriber's place in a stream: how far it has read each run. It is both the defence against replay and what a
/// durable subscription saves.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// Whatever was sealed from here on must be delivered or accounted for.
    pub(crate) since: Time,
    /// Of what was stored when the subscription began, whatever was sealed before this is skipped.
    pub(crate) accept_from: Time,
    #[serde(default)]
    pub(crate) start: Start,
    /// Runs that ended before this had expired when the subscription began, and are not owed. `None` until it has.
    #[serde(default)]
    pub(crate) retained_from: Option<Time>,
    /// Runs of any publisher that were sealed up to here have been forgotten.
    #[serde(default)]
    pub(crate) forgotten_through: Option<Time>,
    /// Where to resume in the log of each origin relay.
    pub(crate) bookmarks: BTreeMap<NodeId, Bookmark>,
    /// The member's access when the subscription began. `None` until one has begun from this position.
    pub(crate) access: Option<InitialAccess>,
    pub(crate) publishers: BTreeMap<SignerId, PublisherPosition>,
    /// Runs that the authority lists, of which nothing arrived, and that a notice has named (`true`: as a gap).
    pub(crate) reported_absent: BTreeSet<(RunId, bool)>,
    /// Notices about events before this position, which the application has yet to be given.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) unreported: Vec<StoredNotice>,
    /// The erasures up to this policy version came before the subscription, or a notice has named them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) erasures_told: Option<u64>,
    /// The lanes to which the subscriber's own filters last narrowed it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) narrowed: Vec<Lane>,
    /// For a start from the last values that has yet to deliver them all: those that it has, by their partitions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) last_values: Option<BTreeMap<Tag, EventOrder>>,
}

/// What decides which of two events is the newer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct EventOrder {
    pub(crate) signer: SignerId,
    /// The numbers of its run and its batch, and its own.
    pub(crate) numbers: (u64, u64, u64),
    pub(crate) sealed_at: Time,
}

/// A subscriber's place in the lanes of one partitioned run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RunLanes {
    /// The number after that of the last batch which proved them all.
    pub(crate) heard_through: u64,
    /// Those that it has seen, in order.
    pub(crate) lanes: Vec<LanePosition>,
    /// Of any other, it is owed what was sealed from this time on.
    pub(crate) owed_since: Time,
}

/// A subscriber's place in one lane.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LanePosition {
    pub(crate) lane: (ViewId, TagPath),
    pub(crate) next: u64,
    /// The hash that its next chunk must state as its `prior`.
    pub(crate) link: Digest,
    /// Whether it has been proved since the run last counted as heard.
    pub(crate) is_proved: bool,
    /// Whether it has been proved at the end of the run, or of the subscriber's access to it.
    pub(crate) is_closed: bool,
}

/// The way in which a subscription's start was chosen.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Start {
    /// By a time, or as the beginning of the log.
    #[default]
    AtTime,
    /// As "now", whose place in the log has yet to be found. Until it is, batches only show where each run stands.
    Pending,
    /// As "now", which is where the bookmarks then stood. `heard_at` is the time of the snapshot that was in hand.
    Placed { heard_at: Time },
}

/// A member's access to a stream as it was when its subscription began. It bounds the events that the subscription is
/// owed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct InitialAccess {
    /// The policy version since which the member had held some grant without a break.
    pub(crate) granted_since: u64,
    /// The earliest policy version that its access intervals covered. History that is granted later lies behind the
    /// bookmark, and is not owed.
    pub(crate) first_policy: u64,
    /// The stream's policy version when the subscription began. What had already been withdrawn is not owed either.
    #[serde(default)]
    pub(crate) began_policy: u64,
}

/// A subscriber's place in each run of one publisher.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PublisherPosition {
    /// The runs that have not ended, and those without a number.
    pub(crate) runs: BTreeMap<RunId, RunPosition>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) lanes: BTreeMap<RunId, RunLanes>,
    #[serde(default)]
    pub(crate) history: RunHistory,
    /// Runs sealed up to here have been forgotten, so an unknown run that old is a replay.
    pub(crate) forgotten_through: Option<Time>,
}

/// Which of one publisher's numbered runs a subscriber has seen. Its size does not depend on how many there were.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RunHistory {
    /// The highest number that has been seen or accounted for.
    pub(crate) highest: u64,
    /// The lowest number of a run that has been read from its first batch. Every later run is owed.
    pub(crate) followed_from: Option<u64>,
    /// The lower numbers of which nothing has been seen, in order.
    pub(crate) unseen: Vec<(Range<u64>, Absence)>,
    /// The last runs to end, oldest first.
    pub(crate) finished: Vec<FinishedRun>,
    /// The highest number, and the latest sealing time, of the runs that have left `finished`.
    pub(crate) evicted: Option<(u64, Time)>,
    /// If the publisher is a reusable invite: its nodes that have no open run.
    #[serde(default, skip_serializing_if = "EndedInstances::is_empty")]
    pub(crate) instances: EndedInstances,
}

/// The nodes of one reusable invite whose runs so far have all been read.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct EndedInstances {
    /// In order.
    pub(crate) ranges: Vec<InstanceRange>,
    /// Ranges that were last sealed up to here may have been forgotten.
    pub(crate) forgotten_through: Option<Time>,
}

impl EndedInstances {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// Nodes in a row, each of which has been read through its run `highest`. None of that was sealed after `latest`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct InstanceRange {
    pub(crate) instances: Range<u64>,
    pub(crate) highest: u64,
    pub(crate) latest: Time,
}

/// What the absence of some runs means. Where two are combined, the later variant wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Absence {
    /// They are not known to be owed.
    Excused,
    /// They are owed, and another route may yet bring them. `run` is the id of the last, if that is known.
    Owed { found_at: Time, run: Option<RunId> },
    /// A notice has named them.
    Reported,
}

/// A numbered run whose signed end has been read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FinishedRun {
    pub(crate) serial: u64,
    pub(crate) run: RunId,
    pub(crate) sealed_at: Time,
}

/// A subscriber's place in one run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RunPosition {
    /// The access interval, and so the view, in which the run is being read.
    #[serde(rename = "hold")]
    pub(crate) interval: AccessInterval,
    pub(crate) next_seq: u64,
    pub(crate) next_batch: u64,
    /// The policy version of the last batch. It only rises, so no one can take a run back to a stack that has been
    /// replaced.
    pub(crate) policy: u64,
    /// The hash that the next chunk must state as its `prior`.
    pub(crate) link: Digest,
    /// The tick of the last chunk. `None` in a stream with no rate.
    pub(crate) tick: Option<i64>,
    /// The latest time at which a batch says that it was sealed.
    pub(crate) sealed_at: Time,
    /// When the last batch came, by the subscriber's clock. One from a backlog counts from its sealing.
    #[serde(default)]
    pub(crate) heard_at: Option<Time>,
    /// When the first heartbeat since then came that its relay could not fill in, if one has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) excused_at: Option<Time>,
    /// The run's number, or zero if it has none.
    #[serde(default)]
    pub(crate) serial: u64,
    /// Whether a later run has said that this one's end was acknowledged.
    #[serde(default)]
    pub(crate) has_finished: bool,
    pub(crate) state: RunState,
}

/// The state of a run, as its subscriber knows it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum RunState {
    /// More batches are expected.
    Open,
    /// A notice has said that it is silent.
    Silent,
    /// A notice has said that its publisher was revoked, or that its end is missing.
    CutShort,
    /// Its signed end has been read.
    Ended,
}

impl Stored for Position {
    const KIND: [u8; 4] = *b"posn";
    const VERSION: u16 = 2;
}
