//! One view's share of a run: its key, its numbering and its unsealed events.

use sealbus_crypto::ChunkCipher;
use sealbus_crypto::batch::{BatchHeader, Chunk, ChunkHeader, NO_PRIOR, Payload, Ticks};
use sealbus_crypto::stack::Filters;
use sealbus_model::{Event, Parsed, Rate, Time, View, ViewId};

use super::counts::ViewTally;
use crate::wire::snapshot::SealingView;

pub(super) struct ViewWriter {
    view: View,
    filters: Filters,
    /// `None` for a view that this publisher cannot reach.
    cipher: Option<ChunkCipher>,
    /// The header of the next chunk, but for its count.
    next: ChunkHeader,
    payload: Payload,
    /// A filter failed on the event after those in `payload`.
    has_loss: bool,
    withheld: u64,
}

impl ViewWriter {
    /// Numbering goes on from `earlier`, the same view under the previous policy.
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
        let withheld = earlier.as_ref().map_or(0, |writer| writer.withheld);
        let next = ChunkHeader { key_version: view.key_version, ..earlier.map_or(fresh, |writer| writer.next) };
        Self { view: view.view.clone(), filters, cipher, next, payload: Payload::default(), has_loss: false, withheld }
    }

    /// Ticks at another rate say nothing of these.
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

    /// Keeps what the view lets through of the event, and returns its size.
    pub(super) fn offer(&mut self, event: &Parsed<'_>) -> usize {
        let before = self.payload.size();
        if self.view.is_full() {
            self.keep(event.event());
        } else if let Some(seen) = self.view.project(event) {
            self.keep(&seen);
        } else {
            self.withheld += u64::from(self.view.withholds(event));
        }
        self.payload.size() - before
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

    pub(super) fn seal(&mut self, batch: &BatchHeader, tick: i64) -> Option<Chunk> {
        let header = Some(self.header(self.payload.count(), tick)).filter(|header| header.count > 0)?;
        let chunk = Chunk::seal(batch, header, self.payload.take(), self.cipher.as_mut()?);
        Some(self.advance(batch, chunk))
    }

    /// Numbers the event that a filter failed on, so that subscribers hear of it. Call `seal` first.
    pub(super) fn seal_loss(&mut self, batch: &BatchHeader, tick: i64) -> Option<Chunk> {
        let header = self.header(1, tick);
        std::mem::take(&mut self.has_loss).then(|| self.advance(batch, Chunk::lost(header)))
    }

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

    pub(super) fn into_last_mark(self) -> Chunk {
        Chunk::mark(ChunkHeader { key_version: 0, ..self.next })
    }

    /// A subscriber that never saw the switch may have missed events in the view that it read before.
    pub(super) fn note_switch(&mut self, at: Time) {
        self.next.prior_at = at;
    }

    pub(super) fn tally(&self) -> ViewTally {
        let events = self.next.first + u64::from(self.payload.count());
        ViewTally { id: self.id(), is_reachable: self.cipher.is_some(), events, withheld: self.withheld }
    }
}
