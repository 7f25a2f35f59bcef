//! Reading a few chunks of a stored batch without the rest, by the hashes that a relay has stored after it.

use std::ops::Range;

use bytes::Bytes;
use sealbus_model::FixedBytes;

use super::tree::{Piece, Shape, Slot};
use super::{Batch, codec};

/// The place of one slot in an encoded batch.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SlotPlace {
    pub number: usize,
    pub bytes: Range<usize>,
}

/// The layout of a whole batch that is stored with its hashes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StoredLayout {
    /// The length of all that comes before its first slot.
    pub head_bytes: usize,
    pub slots: usize,
    /// Its length with the hashes.
    pub bytes: usize,
}

impl StoredLayout {
    /// The bytes that are needed for these slots, which must be in order: the head, the root and then the rest.
    pub fn ranges(&self, wanted: &[SlotPlace]) -> Vec<Range<usize>> {
        let first_node = self.bytes.saturating_sub(32 * (2 * self.slots).saturating_sub(1));
        let (node, mut places) = (|node: usize| first_node + 32 * node..first_node + 32 * (node + 1), wanted.iter());
        let pieces = self.cover(wanted).into_iter().filter_map(|piece| match piece {
            Piece::Kept(_) => Some(places.next()?.bytes.clone()),
            Piece::Pruned { node: number, .. } => Some(node(number)),
        });
        [0..self.head_bytes, node(Shape::whole(self.slots).root())].into_iter().chain(pieces).collect()
    }

    /// Makes the pruned batch from the bytes at [`Self::ranges`]. `None` if its slots or hashes are damaged.
    pub fn assemble(&self, wanted: &[SlotPlace], parts: &[Bytes]) -> Option<Batch> {
        let ([head, root], rest) = parts.split_first_chunk()?;
        let mut encoded = head.to_vec();
        for (piece, part) in self.cover(wanted).into_iter().zip(rest) {
            match piece {
                Piece::Kept(_) => encoded.extend_from_slice(part),
                Piece::Pruned { leaves, .. } => {
                    let hash = FixedBytes(part[..].try_into().ok()?);
                    codec::put_slot(&mut encoded, &Slot::Pruned { leaves, hash });
                }
            }
        }
        Batch::decode(encoded.into()).ok().filter(|batch| batch.root().0 == root[..])
    }

    fn cover(&self, wanted: &[SlotPlace]) -> Vec<Piece> {
        Shape::whole(self.slots).cover(&Vec::from_iter(wanted.iter().map(|place| place.number)))
    }
}
