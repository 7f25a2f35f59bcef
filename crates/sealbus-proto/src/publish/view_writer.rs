//! The part of a run that writes one view.

use sealbus_crypto::ChunkCipher;
use sealbus_crypto::batch::{BatchHeader, Chunk, ChunkHeader, NO_PRIOR, Payload, Ticks};
use sealbus_crypto::stack::Filters;
use sealbus_model::{Event, ParsedEvent, Rate, Time, View, ViewId};

use super::counts::ViewCount;
use crate::wire::snapshot::SealingView;

/// The writer of one view of a run, with its cipher, its numbering and its unsealed events.
pub(super) struct ViewWriter {
    view: View,
    filters: Filters,
    /// The view's cipher. `None` for a view that this publisher cannot reach.
    cipher: Option<ChunkCipher>,
    /// The header of the next chunk, but for its count.
    next: ChunkHeader,
    payload: Payload,
    /// Whether the event after those in `payload` is lost.
    has_loss: bool,
    withheld: u64,
    /// How many of those belong to the batch that is being gathered.
    withheld_unsealed: u64,
    /// How many of its sequence numbers stand for gaps.
    skipped: u64,
}

impl ViewWriter {
    /// Makes a writer. Its numbering goes on from `earlier`, the writer of the same view under the previous policy.
    pub(super) fn new(
        view: &SealingView,
        filters: Filters,
        cipher: Option<ChunkCipher>,
        earlier: Option<Self>,
    ) -> Self {
        let fresh = ChunkHeader {
            view: view.id,
            key_version: 0,
            first: 0,
            count: 0,
            ticks: None,
            prior_at: Time::MIN,
            prior: NO_PRIOR,
        };
        let (withheld, skipped) = earlier.as_ref().map_or((0, 0), |writer| (writer.withheld, writer.skipped));
        let next = ChunkHeader { key_version: view.key_version, ..earlier.map_or(fresh, |writer| writer.next) };
        Self {
            view: view.view.clone(),
            filters,
            cipher,
            next,
            payload: Payload::default(),
            has_loss: false,
            withheld,
            withheld_unsealed: 0,
            skipped,
        }
    }

    /// Sets the stream's rate. A change resets the ticks, since those of another rate cannot be compared.
    pub(super) fn set_rate(&mut self, rate: Option<Rate>) {
        if self.next.ticks.map(|ticks| ticks.rate) != rate {
            self.next.ticks =
                rate.map(|rate| Ticks { rate, own: Ticks::NONE, prior: Ticks::NONE, rising_from: self.next.first });
        }
    }

    fn header(&self, count: u32, tick: i64) -> ChunkHeader {
        ChunkHeader { count, ticks: self.next.ticks.map(|ticks| Ticks { own: tick, ..ticks }), ..self.next }
    }

    pub(super) fn id(&self) -> ViewId {
        self.next.view
    }

    pub(super) fn key_version(&self) -> (ViewId, u32) {
        (self.next.view, self.next.key_version)
    }

    /// Keeps what the view lets through of the event, and returns the size of that.
    pub(super) fn offer(&mut self, event: &ParsedEvent<'_>) -> usize {
        let before = self.payload.size();
        if self.view.is_full() {
            self.keep(event.event());
        } else if let Some(seen) = self.view.project(event) {
            self.keep(&seen);
        } else {
            let withheld = u64::from(self.view.withholds(event));
            (self.withheld, self.withheld_unsealed) = (self.withheld + withheld, self.withheld_unsealed + withheld);
        }
        self.payload.size() - before
    }

    pub(super) fn note_loss(&mut self) {
        self.has_loss = true;
    }

    fn keep(&mut self, event: &Event) {
        match self.filters.pass(event) {
            Ok(true) => self.payload.push(event),
            Ok(false) => {}
            Err(_) => self.has_loss = true,
        }
    }

    pub(super) fn unsealed_bytes(&self) -> usize {
        self.payload.size()
    }

    pub(super) fn has_loss(&self) -> bool {
        self.has_loss
    }

    /// Encrypts the unsealed events into a chunk. `None` if there are none.
    pub(super) fn seal(&mut self, batch: &BatchHeader, tick: i64) -> Option<Chunk> {
        let header = Some(self.header(self.payload.count(), tick)).filter(|header| header.count > 0)?;
        let chunk = Chunk::seal(batch, header, self.payload.take(), self.cipher.as_mut()?);
        Some(self.advance(batch, chunk))
    }

    /// Numbers the event that is lost, so that subscribers hear of it. Call `seal` first.
    pub(super) fn seal_loss(&mut self, batch: &BatchHeader, tick: i64) -> Option<Chunk> {
        let header = self.header(1, tick);
        std::mem::take(&mut self.has_loss).then(|| self.advance(batch, Chunk::lost(header)))
    }

    /// Numbers events that were dropped before they reached the run, as a signed gap. Only the full view is told how many.
    /// The chunk has no tick, so that readers at every rate get it. Call `seal` first.
    pub(super) fn seal_gap(&mut self, batch: &BatchHeader, dropped: Option<u32>) -> Option<Chunk> {
        self.cipher.as_ref()?;
        let (count, ticks) = (dropped.filter(|_| self.id() == ViewId::FULL), self.next.ticks);
        let header = ChunkHeader { count: count.unwrap_or(1), ticks: None, ..self.next };
        let chunk = self.advance(batch, Chunk::dropped(header, count.is_some()));
        // No later chunk may excuse a relay that leaves this one out.
        self.next.ticks = ticks.map(|ticks| Ticks { rising_from: header.end() - 1, ..ticks });
        self.skipped += u64::from(header.count);
        Some(chunk)
    }

    /// Moves the numbering and the hash chain past a chunk.
    fn advance(&mut self, batch: &BatchHeader, chunk: Chunk) -> Chunk {
        self.next = ChunkHeader {
            first: chunk.header().end(),
            ticks: chunk.header().ticks_after(),
            prior_at: batch.sealed_at,
            prior: chunk.link(),
            ..self.next
        };
        chunk
    }

    pub(super) fn mark(&self) -> Chunk {
        Chunk::mark(self.next)
    }

    /// The mark that ends a view which the new policy does not have.
    pub(super) fn into_last_mark(self) -> Chunk {
        Chunk::mark(ChunkHeader { key_version: 0, ..self.next })
    }

    /// Dates the chunk before the next one to the time of a policy switch. A subscriber that never saw the switch can
    /// then tell that it may have missed events in the view that it read before.
    pub(super) fn note_switch(&mut self, at: Time) {
        self.next.prior_at = at;
    }

    /// When the view last had events, or the run last changed policy.
    pub(super) fn last_active_at(&self) -> Time {
        self.next.prior_at
    }

    /// Drops the unsealed events, which are to be offered again under a new policy.
    pub(super) fn discard_unsealed(&mut self) {
        drop(self.payload.take());
        self.withheld -= std::mem::take(&mut self.withheld_unsealed);
    }

    /// Notes that every event offered so far is sealed, or needs no batch.
    pub(super) fn settle(&mut self) {
        self.withheld_unsealed = 0;
    }

    pub(super) fn count(&self) -> ViewCount {
        let events = self.next.first - self.skipped + u64::from(self.payload.count());
        ViewCount { id: self.id(), is_reachable: self.cipher.is_some(), events, withheld: self.withheld }
    }
}
