//! What a relay remembers of each run, for longer than it keeps the run's batches.

use std::collections::BTreeMap;

use bytes::Bytes;
use sealbus_crypto::batch::{Batch, BatchKind, Keep, MAX_MARKS, SMALL_TABLE};
use sealbus_model::{NodeId, RunId, Time};
use serde::{Deserialize, Serialize};

use crate::log::Record;
use crate::wire::demand::Demand;
use crate::wire::snapshot::{LaneEnd, RunEnd, Tail, ViewEnd};

/// The most runs remembered for one publisher on one stream, by a relay and by a subscriber. Past it the oldest is
/// forgotten.
pub const MAX_RUNS_PER_PUBLISHER: usize = 16_384;
/// The most bytes that a relay keeps for those runs. It is the tighter limit only on streams with many views.
const MAX_BYTES_PER_PUBLISHER: usize = 16 << 20;

/// The summaries of all the runs that a relay remembers on one stream.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct RunTable {
    publishers: BTreeMap<NodeId, RunSummaries>,
    /// The log held runs up to this offset of which nothing is remembered.
    pub(super) forgotten_to: u64,
}

/// The summaries of one publisher's runs, with their total size.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct RunSummaries {
    by_id: BTreeMap<RunId, RunSummary>,
    bytes: usize,
}

/// A relay's summary of one run: how far it has come, and signed proof of that.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct RunSummary {
    pub(super) end: RunEnd,
    /// The run's number, or zero if it has none.
    #[serde(default)]
    pub(super) serial: u64,
    pub(super) last_offset: u64,
    /// The offset of its signed end, if that is stored.
    #[serde(default)]
    pub(super) end_offset: Option<u64>,
    /// The size of its batches.
    #[serde(default)]
    pub(super) stored_bytes: u64,
    pub(super) last_stored_at: Time,
    pub(super) first_sealed_at: Time,
    /// The last batch of marks. Once the run has expired, this and `last_events` still prove to a subscriber what it
    /// missed.
    last_marks: Option<Bytes>,
    /// The last batch of events without its ciphertext, if that came after `last_marks`.
    last_events: Option<Bytes>,
    /// Its last batch without events, if that is a heartbeat which leaves out a part of its table.
    #[serde(default)]
    last_summary: Option<Bytes>,
}

impl RunTable {
    pub(super) fn get(&self, publisher: NodeId, run: RunId) -> Option<&RunSummary> {
        self.publishers.get(&publisher)?.by_id.get(&run)
    }

    pub(super) fn of(&self, publisher: NodeId) -> impl Iterator<Item = &RunSummary> {
        self.publishers.get(&publisher).into_iter().flat_map(|runs| runs.by_id.values())
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &RunSummary> {
        self.publishers.values().flat_map(|runs| runs.by_id.values())
    }

    pub(super) fn by_publisher(&self) -> impl Iterator<Item = (NodeId, &RunSummary)> {
        self.publishers.iter().flat_map(|(id, runs)| runs.by_id.values().map(|run| (*id, run)))
    }

    /// Updates the summary of the record's run, unless that has a later batch. Copies can come in any order.
    pub(super) fn note(&mut self, record: &Record) {
        let header = record.batch.header();
        let runs = self.publishers.entry(header.signer).or_default();
        let run = runs.by_id.entry(header.run).or_insert_with(|| RunSummary {
            end: RunEnd::before(header.run),
            serial: header.home_serial(),
            last_offset: 0,
            end_offset: None,
            stored_bytes: 0,
            last_stored_at: record.stored_at,
            first_sealed_at: header.sealed_at,
            last_marks: None,
            last_events: None,
            last_summary: None,
        });
        run.first_sealed_at = run.first_sealed_at.min(header.sealed_at);
        run.stored_bytes = run.stored_bytes.saturating_add(record.end() - record.offset);
        if header.number < run.end.last_batch {
            return;
        }
        runs.bytes = runs.bytes.saturating_sub(run.bytes());
        run.end.advance(&record.batch);
        (run.last_offset, run.last_stored_at) = (record.offset, record.stored_at);
        run.end_offset = run.end_offset.or((header.kind == BatchKind::End).then_some(record.offset));
        if header.kind != BatchKind::Events {
            run.last_summary = record.batch.is_summary().then(|| Bytes::copy_from_slice(record.batch.encoded()));
        }
        match header.kind {
            BatchKind::Events => run.last_events = Some(last_chunks(&record.batch)),
            _ if record.batch.chunks().next().is_none() => {}
            _ => (run.last_marks, run.last_events) = (Some(record.batch.outline()), None),
        }
        runs.bytes += run.bytes();
        while runs.by_id.len() > MAX_RUNS_PER_PUBLISHER
            || (runs.bytes > MAX_BYTES_PER_PUBLISHER && runs.by_id.len() > 1)
        {
            let oldest = runs.by_id.values().map(|run| run.last_offset).min();
            self.forgotten_to = self.forgotten_to.max(runs.forget(|run| Some(run.last_offset) == oldest));
        }
    }

    pub(super) fn forget_before(&mut self, time: Time) {
        for runs in self.publishers.values_mut() {
            self.forgotten_to = self.forgotten_to.max(runs.forget(|run| run.last_stored_at < time));
        }
        self.publishers.retain(|_, runs| !runs.by_id.is_empty());
    }
}

impl RunEnd {
    /// The point before a run's first batch.
    pub(super) fn before(run: RunId) -> Self {
        Self { run, last_batch: 0, policy: 0, views: Vec::new(), tail: None }
    }

    /// Moves past the run's next batch.
    pub(super) fn advance(&mut self, batch: &Batch) {
        (self.last_batch, self.policy) = (batch.header().number, batch.header().policy);
        for chunk in batch.chunks() {
            let (last, link) = (chunk.header(), chunk.link());
            let end = ViewEnd { view: last.view, next: last.end(), link, ticks: last.ticks_after() };
            match self.views.binary_search_by_key(&end.view, |known| known.view) {
                Ok(index) => self.views[index] = end,
                Err(index) => self.views.insert(index, end),
            }
        }
        // A run that has seen very many views forgets the oldest. The full view sorts first, and never ends.
        if self.views.len() > MAX_MARKS {
            self.views.drain(1..=self.views.len() - MAX_MARKS);
        }
        self.advance_tail(batch);
    }

    /// Follows the lanes of a partitioned run, for as long as they are few.
    fn advance_tail(&mut self, batch: &Batch) {
        let Some(activity) = batch.header().partitioned else { return };
        let tail = self.tail.get_or_insert(Tail::Lanes { lanes: Vec::new(), last_loss: None });
        if batch.header().kind == BatchKind::End {
            *tail = Tail::Ended(batch.root());
        }
        let Tail::Lanes { lanes, last_loss } = tail else { return };
        *last_loss = activity.last_loss;
        for end in LaneEnd::all_of(batch) {
            match lanes.binary_search_by_key(&end.path, |known| known.path) {
                Ok(index) => lanes[index] = end,
                Err(_) if lanes.len() >= SMALL_TABLE => return *tail = Tail::Unlisted,
                Err(index) => lanes.insert(index, end),
            }
        }
    }
}

impl LaneEnd {
    /// The points that a batch shows its lanes to have reached, in the order of the run.
    pub(super) fn all_of(batch: &Batch) -> impl Iterator<Item = Self> {
        let of_chunks = batch.chunks().flat_map(|chunk| {
            (1..=chunk.path().depth())
                .map(|depth| (chunk.path().truncated(depth), chunk.lane_after(depth, batch.header())))
        });
        let shown = batch.lanes().filter_map(|lane| Some((lane.path, lane.state_of(&lane.path)?)));
        let used = of_chunks.chain(shown).filter(|(_, state)| state.next > 0);
        used.map(|(path, state)| Self {
            path,
            next: state.next,
            link: state.prior,
            last: (state.prior_at, state.prior_policy),
        })
    }
}

/// The outline of each view's last chunk in a batch of events.
fn last_chunks(batch: &Batch) -> Bytes {
    let mut last: Vec<_> = batch.numbered_chunks().rev().map(|(slot, chunk)| (chunk.header().view, slot)).collect();
    last.dedup_by_key(|(view, _)| *view);
    batch.select(&Vec::from_iter(last.into_iter().rev().map(|(_, slot)| (slot, Keep::Header))), batch.audience())
}

impl RunSummaries {
    /// Forgets the runs that `should` selects. Returns the offset after the last that any of them reached.
    fn forget(&mut self, should: impl Fn(&RunSummary) -> bool) -> u64 {
        let forgotten = self.by_id.extract_if(.., |_, run| should(run)).map(|(_, run)| run);
        let counted_out = forgotten.inspect(|run| self.bytes = self.bytes.saturating_sub(run.bytes()));
        counted_out.map(|run| run.last_offset + 1).max().unwrap_or(0)
    }
}

impl RunSummary {
    fn bytes(&self) -> usize {
        size_of_val(self.end.views.as_slice())
            + self.last_marks.iter().chain(&self.last_events).chain(&self.last_summary).map(Bytes::len).sum::<usize>()
    }

    /// Whether its evidence cannot show a reader with this demand what it has missed.
    pub(super) fn lacks_proof_for(&self, demand: &Demand) -> bool {
        let summary = self.last_summary.clone().and_then(|encoded| Batch::decode(encoded).ok());
        summary.is_some_and(|batch| demand.needs_table_for(&batch))
    }

    pub(super) fn evidence(&self) -> impl Iterator<Item = Bytes> {
        self.last_marks.clone().into_iter().chain(self.last_events.clone())
    }
}
