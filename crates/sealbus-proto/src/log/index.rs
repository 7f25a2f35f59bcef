//! The index of one segment: where each view's records and each run's batches lie in it.

use std::collections::BTreeMap;
use std::ops::Range;

use sealbus_model::{NodeId, RunId, ViewId};
use serde::{Deserialize, Serialize};

use super::record::Record;
use super::tags::{Entry, entries_of};
use crate::wire::copy::Span;
use crate::wire::demand::Demand;
use crate::wire::stored::Stored;

/// The view under which heartbeats without marks are listed, which concern every view.
const ALL_VIEWS: ViewId = ViewId(u32::MAX);

/// A summary of a segment's records, from which a reader can tell which of them it needs. It can always be made again
/// from the segment.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Index {
    /// The end of the segment that it was made for.
    pub(super) end: u64,
    /// The size of all the records that could be read.
    pub(super) record_bytes: u64,
    /// The highest policy version of any batch.
    policy: u64,
    views: BTreeMap<ViewId, ViewRecords>,
    /// The spans, in the order in which they begin.
    pub(crate) spans: Vec<Span>,
    /// The place in `spans` of each run's last.
    #[serde(skip)]
    last_spans: BTreeMap<(NodeId, RunId), usize>,
    /// The entries by tag, which have a file of their own. `None` unless a record is of a partitioned stream.
    #[serde(skip)]
    pub(super) tags: Option<Vec<Entry>>,
}

impl Stored for Index {
    const KIND: [u8; 4] = *b"indx";
}

/// The stretches of records that have a chunk of one view.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct ViewRecords {
    /// Each stretch's distance from the one before, and its length. Small numbers take less room.
    stretches: Vec<(u64, u64)>,
    #[serde(skip)]
    end: u64,
}

impl Index {
    /// Adds the next record of the segment that begins at `base`.
    pub(super) fn note(&mut self, record: &Record, base: u64) {
        if record.batch.header().partitioned.is_some() {
            self.tags.get_or_insert_default().extend(entries_of(record, base));
        }
        let (header, size) = (record.batch.header(), record.end() - record.offset);
        (self.record_bytes, self.policy) = (self.record_bytes + size, self.policy.max(header.policy));
        let is_for_all = record.batch.is_summary() && record.batch.chunks().next().is_none();
        for view in record.batch.chunks().map(|chunk| chunk.header().view).chain(is_for_all.then_some(ALL_VIEWS)) {
            let view = self.views.entry(view).or_default();
            match view.stretches.last_mut().filter(|_| view.end == record.offset) {
                _ if view.end == record.end() => {}
                Some((_, length)) => *length += size,
                None => view.stretches.push((record.offset - view.end, size)),
            }
            view.end = record.end();
        }
        let (key, next, sealed_at) = ((header.signer, header.run), header.number.saturating_add(1), header.sealed_at);
        match self.last_spans.get(&key).map(|at| &mut self.spans[*at]).filter(|span| span.numbers.end == header.number)
        {
            Some(span) => {
                (span.numbers.end, span.offsets.end, span.sealed_at) =
                    (next, record.end(), span.sealed_at.max(sealed_at))
            }
            None => {
                self.last_spans.insert(key, self.spans.len());
                self.spans.push(Span {
                    signer: header.signer,
                    run: header.run,
                    serial: header.home_serial(),
                    numbers: header.number..next,
                    offsets: record.offset..record.end(),
                    stored_at: record.stored_at,
                    sealed_at,
                });
            }
        }
    }

    /// The offsets, in order, outside which no record of a wanted span has anything for `demand`.
    pub(crate) fn select(&self, demand: &Demand, is_wanted: impl Fn(&Span) -> bool) -> Vec<Range<u64>> {
        let of_runs = union(self.spans.iter().filter(|span| is_wanted(span)).map(|span| span.offsets.clone()));
        let Some(views) = demand.views_up_to(self.policy) else { return of_runs };
        let views = views.chain([ALL_VIEWS]);
        let mut selected = Vec::new();
        for stretch in union(views.filter_map(|view| self.views.get(&view)).flat_map(ViewRecords::offsets)) {
            let later = &of_runs[of_runs.partition_point(|range| range.end <= stretch.start)..];
            let overlapping = later.iter().take_while(|range| range.start < stretch.end);
            selected.extend(overlapping.map(|range| range.start.max(stretch.start)..range.end.min(stretch.end)));
        }
        selected
    }
}

impl ViewRecords {
    fn offsets(&self) -> impl Iterator<Item = Range<u64>> {
        self.stretches.iter().scan(0, |end: &mut u64, (distance, length)| {
            let start = end.saturating_add(*distance);
            *end = start.saturating_add(*length);
            Some(start..*end)
        })
    }
}

/// The ranges in order, with those that touch joined.
pub(crate) fn union(ranges: impl Iterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut all: Vec<Range<u64>> = ranges.filter(|range| !range.is_empty()).collect();
    all.sort_unstable_by_key(|range| range.start);
    all.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        kept.end = if touches { kept.end.max(next.end) } else { kept.end };
        touches
    });
    all
}
