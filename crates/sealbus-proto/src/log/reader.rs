//! Reading one segment, and checking it against its index.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use sealbus_model::TagPath;

use super::disk::Disk;
use super::index::{Index, union};
use super::record::{HEADER_BYTES, MAX_RECORD_BYTES, Record};
use super::segment::{SEGMENT_MAGIC, Segment};
use super::tags::{self, RecordPart, Tags, Wanted};
use crate::wire::stored::Stored;

/// How much is read at a time, unless one record is larger.
pub(crate) const READ_BYTES: usize = 512 << 10;
/// How much is given up when the disk cannot read a place.
const BAD_BLOCK_BYTES: u64 = 4 << 10;

/// The widest gap between two wanted parts of a record that is read with them.
const MAX_PART_GAP: u64 = 256;

/// A reader of one segment, as far as it was written when the reader was made. It borrows nothing, so it can run on
/// another thread while the log is appended to.
#[derive(Debug, Clone)]
pub(crate) struct SegmentReader<D> {
    pub(super) disk: D,
    pub(crate) segment: Segment,
    /// The index of the segment that is being appended to, which has no file yet.
    pub(super) open_index: Option<Arc<Mutex<Index>>>,
}

/// The outcome of one read.
pub(crate) struct Fetched {
    pub(crate) records: Vec<Record>,
    /// The offset from which to read next, which is always further on.
    pub(crate) next: u64,
    /// Whether it stepped over something that is not a record.
    pub(crate) has_skipped: bool,
}

impl<D: Disk> SegmentReader<D> {
    /// Reads some of the records in `range`, which must lie in the segment and not be empty. After damage it goes on
    /// from the next whole record.
    pub(crate) fn read(&self, range: Range<u64>) -> io::Result<Fetched> {
        let mut input = self.bytes(range.start, (range.end - range.start).min(READ_BYTES as u64))?;
        if let Some(size) = Record::claimed_size(&input).filter(|size| *size > input.len()) {
            input = self.bytes(range.start, size as u64)?;
        }
        let (mut records, mut next) = (Vec::new(), range.start);
        while let Some(record) = Record::parse(&input, (next - range.start) as usize, next) {
            next = record.end();
            records.push(record);
        }
        match records.is_empty() {
            true => Ok(Fetched { records, next: self.next_record_after(range.start)?, has_skipped: true }),
            false => Ok(Fetched { records, next, has_skipped: false }),
        }
    }

    /// Every readable record in `range`, several at a time.
    pub(crate) fn scan(self, range: Range<u64>) -> impl Iterator<Item = io::Result<Vec<Record>>> {
        let mut rest = range.start.max(self.segment.base)..range.end.min(self.segment.end);
        std::iter::from_fn(move || {
            let fetched = (!rest.is_empty()).then(|| self.read(rest.clone()))?;
            rest.start = fetched.as_ref().map_or(u64::MAX, |fetched| fetched.next);
            Some(fetched.map(|fetched| fetched.records))
        })
    }

    /// The records that a reader of these lanes needs, in order. `None` if the segment has no tags that can be used.
    pub(crate) fn select_lanes(&self, lanes: &[(TagPath, TagPath)]) -> Option<Vec<Wanted>> {
        let base = self.segment.base;
        match &self.open_index {
            Some(_) => self.with_index(|index| Tags::<D>::Open(index.tags.as_ref()?).select(lanes, base))?,
            None => Tags::stored(&self.disk, &self.segment)?.select(lanes, base),
        }
    }

    /// Reads only the wanted part of a record. `None` if it has to be read whole, as when some of it is damaged.
    pub(crate) fn read_part(&self, Wanted { offsets, part }: &Wanted) -> Option<Record> {
        let RecordPart { layout, slots, head_checksum } = part.as_ref().filter(|_| offsets.end <= self.segment.end)?;
        let in_record = |range: Range<usize>| (HEADER_BYTES + range.start) as u64..(HEADER_BYTES + range.end) as u64;
        let stamps = 8..HEADER_BYTES as u64;
        let ranges = Vec::from_iter([stamps].into_iter().chain(layout.ranges(slots).into_iter().map(in_record)));
        ranges.iter().all(|range| range.start < range.end && offsets.start + range.end <= offsets.end).then_some(())?;
        let joined = union(ranges.iter().map(|range| range.start..range.end + MAX_PART_GAP));
        let read =
            |range: &Range<u64>| self.bytes(offsets.start + range.start, range.end - MAX_PART_GAP - range.start).ok();
        let stretches = joined.iter().map(read).collect::<Option<Vec<_>>>()?;
        let cut = |range: &Range<u64>| {
            let at = joined.partition_point(|one| one.end <= range.start);
            let within = (range.start - joined[at].start) as usize..(range.end - joined[at].start) as usize;
            (within.end <= stretches[at].len()).then(|| stretches[at].slice(within))
        };
        let parts = ranges.iter().map(cut).collect::<Option<Vec<_>>>()?;
        let batch = layout.assemble(slots, &parts[1..])?;
        (tags::head_checksum(&parts[0], &parts[1]) == *head_checksum)
            .then(|| Record::with_stamps(offsets.start, &parts[0], batch))
    }

    /// Runs `work` on the segment's index. `None` if it has none that can be used.
    pub(crate) fn with_index<T>(&self, work: impl FnOnce(&Index) -> T) -> Option<T> {
        match &self.open_index {
            Some(index) => Some(work(&index.lock().unwrap_or_else(PoisonError::into_inner))),
            None => self.stored_index().map(|index| work(&index)),
        }
    }

    /// Like [`Self::with_index`], but it makes the index if there is none.
    pub(crate) fn with_rebuilt_index<T>(&self, work: impl Fn(&Index) -> T) -> io::Result<T> {
        self.with_index(&work).map_or_else(|| self.rebuild_index().map(|(index, _)| work(&index)), Ok)
    }

    /// Reads a whole finished segment, and brings its index up to date. Returns how many bytes are newly found damaged.
    pub(crate) fn check(&self) -> io::Result<u64> {
        let (stored, (index, intact_to)) = (self.stored_index(), self.rebuild_index()?);
        // Without an index, what follows the last record may be a write that was cut short.
        let expected = stored.as_ref().map_or(intact_to - self.segment.base, |stored| stored.record_bytes);
        if stored.is_none_or(|stored| stored.record_bytes != index.record_bytes) {
            self.disk.replace(&self.segment.index_file(), &index.to_stored())?;
        }
        let has_tags = || Tags::stored(&self.disk, &self.segment).and_then(|tags| tags.chunk_keys()).is_some();
        if let Some(entries) = index.tags.filter(|_| !has_tags()) {
            self.disk.replace(&self.segment.tags_file(), &tags::encode(entries, self.segment.end))?;
        }
        Ok(expected.saturating_sub(index.record_bytes))
    }

    /// The index of the records that can be read, and the end of the last of them.
    fn rebuild_index(&self) -> io::Result<(Index, u64)> {
        let (mut index, mut intact_to) = (Index::default(), self.segment.base);
        for records in self.clone().scan(0..u64::MAX) {
            let records = match records {
                Err(error) if error.kind() == io::ErrorKind::NotFound => break,
                records => records?,
            };
            records.iter().for_each(|record| index.note(record, self.segment.base));
            intact_to = records.last().map_or(intact_to, Record::end);
        }
        index.end = self.segment.end;
        Ok((index, intact_to))
    }

    fn stored_index(&self) -> Option<Index> {
        let stored = self.disk.read(&self.segment.index_file(), 0, usize::MAX).ok()?;
        Index::from_stored(&stored).ok().filter(|index| index.end == self.segment.end)
    }

    /// The offset of the first whole record after `offset`, or a later place from which to search on.
    fn next_record_after(&self, offset: u64) -> io::Result<u64> {
        let input = self.bytes(offset, (READ_BYTES + MAX_RECORD_BYTES) as u64)?;
        let found = (1..input.len().min(READ_BYTES)).find(|at| Record::parse(&input, *at, offset).is_some());
        let searched = found.map_or((input.len().min(READ_BYTES) as u64).max(BAD_BLOCK_BYTES), |at| at as u64);
        Ok((offset + searched).min(self.segment.end))
    }

    /// Up to `length` bytes of the segment. They end early where the file does, or the disk cannot read it.
    fn bytes(&self, offset: u64, length: u64) -> io::Result<Bytes> {
        let position = SEGMENT_MAGIC.len() as u64 + (offset - self.segment.base);
        self.disk.read(&self.segment.file(), position, length.min(self.segment.end - offset) as usize).map(Bytes::from)
    }
}
