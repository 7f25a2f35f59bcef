//! The one timer of a relay: which streams are due a tick, when to measure the disk, and when to report.
//!
//! A driver passes each change of a stream's [`StreamRelay::deadline`] to [`Schedule::set_deadline`]. Whenever
//! [`Schedule::poll_wait`] has passed, it makes a *round*:
//!
//! 1. If [`Schedule::wants_space`], it measures the disk for [`Schedule::handle_space`].
//! 2. It ticks each stream of [`Schedule::poll_due`], and passes that to [`Schedule::handle_ticked`].
//! 3. It calls [`Schedule::end_round`], and makes [`Schedule::status`] known to the streams.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sealbus_model::{StreamId, Time};

use super::StreamRelay;
use super::retention::is_clock_step;
use super::status::RelayStatus;
use crate::log::Disk;
use crate::wire::management::{DiskSpace, LogReport, StorageReport};
use crate::wire::snapshot::Snapshot;

/// How often the disk is measured, since other programs can fill it too. The clock is read at least as often.
const SPACE_INTERVAL: Duration = Duration::from_secs(1);
/// How often the authority is sent figures that have only grown. Each report is written to its store.
const REPORT_INTERVAL: Duration = Duration::from_secs(2);

/// The deadlines of all of a relay's streams, and what each last reported.
#[derive(Debug, Default)]
pub struct Schedule {
    status: RelayStatus,
    deadlines: BTreeMap<StreamId, Time>,
    /// The same, in the order of time.
    queue: BTreeSet<(Time, StreamId)>,
    /// Whether the disk has become low, or has ceased to be, since every stream was ticked.
    has_disk_turned: bool,
    /// While the disk is low, how much each stream's largest publisher has stored.
    largest: BTreeMap<StreamId, u64>,
    logs: BTreeMap<StreamId, LogReport>,
    /// When the last report was made, and the disk as it gave it.
    reported: Option<(Time, Option<DiskSpace>)>,
    /// Whether a log's figures have changed since, and whether its condition has.
    has_new_figures: bool,
    has_new_condition: bool,
}

impl Schedule {
    pub fn status(&self) -> &RelayStatus {
        &self.status
    }

    /// Renews every stream's lease. Call this once the snapshot's changes have been applied to them.
    pub fn renew(&mut self, snapshot: &Snapshot) {
        let applied = self.status.lease.as_ref().map_or(0, |(count, ..)| *count);
        self.status.lease = Some((applied + 1, snapshot.issued_at, snapshot.head.clone()));
    }

    pub fn set_deadline(&mut self, stream: StreamId, deadline: Time) {
        self.deadlines.insert(stream, deadline).inspect(|old| _ = self.queue.remove(&(*old, stream)));
        self.queue.insert((deadline, stream));
    }

    /// Forgets a stream that has been dropped.
    pub fn remove(&mut self, stream: StreamId) {
        self.deadlines.remove(&stream).inspect(|old| _ = self.queue.remove(&(*old, stream)));
        self.largest.remove(&stream);
        self.set_log(stream, None);
    }

    /// How long until the next round.
    pub fn poll_wait(&self, now: Time) -> Duration {
        let measuring =
            self.status.disk.map_or(Duration::ZERO, |(at, _)| SPACE_INTERVAL.saturating_sub(now.distance(at)));
        let ticking = self.queue.first().map_or(measuring, |(deadline, _)| deadline.since(now));
        if self.has_new_condition { Duration::ZERO } else { measuring.min(ticking) }
    }

    pub fn wants_space(&self, now: Time) -> bool {
        // A disk cannot be measured until it has the first log.
        let is_awaited = self.status.disk_space().is_none() && !self.logs.is_empty();
        is_awaited || self.status.disk.is_none_or(|(at, _)| now.distance(at) >= SPACE_INTERVAL)
    }

    /// Takes the room on the disk, or `None` if it could not be measured.
    pub fn handle_space(&mut self, space: Option<DiskSpace>, now: Time) {
        let [was_low, is_low] = [self.status.disk_space(), space].map(|space| space.is_some_and(DiskSpace::is_low));
        self.has_disk_turned |= was_low != is_low;
        self.status.disk = Some((now, space));
    }

    /// The streams to tick. That is all of them if the clock has been set, or the disk has become low or ceased to be.
    pub fn poll_due(&mut self, now: Time) -> Vec<StreamId> {
        let is_stepped = self.status.clock_read_at.is_some_and(|last| is_clock_step(last, now));
        let until = if std::mem::take(&mut self.has_disk_turned) || is_stepped { Time::MAX } else { now };
        self.queue.iter().take_while(|(deadline, _)| *deadline <= until).map(|(_, stream)| *stream).collect()
    }

    /// Takes note of a stream that has been ticked. Returns its earlier report, if it had one.
    pub fn handle_ticked<D: Disk>(&mut self, relay: &StreamRelay<D>, now: Time) -> Option<LogReport> {
        match relay.largest_publisher_bytes() {
            0 => self.largest.remove(&relay.stream),
            bytes => self.largest.insert(relay.stream, bytes),
        };
        self.set_deadline(relay.stream, relay.deadline());
        self.set_log(relay.stream, relay.report(now))
    }

    pub fn log(&self, stream: StreamId) -> Option<&LogReport> {
        self.logs.get(&stream)
    }

    /// Replaces what is reported of a stream's log, and returns what was.
    pub fn set_log(&mut self, stream: StreamId, report: Option<LogReport>) -> Option<LogReport> {
        let earlier = match report {
            Some(report) => self.logs.insert(stream, report),
            None => self.logs.remove(&stream),
        };
        let (old, new) = (earlier.as_ref(), self.logs.get(&stream));
        self.has_new_figures |= old != new;
        self.has_new_condition |= old.map(condition) != new.map(condition);
        earlier
    }

    /// Ends the round that began at `now`. Returns a new report for the authority, if one is due.
    pub fn end_round(&mut self, now: Time) -> Option<StorageReport> {
        self.status.clock_read_at = Some(now);
        self.status.largest_publisher_bytes = self.largest.values().copied().max().unwrap_or(0);
        let disk = self.status.disk_space().filter(|_| !self.logs.is_empty()).map(rounded);
        let (at, earlier) = self.reported.unwrap_or((Time::MIN, None));
        let is_urgent = self.has_new_condition || disk.map(DiskSpace::is_low) != earlier.map(DiskSpace::is_low);
        (is_urgent || ((self.has_new_figures || disk != earlier) && now.distance(at) >= REPORT_INTERVAL)).then(|| {
            (self.reported, self.has_new_figures, self.has_new_condition) = (Some((now, disk)), false, false);
            StorageReport { disk, logs: self.logs.values().cloned().collect() }
        })
    }
}

/// The free space to within a hundredth, so that other programs' files cause few reports.
fn rounded(space: DiskSpace) -> DiskSpace {
    let step = (space.free / 256).max(1).next_power_of_two();
    let rounded = DiskSpace { free: space.free / step * step, ..space };
    if rounded.is_low() == space.is_low() { rounded } else { space }
}

/// The parts of a log's report of whose change the authority is told at once.
fn condition(log: &LogReport) -> impl PartialEq {
    let sources: Vec<_> = log.sources.iter().map(|(id, progress)| (*id, std::mem::discriminant(progress))).collect();
    (log.bytes > 0, log.evicted_bytes > 0, log.damaged_bytes, log.is_failing, sources, &log.moved_to, log.erased)
}
