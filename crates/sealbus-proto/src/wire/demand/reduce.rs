//! Cutting a batch down to a demand. This only saves bandwidth: keys keep views and partitions apart.

use std::cmp::Reverse;

use bytes::Bytes;
use sealbus_crypto::batch::{Audience, Batch, BatchHeader, BatchKind, ChunkHeader, Keep, Table};
use sealbus_model::{TagPath, Time, ViewId};

use super::{Demand, DemandEntry};

/// The most leaves of a table in one frame.
const MAX_FILLED_LEAVES: usize = 8192;

impl Demand {
    /// Prunes a batch to what is wanted. `None` if it has nothing that is.
    pub fn reduce(&self, batch: &Batch, stored_at: Time) -> Option<Bytes> {
        let header = batch.header();
        let kept = match header.partitioned {
            None => {
                let keep = |chunk: &ChunkHeader| {
                    let entries = self.entries_for(Some(chunk.view)).filter(|entry| entry.applies_to(header));
                    entries.map(|entry| entry.keep(chunk, stored_at)).max().filter(|keep| *keep != Keep::Nothing)
                };
                batch.numbered_chunks().filter_map(|(slot, chunk)| Some((slot, keep(chunk.header())?))).collect()
            }
            Some(_) => in_order(self.concerned_by(batch).flat_map(|entry| entry.slots(batch, stored_at)).collect()),
        };
        // A reader that finds nothing of its own in one of these still learns that the run goes on, or has ended.
        let is_sign = || batch.is_summary() || (header.kind == BatchKind::End && header.partitioned.is_some());
        (!kept.is_empty() || (is_sign() && self.concerned_by(batch).next().is_some()))
            .then(|| batch.select(&kept, &self.part_of(batch.audience())))
    }

    /// Whether the batch is a heartbeat that leaves out a part of its run's table which is wanted.
    pub(crate) fn needs_table_for(&self, batch: &Batch) -> bool {
        let is_left_out = |entry: &DemandEntry| {
            batch.chunks().next().is_none()
                || !entry.lane.is_empty()
                || (entry.has_all_lanes && batch.header().partitioned.is_some())
        };
        batch.is_summary() && self.concerned_by(batch).any(is_left_out)
    }

    /// A heartbeat with the wanted parts of the table that it signs, in as many copies as those take.
    pub(crate) fn fill(&self, batch: &Batch, table: &Table) -> Vec<Bytes> {
        let mut leaves = Vec::new();
        for entry in self.concerned_by(batch) {
            match entry.view {
                None => {
                    let end = if entry.has_all_lanes { table.leaves() } else { table.marks().len() };
                    leaves.extend((0..end).map(|leaf| (leaf, Keep::All)));
                }
                Some(view) if entry.lane.is_empty() => leaves.extend(table.leaf_of_view(view).zip(Some(Keep::All))),
                Some(_) if batch.header().partitioned.is_none() => {}
                Some(_) => {
                    let leaf = table.leaf_of(&entry.lane);
                    leaves.push((leaf, if table.is_lane(leaf, &entry.lane) { Keep::All } else { Keep::Header }));
                }
            }
        }
        let audience = self.part_of(batch.audience());
        in_order(leaves).chunks(MAX_FILLED_LEAVES).map(|shown| table.fill(batch, &audience, shown)).collect()
    }

    /// The entries whose readers are to hear of the batch. One that it concerns needs all its lanes proved, even those
    /// that the publisher cannot reach.
    fn concerned_by<'a>(&'a self, batch: &'a Batch) -> impl Iterator<Item = &'a DemandEntry> {
        let (header, Audience { reach, changed }) = (batch.header(), batch.audience());
        let is_for_all = header.partitioned.is_none() || !matches!(header.kind, BatchKind::Switch { .. });
        let entries = || self.0.iter().filter(move |entry| entry.applies_to(header));
        let is_concerned = entries().any(|entry| {
            (reach.is_empty() || reach.iter().any(|prefix| entry.is_reached_by(prefix)))
                && (is_for_all || changed.iter().any(|prefix| entry.is_changed_by(prefix)))
        });
        is_concerned.then(entries).into_iter().flatten()
    }

    /// The audience without the prefixes of others.
    fn part_of(&self, Audience { reach, changed }: &Audience) -> Audience {
        let part = |list: &[(ViewId, TagPath)], concerns: fn(&DemandEntry, &(ViewId, TagPath)) -> bool| {
            list.iter()
                .filter(|prefix| self.entries_for(Some(prefix.0)).any(|entry| concerns(entry, prefix)))
                .copied()
                .collect()
        };
        Audience { reach: part(reach, DemandEntry::is_reached_by), changed: part(changed, DemandEntry::is_changed_by) }
    }
}

impl DemandEntry {
    fn applies_to(&self, header: &BatchHeader) -> bool {
        let previous = if let BatchKind::Switch { previous } = header.kind { previous } else { header.policy };
        [header.policy, previous].iter().any(|at| (self.from..self.to).contains(at))
    }

    fn is_reached_by(&self, (view, path): &(ViewId, TagPath)) -> bool {
        self.view.is_none_or(|own| own == *view && path.overlaps(&self.granted()))
    }

    fn is_changed_by(&self, (view, path): &(ViewId, TagPath)) -> bool {
        self.has_all_lanes || (self.view.is_none_or(|own| own == *view) && path.contains(&self.granted()))
    }

    /// How much is wanted of one chunk of its view.
    fn keep(&self, chunk: &ChunkHeader, stored_at: Time) -> Keep {
        match (chunk.ticks, self.rate) {
            _ if self.last_whole() < Some(stored_at) && chunk.count > 0 => Keep::Header,
            (Some(ticks), Some(rate)) if chunk.count > 0 => ticks.needed_at(rate),
            _ => Keep::All,
        }
    }

    /// The wanted slots of a partitioned batch. Such a batch is never thinned to a rate.
    fn slots(&self, batch: &Batch, stored_at: Time) -> Vec<(usize, Keep)> {
        let keep = if self.last_whole() < Some(stored_at) { Keep::Header } else { Keep::All };
        let chunks: Vec<_> = match self.lane.is_empty() {
            true => batch.numbered_chunks().collect(),
            false => batch.chunks_under(&self.lane).collect(),
        };
        let own = chunks.into_iter().filter(|(_, chunk)| self.view.is_none_or(|view| view == chunk.header().view));
        let mut slots = Vec::from_iter(own.map(|(slot, _)| (slot, keep)));
        if batch.header().kind != BatchKind::Events && (self.has_all_lanes || !self.lane.is_empty()) {
            let lanes = batch.numbered_lanes().filter(|(_, lane)| self.has_all_lanes || lane.spans(&self.lane));
            let keep = |path| if self.has_all_lanes || path == self.lane { Keep::All } else { Keep::Header };
            slots.extend(lanes.map(|(slot, lane)| (slot, keep(lane.path))));
        }
        slots
    }
}

/// Each slot once and in order, with the most that is wanted of it.
fn in_order(mut slots: Vec<(usize, Keep)>) -> Vec<(usize, Keep)> {
    slots.sort_unstable_by_key(|(slot, keep)| (*slot, Reverse(*keep)));
    slots.dedup_by_key(|(slot, _)| *slot);
    slots
}
