//! The part of a run that writes one view.

use sealbus_crypto::ChunkCipher;
use sealbus_crypto::batch::{BatchHeader, Chunk, ChunkHeader, NO_PRIOR, Payload, Table, Ticks};
use sealbus_crypto::stack::{Filters, Transforms};
use sealbus_model::{Event, ParsedEvent, Rate, Time, View, ViewId};

use super::counts::ViewCount;
use super::partitions::{Group, Location, Partitions};
use crate::wire::snapshot::SealingView;

/// The writer of one view of a run, with its cipher, its numbering and its unsealed events.
pub(super) struct ViewWriter {
    sealing: SealingView,
    filters: Filters,
    /// The view's cipher. `None` for a view that this publisher cannot reach, and in a partitioned stream.
    cipher: Option<ChunkCipher>,
    /// The header of the next chunk, but for its count.
    next: ChunkHeader,
    /// The unsealed events. In a partitioned stream they are in `groups` instead.
    payload: Payload,
    groups: Vec<Group>,
    unsealed_bytes: usize,
    /// Whether it has been offered an event since it last settled.
    is_active: bool,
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
            sealing: view.clone(),
            filters,
            cipher,
            next,
            payload: Payload::default(),
            groups: Vec::new(),
            unsealed_bytes: 0,
            is_active: false,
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

    pub(super) fn view(&self) -> &View {
        &self.sealing.view
    }

    /// Notes that it is being offered an event. Returns whether that is the first since it last settled.
    pub(super) fn activate(&mut self) -> bool {
        !std::mem::replace(&mut self.is_active, true)
    }

    /// Keeps what the view lets through of the event. Returns how many bytes that adds, and how many chunks.
    pub(super) fn offer(&mut self, event: &ParsedEvent<'_>, location: Option<&Location<'_>>) -> (usize, usize) {
        let before = (self.unsealed_bytes, self.unsealed_chunks());
        if self.view().is_full() {
            self.keep(event.event(), location);
        } else if let Some(seen) = self.view().project(event) {
            self.keep(&seen, location);
        } else {
            let withheld = u64::from(self.view().withholds(event));
            (self.withheld, self.withheld_unsealed) = (self.withheld + withheld, self.withheld_unsealed + withheld);
        }
        (self.unsealed_bytes - before.0, self.unsealed_chunks() - before.1)
    }

    fn unsealed_chunks(&self) -> usize {
        self.groups.len() + usize::from(self.payload.count() > 0)
    }

    pub(super) fn note_loss(&mut self) {
        self.has_loss = true;
    }

    fn keep(&mut self, event: &Event, location: Option<&Location<'_>>) {
        match self.filters.pass(event) {
            Ok(true) => self.push(event, location),
            Ok(false) => {}
            Err(_) => self.has_loss = true,
        }
    }

    fn push(&mut self, event: &Event, location: Option<&Location<'_>>) {
        if let Some((prefix, path)) = location.map(|location| (location.prefix, location.path_in(&self.sealing)))
            && self.groups.last().is_none_or(|last| last.path != path)
        {
            self.groups.push(Group { prefix, path, payload: Payload::sized_for(event) });
        }
        let payload = self.groups.last_mut().map_or(&mut self.payload, |last| &mut last.payload);
        let before = payload.size();
        payload.push(event);
        self.unsealed_bytes += payload.size() - before;
    }

    pub(super) fn unsealed_bytes(&self) -> usize {
        self.unsealed_bytes
    }

    pub(super) fn has_loss(&self) -> bool {
        self.has_loss
    }

    /// Encrypts the unsealed events, and adds their chunks to `chunks`.
    pub(super) fn seal(
        &mut self,
        (batch, tick): (&BatchHeader, i64),
        lanes: Option<(&mut Partitions, &mut Table, &Transforms)>,
        chunks: &mut Vec<Chunk>,
    ) {
        self.unsealed_bytes = 0;
        let header = self.header(self.payload.count(), tick);
        if let Some((partitions, table, transforms)) = lanes {
            let mut groups = std::mem::take(&mut self.groups);
            for group in groups.drain(..) {
                let header = self.header(group.payload.count(), tick);
                let chunk = partitions.seal((batch, header), (group, &self.sealing), table, transforms);
                chunks.push(self.advance(batch, chunk));
            }
            self.groups = groups;
        } else if let Some(cipher) = self.cipher.as_mut().filter(|_| header.count > 0) {
            let chunk = Chunk::seal(batch, header, self.payload.take(), cipher);
            chunks.push(self.advance(batch, chunk));
        }
    }

    /// Numbers events that were erased before they were sealed. Call `seal` first.
    pub(super) fn seal_skipped(&mut self, batch: &BatchHeader, count: u32, tick: i64) -> Chunk {
        self.skipped += u64::from(count);
        self.advance(batch, Chunk::skipped(self.header(count, tick)))
    }

    fn is_reachable(&self) -> bool {
        !self.view().scopes().is_empty()
    }

    /// Numbers the event that is lost, so that subscribers hear of it. Call `seal` first.
    pub(super) fn seal_loss(&mut self, batch: &BatchHeader, tick: i64) -> Option<Chunk> {
        let header = self.header(1, tick);
        std::mem::take(&mut self.has_loss).then(|| self.advance(batch, Chunk::lost(header, None)))
    }

    /// Numbers events that were dropped before they reached the run, as a signed gap. Only the full view is told how many.
    /// The chunk has no tick, so that readers at every rate get it. Call `seal` first.
    pub(super) fn seal_gap(&mut self, batch: &BatchHeader, dropped: Option<u32>) -> Option<Chunk> {
        self.is_reachable().then_some(())?;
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
        self.next = chunk.header().mark_after(chunk.link(), batch.sealed_at);
        chunk
    }

    pub(super) fn mark(&self) -> ChunkHeader {
        self.next
    }

    /// The mark that ends a view which the new policy does not have.
    pub(super) fn into_last_mark(self) -> ChunkHeader {
        ChunkHeader { key_version: 0, ..self.next }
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
        (self.payload, self.groups, self.unsealed_bytes) = Default::default();
        self.withheld -= std::mem::take(&mut self.withheld_unsealed);
    }

    /// Notes that every event offered so far is sealed, or needs no batch.
    pub(super) fn settle(&mut self) {
        (self.withheld_unsealed, self.is_active) = (0, false);
    }

    pub(super) fn count(&self) -> ViewCount {
        let unsealed = self.groups.iter().map(|group| &group.payload).chain([&self.payload]).map(Payload::count);
        let events = self.next.first - self.skipped + unsealed.map(u64::from).sum::<u64>();
        ViewCount { id: self.id(), is_reachable: self.is_reachable(), events, withheld: self.withheld }
    }
}
