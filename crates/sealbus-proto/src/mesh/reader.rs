//! Opening what a peer has been sent. This is kept apart from forwarding, whose timing then shows nothing of what
//! opens.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use sealbus_crypto::ChunkCipher;
use sealbus_crypto::batch::{Chunk, Payload, SharedBatch};
use sealbus_crypto::module::Failure;
use sealbus_model::mesh::Cell;
use sealbus_model::{Event, Filter, ParsedEvent, RunId, Time, View, ViewId};

use super::labelling::{advertised, commitment};
use super::peer::Arrival;
use super::pseudonym::{pseudonym, run_of};
use super::substream::{CellOrder, Substream};
use crate::subscribe::{Delivery, Fault, Notice, Received};

/// The most bytes of events that wait for earlier ones of their cells. Past it, they are delivered after a gap.
const MAX_HELD_BYTES: usize = 64 << 20;

/// The part of a mesh subscription that opens capsules and chunks, and puts each cell's events in order.
pub struct MeshReader {
    started_at: Time,
    runs: BTreeMap<RunId, RunReader>,
}

/// A reader's state for one run.
struct RunReader {
    id: RunId,
    publisher: Arc<str>,
    /// The capsules that have been tried, by substream. `None` for one that no key opens.
    substreams: BTreeMap<u32, Option<OpenedCapsule>>,
    /// The sequence number and the substream of each cell's last event.
    last: HashMap<(ViewId, Arc<Cell>), (u64, u32)>,
    /// How many rounds have come whole, or have been reported missing.
    rounds: u64,
    /// The opened chunks that are not yet delivered, by round, first sequence number and substream. Each thus comes
    /// after those that it waits for.
    held: BTreeMap<(u64, u64, u32), OpenedChunk>,
    held_bytes: usize,
}

/// The content of a capsule that this subscriber could open.
struct OpenedCapsule {
    cell: Arc<Cell>,
    /// What can be checked in this view of the publisher's grants.
    allowed: View,
    /// The substream's cipher, or why its chunks cannot be accepted.
    cipher: Result<ChunkCipher, Fault>,
}

/// A decrypted chunk that waits for its turn.
struct OpenedChunk {
    cell_key: (ViewId, Arc<Cell>),
    order: CellOrder,
    /// The events that the filters want, each with its sequence number.
    events: Vec<(u64, Event)>,
    bytes: usize,
}

impl MeshReader {
    /// Makes a reader that delivers nothing sealed before `started_at`.
    pub fn new(started_at: Time) -> Self {
        Self { started_at, runs: BTreeMap::new() }
    }

    /// Takes one arrival, and adds to `out` what can now be delivered. Without filters, every event that opens is
    /// delivered.
    pub fn handle(&mut self, arrival: Arrival, filters: &[Filter], out: &mut Vec<Delivery>) {
        match arrival {
            Arrival::Notice(notice) => out.push(Delivery::Notice(notice)),
            Arrival::Batch(batch, substreams) => {
                let header = batch.batch().header();
                let (is_wanted, run) = (header.sealed_at >= self.started_at, self.run(header.run));
                run.take(&batch, &substreams, is_wanted.then_some(filters), out);
                run.release(out);
            }
            Arrival::Missing(substreams) => {
                let Some(run) = substreams.first().map(|substream| self.run(run_of(substream.ticket.holder.id))) else {
                    return;
                };
                if substreams.iter().any(|substream| run.opened(substream).is_some()) {
                    out.push(run.gap());
                }
            }
            Arrival::Complete { run: id, rounds, substreams_from } => {
                let run = self.run(id);
                run.rounds = rounds;
                run.release(out);
                if run.substreams.first_key_value().is_some_and(|(first, _)| *first < substreams_from) {
                    run.substreams = run.substreams.split_off(&substreams_from);
                    run.last.retain(|_, (_, substream)| *substream >= substreams_from);
                }
                if rounds == u64::MAX {
                    self.runs.remove(&id);
                }
            }
        }
    }

    fn run(&mut self, id: RunId) -> &mut RunReader {
        self.runs.entry(id).or_insert_with(|| {
            let (substreams, last, rounds, held, held_bytes) = Default::default();
            RunReader { id, publisher: pseudonym(id), substreams, last, rounds, held, held_bytes }
        })
    }
}

impl RunReader {
    /// Opens a batch's chunks into `held`. With `None` for `filters`, the events only count as having come.
    fn take(
        &mut self,
        batch: &SharedBatch,
        substreams: &[Arc<Substream>],
        filters: Option<&[Filter]>,
        out: &mut Vec<Delivery>,
    ) {
        for chunk in batch.verified().chunks() {
            let (header, round) = (chunk.header(), batch.batch().header().number);
            let Ok(index) = substreams.binary_search_by_key(&header.view.0, |substream| substream.number()) else {
                continue;
            };
            let Some(opened) = self.opened(&substreams[index]) else { continue };
            match opened.open(batch, chunk, &substreams[index], filters) {
                Ok(opened_chunk) => {
                    self.held_bytes += opened_chunk.bytes;
                    let replaced = self.held.insert((round, opened_chunk.order.seqs[0], header.view.0), opened_chunk);
                    self.held_bytes -= replaced.map_or(0, |opened_chunk| opened_chunk.bytes);
                }
                Err(_) if filters.is_none() => {}
                Err(fault) => {
                    let (publisher, events) = (self.publisher.clone(), header.first..header.end());
                    out.push(Delivery::Notice(Notice::CannotOpen { publisher, run: self.id, events, fault }));
                }
            }
        }
    }

    fn opened(&mut self, substream: &Substream) -> Option<&mut OpenedCapsule> {
        self.substreams.entry(substream.number()).or_insert_with(|| OpenedCapsule::of(substream)).as_mut()
    }

    /// Delivers the held chunks that wait for nothing. Events that become ready together come in the order in which
    /// they were published.
    fn release(&mut self, out: &mut Vec<Delivery>) {
        let (is_overfull, mut ready) = (self.held_bytes > MAX_HELD_BYTES, Vec::new());
        out.extend(is_overfull.then(|| self.gap()));
        self.held.retain(|(round, first, substream), opened_chunk| {
            let last = self.last.get(&opened_chunk.cell_key).map(|(seq, _)| *seq);
            let follows = last.is_some() && last == opened_chunk.order.previous;
            if !follows && self.rounds < opened_chunk.order.rounds_before.min(round.saturating_add(1)) && !is_overfull {
                return true;
            }
            // Anything else is a duplicate, or has been reported as a gap.
            if let Some(newest) = opened_chunk.order.seqs.last().filter(|_| last < Some(*first)) {
                self.last.insert(opened_chunk.cell_key.clone(), (*newest, *substream));
                ready.extend(
                    opened_chunk.events.drain(..).map(|(seq, event)| (*round, seq, opened_chunk.cell_key.0, event)),
                );
            }
            self.held_bytes -= opened_chunk.bytes;
            false
        });
        ready.sort_by_key(|(round, seq, ..)| (*round, *seq));
        let received = |(_, seq, view, event)| Received {
            publisher: self.publisher.clone(),
            run: self.id,
            seq,
            number: seq,
            event,
            view,
            order: None,
        };
        out.extend(ready.into_iter().map(received).map(Delivery::Event));
    }

    fn gap(&self) -> Delivery {
        Delivery::Notice(Notice::Gap { publisher: Some(self.publisher.clone()), run: Some(self.id), missing: None })
    }
}

impl OpenedCapsule {
    /// Opens a substream's capsule. `None` if this subscriber's keys and grants do not cover it.
    fn of(substream: &Substream) -> Option<Self> {
        let term_keys = substream.term_keys.as_ref()?;
        let schema = &term_keys.labelling.schema;
        let labels_of =
            |content: &[u8]| Some(term_keys.labelling.labels(substream.term(), &schema.decode_cell(content)?.0));
        let open = |key| substream.announcement.capsule.open(key, &term_keys.parameters, &substream.context, labels_of);
        let (content, key) = term_keys.keys.iter().find_map(open)?;
        let (cell, advertisement) = schema.decode_cell(&content)?;
        term_keys.regions.iter().any(|region| region.contains(&cell)).then_some(())?;
        let allowed =
            advertised(advertisement).filter(|_| commitment(advertisement) == substream.ticket.what.commitment);
        let allowed =
            allowed.filter(|allowed| schema.granted_regions(allowed).iter().any(|region| region.contains(&cell)));
        let transforms = term_keys.transforms.as_ref().map_err(|fault| *fault);
        let cipher = transforms.map(|transforms| key.for_run(run_of(substream.ticket.holder.id), transforms));
        Some(match allowed {
            Some(allowed) => Self { cell: cell.into(), allowed: allowed.checkable_in(&term_keys.view), cipher },
            None => Self { cell: cell.into(), allowed: View::new([]), cipher: Err(Fault::OutsideGrant) },
        })
    }

    /// Decrypts and checks one chunk. The whole chunk fails if one event is outside the capsule's cell or the
    /// publisher's advertisement.
    fn open(
        &mut self,
        batch: &SharedBatch,
        chunk: &Chunk,
        substream: &Substream,
        filters: Option<&[Filter]>,
    ) -> Result<OpenedChunk, Fault> {
        let (cipher, count) = (self.cipher.as_mut().map_err(|fault| *fault)?, chunk.header().count);
        let mut plaintext = batch.verified().open_bytes(chunk, cipher).map_err(|failure| match failure {
            Failure::Module => Fault::ModuleFailed,
            Failure::NotAuthentic => Fault::Undecryptable,
        })?;
        let bytes = plaintext.len() + 128 * (count as usize).min(plaintext.len());
        let order = CellOrder::take_from(&mut plaintext, count).ok_or(Fault::Undecryptable)?;
        let all = Payload::decode(plaintext, count).ok_or(Fault::Undecryptable)?;
        let schema = &substream.term_keys.as_ref().ok_or(Fault::NoKey)?.labelling.schema;
        let mut events = Vec::with_capacity(all.len());
        for (seq, event) in order.seqs.iter().zip(all) {
            let parsed = ParsedEvent::new(&event);
            if !schema.cell_of(&parsed).is_ok_and(|cell| cell == *self.cell) {
                return Err(Fault::Undecryptable);
            }
            if !self.allowed.is_full() && !self.allowed.admits(&parsed) {
                return Err(Fault::OutsideGrant);
            }
            if filters.is_some_and(|filters| filters.is_empty() || parsed.matches_any(filters)) {
                events.push((*seq, event));
            }
        }
        Ok(OpenedChunk { cell_key: (substream.announcement.view, self.cell.clone()), order, events, bytes })
    }
}
