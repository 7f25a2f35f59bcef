//! Which batches a relay has, and so which it lacks and where those belong.

use std::collections::BTreeMap;
use std::io;
use std::ops::{Range, RangeInclusive};

use sealbus_model::{NodeId, RunId, Time};

use crate::log::{COPIES_START, Disk, Layout, Log};
use crate::relay::source::list;
use crate::wire::copy::{CopyMark, Span};

/// The batches that a log has or has had, as its indexes show them. It remembers expired ones, which are then not
/// copied again.
#[derive(Debug)]
pub(super) struct Inventory {
    /// Each run's spans in order, with those that touch joined. Their offsets are where they begin and end.
    runs: BTreeMap<(NodeId, RunId), Vec<Span>>,
    /// Each publisher's runs, by their numbers.
    serials: BTreeMap<(NodeId, u64), RunId>,
    /// The number after the highest of each run that was put at the end of the log.
    received_to: BTreeMap<(NodeId, RunId), u64>,
    mark: CopyMark,
}

/// One batch that has been copied, and has yet to be given its place.
#[derive(Debug)]
pub(super) struct Copied {
    pub(super) signer: NodeId,
    pub(super) run: RunId,
    pub(super) serial: u64,
    pub(super) number: u64,
    pub(super) stored_at: Time,
    pub(super) offsets: Range<u64>,
}

/// For each run, by its publisher and its number, the position that its latest copies have been given.
type Floors = BTreeMap<(NodeId, u64, RunId), u64>;

impl Inventory {
    pub(super) fn new(first_mark: CopyMark) -> Self {
        Self { runs: BTreeMap::new(), serials: BTreeMap::new(), received_to: BTreeMap::new(), mark: first_mark }
    }

    /// Takes in what the log has gained since the last call.
    pub(super) fn update<D: Disk>(&mut self, log: &Log<D>) -> io::Result<()> {
        loop {
            let listing = list(log, self.mark)?;
            listing.spans.into_iter().for_each(|span| self.add(span));
            self.mark = listing.mark;
            if listing.bytes_left == 0 {
                return Ok(());
            }
        }
    }

    fn add(&mut self, mut span: Span) {
        // A batch that is read after a later one of its run is of no use to subscribers, so it does not count.
        if span.offsets.start < COPIES_START {
            let reached = self.received_to.entry((span.signer, span.run)).or_default();
            span.numbers.start = span.numbers.start.max(*reached);
            *reached = span.numbers.end.max(*reached);
        }
        if span.numbers.is_empty() {
            return;
        }
        self.serials.extend((span.serial > 0).then_some(((span.signer, span.serial), span.run)));
        let spans = self.runs.entry((span.signer, span.run)).or_default();
        spans.insert(spans.partition_point(|known| known.numbers.start <= span.numbers.start), span);
        spans.dedup_by(|next, kept| {
            let touches = next.numbers.start <= kept.numbers.end;
            if touches && next.numbers.end > kept.numbers.end {
                (kept.numbers.end, kept.offsets.end) = (next.numbers.end, next.offsets.end);
            }
            touches
        });
    }

    /// The parts of another log's span that this one lacks.
    pub(super) fn lacking(&self, span: &Span) -> Vec<Span> {
        let (mut parts, mut from) = (Vec::new(), span.numbers.start);
        let all = self.spans_of(span.signer, span.run);
        let later = all[all.partition_point(|held| held.numbers.end <= from)..].iter().map(|held| held.numbers.clone());
        let held = later.take_while(|held| held.start < span.numbers.end);
        for held in held.chain(std::iter::once(u64::MAX..u64::MAX)) {
            let numbers = from..held.start.min(span.numbers.end);
            parts.extend((!numbers.is_empty()).then(|| Span { numbers, ..span.clone() }));
            from = from.max(held.end);
        }
        parts
    }

    /// Whether the log has no later batch of a lacking span's run.
    pub(super) fn is_tail(&self, span: &Span) -> bool {
        self.spans_of(span.signer, span.run).last().is_none_or(|last| last.numbers.end <= span.numbers.start)
    }

    /// Whether a lacking span belongs before a later run of its publisher that the log has.
    pub(super) fn precedes_next_run(&self, span: &Span) -> bool {
        let is_unknown = self.spans_of(span.signer, span.run).is_empty();
        self.next_run(span.signer, span.serial).is_some_and(|next| is_unknown || span.sealed_at <= next.stored_at)
    }

    /// Cuts copied batches into stretches, and gives each the position at which it is to be read. The result is in the
    /// order of those. `end` is the offset after all that the inventory has.
    ///
    /// A stretch goes between the batches before and after it in each of its runs. Within that, it goes by its time.
    pub(super) fn place(&self, batches: &[Copied], layout: &Layout, end: u64) -> Vec<(u64, Range<u64>)> {
        let (mut places, mut floors) = (Vec::new(), Floors::new());
        let (mut rest, end) = (batches, layout.next_position_of(end));
        while !rest.is_empty() {
            let (mut low, mut high, mut count) = (0, end, 0);
            for batch in rest {
                let bounds = self.bounds(batch, &floors, layout, end);
                if count > 0 && (*bounds.start() > high || *bounds.end() < low) {
                    break;
                }
                (low, high, count) = (low.max(*bounds.start()), high.min(*bounds.end()), count + 1);
            }
            let stretch;
            (stretch, rest) = rest.split_at(count);
            let later = self.runs.values().flatten().filter(|span| span.stored_at > stretch[count - 1].stored_at);
            let by_time =
                later.min_by_key(|span| span.stored_at).map(|span| layout.next_position_of(span.offsets.start));
            let position = by_time.unwrap_or(end).min(high).max(low);
            floors.extend(stretch.iter().map(|batch| ((batch.signer, batch.serial, batch.run), position)));
            places.push((position, stretch[0].offsets.start..stretch[count - 1].offsets.end));
        }
        places.sort_by_key(|(position, _)| *position);
        places
    }

    /// The positions at which a batch would be in order. It also goes between its publisher's other runs, if it can.
    /// One that has meanwhile come from its publisher goes after that.
    fn bounds(&self, batch: &Copied, floors: &Floors, layout: &Layout, end: u64) -> RangeInclusive<u64> {
        let (&Copied { signer, serial, run, .. }, spans) = (batch, self.spans_of(batch.signer, batch.run));
        let (before, after) = spans.split_at(spans.partition_point(|span| span.numbers.start <= batch.number));
        let start_of = |span: &Span| layout.next_position_of(span.offsets.start);
        let end_of = |span: &Span| layout.next_position_of(span.offsets.end - 1) + 1;
        let low = before.last().map(end_of).max(floors.get(&(signer, serial, run)).copied()).unwrap_or(0).min(end);
        let next_run = || self.next_run(signer, serial).map(start_of).filter(|start| *start >= low);
        let high = after.first().map(start_of).or_else(next_run).unwrap_or(end).clamp(low, end);

        let stored = self.serials.range((signer, 0)..(signer, serial)).next_back();
        let stored = stored.and_then(|(_, run)| self.spans_of(signer, *run).last()).map(end_of);
        let lowest = RunId::from_bytes([0; 16]);
        let copied = floors.range((signer, 0, lowest)..(signer, serial, lowest)).next_back().map(|(_, at)| *at);
        stored.max(copied).filter(|earlier_run| *earlier_run <= high).map_or(low, |end| end.max(low))..=high
    }

    /// The first span of the publisher's next run after this number.
    fn next_run(&self, signer: NodeId, serial: u64) -> Option<&Span> {
        let (_, run) = self.serials.range((signer, serial.checked_add(1)?)..=(signer, u64::MAX)).next()?;
        self.spans_of(signer, *run).first()
    }

    fn spans_of(&self, signer: NodeId, run: RunId) -> &[Span] {
        self.runs.get(&(signer, run)).map_or(&[], Vec::as_slice)
    }
}
