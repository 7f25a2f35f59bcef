//! Writing one segment and its index.

use std::borrow::Borrow;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::disk::Disk;
use super::index::Index;
use super::reader::SegmentReader;
use super::record::Record;
use super::segment::{SEGMENT_MAGIC, Segment};
use super::tags;
use crate::wire::stored::Stored;

/// A segment that is being appended to. Clones share its index, and only one of them may write.
#[derive(Debug, Clone)]
pub(crate) struct SegmentWriter<D> {
    disk: D,
    pub(crate) segment: Segment,
    index: Arc<Mutex<Index>>,
}

impl<D: Disk> SegmentWriter<D> {
    /// Makes an empty segment, in place of any that begins at `base`.
    pub(crate) fn create(disk: D, base: u64) -> io::Result<Self> {
        let segment = Segment::empty(base);
        disk.replace(&segment.file(), SEGMENT_MAGIC)?;
        Ok(Self::resume(disk, segment))
    }

    /// Takes up a segment that exists. Pass each of its records to `note`.
    pub(super) fn resume(disk: D, segment: Segment) -> Self {
        Self { disk, segment, index: Arc::default() }
    }

    /// Writes records, which must follow on from the segment's end. They are durable only after a later sync. Whatever
    /// a failed write leaves in the file lies beyond the segment's end.
    pub(crate) fn append(&mut self, records: &[impl Borrow<Record>]) -> io::Result<()> {
        let records = || records.iter().map(Borrow::borrow);
        let headers: Vec<Vec<u8>> = records().map(Record::header).collect();
        let parts = headers.iter().zip(records()).flat_map(|(header, record)| {
            let [batch, hashes] = record.batch.stored();
            [&header[..], batch, hashes].into_iter().filter(|part| !part.is_empty())
        });
        self.disk.append(&self.segment.file(), &parts.collect::<Vec<_>>())?;
        records().for_each(|record| self.note(record));
        Ok(())
    }

    pub(super) fn note(&mut self, record: &Record) {
        self.segment.note(record.stored_at, record.time());
        self.segment.end = self.segment.end.max(record.end());
        self.index().note(record, self.segment.base);
    }

    pub(crate) fn sync(&self) -> io::Result<()> {
        self.disk.sync(&self.segment.file())
    }

    pub(crate) fn write_back(&self) {
        self.disk.write_back(&self.segment.file());
    }

    /// Writes the index of a segment that gets no more records.
    pub(crate) fn write_index(&self) -> io::Result<()> {
        let (stored, tags) = {
            let mut index = self.index();
            index.end = self.segment.end;
            (index.to_stored(), index.tags.clone())
        };
        tags.map_or(Ok(()), |all| self.disk.replace(&self.segment.tags_file(), &tags::encode(all, self.segment.end)))?;
        self.disk.replace(&self.segment.index_file(), &stored)
    }

    pub(crate) fn reader(&self) -> SegmentReader<D> {
        SegmentReader { disk: self.disk.clone(), segment: self.segment, open_index: Some(self.index.clone()) }
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.index.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
