//! Where a subscriber stands in each run. It is both the defence against replay and the durable cursor.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sealbus_crypto::Digest;
use sealbus_crypto::batch::Ticks;
use sealbus_model::{NodeId, Rate, RunId, Time};
use serde::{Deserialize, Serialize};

use super::Notice;
use crate::publish::HEARTBEAT_INTERVAL;
use crate::relay::MAX_RUNS_PER_PUBLISHER;
use crate::wire::data::{Bookmark, Start};
use crate::wire::notice::KeptNotice;
use crate::wire::routing::Route;
use crate::wire::snapshot::AccessInterval;
use crate::wire::stored::Stored;

/// How far behind a publisher's clock may be without a subscriber from "now" skipping its first events.
const CLOCK_SLACK: Duration = Duration::from_secs(5);
/// A subscription at a lower rate reads from this long before its start. That gives it a heartbeat of each run, from
/// which to tell the ticks that it does not want from ones that were withheld.
const LEAD_IN: Duration = HEARTBEAT_INTERVAL.saturating_add(Duration::from_secs(1));
/// Runs that a relay is told not to send again. Repeats of any others are sent, and dropped.
const MAX_HAVE: usize = 1024;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// Whatever was sealed from here on must be delivered or accounted for.
    pub(super) since: Time,
    /// Whatever was sealed before this is skipped.
    pub(super) accept_from: Time,
    /// By origin.
    pub(super) bookmarks: BTreeMap<NodeId, Bookmark>,
    /// `None` until a subscription has begun here.
    pub(super) access: Option<Access>,
    pub(super) publishers: BTreeMap<NodeId, PublisherPosition>,
    /// Runs that the authority lists, of which nothing arrived, and that a notice has named (`true`: as a gap).
    pub(super) reported_absent: BTreeSet<(RunId, bool)>,
    /// Notices about what lies behind this position, which the application has yet to be given.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) unreported: Vec<KeptNotice>,
}

/// The member's access as it was when the subscription began.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Access {
    pub(crate) granted_since: u64,
    /// History that is granted later lies behind the bookmark, and is not owed.
    pub(crate) first_policy: u64,
    /// The stream's policy version then. What had already been withdrawn is not owed either.
    #[serde(default)]
    pub(crate) began_policy: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct PublisherPosition {
    pub(super) runs: BTreeMap<RunId, RunPosition>,
    /// Runs sealed up to here have been forgotten, so an unknown run that old is a replay.
    pub(super) forgotten_through: Option<Time>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct RunPosition {
    #[serde(rename = "hold")]
    pub(super) interval: AccessInterval,
    pub(super) next_seq: u64,
    pub(super) next_batch: u64,
    /// It only rises, so no one can take a run back to a stack that has been replaced.
    pub(super) policy: u64,
    /// What the next chunk must state as its `prior`.
    pub(super) link: Digest,
    /// Of the last chunk, in a stream with a rate.
    pub(super) tick: Option<i64>,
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
            bookmarks: BTreeMap::new(),
            access: None,
            publishers: BTreeMap::new(),
            reported_absent: BTreeSet::new(),
            unreported: Vec::new(),
        }
    }

    pub fn from_now(now: Time) -> Self {
        Self { accept_from: now - CLOCK_SLACK, ..Self::from_time(now) }
    }

    /// For one that was polled, but has not reached the application.
    pub fn put_back(&mut self, notice: Notice) {
        self.unreported.insert(0, KeptNotice(notice));
    }

    /// What to ask of a route, so as to be sent all that comes after this position.
    pub(super) fn start_on(&self, route: &Route, rate: Option<Rate>) -> Start {
        let runs = self
            .publishers
            .iter()
            .flat_map(|(signer, known)| known.runs.iter().map(move |(run, at)| (signer, run, at)));
        let mut runs: Vec<_> = runs.collect();
        runs.sort_by_key(|(.., at)| std::cmp::Reverse(at.sealed_at));
        Start {
            bookmark: self.bookmarks.get(&route.origin()).copied(),
            rate,
            upstream: route.upstream.iter().map(|(relay, _)| *relay).collect(),
            have: runs.into_iter().take(MAX_HAVE).map(|(signer, run, at)| (*signer, *run, at.next_batch)).collect(),
            ..Start::since(if rate.is_some() { self.since - LEAD_IN } else { self.since })
        }
    }

    pub(super) fn run(&self, publisher: NodeId, run: RunId) -> Option<RunPosition> {
        self.publishers.get(&publisher)?.runs.get(&run).copied()
    }

    /// The `since` and `accept_from` for an unknown run of this publisher.
    pub(super) fn bounds(&self, publisher: NodeId, rate: Option<Rate>) -> (Time, Time) {
        let forgotten = self.publishers.get(&publisher).and_then(|known| known.forgotten_through);
        let floor = forgotten.map_or(Time::MIN, |time| time + Duration::from_nanos(1));
        (self.since.max(floor), if rate.is_some() { self.since - LEAD_IN } else { self.accept_from }.max(floor))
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

impl RunPosition {
    /// Whether `rate` selects nothing between here and the later chunk that has these ticks.
    pub(super) fn wants_none_before(&self, later: Option<Ticks>, rate: Option<Rate>) -> bool {
        let (Some(rate), Some(later), Some(last_tick)) = (rate, later, self.tick) else { return false };
        later.excuses(rate, last_tick, self.next_seq)
    }
}

impl PublisherPosition {
    fn forget_through(&mut self, time: Time) {
        let forgotten = self.runs.extract_if(.., |_, run| run.sealed_at <= time).map(|(_, run)| run.sealed_at);
        self.forgotten_through = forgotten.max().max(self.forgotten_through);
    }
}
