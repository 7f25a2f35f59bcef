//! The newest records, in memory: a cache in front of a log, or the whole queue of a stream without one.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::batch::Batch;
use sealbus_model::{NodeId, Time};

use crate::log::{ErasedPaths, Record};

/// The memory for the newest records of a stream with a log, and for a mirror.
pub(super) const CACHE_BYTES: usize = 4 << 20;
/// The memory for the whole queue of a stream with no log, and for the records that wait to be written to one.
/// Several publishers together may have up to twice this waiting.
pub(super) const QUEUE_BYTES: usize = 16 << 20;
/// How long a record stays in memory after every subscriber has had it, for the sake of one that is reconnecting.
pub(super) const LINGER: Duration = Duration::from_secs(10);
/// Most bytes handed to one subscriber at a time, beyond the first record.
const READ_BYTES: u64 = 256 << 10;

/// A queue of a stream's newest records.
#[derive(Debug)]
pub(super) struct Tail {
    /// The records, each with the latest time of any record up to it.
    records: VecDeque<(Arc<Record>, Time)>,
    bytes: usize,
    /// How many of those bytes are each publisher's.
    bytes_of: BTreeMap<NodeId, usize>,
    /// The latest time of any record before these.
    sealed_before: Time,
}

impl Tail {
    pub(super) fn new(sealed_before: Time) -> Self {
        Self { records: VecDeque::new(), bytes: 0, bytes_of: BTreeMap::new(), sealed_before }
    }

    pub(super) fn start(&self) -> Option<u64> {
        self.records.front().map(|(record, _)| record.offset)
    }

    /// Memory in use, with an allowance for bookkeeping.
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether a publisher may add a record. It may while it holds less than is still free, so one that holds much
    /// leaves room for those that hold little.
    pub(super) fn has_room_for(&self, publisher: NodeId) -> bool {
        self.bytes_of.get(&publisher).copied().unwrap_or(0) < (2 * QUEUE_BYTES).saturating_sub(self.bytes)
    }

    pub(super) fn push(&mut self, record: Arc<Record>) {
        let latest = self.records.back().map_or(self.sealed_before, |(_, latest)| *latest);
        let latest = latest.max(record.time());
        let cost = cost(&record.batch);
        self.bytes += cost;
        *self.bytes_of.entry(record.batch.header().signer).or_default() += cost;
        self.records.push_back((record, latest));
    }

    /// Drops the oldest record for as long as `should`, given the record and the bytes in use, says so.
    pub(super) fn evict_while(&mut self, should: impl Fn(&Record, usize) -> bool) {
        while let Some((record, latest)) = self.records.pop_front_if(|(record, _)| should(record, self.bytes)) {
            let (publisher, cost) = (record.batch.header().signer, cost(&record.batch));
            (self.bytes, self.sealed_before) = (self.bytes - cost, latest);
            let held = self.bytes_of.get_mut(&publisher).expect("each record is counted");
            *held -= cost;
            if *held == 0 {
                self.bytes_of.remove(&publisher);
            }
        }
    }

    /// Takes the ciphertext of erased prefixes out of its records.
    pub(super) fn erase(&mut self, erased: &ErasedPaths) {
        for (record, _) in &mut self.records {
            if let Some(batch) = erased.apply(&record.batch) {
                *record = Arc::new(Record { batch, ..**record });
            }
        }
    }

    /// The first offset sealed at or after `since`, or `end`. `None` if it may lie before the tail.
    pub(super) fn seek(&self, since: Time, end: u64) -> Option<u64> {
        let index = self.records.partition_point(|(_, latest)| *latest < since);
        (self.sealed_before < since).then(|| self.records.get(index).map_or(end, |(record, _)| record.offset))
    }

    pub(super) fn records(&self) -> impl Iterator<Item = &Arc<Record>> {
        self.records.iter().map(|(record, _)| record)
    }

    pub(super) fn read(&self, offsets: Range<u64>) -> Vec<Arc<Record>> {
        let index = self.records.partition_point(|(record, _)| record.offset < offsets.start);
        let limit = self.records.get(index).map_or(0, |(first, _)| first.offset + READ_BYTES).min(offsets.end);
        self.records
            .range(index..)
            .map(|(record, _)| record)
            .take_while(|record| record.offset < limit)
            .cloned()
            .collect()
    }
}

/// The memory that a batch takes, with an allowance for bookkeeping.
pub(super) fn cost(batch: &Batch) -> usize {
    let for_each_chunk = if batch.header().partitioned.is_some() { 640 } else { 400 };
    batch.stored_len() + 1280 + for_each_chunk * batch.chunks().count() + 400 * batch.lanes().count()
}
