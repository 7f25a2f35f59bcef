//! The lanes that a run has under one ticket and one set of view keys.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use sealbus_crypto::ChunkCipher;
use sealbus_crypto::batch::{BatchHeader, Chunk, ChunkHeader, NO_PRIOR, Payload};
use sealbus_crypto::mesh::Signer;
use sealbus_crypto::stack::Transforms;
use sealbus_model::mesh::Cell;
use sealbus_model::{Event, Time, ViewId};

use super::capsules::{Permit, SealedCapsule};
use crate::mesh::limits::MAX_LANES;
use crate::mesh::pseudonym::run_of;
use crate::mesh::substream::{Lane, Order};
use crate::publish::limits::max_content_bytes;
use crate::wire::mesh::{Announcement, Message, Signed, Term};
use crate::wire::snapshot::SealingView;

/// Of the capsules in use, which every peer keeps.
const MAX_CAPSULE_BYTES: usize = 16 << 20;

pub(super) struct Period {
    pub(super) permit: Arc<Permit>,
    pub(super) policy: u64,
    pub(super) views: Vec<SealingView>,
    pub(super) max_content_bytes: usize,
    pub(super) first_lane: u32,
    transforms: Transforms,
    /// The rounds that came before it.
    rounds_before: u64,
    lanes: Vec<OpenLane>,
    /// For each view, the place of each cell's newest lane.
    newest: Vec<HashMap<Cell, usize>>,
    capsule_bytes: usize,
    unsealed: Vec<usize>,
    /// How many events each lane has had in this round.
    counts: BTreeMap<usize, u32>,
}

struct OpenLane {
    lane: Arc<Lane>,
    cipher: ChunkCipher,
    sealed: u64,
    payload: Payload,
    order: Order,
    /// The number and the round of the cell's last event.
    last: Option<(u64, u64)>,
}

impl Period {
    pub(super) fn new(
        permit: Arc<Permit>,
        policy: u64,
        views: &[SealingView],
        transforms: Transforms,
        after: Option<&Self>,
        rounds_before: u64,
    ) -> Self {
        Self {
            permit,
            policy,
            views: views.to_vec(),
            max_content_bytes: max_content_bytes(&transforms),
            first_lane: after.map_or(0, Self::next_lane),
            transforms,
            rounds_before,
            lanes: Vec::new(),
            newest: vec![HashMap::new(); views.len()],
            capsule_bytes: 0,
            unsealed: Vec::new(),
            counts: BTreeMap::new(),
        }
    }

    pub(super) fn next_lane(&self) -> u32 {
        self.first_lane.saturating_add(self.lanes.len() as u32)
    }

    /// Whether the next event might need more lanes than are left.
    pub(super) fn is_full(&self) -> bool {
        self.lanes.len() + self.views.len() > MAX_LANES || self.capsule_bytes > MAX_CAPSULE_BYTES
    }

    pub(super) fn term(&self, view: usize) -> Term {
        Term { epoch: self.permit.ticket.epoch, view: self.views[view].id, key_version: self.views[view].key_version }
    }

    /// Each with its view's place.
    pub(super) fn cells(&self) -> Vec<(usize, Cell)> {
        let each =
            self.newest.iter().enumerate().flat_map(|(view, cells)| cells.keys().map(move |cell| (view, cell.clone())));
        let mut cells: Vec<_> = each.collect();
        cells.sort();
        cells
    }

    /// The lane for the cell's next event, unless that needs a new capsule.
    pub(super) fn lane_of(&self, view: usize, cell: &Cell, limit: Option<u64>) -> Option<usize> {
        let has_room =
            |lane: &OpenLane| limit.is_none_or(|limit| lane.sealed + u64::from(lane.payload.count()) < limit);
        self.newest[view].get(cell).copied().filter(|place| has_room(&self.lanes[*place]))
    }

    pub(super) fn add_lane(&mut self, view: usize, sealed: SealedCapsule, signer: &Signer) -> usize {
        let (SealedCapsule { job, capsule, tags, key }, Permit { signed, ticket, context, .. }) =
            (sealed, &*self.permit);
        let (lane, policy, Term { view: id, key_version, .. }) = (self.next_lane(), self.policy, job.term);
        let announcement = Announcement { ticket: signed.clone(), lane, policy, view: id, key_version, capsule, tags };
        let frame = Message::Capsule(Signed::new(&announcement, signer)).encode();
        self.capsule_bytes += frame.len();
        let last = self.newest[view].insert(job.cell, self.lanes.len()).and_then(|earlier| self.lanes[earlier].last);
        let (ticket, context, (is_stocked, is_queued)) = (ticket.clone(), *context, Default::default());
        self.lanes.push(OpenLane {
            cipher: key.for_run(run_of(ticket.holder.id), &self.transforms),
            lane: Lane { announcement, ticket, context, frame, virtual_peers: 0, opening: None, is_stocked, is_queued }
                .into(),
            sealed: 0,
            payload: Payload::default(),
            order: Order::default(),
            last,
        });
        self.lanes.len() - 1
    }

    /// Returns how many bytes it took, and how many the lane now has unsealed.
    pub(super) fn push(&mut self, place: usize, event: &Event, seq: u64, round: u64) -> (usize, usize) {
        let lane = &mut self.lanes[place];
        let before = lane.payload.size();
        if before == 0 {
            self.unsealed.push(place);
            lane.order.previous = lane.last.map(|(seq, _)| seq);
            lane.order.rounds_before = lane.last.map_or(self.rounds_before, |(_, round)| round + 1);
        }
        lane.payload.push(event);
        lane.order.seqs.push(seq);
        lane.last = Some((seq, round));
        (lane.payload.size() - before + 8, lane.payload.size() + 8 * lane.order.seqs.len())
    }

    pub(super) fn unsealed_lanes(&self) -> usize {
        self.unsealed.len()
    }

    /// By rising lane, which says nothing of the order of the events.
    pub(super) fn seal(&mut self, batch: &BatchHeader) -> Vec<(Chunk, Arc<Lane>)> {
        self.unsealed.sort_unstable();
        let seal = |place: usize| {
            let lane = &mut self.lanes[place];
            let (view, first, count) = (ViewId(lane.lane.number()), lane.sealed, lane.payload.count());
            let header =
                ChunkHeader { view, key_version: 1, first, count, ticks: None, prior_at: Time::MIN, prior: NO_PRIOR };
            let mut plaintext = std::mem::take(&mut lane.payload).into_bytes();
            lane.order.append_to(&mut plaintext);
            lane.order.seqs.clear();
            lane.sealed = header.end();
            *self.counts.entry(place).or_default() += count;
            (Chunk::seal_bytes(batch, header, plaintext, &mut lane.cipher), lane.lane.clone())
        };
        self.unsealed.drain(..).map(seal).collect()
    }

    /// The lanes of the round that ends, each with how many events it had.
    pub(super) fn take_counts(&mut self) -> Vec<(Arc<Lane>, u32)> {
        let counts = std::mem::take(&mut self.counts);
        counts.into_iter().map(|(place, count)| (self.lanes[place].lane.clone(), count)).collect()
    }
}
