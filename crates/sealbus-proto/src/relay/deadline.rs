//! A stream's part in its relay's schedule. One with nothing to do sleeps until its log is due to be cut or checked.

use std::time::Duration;

use sealbus_model::Time;

use super::StreamRelay;
use super::status::RelayStatus;
use super::tail::LINGER;
use crate::log::Disk;

/// The least time between two ticks.
const TICK: Duration = Duration::from_millis(250);
/// How often a stream that is in use has its log cut, and a failed write is tried again.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);
/// How long a run is remembered once its stream's retention has passed.
const RUN_MEMORY: Duration = Duration::from_secs(30 * 86_400);
/// How long after its last write a log gets a checkpoint. Otherwise damage to the write would look like a power cut.
const IDLE_TIME: Duration = Duration::from_secs(10);
/// How often the falling rate of a log that has gone quiet is reported: if it is at least `FAST_RATE`, and otherwise.
const RATE_INTERVALS: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(600)];
/// The bytes a second from which a log matters to the forecast of a full disk.
const FAST_RATE: u64 = 64 << 10;

impl<D: Disk> StreamRelay<D> {
    /// When [`Self::handle_tick`] is next due. Any call that changes the stream may bring it forward.
    pub fn deadline(&self) -> Time {
        self.deadline
    }

    /// Takes the relay's status. Call this before any other method if the status has changed. The parts of it that
    /// have not are ignored, since the stream may know better.
    pub fn handle_status(&mut self, status: &RelayStatus) {
        let earlier = std::mem::replace(&mut self.status, status.clone());
        if let Some((_, issued_at, head)) = status.lease.as_ref().filter(|_| status.lease != earlier.lease) {
            (self.issued_at, self.head) = (*issued_at, head.clone());
            self.access.renew(*issued_at);
        }
        if status.clock_read_at != earlier.clock_read_at {
            self.clock_read_at = status.clock_read_at;
        }
        if status.disk != earlier.disk {
            self.note_space(status.disk_space());
        }
    }

    /// Frees memory, and lets upkeep fall due. Then call [`Self::poll_write`] and [`Self::poll_check`].
    pub fn handle_tick(&mut self, now: Time) {
        let passed = self.evictable_to(self.slowest_cursor());
        self.store.tail.evict_while(|record, _| record.offset < passed && now.distance(record.stored_at) >= LINGER);
        self.buckets.retain(|_, bucket| !bucket.wait(now - LINGER).is_zero());
        self.store.is_checkpoint_due |= self.writing.appended_at.take_if(|at| now.distance(*at) >= IDLE_TIME).is_some();
        self.close_if_moved(now);
        if self.is_withdrawn && self.store.is_empty() {
            self.store.set_logged(false);
        }
        let retention = self.retention_at(now);
        (self.ticked_at, self.deadline) = (now, now + TICK);
        if now.distance(self.writing.upkeep_at) >= UPKEEP_INTERVAL {
            let horizon = now - retention.time - RUN_MEMORY;
            self.store.runs.forget_before(horizon);
            self.store.copied_runs.forget_before(horizon);
            self.store.tables.expire(now);
            self.writing.upkeep_at = now;
            self.writing.is_upkeep_due |= self.writing.has_failed || self.next_cut(&retention, now) <= now;
            self.deadline = self.deadline.max(self.next_work(now));
        }
    }

    /// Asks for a tick, after a change that may call for upkeep or alter the report.
    pub(super) fn tick_soon(&mut self) {
        self.deadline = self.deadline.min(self.ticked_at + TICK);
    }

    /// When there will next be something to do, if nothing happens meanwhile.
    fn next_work(&self, now: Time) -> Time {
        // A repair and a move change the report without a write.
        if self.writing.has_failed
            || self.is_erasing()
            || !self.copying.sources.is_empty()
            || self.copying.moving_since.is_some()
        {
            return now;
        }
        let (store, retention) = (&self.store, self.soonest_retention());
        let oldest_run = store.tables().into_iter().flat_map(|table| table.all()).map(|run| run.last_stored_at).min();
        // Records from before the clock was set back lie ahead of it, and leave memory as if they were old.
        let lingers_until = store.tail.records().next().map(|first| first.stored_at.min(now) + LINGER);
        let rate = self.bytes_per_second(now);
        let times = [
            Some(self.next_cut(&retention, now)),
            self.clock_jump.map(|(_, until)| until),
            oldest_run.map(|at| at + retention.time + RUN_MEMORY),
            lingers_until,
            store.tables.next_expiry(now),
            self.writing.appended_at.map(|at| at.min(now) + IDLE_TIME),
            store.readable_log().map(|_| self.scrub.next_check(now)),
            (rate > 0).then(|| next_multiple(now, RATE_INTERVALS[usize::from(rate < FAST_RATE)])),
        ];
        times.into_iter().flatten().min().unwrap_or(Time::MAX)
    }
}

/// The next time that is a whole number of periods. Streams that wake together share one report.
fn next_multiple(now: Time, period: Duration) -> Time {
    now + period - Duration::from_nanos(now.unix_nanos().rem_euclid(period.as_nanos() as i64) as u64)
}
