//! Where a relay keeps one stream: its log if it has one, the tail in memory, and the tables of runs.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use sealbus_crypto::batch::Batch;
use sealbus_model::{NodeId, RunId, Time};

use super::checkpoint::Checkpoint;
use super::runs::{RunSummary, RunTable};
use super::tables::Tables;
use super::tail::Tail;
use crate::log::{COPIES_START, Disk, Layout, Log, Record, Segment, remove_files};
use crate::wire::data::{Bookmark, LogId};
use crate::wire::snapshot::Retention;

/// The storage of one stream at a relay. Only [`Self::open`] uses the disk.
#[derive(Debug)]
pub(super) struct StreamStore<D> {
    pub(super) disk: D,
    /// The name of the log's first revision.
    pub(super) id: LogId,
    /// Whether records are to be kept on disk. Not if the stream has no retention, or only passes through this relay.
    pub(super) is_logged: bool,
    /// The log, as far as it is written. `None` until it has been made, and once it has been removed.
    pub(super) log: Option<Log<D>>,
    pub(super) layout: Layout,
    pub(super) tail: Tail,
    /// The records that are not in `log` yet. They are in the tail too.
    pub(super) unwritten: Vec<Arc<Record>>,
    /// The runs, as their publishers sent them.
    pub(super) runs: RunTable,
    /// The runs, as other relays sent them. They are apart, so that a relay which lies cannot make this one take a
    /// publisher's batch for a repeat.
    pub(super) copied_runs: RunTable,
    /// The offset at which the next record goes.
    pub(super) end: u64,
    /// All before this offset may be acknowledged.
    pub(super) secured: u64,
    /// The retention that was last assigned. `None` for an old log that has had no assignment since.
    pub(super) retention: Option<Retention>,
    /// The move for which the log takes no more, if it is closed.
    pub(super) closed_for: Option<Time>,
    /// Whether the checkpoint lacks something that the log cannot show.
    pub(super) is_checkpoint_due: bool,
    /// The bytes that have been found damaged since it was opened.
    pub(super) damaged_bytes: u64,
    /// How many segments have expired since it was opened.
    pub(super) expirations: u64,
    /// The disk has nothing of the erasures up to this policy version.
    pub(super) erased_through: u64,
    pub(super) tables: Tables,
}

impl<D: Disk> StreamStore<D> {
    /// Recovers whatever the disk holds. `fresh_id` names the log if it has no name yet, or its offsets are in doubt.
    pub(super) fn open(disk: D, fresh_id: LogId) -> io::Result<Self> {
        let checkpoint = Checkpoint::read(&disk)?;
        let mut log = Log::find(disk.clone(), checkpoint.as_ref().map_or(&[], |known| &known.segments))?;
        let (layout, unwritten, runs, copied_runs, retention, closed_for) = Default::default();
        let mut store = Self {
            disk,
            id: fresh_id,
            is_logged: false,
            log: None,
            layout,
            tail: Tail::new(Time::MIN),
            unwritten,
            runs,
            copied_runs,
            end: 0,
            secured: 0,
            retention,
            closed_for,
            is_checkpoint_due: false,
            damaged_bytes: 0,
            expirations: 0,
            erased_through: 0,
            tables: Tables::default(),
        };
        if log.segments().next().is_none() {
            return Ok(store);
        }
        let known_to = match checkpoint {
            Some(checkpoint) => store.take_checkpoint(checkpoint, &mut log)?,
            // Where the copies belong is lost. Most are older than all that was received.
            None => {
                let copies = log.segments().filter(|segment| segment.base >= COPIES_START);
                copies.for_each(|one| store.layout.insert(store.layout.next_position_of(0), one.base..one.end));
                0
            }
        };
        store.damaged_bytes += log.recover(known_to, |record| store.table_of(record).note(record))?;
        store.id = if log.end() < known_to { fresh_id } else { store.id };
        store.is_checkpoint_due = store.id == fresh_id || store.damaged_bytes > 0 || store.layout.has_unpublished();
        let received = log.segments().filter(|segment| segment.base < COPIES_START);
        store.tail = Tail::new(received.map(|segment| segment.last_sealed_at).max().unwrap_or(Time::MIN));
        store.end = log.end().max(known_to);
        (store.secured, store.is_logged, store.log) = (store.end, true, Some(log));
        Ok(store)
    }

    /// Takes over a checkpoint, counts what it lists and the disk lacks, and returns its offset.
    fn take_checkpoint(&mut self, checkpoint: Checkpoint, log: &mut Log<D>) -> io::Result<u64> {
        let Checkpoint { id, offset, segments, runs, copied_runs, layout, retention, closed_for, erased_through } =
            checkpoint;
        let is_unfinished_copy =
            |found: &Segment| found.base >= COPIES_START && segments.iter().all(|known| known.base != found.base);
        log.take_if(is_unfinished_copy).iter().try_for_each(|segment| remove_files(&self.disk, segment))?;
        for known in &segments {
            let found = log.segments_after(known.base).find(|found| found.base == known.base);
            let end = found.map_or(if retention.is_some() { known.base } else { known.end }, |found| found.end);
            self.damaged_bytes = self.damaged_bytes.saturating_add(known.end.saturating_sub(end));
        }
        (self.id, self.runs, self.copied_runs, self.layout) = (id, runs, copied_runs, layout);
        (self.retention, self.closed_for, self.erased_through) = (retention, closed_for, erased_through);
        Ok(offset)
    }

    pub(super) fn checkpoint(&self) -> Checkpoint {
        Checkpoint {
            id: self.id,
            offset: self.end,
            segments: Vec::new(),
            runs: self.runs.clone(),
            copied_runs: self.copied_runs.clone(),
            layout: self.layout.clone(),
            retention: self.retention,
            closed_for: self.closed_for,
            erased_through: self.erased_through,
        }
    }

    /// Starts or drops the log. The next write makes or removes its files.
    pub(super) fn set_logged(&mut self, is_logged: bool) {
        if std::mem::replace(&mut self.is_logged, is_logged) && !is_logged {
            (self.secured, self.unwritten, self.closed_for) = (self.end, Vec::new(), None);
        }
    }

    /// Adds a record, which readers get at once. It is secured by a later write. Returns whether it is a heartbeat whose
    /// run's table is lacking.
    pub(super) fn append(&mut self, batch: Batch, stored_at: Time, is_copy: bool) -> bool {
        let lacks_table = self.tables.note(&batch, stored_at);
        let record = Arc::new(Record { offset: self.end, stored_at, durable_to: self.secured, is_copy, batch });
        self.end = record.end();
        match self.is_logged {
            true => self.unwritten.push(record.clone()),
            false => self.secured = self.end,
        }
        self.table_of(&record).note(&record);
        self.tail.push(record);
        lacks_table
    }

    fn table_of(&mut self, record: &Record) -> &mut RunTable {
        if record.is_copy { &mut self.copied_runs } else { &mut self.runs }
    }

    pub(super) fn tables(&self) -> [&RunTable; 2] {
        [&self.runs, &self.copied_runs]
    }

    /// What is known of one run: as it was received, and as it was copied.
    pub(super) fn summaries(&self, publisher: NodeId, run: RunId) -> impl Iterator<Item = &RunSummary> {
        self.tables().into_iter().filter_map(move |table| table.get(publisher, run))
    }

    /// The log, if readers are to be served from it.
    pub(super) fn readable_log(&self) -> Option<&Log<D>> {
        self.log.as_ref().filter(|_| self.is_logged)
    }

    /// The first of these offsets that is in memory or in a segment. `None` if none is.
    pub(super) fn first_kept(&self, offsets: Range<u64>) -> Option<u64> {
        let in_memory = self.tail.start().filter(|_| offsets.start < self.end);
        let on_disk = self.readable_log().and_then(|log| log.reader(offsets.clone())).map(|reader| reader.segment.base);
        in_memory.into_iter().chain(on_disk).map(|first| first.max(offsets.start)).min().filter(|at| *at < offsets.end)
    }

    /// Whether it has no record on disk, and none that waits to be written.
    pub(super) fn is_empty(&self) -> bool {
        self.unwritten.is_empty() && self.log.as_ref().is_none_or(|log| log.bytes() == 0)
    }

    pub(super) fn keeps(&self, offset: u64) -> bool {
        self.first_kept(offset..offset.saturating_add(1)).is_some()
    }

    /// The bookmark of a position. Each revision of the log has a name of its own.
    pub(super) fn bookmark(&self, position: u64) -> Bookmark {
        let log = (u128::from_be_bytes(self.id.0) ^ u128::from(self.layout.revision())).to_be_bytes();
        Bookmark { log: sealbus_model::FixedBytes(log), offset: position }
    }

    /// The revision of a bookmark, and its position in the present one. `None` if it is not of this log.
    pub(super) fn resolve(&self, bookmark: Bookmark) -> Option<(u64, u64)> {
        let revision = u64::try_from(u128::from_be_bytes(self.id.0) ^ u128::from_be_bytes(bookmark.log.0)).ok()?;
        let position = self.layout.translate(revision, bookmark.offset)?;
        (position <= self.layout.position_of(self.end)).then_some((revision, position))
    }

    /// A position before which nothing was sealed at or after `since`. Zero if expired records may have been.
    pub(super) fn seek(&self, since: Time) -> u64 {
        let segments = || self.readable_log().into_iter().flat_map(Log::segments);
        let late = || segments().filter(|segment| segment.last_sealed_at >= since).map(|segment| segment.base);
        let on_disk = || match late().find(|base| *base < COPIES_START) {
            Some(base) => (base > self.readable_log()?.start()).then_some(base),
            None => self.readable_log()?.open_segment().map(|open| open.base),
        };
        let received = self.tail.seek(since, self.end).or_else(on_disk).map_or(0, |at| self.layout.position_of(at));
        let copied = late().find(|base| *base >= COPIES_START).and_then(|base| {
            self.layout.extents().find(|(_, extent)| extent.offsets.end > base).map(|(position, _)| position)
        });
        copied.map_or(received, |copied| copied.min(received))
    }
}
