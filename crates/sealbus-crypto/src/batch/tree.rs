//! The Merkle tree over a batch's slots, in the shape of RFC 6962 section 2.1.
//!
//! Nodes are kept in order: the node of slot `i` is number `2i`, and the one that parts it from the slot before is
//! `2i - 1`.

use std::ops::Range;

use super::chunk::Chunk;
use super::lane::LaneProof;
use crate::{Digest, digest};

/// One position in a batch's list: a chunk, a lane, or the hash of several that were dropped.
#[derive(Debug, Clone)]
pub(super) enum Slot {
    Chunk(Chunk),
    Lane(Box<LaneProof>),
    /// A whole subtree that was dropped.
    Pruned {
        leaves: u32,
        hash: Digest,
    },
}

/// The shape of a tree: how many slots it has, and how many leaves each stands for.
#[derive(Debug, Clone, Default)]
pub(super) struct Shape {
    slots: usize,
    /// The number of leaves before each slot, and then in all. Empty if each slot is one leaf.
    starts: Vec<u64>,
}

/// A part of a tree that has been cut down to some of its slots.
pub(super) enum Piece {
    Kept(usize),
    Pruned { leaves: u32, node: usize },
}

/// A tree with all its hashes, so that pruning it costs no hashing.
#[derive(Debug, Clone, Default)]
pub(super) struct Tree {
    pub(super) shape: Shape,
    pub(super) nodes: Vec<Digest>,
}

impl Slot {
    pub(super) fn chunk(&self) -> Option<&Chunk> {
        if let Self::Chunk(chunk) = self { Some(chunk) } else { None }
    }

    pub(super) fn lane(&self) -> Option<&LaneProof> {
        if let Self::Lane(lane) = self { Some(lane) } else { None }
    }

    fn hash(&self) -> Digest {
        match self {
            Self::Chunk(chunk) => chunk.leaf(),
            Self::Lane(lane) => lane.leaf(),
            Self::Pruned { hash, .. } => *hash,
        }
    }
}

impl Shape {
    pub(super) fn whole(slots: usize) -> Self {
        Self { slots, starts: Vec::new() }
    }

    pub(super) fn of(slots: &[Slot]) -> Self {
        let width = |slot: &Slot| if let Slot::Pruned { leaves, .. } = slot { u64::from(*leaves) } else { 1 };
        if slots.iter().all(|slot| width(slot) == 1) {
            return Self::whole(slots.len());
        }
        let ends = slots.iter().scan(0, |end, slot| {
            *end += width(slot);
            Some(*end)
        });
        Self { slots: slots.len(), starts: [0].into_iter().chain(ends).collect() }
    }

    /// The number of leaves, pruned ones included.
    pub(super) fn leaves(&self) -> u64 {
        self.start(self.slots)
    }

    /// Whether it has a slot, and each pruned one stands for one whole subtree.
    pub(super) fn is_well_formed(&self) -> bool {
        self.slots > 0 && (self.starts.is_empty() || self.splits_well(0..self.slots))
    }

    pub(super) fn root(&self) -> usize {
        self.node(0..self.slots)
    }

    /// The slots in `kept`, which must be in order, between the largest subtrees that have none of them.
    pub(super) fn cover(&self, kept: &[usize]) -> Vec<Piece> {
        let mut pieces = Vec::new();
        self.cover_into(0..self.slots, kept, &mut pieces);
        pieces
    }

    fn cover_into(&self, slots: Range<usize>, kept: &[usize], pieces: &mut Vec<Piece>) {
        match self.split(&slots) {
            _ if kept.is_empty() => {
                let leaves = (self.start(slots.end) - self.start(slots.start)) as u32;
                pieces.push(Piece::Pruned { leaves, node: self.node(slots) });
            }
            None => pieces.push(Piece::Kept(slots.start)),
            Some(middle) => {
                let (left, right) = kept.split_at(kept.partition_point(|slot| *slot < middle));
                self.cover_into(slots.start..middle, left, pieces);
                self.cover_into(middle..slots.end, right, pieces);
            }
        }
    }

    fn splits_well(&self, slots: Range<usize>) -> bool {
        let both = |middle| self.splits_well(slots.start..middle) && self.splits_well(middle..slots.end);
        slots.len() == 1 || self.split(&slots).is_some_and(both)
    }

    fn start(&self, slot: usize) -> u64 {
        self.starts.get(slot).copied().unwrap_or(slot as u64)
    }

    fn node(&self, slots: Range<usize>) -> usize {
        self.split(&slots).map_or(2 * slots.start, |middle| 2 * middle - 1)
    }

    /// The first slot of the right subtree. The left takes the largest power of two that leaves something for it.
    fn split(&self, slots: &Range<usize>) -> Option<usize> {
        (slots.len() > 1).then_some(())?;
        let first = self.start(slots.start);
        let wanted = first + (self.start(slots.end) - first).next_power_of_two() / 2;
        if self.starts.is_empty() { Some(wanted as usize) } else { self.starts.binary_search(&wanted).ok() }
    }
}

impl Tree {
    /// Hashes slots whose shape is well formed.
    pub(super) fn of(slots: &[Slot]) -> Self {
        Self::new(Shape::of(slots), slots.iter().map(Slot::hash))
    }

    pub(super) fn new(shape: Shape, hashes: impl Iterator<Item = Digest>) -> Self {
        let mut nodes = Vec::with_capacity(2 * shape.slots);
        hashes.for_each(|hash| nodes.extend([hash, hash]));
        nodes.pop();
        let mut tree = Self { shape, nodes };
        tree.rehash(0..tree.shape.slots, None);
        tree
    }

    pub(super) fn root(&self) -> Digest {
        self.nodes[self.shape.root()]
    }

    /// Replaces the hashes of some slots, which must be in order.
    pub(super) fn update(&mut self, changed: &[(usize, Digest)]) {
        changed.iter().for_each(|(slot, hash)| self.nodes[2 * slot] = *hash);
        self.rehash(0..self.shape.slots, Some(changed));
    }

    /// The tree cut down to the slots in `kept`, each as `slot` gives it.
    pub(super) fn pruned(&self, kept: &[usize], mut slot: impl FnMut(usize) -> Slot) -> Vec<Slot> {
        let fill = |piece| match piece {
            Piece::Kept(index) => slot(index),
            Piece::Pruned { leaves, node } => Slot::Pruned { leaves, hash: self.nodes[node] },
        };
        self.shape.cover(kept).into_iter().map(fill).collect()
    }

    /// Hashes the nodes above the `changed` slots, or with `None` all. Returns the subtree's own hash.
    fn rehash(&mut self, slots: Range<usize>, changed: Option<&[(usize, Digest)]>) -> Digest {
        let middle = self.shape.split(&slots).filter(|_| changed.is_none_or(|changed| !changed.is_empty()));
        let Some(middle) = middle else { return self.nodes[self.shape.node(slots)] };
        let (left, right) = changed.map(|all| all.split_at(all.partition_point(|(slot, _)| *slot < middle))).unzip();
        let (left, right) = (self.rehash(slots.start..middle, left), self.rehash(middle..slots.end, right));
        self.nodes[2 * middle - 1] = digest(&[&[1], &left.0, &right.0]);
        self.nodes[2 * middle - 1]
    }
}
