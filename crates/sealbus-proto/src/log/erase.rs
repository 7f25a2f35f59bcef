//! Erasing partitions from a finished segment. Every record keeps its offset, so nothing that points into it changes.

use std::collections::HashSet;
use std::io;

use sealbus_crypto::batch::Batch;
use sealbus_model::{Tag, TagPath, ViewId};

use super::disk::Disk;
use super::reader::SegmentReader;
use super::record::Record;
use super::segment::SEGMENT_MAGIC;
use super::tags::Tags;
use crate::wire::snapshot::Erasure;

/// The prefixes that some orders erase.
#[derive(Debug, Default)]
pub(crate) struct ErasedPaths {
    paths: Vec<TagPath>,
    /// The last tag of each.
    tags: HashSet<Tag>,
}

impl ErasedPaths {
    pub(crate) fn of<'a>(orders: impl Iterator<Item = &'a Erasure>) -> Self {
        let paths = Vec::from_iter(orders.flat_map(|order| &order.paths).filter(|path| !path.is_empty()).copied());
        Self { tags: paths.iter().flat_map(|path| path.tags().last()).copied().collect(), paths }
    }

    /// The batch without the ciphertext of these prefixes. `None` if it has none of that.
    pub(crate) fn apply(&self, batch: &Batch) -> Option<Batch> {
        (!self.tags.is_empty()).then_some(())?;
        batch.erased(|path| path.tags().iter().any(|tag| self.tags.contains(tag)))
    }
}

impl<D: Disk> SegmentReader<D> {
    /// Writes the segment again without these prefixes, if it may have any. Returns how many events it had of them.
    ///
    /// What cannot be read as a record is overwritten too, since it may have been one of theirs.
    pub(crate) fn erase(&self, erased: &ErasedPaths) -> io::Result<u64> {
        let (file, length) = (self.segment.file(), SEGMENT_MAGIC.len() + self.segment.bytes() as usize);
        let has_excess = match self.disk.read(&file, length as u64, 1) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(0),
            excess => !excess?.is_empty(),
        };
        let may_have = |keys: &[u64], path: &TagPath| {
            keys.get(keys.partition_point(|key| *key < path.key())).is_some_and(|key| path.keys().contains(key))
        };
        let keys = Tags::stored(&self.disk, &self.segment).and_then(|tags| tags.chunk_keys());
        if !has_excess && keys.is_some_and(|keys| !erased.paths.iter().any(|path| may_have(&keys, path))) {
            return Ok(0);
        }
        let (mut content, mut events) = (SEGMENT_MAGIC.to_vec(), 0);
        content.reserve_exact(length);
        for records in self.clone().scan(0..u64::MAX) {
            for mut record in records? {
                let before = erased_events(&record);
                record.batch = erased.apply(&record.batch).unwrap_or(record.batch);
                events += erased_events(&record) - before;
                content.resize(SEGMENT_MAGIC.len() + (record.offset - self.segment.base) as usize, 0);
                content.extend(record.header());
                record.batch.stored().iter().for_each(|part| content.extend_from_slice(part));
            }
        }
        content.resize(length, 0);
        self.disk.replace(&file, &content).map(|()| events)
    }
}

fn erased_events(record: &Record) -> u64 {
    let erased = record.batch.chunks().filter(|chunk| chunk.is_erased() && chunk.header().view == ViewId::FULL);
    erased.map(|chunk| u64::from(chunk.header().count)).sum()
}
