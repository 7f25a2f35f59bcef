//! The tables of a stream's live runs, which a relay rebuilds from headers so as to fill in their heartbeats.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::batch::{Batch, BatchKind, ChunkHeader, MAX_LANES, MAX_MARKS, SMALL_TABLE, Table};
use sealbus_model::{NodeId, RunId, Time, ViewId};

use crate::wire::demand::Demand;

/// How long a run's table is kept after its last batch.
const TABLE_LIFETIME: Duration = Duration::from_secs(60);
/// The most lanes and marks in all of a stream's tables. Past it, the run that adds more loses its table.
const MAX_ALL_LANES: usize = 8 * MAX_LANES;

/// A publisher, and one of its runs.
type RunKey = (NodeId, RunId);

/// One stream's tables. Clones share them, so that a cursor can use them without the stream's lock.
#[derive(Debug, Clone, Default)]
pub(super) struct Tables(Arc<Mutex<AllTables>>);

#[derive(Debug, Default)]
struct AllTables {
    runs: BTreeMap<RunKey, LiveTable>,
    lanes: usize,
}

/// One run's table.
#[derive(Debug)]
struct LiveTable {
    table: Table,
    marks: BTreeMap<ViewId, ChunkHeader>,
    /// The heartbeat that signs what the table last committed.
    heartbeat: Option<Batch>,
    heard_at: Time,
}

/// What one subscriber is sent of the heartbeats that need a table.
#[derive(Debug, Default)]
pub(super) struct Heartbeats {
    /// The runs of which the last thing that it was sent is one unfilled.
    told: BTreeSet<RunKey>,
    /// For each run in which it is behind, the later one that is ready for it, with its number.
    kept: BTreeMap<RunKey, (u64, Vec<Bytes>)>,
}

impl Tables {
    /// Takes in the next batch of a run. Returns whether that is a heartbeat which cannot be filled in.
    pub(super) fn note(&self, batch: &Batch, now: Time) -> bool {
        let (header, mut all) = (batch.header(), self.lock());
        let (key, is_partitioned) = ((header.signer, header.run), header.partitioned.is_some());
        let is_large = || header.kind != BatchKind::Events && batch.chunks().nth(SMALL_TABLE).is_some();
        if !(is_partitioned || all.runs.contains_key(&key) || is_large()) {
            return batch.is_summary();
        }
        let new =
            || LiveTable { table: Table::new(is_partitioned), marks: BTreeMap::new(), heartbeat: None, heard_at: now };
        let live = all.runs.entry(key).or_insert_with(new);
        let before = live.size();
        let is_good = !matches!(header.kind, BatchKind::End | BatchKind::Ending) && live.note(batch, now);
        let (after, marks) = (live.size(), live.marks.len());
        all.lanes = all.lanes + after - before;
        if !is_good || marks > MAX_MARKS || after - marks > 2 * MAX_LANES || all.lanes > MAX_ALL_LANES {
            all.runs.remove(&key);
            all.lanes -= after;
        }
        !is_good && batch.is_summary()
    }

    /// Drops the tables of runs that have gone quiet.
    pub(super) fn expire(&self, now: Time) {
        let mut all = self.lock();
        let gone = all.runs.extract_if(.., |_, live| now.distance(live.heard_at) >= TABLE_LIFETIME);
        all.lanes -= gone.map(|(_, live)| live.size()).sum::<usize>();
    }

    pub(super) fn next_expiry(&self, now: Time) -> Option<Time> {
        (!self.lock().runs.is_empty()).then(|| now + TABLE_LIFETIME / 4)
    }

    /// A run's latest heartbeat, filled in, with its number. `None` if that is below `least`.
    fn fill(&self, key: RunKey, least: u64, demand: &Demand) -> Option<(u64, Vec<Bytes>)> {
        let all = self.lock();
        let live = all.runs.get(&key)?;
        let heartbeat = live.heartbeat.as_ref().filter(|batch| batch.header().number >= least)?;
        Some((heartbeat.header().number, demand.fill(heartbeat, &live.table)))
    }

    fn lock(&self) -> MutexGuard<'_, AllTables> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl LiveTable {
    fn size(&self) -> usize {
        self.table.lane_count() + self.marks.len()
    }

    /// Returns false for a heartbeat that signs another table.
    fn note(&mut self, batch: &Batch, now: Time) -> bool {
        let header = batch.header();
        self.heard_at = now;
        if header.kind == BatchKind::Events {
            for chunk in batch.chunks() {
                self.marks.insert(chunk.header().view, chunk.header().mark_after(chunk.link(), header.sealed_at));
                for depth in 1..=chunk.path().depth() {
                    let lane = self.table.lane(&chunk.path().truncated(depth));
                    self.table.set_state(lane, chunk.lane_after(depth, header));
                }
            }
            return true;
        }
        if batch.chunks().next().is_some() {
            let is_redated = matches!(header.kind, BatchKind::Switch { .. }) && header.partitioned.is_none();
            let after = |mark: &ChunkHeader| ChunkHeader {
                prior_at: if is_redated { header.sealed_at } else { mark.prior_at },
                ..*mark
            };
            let marks = batch.chunks().map(|chunk| chunk.header()).filter(|mark| mark.key_version > 0);
            self.marks = marks.map(|mark| (mark.view, after(mark))).collect();
        }
        for (path, state) in batch.lanes().filter_map(|lane| Some((lane.path, lane.state_of(&lane.path)?))) {
            (!path.is_empty())
                .then(|| self.table.lane(&path))
                .into_iter()
                .for_each(|lane| self.table.set_state(lane, state));
        }
        if !batch.is_summary() {
            return true;
        }
        self.heartbeat = Some(batch.clone());
        (!self.marks.is_empty()) && self.table.commit(self.marks.values().copied().collect()) == batch.root()
    }
}

impl Heartbeats {
    /// What to send for a batch. A heartbeat can be filled in only while it is the latest. So for an earlier one, the
    /// subscriber is sent that as it is, once, and the latest is kept for when it gets there.
    pub(super) fn frames(&mut self, batch: &Batch, stored_at: Time, demand: &Demand, tables: &Tables) -> Vec<Bytes> {
        let (header, reduced) = (batch.header(), || demand.reduce(batch, stored_at));
        let key = (header.signer, header.run);
        if !demand.needs_table_for(batch) {
            let frame = reduced();
            frame.is_some().then(|| self.told.remove(&key));
            (frame.is_some() && header.kind != BatchKind::Events).then(|| self.kept.remove(&key));
            return frame.into_iter().collect();
        }
        let was_told = self.told.remove(&key);
        let kept = self.kept.remove(&key).filter(|(number, _)| *number >= header.number);
        match kept.or_else(|| tables.fill(key, header.number, demand)) {
            Some((number, frames)) if number == header.number => frames,
            later => {
                self.kept.extend(later.map(|later| (key, later)));
                self.told.insert(key);
                (!was_told).then(reduced).flatten().into_iter().collect()
            }
        }
    }
}
