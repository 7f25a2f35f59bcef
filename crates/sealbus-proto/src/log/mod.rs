//! One stream's log: checksummed records in append-only segment files, over any [`Disk`].
//!
//! An offset counts bytes of records since the log began. No record is ever truncated or overwritten: after a torn or
//! failed write the log goes on in a new segment, and readers step over the damage.
//!
//! A relay opens a log with [`Log::find`] and [`Log::resume`], and writes with [`Log::append`]. Reads and fsyncs are
//! jobs ([`Fetch`], [`SyncJob`]) that borrow nothing, so a driver can run them on another thread.

mod disk;
mod record;
mod segment;

use std::collections::VecDeque;
use std::io;

use sealbus_model::Time;
use segment::SEGMENT_MAGIC;

use crate::wire::snapshot::Retention;

pub use disk::Disk;
pub use record::{Fetch, Record};
pub use segment::Segment;

const MAX_SEGMENT_BYTES: u64 = 32 << 20;
/// How many segments the retained data is cut into, at least, since retention removes only whole segments.
const SEGMENTS_PER_RETENTION: u32 = 8;

/// An append-only log of one stream's batches.
#[derive(Debug, Clone)]
pub struct Log<D> {
    disk: D,
    /// The segments, oldest first. The last is being appended to.
    segments: VecDeque<Segment>,
    /// Whether the last segment ends in something that is not a whole record.
    is_torn: bool,
    /// Whether an fsync has failed. The kernel may then have dropped the pages, and a second would report a false
    /// success.
    has_failed_sync: bool,
}

impl<D: Disk> Log<D> {
    /// Finds the segments, and changes nothing. `known` supplies their times, which are otherwise learned by `note`.
    pub fn find(disk: D, known: &[Segment]) -> io::Result<Self> {
        let mut segments = Vec::new();
        for (name, length) in disk.list()? {
            let Some(base) = name.strip_suffix(".log").and_then(|hex| u64::from_str_radix(hex, 16).ok()) else {
                continue;
            };
            if disk.read(&name, 0, SEGMENT_MAGIC.len())? != SEGMENT_MAGIC {
                let problem = format!("{name} is not a log segment that this release of Sealbus can read");
                return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
            }
            let times = known.iter().find(|segment| segment.base == base).copied().unwrap_or(Segment::empty(base));
            segments
                .push(Segment { end: base.saturating_add(length.saturating_sub(SEGMENT_MAGIC.len() as u64)), ..times });
        }
        segments.sort_by_key(|segment| segment.base);
        for next in 1..segments.len() {
            segments[next - 1].end = segments[next - 1].end.min(segments[next].base);
        }
        Ok(Self { disk, segments: segments.into(), is_torn: false, has_failed_sync: false })
    }

    /// Makes the log ready for appending, and all in it durable. `intact_to` is where its last whole record ends.
    pub fn resume(&mut self, intact_to: u64) -> io::Result<()> {
        match self.segments.back() {
            Some(last) if last.end >= intact_to => {
                self.is_torn |= last.end > intact_to.max(last.base);
                self.disk.sync(&last.file())
            }
            _ => self.begin_segment(intact_to),
        }
    }

    /// The offset of the oldest record that is kept.
    pub fn start(&self) -> u64 {
        self.segments.front().map_or(0, |segment| segment.base)
    }

    /// The offset at which the next record goes.
    pub fn end(&self) -> u64 {
        self.segments.back().map_or(0, |segment| segment.end)
    }

    pub fn segments(&self) -> Vec<Segment> {
        self.segments.iter().copied().collect()
    }

    pub(crate) fn last_sealed_at(&self) -> Time {
        self.segments.iter().map(|segment| segment.last_sealed_at).max().unwrap_or(Time::MIN)
    }

    /// An offset before which nothing was sealed at or after `since`. Zero if expired records may have been.
    pub fn seek(&self, since: Time) -> u64 {
        let index = self.segments.iter().position(|segment| segment.last_sealed_at >= since);
        index.filter(|index| *index > 0).map_or(0, |index| self.segments[index].base)
    }

    /// Whether `roll` must or should come before the next `append`.
    pub(crate) fn wants_roll(&self, retention: &Retention, now: Time) -> bool {
        let size_limit = (retention.bytes / u64::from(SEGMENTS_PER_RETENTION)).min(MAX_SEGMENT_BYTES);
        self.is_torn
            || self.segments.back().is_some_and(|last| {
                let is_old = now.since(last.first_stored_at) >= retention.time / SEGMENTS_PER_RETENTION;
                last.end > last.base && (last.end - last.base >= size_limit || is_old)
            })
    }

    /// Makes all so far durable, and starts a new segment.
    pub(crate) fn roll(&mut self) -> io::Result<()> {
        self.sync_job().run().inspect_err(|_| self.has_failed_sync = true)?;
        self.begin_segment(self.end())
    }

    /// Writes a record, whose offset must be the log's end. It is durable only after a later sync.
    pub fn append(&mut self, record: &Record) -> io::Result<()> {
        let last = self.segments.back_mut().filter(|_| !self.is_torn).ok_or(io::ErrorKind::InvalidInput)?;
        // Whatever a failed write leaves in the file lies beyond the segment's end, and takes up no offsets.
        let written = self.disk.append(&last.file(), &[&record::header(record), record.batch.encoded()]);
        written.inspect_err(|_| self.is_torn = true)?;
        last.end = record.end();
        self.note(record);
        Ok(())
    }

    /// Ends the log at a hole that a power cut left, so that what followed it is sent again and stored in order.
    /// Damage to what a later record calls durable is not such a hole, and the records after it are kept.
    pub(crate) fn end_at_unsynced_hole(&mut self) -> io::Result<()> {
        let Some(last) = self.segments.back().copied() else { return Ok(()) };
        let (mut holes, mut expected) = (Vec::new(), last.base);
        for records in self.scan(last.base) {
            for record in records? {
                holes.extend((record.offset > expected).then_some(expected));
                holes.retain(|hole| *hole >= record.durable_to);
                expected = record.end();
            }
        }
        if let (Some(hole), Some(last)) = (holes.first(), self.segments.back_mut()) {
            (last.end, self.is_torn) = (*hole, true);
        }
        Ok(())
    }

    /// Updates the times of the record's segment.
    pub fn note(&mut self, record: &Record) {
        if let Some(segment) = self.segments.iter_mut().rfind(|segment| segment.base <= record.offset) {
            segment.first_stored_at = segment.first_stored_at.min(record.stored_at);
            segment.last_stored_at = segment.last_stored_at.max(record.stored_at);
            segment.last_sealed_at = segment.last_sealed_at.max(record.time());
        }
    }

    /// Removes the finished segments that retention no longer covers, and says whether there were any.
    pub fn expire(&mut self, retention: &Retention, now: Time) -> io::Result<bool> {
        let before = self.segments.len();
        while self.segments.len() > 1 {
            let oldest = self.segments[0];
            if now.since(oldest.last_stored_at) < retention.time && self.end() - oldest.base <= retention.bytes {
                break;
            }
            self.disk.remove(&oldest.file())?;
            self.segments.pop_front();
        }
        Ok(self.segments.len() < before)
    }

    pub(crate) fn remove_all(&mut self) -> io::Result<()> {
        self.segments.drain(..).try_for_each(|segment| self.disk.remove(&segment.file()))
    }

    /// A read of the records from `offset` on. It borrows nothing, so it can run while the log is appended to.
    pub fn fetch(&self, offset: u64) -> Option<Fetch<D>> {
        let segment = self.segments.iter().find(|segment| offset < segment.end && segment.base < segment.end)?;
        Some(Fetch { disk: self.disk.clone(), segment: *segment, offset: offset.max(segment.base) })
    }

    /// Every readable record from `offset` on, several at a time.
    pub fn scan(&self, mut offset: u64) -> impl Iterator<Item = io::Result<Vec<Record>>> {
        std::iter::from_fn(move || {
            let fetched = self.fetch(offset)?.run();
            offset = fetched.as_ref().map_or(u64::MAX, |(_, next)| *next);
            Some(fetched.map(|(records, _)| records))
        })
    }

    pub(crate) fn sync_job(&self) -> SyncJob<D> {
        let file = self.segments.back().filter(|_| !self.has_failed_sync).map(Segment::file);
        SyncJob { disk: self.disk.clone(), file, through: self.end() }
    }

    fn begin_segment(&mut self, base: u64) -> io::Result<()> {
        let segment = Segment::empty(base);
        self.disk.replace(&segment.file(), SEGMENT_MAGIC)?;
        self.segments.pop_back_if(|replaced| replaced.base == base);
        self.segments.push_back(segment);
        self.is_torn = false;
        Ok(())
    }
}

/// One grouped fsync. It borrows nothing, so appends go on while it runs.
#[derive(Debug)]
pub struct SyncJob<D> {
    disk: D,
    file: Option<String>,
    through: u64,
}

impl<D: Disk> SyncJob<D> {
    /// Returns the offset before which all is now durable.
    pub fn run(self) -> io::Result<u64> {
        match self.disk.sync(&self.file.ok_or_else(|| io::Error::other("an earlier fsync failed"))?) {
            // Only finished segments are removed, and finishing one syncs it.
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(self.through),
        }
    }
}
