//! The Merkle tree over a batch's chunks, in the shape of RFC 6962 section 2.1.

use super::chunk::Chunk;
use super::header::ChunkHeader;
use crate::{Digest, digest};

/// One position in a batch's list of chunks: a chunk, or the hash of several that were dropped.
#[derive(Debug, Clone)]
pub(super) enum Slot {
    Chunk(Chunk),
    /// A whole subtree of chunks that a forwarder dropped.
    Pruned {
        leaves: u16,
        hash: Digest,
    },
}

/// The chunks that were not pruned.
pub(super) fn chunks(slots: &[Slot]) -> impl Iterator<Item = &Chunk> {
    slots.iter().filter_map(|slot| match slot {
        Slot::Chunk(chunk) => Some(chunk),
        Slot::Pruned { .. } => None,
    })
}

/// The number of chunks that the publisher sealed, pruned ones included.
pub(super) fn leaves(slots: &[Slot]) -> usize {
    slots.iter().map(width).sum()
}

/// The Merkle root, or `None` if a pruned slot does not stand for one whole subtree.
pub(super) fn root(slots: &[Slot]) -> Option<Digest> {
    match slots {
        [Slot::Chunk(chunk)] => Some(chunk.leaf()),
        [Slot::Pruned { hash, .. }] => Some(*hash),
        _ => {
            let (left, right) = split(slots)?;
            Some(digest(&[&[1], &root(left)?.0, &root(right)?.0]))
        }
    }
}

pub(super) fn is_well_formed(slots: &[Slot]) -> bool {
    slots.len() == 1 || split(slots).is_some_and(|(left, right)| is_well_formed(left) && is_well_formed(right))
}

/// Replaces each largest subtree in which nothing is kept by its hash. `slots` must be well formed.
pub(super) fn prune(slots: &[Slot], keep: &impl Fn(&ChunkHeader) -> bool) -> Vec<Slot> {
    if !slots.iter().any(|slot| matches!(slot, Slot::Chunk(chunk) if keep(&chunk.header))) {
        return vec![Slot::Pruned { leaves: leaves(slots) as u16, hash: root(slots).expect("checked when decoded") }];
    }
    match split(slots) {
        Some((left, right)) => [prune(left, keep), prune(right, keep)].concat(),
        None => slots.to_vec(),
    }
}

/// Splits a tree into its two subtrees. The left takes the largest power of two that leaves something for the right.
fn split(slots: &[Slot]) -> Option<(&[Slot], &[Slot])> {
    let wanted = leaves(slots).next_power_of_two() / 2;
    let mut taken = 0;
    let last_on_left = slots.iter().position(|slot| {
        taken += width(slot);
        taken == wanted
    })?;
    Some(slots.split_at(last_on_left + 1))
}

fn width(slot: &Slot) -> usize {
    match slot {
        Slot::Chunk(_) => 1,
        Slot::Pruned { leaves, .. } => (*leaves).into(),
    }
}
