//! Making, reading and moving a subscriber's [`Position`]. `wire/position.rs` defines its data.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sealbus_crypto::batch::{BatchHeader, Ticks};
use sealbus_model::{NodeId, Rate, RunId, Time, ViewId};

use crate::publish::HEARTBEAT_INTERVAL;
use crate::relay::MAX_RUNS_PER_PUBLISHER;
use crate::wire::broker::BrokerReader;
use crate::wire::data::SubscribeRequest;
use crate::wire::notice::{Notice, StoredNotice};
use crate::wire::position::{InitialAccess, Position, PublisherPosition, RunPosition};
use crate::wire::routing::Route;
use crate::wire::snapshot::{AccessInterval, ReadRights, WithdrawnInterval};

/// How far behind a publisher's clock may be without a subscriber from "now" skipping its first events.
const CLOCK_SLACK: Duration = Duration::from_secs(5);
/// How long before its start a subscription at a lower rate reads from. That gives it a heartbeat of each run, from
/// which to tell the ticks that it does not want from ones that were withheld.
const LEAD_IN: Duration = HEARTBEAT_INTERVAL.saturating_add(Duration::from_secs(1));
/// The most runs that a relay is told not to send again. Repeats of any others are sent, and dropped.
const MAX_HAVE: usize = 1024;

impl Position {
    /// A position before everything that is stored.
    pub fn from_start() -> Self {
        // `Time::MIN` itself means "never" in a chunk's header.
        Self::from_time(Time::MIN + Duration::from_nanos(1))
    }

    /// A position before the first batch that was sealed at or after `since`.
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

    /// A position at the present, with some slack for publishers whose clocks are behind.
    pub fn from_now(now: Time) -> Self {
        Self { accept_from: now - CLOCK_SLACK, ..Self::from_time(now) }
    }

    /// Takes back a notice that was polled but has not reached the application, so that it is given again.
    pub fn put_back(&mut self, notice: Notice) {
        self.unreported.insert(0, StoredNotice(notice));
    }

    /// The request to make on a route, so as to be sent all that comes after this position.
    pub(super) fn start_on(&self, route: &Route, rate: Option<Rate>) -> SubscribeRequest {
        let runs = self
            .publishers
            .iter()
            .flat_map(|(signer, known)| known.runs.iter().map(move |(run, at)| (signer, run, at)));
        let mut runs: Vec<_> = runs.collect();
        runs.sort_by_key(|(.., at)| std::cmp::Reverse(at.sealed_at));
        SubscribeRequest {
            bookmark: self.bookmarks.get(&route.origin()).copied(),
            rate,
            upstream: route.upstream.iter().map(|(relay, _)| *relay).collect(),
            have: runs.into_iter().take(MAX_HAVE).map(|(signer, run, at)| (*signer, *run, at.next_batch)).collect(),
            ..SubscribeRequest::since(if rate.is_some() { self.since - LEAD_IN } else { self.since })
        }
    }

    pub(crate) fn run(&self, publisher: NodeId, run: RunId) -> Option<RunPosition> {
        self.publishers.get(&publisher)?.runs.get(&run).copied()
    }

    /// The `since` and `accept_from` that apply to an unknown run of this publisher.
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

    /// Forgets the runs whose last batch was sealed at or before `time`.
    pub(super) fn forget_through(&mut self, time: Time) {
        self.publishers.values_mut().for_each(|known| known.forget_through(time));
    }

    /// Records the access with which a broker's new subscriber begins, so that what it is owed is on record before the
    /// broker has said anything.
    pub fn begun_under(self, read: &ReadRights, policy: u64) -> Self {
        Self { access: Some(InitialAccess::new(read.granted_since, &read.intervals, &read.withdrawn, policy)), ..self }
    }

    /// A position that accepts whatever arrives from now on, however long ago it was sealed.
    pub(crate) fn for_all_from(now: Time) -> Self {
        Self { accept_from: Time::MIN, ..Self::from_time(now) }
    }

    pub(crate) fn accept_from(&self) -> Time {
        self.accept_from
    }

    /// The policy version under which the subscription began. `None` if it has not begun, or its access has been
    /// interrupted since.
    pub(crate) fn began_policy(&self, access: InitialAccess) -> Option<u64> {
        self.access.filter(|own| own.granted_since == access.granted_since).map(|own| own.began_policy)
    }

    /// Whether the position has the run of this batch.
    pub(crate) fn knows(&self, header: &BatchHeader) -> bool {
        self.run(header.signer, header.run).is_some()
    }

    pub(crate) fn has_runs(&self) -> bool {
        self.runs().next().is_some()
    }

    pub(crate) fn runs(&self) -> impl Iterator<Item = (NodeId, RunId, RunPosition)> {
        self.publishers.iter().flat_map(|(signer, known)| known.runs.iter().map(|(run, at)| (*signer, *run, *at)))
    }

    /// Takes over another machine's runs, where they are no further back. A run that has yet to reach this reader's
    /// first policy version is left out, since for this reader it has not begun.
    pub(crate) fn adopt(&mut self, runs: impl Iterator<Item = (NodeId, RunId, RunPosition)>, access: InitialAccess) {
        for (signer, run, at) in runs.filter(|(.., at)| at.policy >= access.first_policy) {
            if self.run(signer, run).is_none_or(|own| own.next_batch <= at.next_batch) {
                self.set_run(signer, run, RunPosition { interval: access.full_interval(), ..at });
            }
        }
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

impl InitialAccess {
    pub(crate) fn of(reader: &BrokerReader) -> Self {
        Self::new(reader.granted_since, &reader.intervals, &reader.withdrawn, 0)
    }

    fn new(
        granted_since: u64,
        intervals: &[AccessInterval],
        withdrawn: &[WithdrawnInterval],
        began_policy: u64,
    ) -> Self {
        let intervals = intervals.iter().chain(withdrawn.iter().map(|one| &one.interval));
        Self { granted_since, first_policy: intervals.map(|interval| interval.from).min().unwrap_or(0), began_policy }
    }

    /// The interval in which a broker reads the full view for this member.
    pub(super) fn full_interval(self) -> AccessInterval {
        AccessInterval { view: ViewId::FULL, from: self.first_policy, to: None }
    }
}
