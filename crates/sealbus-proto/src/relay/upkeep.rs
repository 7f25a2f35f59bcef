//! Deciding what a stream's disk is to do: writing, retention, checking for damage, and keeping a reserve free.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::time::Duration;

use sealbus_crypto::batch::Batch;
use sealbus_model::{NodeId, Time};

use super::StreamRelay;
use super::scrub::{CheckJob, Checked};
use super::write::{WriteError, WriteJob, Written};
use crate::log::{COPIES_START, Disk, Log, MAX_SEGMENT_BYTES, SEGMENTS_PER_RETENTION, Segment};
use crate::wire::management::{DiskSpace, LogReport};
use crate::wire::snapshot::Retention;

/// The time over which a log's rate is taken: about the first, and never less than the second.
const RATE_WINDOW: [Duration; 2] = [Duration::from_secs(3600), Duration::from_secs(60)];
/// The part of a segment's size by which one publisher, and all together, may overfill it.
const OVERFILL_DIVISORS: [u64; 2] = [128, 16];

impl<D: Disk> StreamRelay<D> {
    /// Returns the next job for the disk, if there is work and no job is under way.
    pub fn poll_write(&mut self, now: Time) -> Option<WriteJob<D>> {
        self.writing.job_end.is_none().then_some(())?;
        let erase = self.poll_erase();
        let (store, writing) = (&self.store, &self.writing);
        let has_work = match store.is_logged {
            true => {
                let is_erasing = erase.is_some() || self.must_roll_to_erase();
                let is_changed = !store.unwritten.is_empty() || store.is_checkpoint_due || self.staged.is_some();
                store.log.is_none() || is_changed || is_erasing
            }
            false => store.log.is_some(),
        };
        let is_due = (has_work && !writing.has_failed) || (writing.is_upkeep_due && (has_work || store.log.is_some()));
        is_due.then_some(())?;
        self.commit_staged();
        let retention = self.retention_at(now);
        let (is_upkeep, rolls) = (
            std::mem::take(&mut self.writing.is_upkeep_due),
            self.wants_roll(&retention, now) || self.must_roll_to_erase(),
        );
        let store = &mut self.store;
        let expiring = store.log.as_mut().filter(|_| is_upkeep && store.is_logged);
        let expired = expiring.map_or_else(Vec::new, |log| log.expire(&retention, now));
        for segment in &expired {
            self.writing.evicted_bytes +=
                if now.since(segment.last_stored_at) < retention.time { segment.bytes() } else { 0 };
            store.tail.evict_while(|record, _| record.offset < segment.end && segment.end < COPIES_START);
            store.expirations += 1;
        }
        if let Some(log) = store.log.as_ref().filter(|_| !expired.is_empty()) {
            let is_written = |offsets: &Range<u64>| offsets.end <= log.end() || offsets.start >= COPIES_START;
            store.layout.tidy(|offsets| is_written(offsets) && log.reader(offsets.clone()).is_none());
        }
        let starts_segment = rolls || store.log.as_ref().is_none_or(Log::is_torn);
        let is_saved = std::mem::take(&mut store.is_checkpoint_due) || starts_segment || !expired.is_empty();
        let mut checkpoint = is_saved.then(|| store.checkpoint());
        checkpoint.iter_mut().filter(|_| !self.is_repairing).for_each(|checkpoint| checkpoint.layout.publish());
        (self.writing.job_end, self.writing.is_rolling) = (Some(store.end), rolls);
        self.writing.appended_at = (!store.unwritten.is_empty()).then_some(now).or(self.writing.appended_at);
        Some(WriteJob {
            disk: store.disk.clone(),
            log: store.log.clone(),
            removes_log: !store.is_logged,
            records: store.unwritten.clone(),
            end: store.end,
            rolls,
            checkpoint,
            erase: erase.filter(|job| !expired.contains(&job.reader.segment)),
            expired,
            appended: None,
        })
    }

    /// Takes the result of a job. After [`WriteError::Sync`] there is no further job, and nothing more is acknowledged.
    pub fn handle_written(&mut self, written: Written<D>) -> Result<(), WriteError> {
        let Written { log, secured, checkpoint, has_checkpoint_failed, space, erased, error } = written;
        if let Some(fatal @ WriteError::Sync(_)) = error {
            self.writing.is_refusing = true;
            return Err(fatal);
        }
        let (store, writing) = (&mut self.store, &mut self.writing);
        (writing.job_end, writing.is_rolling, writing.has_failed) = (None, false, error.is_some());
        writing.is_refusing = store.is_logged && secured.is_none() && error.is_some();
        writing.is_upkeep_due |= checkpoint.is_some() && error.is_none();
        store.log = log;
        store.secured = store.secured.max(secured.unwrap_or(0));
        store.unwritten.retain(|record| record.end() > store.secured);
        store.is_checkpoint_due |= has_checkpoint_failed;
        if let Some(checkpoint) = checkpoint {
            (checkpoint.layout.revision() > store.layout.revision()).then(|| store.layout.publish());
            writing.saved_closed_for = checkpoint.closed_for;
        }
        erased.inspect(|(job, events)| self.handle_erased(job, *events));
        self.note_space(space);
        self.tick_soon();
        error.map_or(Ok(()), Err)
    }

    /// Takes a measurement of the disk, or keeps the last if there is none.
    pub(super) fn note_space(&mut self, space: Option<DiskSpace>) {
        self.writing.space = space.or(self.writing.space).filter(|_| self.store.is_logged);
        self.writing.usage =
            if self.writing.space.is_some_and(DiskSpace::is_low) { self.usage() } else { BTreeMap::new() };
    }

    /// Returns a job that checks one segment for damage, if one is due and none is under way.
    pub fn poll_check(&mut self, now: Time) -> Option<CheckJob<D>> {
        self.scrub.poll(self.store.readable_log()?, now)
    }

    pub fn handle_checked(&mut self, checked: Checked) -> io::Result<()> {
        let is_kept = self.store.keeps(checked.base);
        self.tick_soon();
        self.scrub.finish(checked).map(|damaged| self.store.damaged_bytes += if is_kept { damaged } else { 0 })
    }

    /// Notes that a reader could not read part of a segment.
    pub(super) fn suspect(&mut self, segment: u64, now: Time) {
        self.scrub.suspect(segment, now);
        self.tick_soon();
    }

    /// When a segment is next to be finished or removed, if nothing is appended.
    pub(super) fn next_cut(&self, retention: &Retention, now: Time) -> Time {
        let Some(log) = self.store.readable_log() else { return Time::MAX };
        let rolls_at = log.open_segment().map_or(Time::MAX, |open| old_at(open, retention));
        if self.wants_roll(retention, now) { now } else { rolls_at.min(log.next_expiry(retention)) }
    }

    /// Whether the next job should finish the open segment.
    pub(super) fn wants_roll(&self, retention: &Retention, now: Time) -> bool {
        let Some(open) = self.store.readable_log().and_then(Log::open_segment) else { return false };
        let (base, size_limit) = (self.filling_since(open), segment_bytes(retention));
        let is_old = now >= old_at(open, retention);
        self.store.end - base >= size_limit.max(1) || (base == open.base && (is_old || self.scrub.suspects(open.base)))
    }

    /// Whether a batch may still join a segment that is due to be finished. That is so for a publisher with little
    /// waiting, which would otherwise wait for the write of whoever filled the segment.
    pub(super) fn fits_past_segment(&self, batch: &Batch, retention: &Retention) -> bool {
        let Some(open) = self.store.readable_log().and_then(Log::open_segment) else { return true };
        let size_limit = segment_bytes(retention);
        let [each, in_all] = OVERFILL_DIVISORS.map(|divisor| size_limit / divisor);
        let waiting = self.store.unwritten.iter().map(|record| &record.batch).chain([batch]);
        let own = waiting.filter(|one| one.header().signer == batch.header().signer).map(|one| one.encoded().len());
        self.store.end - self.filling_since(open) < size_limit + in_all && own.sum::<usize>() as u64 <= each
    }

    /// The offset at which the segment that new records will go to begins.
    fn filling_since(&self, open: Segment) -> u64 {
        self.writing.job_end.filter(|_| self.writing.is_rolling).unwrap_or(open.base)
    }

    /// Whether the disk is too full for this publisher's events. Between twice the reserve and the reserve, publishers
    /// are refused in the order of how much of the disk they have taken.
    pub(super) fn lacks_space_for(&self, publisher: NodeId) -> bool {
        let Some(space) = self.writing.space.filter(|_| self.store.is_logged) else { return false };
        let spare = space.free.saturating_sub(self.store.end - self.store.secured).saturating_sub(space.reserve());
        let largest = self.largest_publisher_bytes().max(self.status.largest_publisher_bytes);
        let own = self.writing.usage.get(&publisher).copied().unwrap_or(0);
        let is_large =
            own > 0 && u128::from(own) * u128::from(space.reserve()) >= u128::from(largest) * u128::from(spare);
        spare == 0 || is_large
    }

    /// How much the stream's largest publisher has stored. It is zero unless the disk is low.
    pub(super) fn largest_publisher_bytes(&self) -> u64 {
        self.writing.usage.values().copied().max().unwrap_or(0)
    }

    fn usage(&self) -> BTreeMap<NodeId, u64> {
        let mut usage = BTreeMap::new();
        for (publisher, run) in self.store.runs.by_publisher().filter(|(_, run)| self.store.keeps(run.last_offset)) {
            *usage.entry(publisher).or_default() += run.stored_bytes;
        }
        usage
    }

    /// The rate at which the log has lately grown.
    pub(super) fn bytes_per_second(&self, now: Time) -> u64 {
        let is_recent = |one: &Segment| {
            one.bytes() > 0 && one.base < COPIES_START && now.since(one.last_stored_at) < RATE_WINDOW[0]
        };
        let recent = || self.store.log.iter().flat_map(Log::segments).filter(is_recent);
        let elapsed = recent().map(|segment| now.since(segment.first_stored_at)).fold(RATE_WINDOW[1], Duration::max);
        recent().map(|segment| segment.bytes()).sum::<u64>() / elapsed.as_secs()
    }

    /// The state of the log. `None` if there is to be none.
    pub fn report(&self, now: Time) -> Option<LogReport> {
        self.store.is_logged.then_some(())?;
        let segments = || self.store.log.iter().flat_map(Log::segments).filter(|segment| segment.bytes() > 0);
        let (bytes_per_second, retention) = (self.bytes_per_second(now), self.retention());
        let is_moved = self.store.closed_for.is_some() && self.store.closed_for == self.writing.saved_closed_for;
        Some(LogReport {
            stream: self.stream,
            bytes: segments().map(|segment| segment.bytes()).sum(),
            oldest: segments().map(|segment| segment.first_stored_at).min().filter(|time| *time < Time::MAX),
            bytes_per_second,
            final_bytes: bytes_per_second.saturating_mul(retention.time.as_secs()).min(retention.bytes),
            evicted_bytes: self.writing.evicted_bytes,
            damaged_bytes: self.store.damaged_bytes,
            is_failing: self.writing.is_refusing,
            sources: self.copying.sources.iter().map(|source| (source.id, self.progress_of(source.id))).collect(),
            erased: self.erased(),
            moved_to: if is_moved && self.is_copied_by_all() {
                self.copying.copiers.clone()
            } else {
                Default::default()
            },
        })
    }
}

/// When an open segment is finished for its age. An empty one never is.
fn old_at(open: Segment, retention: &Retention) -> Time {
    if open.bytes() > 0 { open.first_stored_at + retention.time / SEGMENTS_PER_RETENTION } else { Time::MAX }
}

/// The size at which a segment is finished.
fn segment_bytes(retention: &Retention) -> u64 {
    (retention.bytes / u64::from(SEGMENTS_PER_RETENTION)).min(MAX_SEGMENT_BYTES)
}
