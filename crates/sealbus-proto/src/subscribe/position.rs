//! Making, reading and moving a subscriber's [`Position`]. `wire/position.rs` defines its data.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use sealbus_crypto::batch::{BatchHeader, MAX_SERIAL, RunLink, Ticks};
use sealbus_model::{NodeId, Rate, RunId, SignerId, Time, ViewId};

use crate::relay::MAX_RUNS_PER_PUBLISHER;
use crate::wire::broker::BrokerReader;
use crate::wire::data::HEARTBEAT_INTERVAL;
use crate::wire::data::SubscribeRequest;
use crate::wire::notice::{Notice, StoredNotice};
use crate::wire::position::{
    Absence, FinishedRun, InitialAccess, Position, PublisherPosition, RunHistory, RunLanes, RunPosition, RunState,
    Start,
};
use crate::wire::routing::Route;
use crate::wire::snapshot::{AccessInterval, ListedRun, Path, ReadRights, StreamInfo, WithdrawnInterval};

/// How far two clocks may differ before either is taken to be wrong.
const CLOCK_SLACK: Duration = Duration::from_secs(5);
/// How long before its start a subscription at a lower rate reads from. That gives it a heartbeat of each run, from
/// which to tell the ticks that it does not want from ones that were withheld.
const LEAD_IN: Duration = HEARTBEAT_INTERVAL.saturating_add(Duration::from_secs(1));
/// The most runs that a relay is told not to send again. Repeats of any others are sent, and dropped.
const MAX_HAVE: usize = 1024;
/// The most publishers whose older runs a relay is told not to send again.
const MAX_FINISHED: usize = 512;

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
            start: Start::AtTime,
            retained_from: None,
            forgotten_through: None,
            bookmarks: BTreeMap::new(),
            access: None,
            publishers: BTreeMap::new(),
            reported_absent: BTreeSet::new(),
            unreported: Vec::new(),
            erasures_told: None,
            narrowed: Vec::new(),
            last_values: None,
        }
    }

    /// A position before each partition's newest event, among those that were sealed at or after `since`.
    pub fn from_last(since: Time) -> Self {
        Self { last_values: Some(BTreeMap::new()), ..Self::from_time(since) }
    }

    /// A position at the end of the log as it will be when the subscription is ready. The time only says from when a
    /// signed batch can show that something was skipped.
    pub fn from_now(now: Time) -> Self {
        Self { start: Start::Pending, ..Self::for_all_from(now) }
    }

    /// Whether the position has a place in the log, which one from "now" lacks at first.
    pub fn is_placed(&self) -> bool {
        self.start != Start::Pending
    }

    /// Takes back a notice that was polled but has not reached the application, so that it is given again.
    pub fn put_back(&mut self, notice: Notice) {
        self.unreported.insert(0, StoredNotice(notice));
    }

    /// The request to make on a route, so as to be sent all that comes after this position.
    pub(super) fn start_on(&self, route: &Route, rate: Option<Rate>) -> SubscribeRequest {
        let open = self.runs().map(|(signer, run, at)| (at.sealed_at, (signer.node, run, at.next_batch)));
        let finished = self.publishers.iter().flat_map(|(signer, known)| {
            known.history.finished.iter().map(|one| (one.sealed_at, (signer.node, one.run, u64::MAX)))
        });
        let mut runs: Vec<_> = open.chain(finished).collect();
        runs.sort_by_key(|(sealed_at, _)| std::cmp::Reverse(*sealed_at));
        let since = match self.start {
            // A log that had no place at the start is read from a time that is sure to be earlier.
            Start::Placed { heard_at } if matches!(route.path, Path::Relay { .. }) && route.view.is_none() => {
                self.since.min(heard_at)
            }
            _ => self.since,
        };
        SubscribeRequest {
            bookmark: self.bookmarks.get(&route.origin()).copied(),
            rate,
            upstream: route.upstream.iter().map(|(relay, _)| *relay).collect(),
            have: runs.into_iter().take(MAX_HAVE).map(|(_, have)| have).collect(),
            finished: self
                .publishers
                .iter()
                .filter(|(id, _)| id.instance == 0)
                .filter_map(|(id, known)| known.finished_runs(id.node))
                .take(MAX_FINISHED)
                .collect(),
            ..SubscribeRequest::since(if rate.is_some() { since - LEAD_IN } else { since })
        }
    }

    pub(crate) fn run(&self, publisher: SignerId, run: RunId) -> Option<RunPosition> {
        self.publishers.get(&publisher)?.runs.get(&run).copied()
    }

    pub(super) fn lanes(&self, publisher: SignerId, run: RunId) -> Option<&RunLanes> {
        self.publishers.get(&publisher)?.lanes.get(&run)
    }

    /// Sets the place in a run's lanes, unless it has ended.
    pub(super) fn set_lanes(&mut self, publisher: SignerId, run: RunId, lanes: Option<RunLanes>) {
        let known = lanes.and_then(|lanes| Some((self.publishers.get_mut(&publisher)?, lanes)));
        known.filter(|(known, _)| known.runs.contains_key(&run)).map(|(known, lanes)| known.lanes.insert(run, lanes));
    }

    /// The time from which the events of an unknown run of this publisher are owed.
    pub(super) fn owed_since(&self, publisher: SignerId) -> Time {
        self.forgotten(publisher).map_or(self.since, |time| self.since.max(time + Duration::from_nanos(1)))
    }

    /// The time from which a run that ended then is owed, even if nothing of it arrives.
    pub(crate) fn runs_owed_since(&self, publisher: SignerId) -> Time {
        self.owed_since(publisher).max(self.retained_from.unwrap_or(Time::MIN))
    }

    /// Whether the batch has been read, or lies before the start. A run's number decides, so a wrong clock drops
    /// nothing that is new.
    pub(super) fn is_past(&self, header: &BatchHeader, rate: Option<Rate>) -> bool {
        if let Some(run) = self.run(header.signer_id(), header.run) {
            return header.number < run.next_batch || run.state == RunState::Ended;
        }
        let lead_in = if rate.is_some() { LEAD_IN } else { Duration::ZERO };
        let is_forgotten = Some(header.sealed_at) <= self.forgotten(header.signer_id());
        let is_read = match (header.link, self.history(header.signer_id())) {
            (None, _) => is_forgotten,
            (Some(_), None) => false,
            (Some(RunLink { serial, .. }), Some(history)) => {
                history.has_finished(header.run)
                    || (!history.is_unseen(serial)
                        && (is_forgotten || history.has_read(serial, header.run, header.sealed_at)))
            }
        };
        is_read || header.sealed_at < self.accept_from - lead_in
    }

    /// Whether a batch is dated well before a start from "now" that it came after, or too early to be told from a
    /// replay.
    pub(super) fn is_backdated(&self, header: &BatchHeader) -> bool {
        (matches!(self.start, Start::Placed { .. }) && header.sealed_at + CLOCK_SLACK < self.since)
            || self.may_have_forgotten(header.signer_id(), header.sealed_at)
    }

    /// Whether the publisher has a run with this number, other than `run`.
    pub(super) fn has_other_run(&self, publisher: SignerId, serial: u64, run: RunId) -> bool {
        self.publishers.get(&publisher).is_some_and(|known| {
            let open = known.runs.iter().map(|(id, at)| (at.serial, *id));
            let finished = known.history.finished.iter().map(|one| (one.serial, one.run));
            let ids: Vec<RunId> =
                open.chain(finished).filter(|(other, _)| *other == serial).map(|(_, id)| id).collect();
            !ids.is_empty() && !ids.contains(&run)
        })
    }

    /// Records the first sight of a numbered run. `absence` is what it means if runs before it are missing.
    pub(super) fn see_run(&mut self, header: &BatchHeader, link: RunLink, absence: Absence) {
        let since = self.since;
        let known = self.publisher_mut(header.signer_id());
        known.history.see(link, absence);
        known.history.follow_from((header.number == 0).then_some(link.serial));
        let void = link.previous.map_or(0, |previous| previous.serial) + 1..link.serial;
        known.runs.retain(|_, run| !void.contains(&run.serial) || run.next_seq > 0);
        known.lanes.retain(|run, _| known.runs.contains_key(run));
        let finished = link.previous.filter(|previous| previous.is_finished && previous.at >= since);
        finished
            .and_then(|previous| known.runs.get_mut(&previous.run))
            .into_iter()
            .for_each(|run| run.has_finished = true);
    }

    /// Whether nothing has been seen of a run that the authority lists, and no gap has been reported for it.
    pub(crate) fn lacks(&self, listed: &ListedRun) -> bool {
        let ListedRun { publisher, run, serial, .. } = *listed;
        let is_unseen = |history: &RunHistory| {
            (history.is_unseen(serial) && !history.is_reported(serial)) || self.has_other_run(publisher, serial, run)
        };
        self.run(publisher, run).is_none()
            && (serial == 0 || self.history(publisher).as_deref().is_none_or(is_unseen))
            && !self.may_have_forgotten(publisher, listed.end_sealed_at.unwrap_or(listed.began_at))
    }

    /// Records that a notice names a listed run, as a gap if `is_lost`. Returns whether none has done so before. The
    /// unseen runs between the number `excused_through` and it count as missing too.
    pub(crate) fn note_absent(&mut self, listed: &ListedRun, is_lost: bool, excused_through: u64) -> bool {
        if is_lost && (1..=MAX_SERIAL).contains(&listed.serial) {
            self.publisher_mut(listed.publisher).history.report(listed.serial, excused_through);
        }
        self.reported_absent.insert((listed.run, is_lost))
    }

    /// Prepares for a subscription with these rights. One from "now" is past every run that the authority knows to be
    /// over.
    pub(crate) fn begin(&mut self, stream: &StreamInfo, issued_at: Time, listed: &[ListedRun]) {
        self.retained_from.get_or_insert(issued_at - stream.retention.time);
        let mut numbered: Vec<&ListedRun> =
            listed.iter().filter(|run| !self.is_placed() && (1..=MAX_SERIAL).contains(&run.serial)).collect();
        numbered.sort_by_key(|run| run.publisher);
        for own in numbered.chunk_by(|one, next| one.publisher == next.publisher) {
            let fresh = || PublisherPosition { history: RunHistory::before_now(own), ..PublisherPosition::default() };
            self.publishers.entry(own[0].publisher).or_insert_with(fresh);
        }
        (!numbered.is_empty()).then(|| self.fold_all_ended());
    }

    /// Ends the skipping of what was stored before the start. From here on, whatever is new is delivered.
    pub(super) fn place(&mut self, heard_at: Time, now: Time) {
        if self.start == Start::Pending {
            self.start = Start::Placed { heard_at };
            self.forgotten_through = Some(self.since - CLOCK_SLACK);
        } else if (Time::MIN + Duration::from_nanos(1)..=now).contains(&self.accept_from) {
            let skipped = std::mem::replace(&mut self.accept_from, Time::MIN) - Duration::from_nanos(1);
            self.forgotten_through = self.forgotten_through.max(Some(skipped));
        }
    }

    /// Moves a start from "now" back if a snapshot that came after it is dated well before it, since a clock was fast.
    /// `latest` is the latest time that this process's clock has shown, which tells how long ago the start was.
    pub(super) fn correct_start(&mut self, issued_at: Time, latest: Time) {
        let Start::Placed { heard_at } = self.start else { return };
        if heard_at != issued_at && issued_at + CLOCK_SLACK < self.since {
            let measured = (latest >= self.since).then(|| issued_at - latest.since(self.since));
            self.since = match heard_at < issued_at {
                true => measured.map_or(heard_at, |measured| measured.max(heard_at)),
                false => measured.unwrap_or(issued_at),
            };
            self.retained_from = self.retained_from.min(Some(self.since));
            self.forgotten_through = self.forgotten_through.min(Some(self.since - CLOCK_SLACK));
        }
    }

    fn forgotten(&self, publisher: SignerId) -> Option<Time> {
        self.publishers.get(&publisher).and_then(|known| known.forgotten_through).max(self.forgotten_through)
    }

    /// Sets the place in a run. A numbered run that has ended goes into its publisher's history.
    pub(super) fn set_run(&mut self, publisher: SignerId, run: RunId, position: RunPosition) {
        let known = self.publisher_mut(publisher);
        if position.state == RunState::Ended && position.serial > 0 {
            known.runs.remove(&run);
            known.lanes.remove(&run);
            known.history.finish(FinishedRun { serial: position.serial, run, sealed_at: position.sealed_at });
            return self.fold_ended(publisher..=publisher);
        }
        known.runs.insert(run, position);
        if known.runs.len() > MAX_RUNS_PER_PUBLISHER {
            let oldest = known.runs.values().map(|run| run.sealed_at.max(run.heard_at())).min().unwrap_or(Time::MIN);
            known.forget_through(oldest);
        }
    }

    /// Forgets the runs whose last batch was sealed at or before `time`.
    pub(super) fn forget_through(&mut self, time: Time) {
        self.publishers.values_mut().for_each(|known| known.forget_through(time));
        self.fold_all_ended();
    }

    /// Records the access with which a broker's new subscriber begins, so that what it is owed is on record before the
    /// broker has said anything.
    pub fn begun_under(mut self, read: &ReadRights, stream: &StreamInfo, issued_at: Time) -> Self {
        self.begin(stream, issued_at, &read.runs);
        let access = InitialAccess::new(read.granted_since, &read.intervals, &read.withdrawn, stream.policy);
        Self { access: Some(access), ..self }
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
        self.run(header.signer_id(), header.run).is_some()
    }

    /// Whether this position has anything to say about the batch that a machine which never saw its run has not.
    pub(crate) fn must_check(&self, header: &BatchHeader) -> bool {
        let is_seen = |history: &RunHistory| header.link.is_some_and(|link| !history.is_unseen(link.serial));
        self.knows(header)
            || self.is_past(header, None)
            || self.is_backdated(header)
            || self.history(header.signer_id()).as_deref().is_some_and(is_seen)
    }

    /// Adds what another machine has seen of each publisher's runs.
    pub(crate) fn merge_histories<'a>(&mut self, histories: impl Iterator<Item = (SignerId, &'a RunHistory)>) {
        for (signer, history) in histories {
            self.publisher_mut(signer).history.merge(history);
            (signer.instance == 0 && !history.instances.is_empty()).then(|| self.follow_ranges(signer.node));
        }
    }

    pub(crate) fn histories(&self) -> impl Iterator<Item = (SignerId, &RunHistory)> {
        self.publishers.iter().map(|(signer, known)| (*signer, &known.history))
    }

    pub(crate) fn runs(&self) -> impl Iterator<Item = (SignerId, RunId, RunPosition)> {
        self.publishers.iter().flat_map(|(signer, known)| known.runs.iter().map(|(run, at)| (*signer, *run, *at)))
    }

    /// Takes over another machine's runs, where they are no further back. A run that has yet to reach this reader's
    /// first policy version is left out, since for this reader it has not begun.
    pub(crate) fn adopt(&mut self, runs: impl Iterator<Item = (SignerId, RunId, RunPosition)>, access: InitialAccess) {
        for (signer, run, at) in runs.filter(|(.., at)| at.policy >= access.first_policy) {
            let is_over = self.history(signer).is_some_and(|history| match self.publishers.contains_key(&signer) {
                true => history.has_finished(run),
                false => history.has_read(at.serial, run, at.sealed_at),
            });
            if !is_over && self.run(signer, run).is_none_or(|own| own.next_batch <= at.next_batch) {
                self.set_run(signer, run, RunPosition { interval: access.full_interval(), ..at });
            }
        }
    }
}

impl RunPosition {
    pub(super) fn heard_at(&self) -> Time {
        self.heard_at.unwrap_or(self.sealed_at)
    }

    /// Whether `rate` selects nothing between here and the later chunk that has these ticks.
    pub(super) fn wants_none_before(&self, later: Option<Ticks>, rate: Option<Rate>) -> bool {
        let (Some(rate), Some(later), Some(last_tick)) = (rate, later, self.tick) else { return false };
        later.excuses(rate, last_tick, self.next_seq)
    }
}

impl PublisherPosition {
    /// The last numbers in a row among the old runs that have been read to their ends, and when those were last sealed.
    fn finished_runs(&self, id: NodeId) -> Option<(NodeId, Range<u64>, Time)> {
        let (highest, latest) = self.history.evicted?;
        let unseen = self.history.unseen.iter().map(|(serials, _)| serials.clone());
        let unread = unseen.chain(self.runs.values().map(|run| run.serial..run.serial + 1));
        let first = unread.filter(|serials| serials.start <= highest).map(|serials| serials.end).fold(1, u64::max);
        (first <= highest).then_some((id, first..highest + 1, latest))
    }
    fn forget_through(&mut self, time: Time) {
        let forgotten =
            self.runs.extract_if(.., |_, run| run.sealed_at.max(run.heard_at()) <= time).map(|(_, run)| run.sealed_at);
        self.forgotten_through = forgotten.max().max(self.forgotten_through);
        self.lanes.retain(|run, _| self.runs.contains_key(run));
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
        AccessInterval::whole(ViewId::FULL, self.first_policy, None)
    }
}
