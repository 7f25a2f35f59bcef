//! Cutting a batch down. That needs no key, and the result still verifies.

use bytes::Bytes;
use sealbus_model::TagPath;

use super::chunk::{Body, Chunk};
use super::header::{BatchKind, ChunkHeader};
use super::lane::{Audience, LaneProof};
use super::part::{SlotPlace, StoredLayout};
use super::tree::Slot;
use super::{Batch, Keep, MAX_BATCH_BYTES, codec};

/// The fewest chunks for which a batch is stored with its hashes. One with fewer is read whole.
const MIN_CHUNKS_WITH_HASHES: usize = 4;

impl Batch {
    /// The batch with only the chunks that `keep` chooses.
    pub fn pruned(&self, keep: impl Fn(&ChunkHeader) -> bool) -> Bytes {
        self.reduced(|header| if keep(header) { Keep::All } else { Keep::Nothing })
    }

    /// The batch with each chunk's header but no ciphertext: signed evidence of what it held.
    pub fn outline(&self) -> Bytes {
        let keep = |slot: &Slot| if slot.chunk().is_some() { Keep::Header } else { Keep::All };
        self.select(&Vec::from_iter(self.slots.iter().map(keep).enumerate()), &self.audience)
    }

    /// The batch with as much of each chunk as `keep` chooses, and with no lane.
    pub fn reduced(&self, keep: impl Fn(&ChunkHeader) -> Keep) -> Bytes {
        let kept = self.numbered_chunks().map(|(slot, chunk)| (slot, keep(&chunk.header)));
        self.select(&Vec::from_iter(kept.filter(|(_, keep)| *keep != Keep::Nothing)), &self.audience)
    }

    /// The batch with only these slots, which must be in order, and with this audience.
    pub fn select(&self, kept: &[(usize, Keep)], audience: &Audience) -> Bytes {
        let is_unchanged = |(slot, keep): &(usize, Keep)| {
            *keep == Keep::All || self.slots[*slot].chunk().is_some_and(|chunk| chunk.header.count == 0)
        };
        let shown = self.slots.iter().filter(|slot| !matches!(slot, Slot::Pruned { .. })).take(kept.len() + 1).count();
        if kept.len() >= shown && kept.iter().all(is_unchanged) && *audience == self.audience {
            return self.encoded.clone();
        }
        let (numbers, mut keeps) = (Vec::from_iter(kept.iter().map(|(slot, _)| *slot)), kept.iter());
        let slots = self.tree().pruned(&numbers, |slot| match (&self.slots[slot], keeps.next().map(|one| one.1)) {
            (Slot::Chunk(chunk), _) if chunk.is_erased() => Slot::Chunk(chunk.reduced_to(Body::Erased { length: 32 })),
            (Slot::Chunk(chunk), Some(Keep::Header)) if chunk.header.count > 0 => {
                Slot::Chunk(chunk.reduced_to(Body::Outline))
            }
            (Slot::Lane(lane), Some(Keep::Header)) => Slot::Lane(lane.outline().into()),
            (whole, _) => whole.clone(),
        });
        codec::encode(&self.header, &self.proofs, audience, &slots)
    }

    /// Each chunk, with the number of its slot.
    pub fn numbered_chunks(&self) -> impl DoubleEndedIterator<Item = (usize, &Chunk)> {
        self.slots.iter().enumerate().filter_map(|(number, slot)| Some((number, slot.chunk()?)))
    }

    pub fn numbered_lanes(&self) -> impl Iterator<Item = (usize, &LaneProof)> {
        self.slots.iter().enumerate().filter_map(|(number, slot)| Some((number, slot.lane()?)))
    }

    /// The chunks at or below a path, in no particular order. Finding them costs no more than they do.
    pub fn chunks_under(&self, path: &TagPath) -> impl Iterator<Item = (usize, &Chunk)> {
        let index = self.by_path.get_or_init(|| {
            let mut all = Vec::from_iter(self.numbered_chunks().map(|(slot, chunk)| (chunk.path().key(), slot as u32)));
            all.sort_unstable();
            all
        });
        let keys = path.keys();
        let later = &index[index.partition_point(|(key, _)| key < keys.start())..];
        let found = later.iter().take_while(move |(key, _)| key <= keys.end()).map(|(_, slot)| *slot as usize);
        found
            .filter_map(|slot| Some((slot, self.slots[slot].chunk()?)))
            .filter(|(_, chunk)| path.contains(chunk.path()))
    }

    /// The batch with the ciphertext of these partitions overwritten, and of the same length. `None` if it has none.
    pub fn erased(&self, is_erased: impl Fn(&TagPath) -> bool) -> Option<Self> {
        let length = |chunk: &Chunk| {
            chunk.ciphertext().filter(|_| chunk.levels().is_some() && is_erased(chunk.path())).map(Bytes::len)
        };
        self.chunks().find_map(length)?;
        let erase = |slot: &Slot| match slot.chunk().and_then(|chunk| Some((chunk, length(chunk)? as u32))) {
            Some((chunk, length)) => Slot::Chunk(chunk.reduced_to(Body::Erased { length })),
            None => slot.clone(),
        };
        let encoded =
            codec::encode(&self.header, &self.proofs, &self.audience, &Vec::from_iter(self.slots.iter().map(erase)));
        // Decoding again lets go of the bytes that hold the ciphertext.
        Self::decode([&encoded[..], &self.hashes].concat().into()).ok()
    }

    /// Gives the batch the hashes that a relay stores after it, in place of any that it came with.
    pub fn add_hashes(&mut self) {
        let is_worth = self.header.partitioned.is_some()
            && self.header.kind == BatchKind::Events
            && self.slots.len() >= MIN_CHUNKS_WITH_HASHES
            && self.encoded.len() + 64 * self.slots.len() <= MAX_BATCH_BYTES;
        let mut hashes = Vec::from_iter(is_worth.then_some(codec::HASHES));
        if is_worth {
            hashes.reserve_exact(64 * self.slots.len());
            self.tree().nodes.iter().for_each(|node| hashes.extend_from_slice(&node.0));
        }
        self.hashes = hashes.into();
    }

    /// What a log holds of it: its encoding, and then its hashes if it has any.
    pub fn stored(&self) -> [&Bytes; 2] {
        [&self.encoded, &self.hashes]
    }

    pub fn stored_len(&self) -> usize {
        self.encoded.len() + self.hashes.len()
    }

    /// How to read parts of it from a log. `None` unless it has hashes.
    pub fn stored_layout(&self) -> Option<StoredLayout> {
        let head_bytes = *self.places.first().filter(|_| !self.hashes.is_empty())? as usize;
        Some(StoredLayout { head_bytes, slots: self.slots.len(), bytes: self.stored_len() })
    }

    /// Where a slot lies in the encoding. It panics unless the stream is partitioned.
    pub fn place_of(&self, number: usize) -> SlotPlace {
        let end = self.places.get(number + 1).map_or(self.encoded.len(), |end| *end as usize);
        SlotPlace { number, bytes: self.places[number] as usize..end }
    }
}
