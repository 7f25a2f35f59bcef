//! Where a subscriber stands in each run. It is both the defence against replay and the durable cursor.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sealbus_crypto::Digest;
use sealbus_model::{NodeId, RunId, Time};
use serde::{Deserialize, Serialize};

use crate::relay::MAX_RUNS_PER_PUBLISHER;
use crate::wire::data::Bookmark;
use crate::wire::snapshot::Hold;
use crate::wire::stored::Stored;

/// How far behind a publisher's clock may be without a subscriber from "now" skipping its first events.
const CLOCK_SLACK: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// Whatever was sealed from here on must be delivered or accounted for.
    pub(super) since: Time,
    /// Whatever was sealed before this is skipped.
    pub(super) accept_from: Time,
    pub(super) bookmark: Option<Bookmark>,
    /// `None` until a subscription has begun here.
    pub(super) access: Option<Access>,
    pub(super) publishers: BTreeMap<NodeId, PublisherPosition>,
    /// Runs that the authority lists, of which nothing arrived, and that a notice has named (`true`: as a gap).
    pub(super) reported_absent: BTreeSet<(RunId, bool)>,
}

/// The member's access as it was when the subscription began.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Access {
    pub(super) granted_since: u64,
    /// History that is granted later lies behind the bookmark, and is not owed.
    pub(super) first_policy: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct PublisherPosition {
    pub(super) runs: BTreeMap<RunId, RunPosition>,
    /// Runs sealed up to here have been forgotten, so an unknown run that old is a replay.
    pub(super) forgotten_through: Option<Time>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct RunPosition {
    pub(super) hold: Hold,
    pub(super) next_seq: u64,
    pub(super) next_batch: u64,
    /// It only rises, so no one can take a run back to a stack that has been replaced.
    pub(super) policy: u64,
    /// What the next chunk must state as its `prior`.
    pub(super) link: Digest,
    pub(super) sealed_at: Time,
    pub(super) state: RunState,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum RunState {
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

impl Position {
    pub fn from_start() -> Self {
        // `Time::MIN` itself means "never" in a chunk's header.
        Self::from_time(Time::MIN + Duration::from_nanos(1))
    }

    pub fn from_time(since: Time) -> Self {
        Self {
            since,
            accept_from: since,
            bookmark: None,
            access: None,
            publishers: BTreeMap::new(),
            reported_absent: BTreeSet::new(),
        }
    }

    pub fn from_now(now: Time) -> Self {
        Self { accept_from: now - CLOCK_SLACK, ..Self::from_time(now) }
    }

    pub fn since(&self) -> Time {
        self.since
    }

    pub fn bookmark(&self) -> Option<Bookmark> {
        self.bookmark
    }

    pub(super) fn run(&self, publisher: NodeId, run: RunId) -> Option<RunPosition> {
        self.publishers.get(&publisher)?.runs.get(&run).copied()
    }

    /// The `since` and `accept_from` for an unknown run of this publisher.
    pub(super) fn bounds(&self, publisher: NodeId) -> (Time, Time) {
        let forgotten = self.publishers.get(&publisher).and_then(|known| known.forgotten_through);
        let floor = forgotten.map_or(Time::MIN, |time| time + Duration::from_nanos(1));
        (self.since.max(floor), self.accept_from.max(floor))
    }

    pub(super) fn set_run(&mut self, publisher: NodeId, run: RunId, position: RunPosition) {
        let known = self.publishers.entry(publisher).or_default();
        known.runs.insert(run, position);
        if known.runs.len() > MAX_RUNS_PER_PUBLISHER {
            let oldest = known.runs.values().map(|run| run.sealed_at).min().unwrap_or(Time::MIN);
            known.forget_through(oldest);
        }
    }

    pub(super) fn forget_through(&mut self, time: Time) {
        self.publishers.values_mut().for_each(|known| known.forget_through(time));
    }
}

impl PublisherPosition {
    fn forget_through(&mut self, time: Time) {
        let forgotten = self.runs.extract_if(.., |_, run| run.sealed_at <= time).map(|(_, run)| run.sealed_at);
        self.forgotten_through = forgotten.max().max(self.forgotten_through);
    }
}
