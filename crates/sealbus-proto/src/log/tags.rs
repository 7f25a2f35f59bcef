//! The index of one segment by tags, in which a reader of one prefix finds its chunks without reading the rest.
//!
//! Its file is a head and then sorted entries of one size, in blocks that each have a checksum. So it is searched
//! where it lies.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};

use bytes::{Buf, BufMut};
use sealbus_crypto::batch::{BatchKind, SlotPlace, StoredLayout};
use sealbus_model::TagPath;

use super::disk::Disk;
use super::record::{HEADER_BYTES, Record};
use super::segment::Segment;

const MAGIC: &[u8; 8] = b"SBUStag\x01";
/// The magic, the end of the segment that the file was made for, the number of entries, and a checksum.
const HEAD_BYTES: usize = 24;
const ENTRY_BYTES: usize = 37;
const BLOCK_ENTRIES: usize = 16;
const BLOCK_BYTES: usize = BLOCK_ENTRIES * ENTRY_BYTES + 4;

/// One chunk with levels, or one prefix that a batch without events concerns.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Entry {
    key: Key,
    /// The record's distance from the segment's base, and its size.
    offset: u32,
    size: u32,
    /// The number of the chunk's slot, and how many the batch has. That is zero if it must be read whole.
    slot: (u16, u16),
    /// For a chunk, its bytes in the batch. Otherwise the first halves of the least and greatest keys of the lanes that
    /// the batch can prove.
    range: (u32, u32),
    /// The length of the batch's head, and the checksum of that with the record's times.
    head: (u32, u32),
}

/// Whether an entry is a chunk, and the key of its path.
type Key = (bool, u64);

/// A record that a reader of some lanes needs.
#[derive(Debug)]
pub(crate) struct Wanted {
    pub(crate) offsets: Range<u64>,
    /// `None` if all of it is to be read.
    pub(crate) part: Option<RecordPart>,
}

/// Some slots of a record.
#[derive(Debug)]
pub(crate) struct RecordPart {
    pub(super) layout: StoredLayout,
    pub(super) slots: Vec<SlotPlace>,
    pub(super) head_checksum: u32,
}

/// A segment's entries, in its file or still in memory.
pub(super) enum Tags<'a, D> {
    Stored { disk: &'a D, file: String, count: usize },
    Open(&'a [Entry]),
}

/// The entries for one record of a partitioned stream, in a segment that begins at `base`.
pub(super) fn entries_of(record: &Record, base: u64) -> Vec<Entry> {
    let (batch, offset, size) = (&record.batch, (record.offset - base) as u32, (record.end() - record.offset) as u32);
    let whole = Entry { key: (false, 0), offset, size, slot: (0, 0), range: (0, u32::MAX), head: (0, 0) };
    if batch.header().kind == BatchKind::Events {
        let layout = batch.stored_layout();
        let head = layout
            .map(|one| (one.head_bytes as u32, head_checksum(&record.stamps(), &batch.encoded()[..one.head_bytes])));
        let entry = |(number, path): (usize, &TagPath)| {
            let (key, bytes) = ((true, path.key()), batch.place_of(number).bytes);
            let slot = (number as u16, layout.map_or(0, |layout| layout.slots as u16));
            Entry { key, slot, range: (bytes.start as u32, bytes.end as u32), head: head.unwrap_or_default(), ..whole }
        };
        let paths = batch.numbered_chunks().map(|(number, chunk)| (number, chunk.path()));
        return paths.filter(|(_, path)| !path.is_empty()).map(entry).collect();
    }
    let keys = batch.lanes().next().zip(batch.lanes().next_back()).map(|(low, high)| (low.path.key(), high.last_key()));
    let range = keys
        .filter(|_| batch.header().kind != BatchKind::End)
        .map_or(whole.range, |(low, high)| (half(low), half(high)));
    let (audience, is_switch) = (batch.audience(), matches!(batch.header().kind, BatchKind::Switch { .. }));
    let listed = if is_switch && audience.reach.is_empty() { &audience.changed } else { &audience.reach };
    let keys = listed.iter().map(|(_, path)| path.key()).chain((listed.is_empty() && !is_switch).then_some(0));
    let mut entries = Vec::from_iter(keys.map(|key| Entry { key: (false, key), range, ..whole }));
    entries.dedup();
    entries
}

pub(super) fn head_checksum(stamps: &[u8], head: &[u8]) -> u32 {
    let mut checksum = crc32fast::Hasher::new();
    [stamps, head].iter().for_each(|part| checksum.update(part));
    checksum.finalize()
}

/// The file for a segment that ends at this offset.
pub(super) fn encode(mut entries: Vec<Entry>, end: u64) -> Vec<u8> {
    entries.sort_unstable();
    let mut out = [&MAGIC[..], &end.to_be_bytes(), &(entries.len() as u32).to_be_bytes()].concat();
    out.put_u32(crc32fast::hash(&out));
    for block in entries.chunks(BLOCK_ENTRIES) {
        let start = out.len();
        for Entry { key, offset, size, slot, range, head } in block {
            out.put_u8(key.0.into());
            out.put_u64(key.1);
            [slot.0, slot.1].into_iter().for_each(|number| out.put_u16(number));
            [offset, size, &range.0, &range.1, &head.0, &head.1].into_iter().for_each(|number| out.put_u32(*number));
        }
        out.put_u32(crc32fast::hash(&out[start..]));
    }
    out
}

impl<'a, D: Disk> Tags<'a, D> {
    /// Opens a finished segment's file. `None` if it has none that fits it.
    pub(super) fn stored(disk: &'a D, segment: &Segment) -> Option<Self> {
        let file = segment.tags_file();
        let head = disk.read(&file, 0, HEAD_BYTES).ok().filter(|head| head.len() == HEAD_BYTES)?;
        let mut fields = checked(&head)?.strip_prefix(MAGIC)?;
        (fields.get_u64() == segment.end).then(|| Self::Stored { disk, file, count: fields.get_u32() as usize })
    }

    /// The records for some lanes, each given after the prefix that is granted. `None` if the file is damaged.
    pub(super) fn select(&self, lanes: &[(TagPath, TagPath)], base: u64) -> Option<Vec<Wanted>> {
        let mut by_record = BTreeMap::<u32, Vec<Entry>>::new();
        // A batch may be listed under one prefix, and hold the proof for a lane of another.
        let halves = BTreeSet::from_iter(lanes.iter().map(|(_, lane)| half(lane.key())));
        let may_prove = |one: &Entry| halves.range(one.range.0..).next().is_some_and(|key| *key <= one.range.1);
        for (granted, lane) in lanes {
            let above = (0..granted.depth()).map(|depth| granted.truncated(depth).key()).map(|key| key..=key);
            let marks = above.chain([granted.keys()]).map(|keys| self.between(false, keys));
            let marks = marks.collect::<Option<Vec<_>>>()?.into_iter().flatten().filter(may_prove);
            for entry in marks.chain(self.between(true, lane.keys())?) {
                by_record.entry(entry.offset).or_default().push(entry);
            }
        }
        Some(by_record.into_values().map(|entries| wanted(entries, base)).collect())
    }

    /// The keys of all chunks, in order. `None` if the file is damaged.
    pub(super) fn chunk_keys(&self) -> Option<Vec<u64>> {
        let mut keys = Vec::from_iter(self.between(true, 0..=u64::MAX)?.into_iter().map(|entry| entry.key.1));
        keys.sort_unstable();
        Some(keys)
    }

    fn between(&self, is_chunk: bool, keys: RangeInclusive<u64>) -> Option<Vec<Entry>> {
        let keys = (is_chunk, *keys.start())..=(is_chunk, *keys.end());
        let (disk, file, count) = match self {
            Self::Open(entries) => {
                return Some(entries.iter().filter(|one| keys.contains(&one.key)).copied().collect());
            }
            Self::Stored { disk, file, count } => (disk, file, *count),
        };
        let read = |blocks: Range<usize>| {
            let entries = count.min(blocks.end * BLOCK_ENTRIES) - blocks.start * BLOCK_ENTRIES;
            let bytes =
                disk.read(file, (HEAD_BYTES + blocks.start * BLOCK_BYTES) as u64, blocks.len() * BLOCK_BYTES).ok()?;
            let bodies = bytes.chunks(BLOCK_BYTES).map(checked).collect::<Option<Vec<_>>>()?;
            let found = bodies.into_iter().flat_map(|body| body.as_chunks().0).map(decode);
            Some(found.collect::<Vec<_>>()).filter(|found| found.len() == entries)
        };
        let (blocks, mut found) = (count.div_ceil(BLOCK_ENTRIES), Vec::new());
        let (mut first, mut end, mut step) = (0, blocks, 1);
        while first < end {
            let middle = first.midpoint(end);
            if read(middle..middle + 1)?.last()?.key < *keys.start() { first = middle + 1 } else { end = middle }
        }
        while first < blocks && found.last().is_none_or(|last: &Entry| last.key <= *keys.end()) {
            found.extend(read(first..blocks.min(first + step))?);
            (first, step) = (first + step, 2 * step);
        }
        found.retain(|entry| keys.contains(&entry.key));
        Some(found)
    }
}

/// What to read for some entries of one record. If they are much of it, that is all.
fn wanted(mut entries: Vec<Entry>, base: u64) -> Wanted {
    entries.sort_unstable_by_key(|entry| entry.slot);
    entries.dedup_by_key(|entry| entry.slot);
    let Entry { offset, size, slot: (_, slots), head, .. } = entries[0];
    let place =
        |one: &Entry| SlotPlace { number: one.slot.0.into(), bytes: one.range.0 as usize..one.range.1 as usize };
    let bytes = (size as usize).saturating_sub(HEADER_BYTES);
    let layout = StoredLayout { head_bytes: head.0 as usize, slots: slots.into(), bytes };
    let is_part = 2 * entries.len() < layout.slots && entries.iter().all(|entry| entry.slot.0 < slots);
    let part =
        is_part.then(|| RecordPart { layout, slots: entries.iter().map(place).collect(), head_checksum: head.1 });
    Wanted { offsets: base + u64::from(offset)..base + u64::from(offset) + u64::from(size), part }
}

fn decode(encoded: &[u8; ENTRY_BYTES]) -> Entry {
    let mut input = &encoded[..];
    let (key, slot) = ((input.get_u8() != 0, input.get_u64()), (input.get_u16(), input.get_u16()));
    let [offset, size, start, end, head_bytes, checksum] = std::array::from_fn(|_| input.get_u32());
    Entry { key, offset, size, slot, range: (start, end), head: (head_bytes, checksum) }
}

/// The bytes before a final checksum, if that is right.
fn checked(bytes: &[u8]) -> Option<&[u8]> {
    let (body, checksum) = bytes.split_last_chunk()?;
    (crc32fast::hash(body).to_be_bytes() == *checksum).then_some(body)
}

fn half(key: u64) -> u32 {
    (key >> 32) as u32
}
