//! One stream's log: checksummed records in append-only segment files, over any [`Disk`].
//!
//! An offset counts bytes of records since the log began. No record is ever truncated or overwritten: after a torn or
//! failed write the log goes on in a new segment, and readers step over the damage.
//!
//! A [`Log`] is only the list of the files, and is cheap to clone. So a relay hands a clone to whatever uses the disk,
//! and no lock is held meanwhile.

mod disk;
mod erase;
mod index;
mod layout;
mod reader;
mod record;
mod segment;
mod tags;
mod writer;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use sealbus_model::Time;
use segment::SEGMENT_MAGIC;

use crate::wire::snapshot::Retention;

pub use disk::Disk;
pub(crate) use erase::ErasedPaths;
pub(crate) use index::union;
pub(crate) use layout::Layout;
pub(crate) use reader::{READ_BYTES, SegmentReader};
pub use record::Record;
pub(crate) use segment::COPIES_START;
pub use segment::Segment;
pub(crate) use tags::Wanted;
pub(crate) use writer::SegmentWriter;

pub(crate) const MAX_SEGMENT_BYTES: u64 = 32 << 20;
/// How many segments the retained data is cut into, at least, since retention removes only whole segments.
pub(crate) const SEGMENTS_PER_RETENTION: u32 = 8;

/// The segments of one stream's log.
#[derive(Debug, Clone)]
pub struct Log<D> {
    disk: D,
    /// The segments that get no more records, by offset. So those of copies come last.
    finished: Arc<Vec<Segment>>,
    /// The segment that is being appended to. `None` until there is one.
    open: Option<SegmentWriter<D>>,
    /// Whether the open segment must get no more records, since it ends in something that is not a whole one.
    is_torn: bool,
}

impl<D: Disk> Log<D> {
    /// Finds the segments, and changes nothing. `known` supplies their times, which are otherwise learned by `recover`.
    pub fn find(disk: D, known: &[Segment]) -> io::Result<Self> {
        let mut segments = Vec::new();
        for (name, length) in disk.list()? {
            let Some(base) = base_of(&name) else { continue };
            let times = known.iter().find(|segment| segment.base == base).copied().unwrap_or(Segment::empty(base));
            segments.push(Segment { end: base + length.saturating_sub(SEGMENT_MAGIC.len() as u64), ..times });
        }
        segments.sort_by_key(|segment| segment.base);
        for next in 1..segments.len() {
            segments[next - 1].end = segments[next - 1].end.min(segments[next].base);
        }
        Ok(Self { disk, finished: segments.into(), open: None, is_torn: false })
    }

    /// Makes a log that was found ready for appending, and all in it durable. It passes `visit` each record that may
    /// be unknown: those from the offset `known_to` on. Returns how many bytes of them are damaged.
    pub(crate) fn recover(&mut self, known_to: u64, mut visit: impl FnMut(&Record)) -> io::Result<u64> {
        let last = self.finished.iter().rposition(|segment| segment.base < COPIES_START);
        let mut open =
            last.map(|last| SegmentWriter::resume(self.disk.clone(), Arc::make_mut(&mut self.finished).remove(last)));
        for at in 0..self.finished.len() {
            let segment = self.finished[at];
            if segment.last_stored_at == Time::MIN || (segment.base < COPIES_START && segment.end > known_to) {
                for records in self.reader_of(segment).scan(0..u64::MAX) {
                    for record in records? {
                        Arc::make_mut(&mut self.finished)[at].note(record.stored_at, record.time());
                        (record.offset >= known_to).then(|| visit(&record));
                    }
                }
            }
        }
        let (mut damaged, mut intact_to) = (0, 0);
        if let Some(open) = &mut open {
            let hole = unsynced_hole(open.reader(), known_to)?;
            open.segment.end = hole.unwrap_or(open.segment.end);
            intact_to = open.segment.base;
            for records in open.reader().scan(0..u64::MAX) {
                for record in records? {
                    (damaged, intact_to) = (damaged + (record.offset - intact_to), record.end());
                    open.note(&record);
                    (record.offset >= known_to).then(|| visit(&record));
                }
            }
            let has_magic = self.disk.read(&open.segment.file(), 0, SEGMENT_MAGIC.len())? == SEGMENT_MAGIC;
            self.is_torn = hole.is_some() || damaged > 0 || intact_to < open.segment.end || !has_magic;
            open.sync()?;
        }
        self.open = open;
        Ok(damaged + known_to.min(self.end()).saturating_sub(intact_to))
    }

    /// The offset of the oldest received record that is kept.
    pub(crate) fn start(&self) -> u64 {
        self.segments().next().filter(|segment| segment.base < COPIES_START).map_or(0, |segment| segment.base)
    }

    /// The offset after the last received record.
    pub(crate) fn end(&self) -> u64 {
        self.open.as_ref().map_or(0, |open| open.segment.end)
    }

    /// All the segments, by offset.
    pub(crate) fn segments(&self) -> impl Iterator<Item = Segment> {
        self.segments_after(0)
    }

    /// The segments that are open or end after `offset`, by offset.
    pub(crate) fn segments_after(&self, offset: u64) -> impl Iterator<Item = Segment> {
        let later = &self.finished[self.finished.partition_point(|segment| segment.end < offset)..];
        let (received, copied) = later.split_at(later.partition_point(|segment| segment.base < COPIES_START));
        let open = self.open_segment().filter(|_| offset < COPIES_START);
        received.iter().copied().chain(open).chain(copied.iter().copied())
    }

    pub(crate) fn open_segment(&self) -> Option<Segment> {
        self.open.as_ref().map(|open| open.segment)
    }

    pub(crate) fn is_torn(&self) -> bool {
        self.is_torn
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.segments().map(|segment| segment.bytes()).sum()
    }

    /// A reader of the first segment that has some of these offsets.
    pub(crate) fn reader(&self, offsets: Range<u64>) -> Option<SegmentReader<D>> {
        let first =
            self.segments_after(offsets.start).find(|segment| offsets.start < segment.end && segment.bytes() > 0);
        first.filter(|segment| segment.base < offsets.end && !offsets.is_empty()).map(|segment| self.reader_of(segment))
    }

    /// Every readable record, several at a time. Copies come first.
    pub fn scan(&self) -> impl Iterator<Item = io::Result<Vec<Record>>> {
        let received = self.segments().take_while(|segment| segment.base < COPIES_START);
        let all = self.segments().filter(|segment| segment.base >= COPIES_START).chain(received);
        all.flat_map(|segment| self.reader_of(segment).scan(0..u64::MAX))
    }

    /// Writes records at the log's end. They are durable only after a later sync.
    pub(crate) fn append(&mut self, records: &[Arc<Record>]) -> io::Result<()> {
        let open = self.open.as_mut().filter(|_| !self.is_torn).ok_or(io::ErrorKind::InvalidInput)?;
        open.append(records).inspect_err(|_| self.is_torn = true)
    }

    pub(crate) fn sync(&self) -> io::Result<()> {
        self.open.as_ref().map_or(Ok(()), SegmentWriter::sync)
    }

    /// Finishes the open segment, which must be durable, and starts one at `base`.
    pub(crate) fn roll(&mut self, base: u64) -> io::Result<()> {
        let done = self.open.clone().filter(|open| open.segment.base < base);
        self.open = Some(SegmentWriter::create(self.disk.clone(), base)?);
        self.is_torn = false;
        done.inspect(|done| self.add(done.segment)).map_or(Ok(()), |done| done.write_index())
    }

    /// Adds a finished segment.
    pub(crate) fn add(&mut self, segment: Segment) {
        let at = self.finished.partition_point(|other| other.base < segment.base);
        Arc::make_mut(&mut self.finished).insert(at, segment);
    }

    /// Takes the finished segments that `should` selects out of the list. Their files stay until [`remove_files`].
    pub(crate) fn take_if(&mut self, should: impl Fn(&Segment) -> bool) -> Vec<Segment> {
        Arc::make_mut(&mut self.finished).extract_if(.., |segment| should(segment)).collect()
    }

    /// Takes the finished segments that retention no longer covers out of the list, oldest first.
    pub(crate) fn expire(&mut self, retention: &Retention, now: Time) -> Vec<Segment> {
        let (mut bytes, mut expired) = (self.bytes(), Vec::new());
        while let Some((at, oldest)) = self.next_to_expire()
            && (now.since(oldest.last_stored_at) >= retention.time || bytes > retention.bytes)
        {
            bytes -= oldest.bytes();
            expired.push(Arc::make_mut(&mut self.finished).remove(at));
        }
        expired
    }

    /// When [`Self::expire`] will first take a segment.
    pub(crate) fn next_expiry(&self, retention: &Retention) -> Time {
        match self.next_to_expire() {
            None => Time::MAX,
            Some(_) if self.bytes() > retention.bytes => Time::MIN,
            Some((_, oldest)) => oldest.last_stored_at + retention.time,
        }
    }

    /// The finished segment that goes first, with its index. Received segments go in their order, so that what is left
    /// of them has no hole.
    fn next_to_expire(&self) -> Option<(usize, Segment)> {
        let may_go = |(at, segment): &(usize, Segment)| *at == 0 || segment.base >= COPIES_START;
        self.finished.iter().copied().enumerate().filter(may_go).min_by_key(|(_, one)| one.last_stored_at)
    }

    fn reader_of(&self, segment: Segment) -> SegmentReader<D> {
        let open = self.open.as_ref().filter(|open| open.segment.base == segment.base);
        open.map_or_else(|| SegmentReader { disk: self.disk.clone(), segment, open_index: None }, SegmentWriter::reader)
    }
}

/// Removes a segment's files, if they exist.
pub(crate) fn remove_files(disk: &impl Disk, segment: &Segment) -> io::Result<()> {
    [segment.tags_file(), segment.index_file(), segment.file()].iter().try_for_each(|name| match disk.remove(name) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    })
}

/// The first hole that a power cut left in a segment. The log ends there, so that what followed is sent again and
/// stored in order. Damage to what a later record or a checkpoint calls durable is not such a hole.
fn unsynced_hole(reader: SegmentReader<impl Disk>, durable_to: u64) -> io::Result<Option<u64>> {
    let (mut holes, mut expected) = (Vec::new(), reader.segment.base);
    for records in reader.scan(0..u64::MAX) {
        for record in records? {
            holes.extend((record.offset > expected).then_some(expected));
            holes.retain(|hole| *hole >= record.durable_to.max(durable_to));
            expected = record.end();
        }
    }
    Ok(holes.first().copied())
}

fn base_of(name: &str) -> Option<u64> {
    u64::from_str_radix(name.strip_suffix(".log")?, 16)
        .ok()
        .filter(|base| base % COPIES_START < COPIES_START / 2 && *base < 2 * COPIES_START)
}
