//! The job that changes a log's files. A stream has one at a time, and whatever arrives meanwhile shares the next.

use std::io;
use std::sync::Arc;

use super::checkpoint::Checkpoint;
use super::erasing::EraseJob;
use crate::log::{Disk, Log, Record, Segment, remove_files};
use crate::wire::management::DiskSpace;

/// Work for the disk. It borrows nothing, so publishers and readers go on while it runs.
#[derive(Debug)]
pub struct WriteJob<D> {
    pub(super) disk: D,
    /// `None` if the log has yet to be made.
    pub(super) log: Option<Log<D>>,
    /// Whether to remove the whole log, and do nothing else.
    pub(super) removes_log: bool,
    /// The records to append, which end at the offset `end`.
    pub(super) records: Vec<Arc<Record>>,
    pub(super) end: u64,
    /// Whether to begin a new segment after the records.
    pub(super) rolls: bool,
    /// The checkpoint to write, which still lacks its list of segments.
    pub(super) checkpoint: Option<Checkpoint>,
    pub(super) expired: Vec<Segment>,
    pub(super) erase: Option<EraseJob<D>>,
    /// The outcome of `append`, once that has run.
    pub(super) appended: Option<Result<(), WriteError>>,
}

/// What a [`WriteJob`] has done.
#[derive(Debug)]
pub struct Written<D> {
    pub(super) log: Option<Log<D>>,
    /// The offset before which all is now durable. `None` if the records could not be written.
    pub(super) secured: Option<u64>,
    /// The checkpoint, if one was written.
    pub(super) checkpoint: Option<Checkpoint>,
    pub(super) has_checkpoint_failed: bool,
    pub(super) space: Option<DiskSpace>,
    /// The segment that was erased from, and how many events that took.
    pub(super) erased: Option<(EraseJob<D>, u64)>,
    pub(super) error: Option<WriteError>,
}

/// The reason why a [`WriteJob`] did not do all of its work.
#[derive(Debug, thiserror::Error)]
pub enum WriteError {
    /// The work is tried again in a moment.
    #[error(transparent)]
    Write(#[from] io::Error),
    /// The kernel may have dropped the pages, and a second fsync would report a false success. The relay must stop.
    #[error(transparent)]
    Sync(io::Error),
}

impl<D: Disk> WriteJob<D> {
    /// Does the first part of the job: it writes the records, and does not make them durable.
    pub fn append(&mut self) {
        if self.appended.is_none() && !self.removes_log {
            self.appended = Some(self.try_append());
        }
    }

    /// Does the job, or the rest of it. Pass the result to [`super::StreamRelay::handle_written`].
    pub fn run(mut self) -> Written<D> {
        if self.removes_log {
            let error = self.disk.remove_all().err().map(WriteError::Write);
            let log = self.log.filter(|_| error.is_some());
            let (secured, checkpoint, space, erased) = Default::default();
            return Written { log, secured, checkpoint, has_checkpoint_failed: false, space, erased, error };
        }
        self.append();
        let synced = self.appended.take().unwrap_or(Ok(())).and_then(|()| self.sync());
        let (secured, had_checkpoint) = (synced.is_ok().then_some(self.end), self.checkpoint.is_some());
        let mut checkpoint = None;
        let saved = synced.and_then(|()| Ok(self.save().map(|saved| checkpoint = saved)?));
        // Expiry goes ahead after a failure, since it frees space on a full disk.
        let removed = self.expired.iter().try_for_each(|segment| remove_files(&self.disk, segment));
        let mut erased = None;
        let erase = |job: EraseJob<D>| job.reader.erase(&job.paths).map(|events| erased = Some((job, events)));
        let removed = removed.and(self.erase.map_or(Ok(()), erase));
        Written {
            secured,
            erased,
            has_checkpoint_failed: had_checkpoint && checkpoint.is_none(),
            checkpoint,
            space: self.disk.space().ok(),
            error: saved.and(removed.map_err(WriteError::Write)).err(),
            log: self.log,
        }
    }

    fn try_append(&mut self) -> Result<(), WriteError> {
        let start = self.records.first().map_or(self.end, |first| first.offset);
        let log = match &mut self.log {
            Some(log) => log,
            // Files that a failed removal left behind would be taken for part of the new log.
            none => none.insert(self.disk.remove_all().and_then(|()| Log::find(self.disk.clone(), &[]))?),
        };
        if log.is_torn() || log.open_segment().is_none_or(|open| open.end != start) {
            log.sync().map_err(WriteError::Sync)?;
            log.roll(start)?;
        }
        Ok(if self.records.is_empty() { Ok(()) } else { log.append(&self.records) }?)
    }

    fn sync(&self) -> Result<(), WriteError> {
        self.log.iter().filter(|_| !self.records.is_empty()).try_for_each(Log::sync).map_err(WriteError::Sync)
    }

    /// Begins the next segment and writes the checkpoint, as far as those are due.
    fn save(&mut self) -> io::Result<Option<Checkpoint>> {
        let (Some(log), Some(mut checkpoint)) = (&mut self.log, self.checkpoint.take()) else { return Ok(None) };
        if self.rolls {
            log.roll(self.end)?;
        }
        checkpoint.segments = log.segments().collect();
        checkpoint.write(&self.disk).map(|()| Some(checkpoint))
    }
}
