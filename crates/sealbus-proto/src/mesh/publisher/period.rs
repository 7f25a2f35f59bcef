//! Key periods: the stretches of a run in which its ticket and its view keys stay the same.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use sealbus_crypto::ChunkCipher;
use sealbus_crypto::batch::{BatchHeader, Chunk, ChunkHeader, NO_PRIOR, Payload};
use sealbus_crypto::mesh::Signer;
use sealbus_crypto::stack::Transforms;
use sealbus_model::mesh::Cell;
use sealbus_model::{Event, Time, ViewId};

use super::capsules::{HeldTicket, SealedCapsule};
use crate::mesh::limits::MAX_SUBSTREAMS;
use crate::mesh::pseudonym::run_of;
use crate::mesh::substream::{CellOrder, Substream};
use crate::publish::limits::max_content_bytes;
use crate::wire::mesh::{Announcement, KeyTerm, Message, Signed};
use crate::wire::snapshot::SealingView;

/// The most bytes of capsules in use, which every peer must keep.
const MAX_CAPSULE_BYTES: usize = 16 << 20;

/// The substreams that a run has under one ticket and one set of view keys.
pub(super) struct KeyPeriod {
    pub(super) held_ticket: Arc<HeldTicket>,
    pub(super) policy: u64,
    pub(super) views: Vec<SealingView>,
    pub(super) max_content_bytes: usize,
    pub(super) first_substream: u32,
    transforms: Transforms,
    /// How many rounds came before the period.
    rounds_before: u64,
    substreams: Vec<OpenSubstream>,
    /// For each view, the index of each cell's newest substream.
    newest: Vec<HashMap<Cell, usize>>,
    capsule_bytes: usize,
    /// The indexes of the substreams that have unsealed events.
    unsealed: Vec<usize>,
    /// How many events each substream has had in this round, by index.
    counts: BTreeMap<usize, u32>,
}

/// The writer of one substream, with its cipher and its unsealed events.
struct OpenSubstream {
    substream: Arc<Substream>,
    cipher: ChunkCipher,
    /// How many events it has sealed.
    sealed: u64,
    payload: Payload,
    order: CellOrder,
    /// The number and the round of the cell's last event.
    last: Option<(u64, u64)>,
}

impl KeyPeriod {
    pub(super) fn new(
        held_ticket: Arc<HeldTicket>,
        policy: u64,
        views: &[SealingView],
        transforms: Transforms,
        after: Option<&Self>,
        rounds_before: u64,
    ) -> Self {
        Self {
            held_ticket,
            policy,
            views: views.to_vec(),
            max_content_bytes: max_content_bytes(&transforms),
            first_substream: after.map_or(0, Self::next_substream),
            transforms,
            rounds_before,
            substreams: Vec::new(),
            newest: vec![HashMap::new(); views.len()],
            capsule_bytes: 0,
            unsealed: Vec::new(),
            counts: BTreeMap::new(),
        }
    }

    pub(super) fn next_substream(&self) -> u32 {
        self.first_substream.saturating_add(self.substreams.len() as u32)
    }

    /// Whether the next event might need more substreams than are left, or the capsules are too large.
    pub(super) fn is_full(&self) -> bool {
        self.substreams.len() + self.views.len() > MAX_SUBSTREAMS || self.capsule_bytes > MAX_CAPSULE_BYTES
    }

    pub(super) fn term(&self, view: usize) -> KeyTerm {
        KeyTerm {
            epoch: self.held_ticket.ticket.epoch,
            view: self.views[view].id,
            key_version: self.views[view].key_version,
        }
    }

    /// The cells in use, each with its view's index.
    pub(super) fn cells(&self) -> Vec<(usize, Cell)> {
        let each =
            self.newest.iter().enumerate().flat_map(|(view, cells)| cells.keys().map(move |cell| (view, cell.clone())));
        let mut cells: Vec<_> = each.collect();
        cells.sort();
        cells
    }

    /// The index of the substream for the cell's next event. `None` if that needs a new capsule.
    pub(super) fn substream_of(&self, view: usize, cell: &Cell, limit: Option<u64>) -> Option<usize> {
        let has_room = |substream: &OpenSubstream| {
            limit.is_none_or(|limit| substream.sealed + u64::from(substream.payload.count()) < limit)
        };
        self.newest[view].get(cell).copied().filter(|index| has_room(&self.substreams[*index]))
    }

    /// Begins a substream under a new capsule, and returns its index.
    pub(super) fn add_substream(&mut self, view: usize, sealed: SealedCapsule, signer: &Signer) -> usize {
        let (SealedCapsule { job, capsule, tags, key }, HeldTicket { signed, ticket, context, .. }) =
            (sealed, &*self.held_ticket);
        let (substream, policy, KeyTerm { view: id, key_version, .. }) = (self.next_substream(), self.policy, job.term);
        let announcement =
            Announcement { ticket: signed.clone(), substream, policy, view: id, key_version, capsule, tags };
        let frame = Message::Capsule(Signed::new(&announcement, signer)).encode();
        self.capsule_bytes += frame.len();
        let last =
            self.newest[view].insert(job.cell, self.substreams.len()).and_then(|earlier| self.substreams[earlier].last);
        let (ticket, context, (is_buffered, is_queued)) = (ticket.clone(), *context, Default::default());
        self.substreams.push(OpenSubstream {
            cipher: key.for_run(run_of(ticket.holder.id), &self.transforms),
            substream: Substream {
                announcement,
                ticket,
                context,
                frame,
                virtual_peers: 0,
                term_keys: None,
                is_buffered,
                is_queued,
            }
            .into(),
            sealed: 0,
            payload: Payload::default(),
            order: CellOrder::default(),
            last,
        });
        self.substreams.len() - 1
    }

    /// Adds an event to a substream. Returns how many bytes it took, and how many the substream now has unsealed.
    pub(super) fn push(&mut self, index: usize, event: &Event, seq: u64, round: u64) -> (usize, usize) {
        let substream = &mut self.substreams[index];
        let before = substream.payload.size();
        if before == 0 {
            self.unsealed.push(index);
            substream.order.previous = substream.last.map(|(seq, _)| seq);
            substream.order.rounds_before = substream.last.map_or(self.rounds_before, |(_, round)| round + 1);
        }
        substream.payload.push(event);
        substream.order.seqs.push(seq);
        substream.last = Some((seq, round));
        (substream.payload.size() - before + 8, substream.payload.size() + 8 * substream.order.seqs.len())
    }

    pub(super) fn unsealed_substreams(&self) -> usize {
        self.unsealed.len()
    }

    /// Seals the waiting events into chunks. They are in the order of their substreams, which says nothing of the order
    /// of the events.
    pub(super) fn seal(&mut self, batch: &BatchHeader) -> Vec<(Chunk, Arc<Substream>)> {
        self.unsealed.sort_unstable();
        let seal = |index: usize| {
            let substream = &mut self.substreams[index];
            let (view, first, count) =
                (ViewId(substream.substream.number()), substream.sealed, substream.payload.count());
            let header =
                ChunkHeader { view, key_version: 1, first, count, ticks: None, prior_at: Time::MIN, prior: NO_PRIOR };
            let mut plaintext = std::mem::take(&mut substream.payload).into_bytes();
            substream.order.append_to(&mut plaintext);
            substream.order.seqs.clear();
            substream.sealed = header.end();
            *self.counts.entry(index).or_default() += count;
            (Chunk::seal_bytes(batch, (header, None), plaintext, &mut substream.cipher), substream.substream.clone())
        };
        self.unsealed.drain(..).map(seal).collect()
    }

    /// Returns the substreams of the round that ends, each with how many events it had.
    pub(super) fn take_counts(&mut self) -> Vec<(Arc<Substream>, u32)> {
        let counts = std::mem::take(&mut self.counts);
        counts.into_iter().map(|(index, count)| (self.substreams[index].substream.clone(), count)).collect()
    }
}
