//! A run's table: a mark for each view, and the state of each lane. Every batch without events signs all of it.
//!
//! A publisher keeps one, and sends little more than its root. A relay builds the same from chunk headers, and so can
//! fill in each reader's part.

use std::collections::HashMap;

use bytes::Bytes;
use sealbus_model::{Tag, TagPath, ViewId};

use super::chunk::Chunk;
use super::header::{BatchHeader, ChunkHeader};
use super::lane::{Audience, LaneProof, LaneState};
use super::tree::{Shape, Slot, Tree};
use super::{Batch, Keep, codec, sign_slots};
use crate::Digest;
use crate::stack::Signers;

/// The most marks, and the most lanes, that a heartbeat shows. Relays fill in a larger table.
pub const SMALL_TABLE: usize = 32;

/// The marks and lanes of a run as of the last [`Table::commit`], and the lanes' changes since.
#[derive(Debug, Default)]
pub struct Table {
    marks: Vec<ChunkHeader>,
    /// In the order in which they were first used.
    lanes: Vec<Lane>,
    by_tag: HashMap<Tag, u32>,
    /// The committed lanes, in the order of their paths.
    order: Vec<u32>,
    /// The lanes that have changed since the commit.
    changed: Vec<u32>,
    /// Its leaves are the marks, and then in a partitioned run the empty path and the lanes of `order`.
    tree: Tree,
    is_partitioned: bool,
}

/// One lane, as it is now and as it was committed.
#[derive(Debug)]
struct Lane {
    path: TagPath,
    state: LaneState,
    committed: LaneState,
}

impl Table {
    pub fn new(is_partitioned: bool) -> Self {
        Self { is_partitioned, ..Self::default() }
    }

    pub fn lane_count(&self) -> usize {
        self.lanes.len()
    }

    /// The number of a lane, which is made if need be. Lanes are numbered from 0 in that order.
    pub fn lane(&mut self, path: &TagPath) -> usize {
        let last = *path.tags().last().expect("a view has a mark, and no lane");
        *self.by_tag.entry(last).or_insert_with(|| {
            self.lanes.push(Lane { path: *path, state: LaneState::UNUSED, committed: LaneState::UNUSED });
            self.lanes.len() as u32 - 1
        }) as usize
    }

    /// The number of the lane that has this tag, if there is one.
    pub fn find(&self, tag: &Tag) -> Option<usize> {
        self.by_tag.get(tag).map(|lane| *lane as usize)
    }

    pub fn state(&self, lane: usize) -> LaneState {
        self.lanes[lane].state
    }

    pub fn set_state(&mut self, lane: usize, state: LaneState) {
        let known = &mut self.lanes[lane];
        if known.state.next == known.committed.next && state != known.state && self.changed.len() <= self.order.len() {
            self.changed.push(lane as u32);
        }
        known.state = state;
    }

    /// Fixes the table's content, and returns its root. Unless there are new lanes, it hashes only what has changed.
    pub fn commit(&mut self, marks: Vec<ChunkHeader>) -> Digest {
        let (earlier, mut changed) = (std::mem::replace(&mut self.marks, marks), std::mem::take(&mut self.changed));
        let is_reshaped = earlier.len() != self.marks.len() || self.order.len() < self.lanes.len();
        if is_reshaped || changed.len() > self.order.len() / 2 || self.tree.nodes.is_empty() {
            self.lanes.iter_mut().for_each(|lane| lane.committed = lane.state);
            self.order.extend(self.order.len() as u32..self.lanes.len() as u32);
            self.order.sort_by(|one, other| self.lanes[*one as usize].path.cmp(&self.lanes[*other as usize].path));
            self.tree = Tree::new(Shape::whole(self.leaves()), (0..self.leaves()).map(|leaf| self.hash(leaf)));
            return self.tree.root();
        }
        changed.iter().for_each(|lane| self.lanes[*lane as usize].committed = self.lanes[*lane as usize].state);
        let marks = (0..self.marks.len()).filter(|at| earlier[*at] != self.marks[*at]);
        let mut leaves: Vec<usize> =
            marks.chain(changed.drain(..).map(|lane| self.leaf_of(&self.lanes[lane as usize].path))).collect();
        leaves.sort_unstable();
        let hashes: Vec<_> = leaves.into_iter().map(|leaf| (leaf, self.hash(leaf))).collect();
        self.tree.update(&hashes);
        self.tree.root()
    }

    /// The number of leaves. The marks are the first.
    pub fn leaves(&self) -> usize {
        self.marks.len() + usize::from(self.is_partitioned) + self.order.len()
    }

    pub fn marks(&self) -> &[ChunkHeader] {
        &self.marks
    }

    /// The leaf of a view's mark. The marks must be in the order of their views.
    pub fn leaf_of_view(&self, view: ViewId) -> Option<usize> {
        self.marks.binary_search_by_key(&view, |mark| mark.view).ok()
    }

    /// The leaf that proves a lane's state, or that there is no such lane.
    pub fn leaf_of(&self, path: &TagPath) -> usize {
        self.marks.len() + self.order.partition_point(|lane| self.lanes[*lane as usize].path <= *path)
    }

    /// The leaves that prove every lane at or below a path.
    pub fn leaves_under(&self, path: &TagPath) -> std::ops::RangeInclusive<usize> {
        let is_reached = |lane: &u32| self.lanes[*lane as usize].path.truncated(path.depth()) <= *path;
        self.leaf_of(path)..=self.marks.len() + self.order.partition_point(is_reached)
    }

    /// Whether this leaf is the lane with that path, and does not only span it.
    pub fn is_lane(&self, leaf: usize, path: &TagPath) -> bool {
        self.path_at(leaf) == *path
    }

    /// Signs a batch that shows these leaves, which must be in order. It fails as [`Batch::sign`] does.
    pub fn sign(
        &self,
        header: BatchHeader,
        audience: &Audience,
        shown: &[usize],
        signers: &Signers,
    ) -> Result<Bytes, Bytes> {
        let slots = self.tree.pruned(shown, |leaf| self.slot(leaf, Keep::All));
        sign_slots(&header, audience, &slots, (self.leaves() as u64, self.tree.root()), signers)
    }

    /// A batch that signs this table, with these leaves shown. A lane's `Keep::Header` hides its state.
    pub fn fill(&self, batch: &Batch, audience: &Audience, shown: &[(usize, Keep)]) -> Bytes {
        let (leaves, mut keeps) = (Vec::from_iter(shown.iter().map(|(leaf, _)| *leaf)), shown.iter());
        let slots = self.tree.pruned(&leaves, |leaf| self.slot(leaf, keeps.next().map_or(Keep::All, |one| one.1)));
        codec::encode(&batch.header, &batch.proofs, audience, &slots)
    }

    fn path_at(&self, leaf: usize) -> TagPath {
        self.lane_at(leaf).map_or(TagPath::EMPTY, |lane| lane.path)
    }

    fn lane_at(&self, leaf: usize) -> Option<&Lane> {
        Some(&self.lanes[*self.order.get(leaf.checked_sub(self.marks.len() + 1)?)? as usize])
    }

    fn proof(&self, leaf: usize) -> LaneProof {
        let state = Ok(self.lane_at(leaf).map_or(LaneState::UNUSED, |lane| lane.committed));
        LaneProof { path: self.path_at(leaf), next_path: self.path_at(leaf + 1), state }
    }

    fn hash(&self, leaf: usize) -> Digest {
        self.marks.get(leaf).map_or_else(|| self.proof(leaf).leaf(), |mark| Chunk::mark(*mark).leaf())
    }

    fn slot(&self, leaf: usize, keep: Keep) -> Slot {
        match self.marks.get(leaf) {
            Some(mark) => Slot::Chunk(Chunk::mark(*mark)),
            None if keep == Keep::All => Slot::Lane(self.proof(leaf).into()),
            None => Slot::Lane(self.proof(leaf).outline().into()),
        }
    }
}
