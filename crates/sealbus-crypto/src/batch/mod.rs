//! The sealed batch: the one unit that relays, logs and peers carry. docs/wire-format.md gives its bytes.
//!
//! [`Batch::decode`] gives what anyone on the path can see. Only [`Batch::verify`] gives a [`VerifiedBatch`], and
//! only that opens chunks.

mod chunk;
mod codec;
mod header;
mod input;
mod lane;
mod part;
mod payload;
mod prune;
mod table;
#[cfg(test)]
mod tests;
mod ticks;
mod tree;

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use header::put_batch_header;
use sealbus_model::{Event, TagPath, ViewId};
use tree::{Slot, Tree};

use crate::builtin::pairwise::PairKey;
use crate::module::Failure;
use crate::stack::{Authenticators, Signers};
use crate::{ChunkCipher, Digest, PublicKeys};

pub use chunk::Chunk;
pub use codec::{MAX_BATCH_BYTES, MAX_CHUNKS, MAX_LANES, MAX_MARKS, MAX_SEALED_BYTES};
pub use header::{BatchHeader, BatchKind, ChunkHeader, MAX_SERIAL, NO_PRIOR, PreviousRun, RunActivity, RunLink};
pub use input::Malformed;
pub use lane::{Audience, LaneProof, LaneState, Levels};
pub use part::{SlotPlace, StoredLayout};
pub use payload::Payload;
pub use table::{SMALL_TABLE, Table};
pub use ticks::{Keep, Ticks};

/// A well-formed batch whose proofs have not been checked. Nothing in it can be trusted yet.
#[derive(Debug, Clone)]
pub struct Batch {
    header: BatchHeader,
    proofs: codec::Proofs,
    audience: Audience,
    slots: Vec<Slot>,
    /// Its encoding without `hashes`, and in a partitioned stream where each slot begins in that.
    encoded: Bytes,
    places: Vec<u32>,
    /// What a relay stores after it, which nothing here trusts. Mostly empty.
    hashes: Bytes,
    /// The tree, and each chunk's [`TagPath::key`] with its slot. They are made on first use, for all readers.
    tree: OnceLock<Tree>,
    by_path: OnceLock<Vec<(u64, u32)>>,
}

impl Batch {
    /// Signs and encodes 1 to `MAX_CHUNKS` chunks, at most one for each view unless they have levels. If an
    /// authenticator fails, the error holds the batch with that proof empty, which tells subscribers of the failure.
    pub fn sign(header: BatchHeader, chunks: Vec<Chunk>, signers: &Signers) -> Result<Bytes, Bytes> {
        let slots: Vec<Slot> = chunks.into_iter().map(Slot::Chunk).collect();
        sign_slots(&header, &Audience::default(), &slots, (slots.len() as u64, Tree::of(&slots).root()), signers)
    }

    /// Parses a batch, and checks only its structure.
    pub fn decode(encoded: Bytes) -> Result<Self, Malformed> {
        let codec::Parts { header, proofs, audience, slots, encoded, places, hashes } = codec::decode(encoded)?;
        let (tree, by_path) = Default::default();
        Ok(Self { header, proofs, audience, slots, encoded, places, hashes, tree, by_path })
    }

    pub fn header(&self) -> &BatchHeader {
        &self.header
    }

    pub fn audience(&self) -> &Audience {
        &self.audience
    }

    pub fn encoded(&self) -> &Bytes {
        &self.encoded
    }

    pub fn chunks(&self) -> impl DoubleEndedIterator<Item = &Chunk> {
        self.slots.iter().filter_map(Slot::chunk)
    }

    /// The lanes of its run's table that it shows.
    pub fn lanes(&self) -> impl DoubleEndedIterator<Item = &LaneProof> {
        self.slots.iter().filter_map(Slot::lane)
    }

    /// The root of its Merkle tree.
    pub fn root(&self) -> Digest {
        self.tree().root()
    }

    /// Whether nothing in it has been replaced by a hash.
    pub fn is_whole(&self) -> bool {
        self.slots
            .iter()
            .all(|slot| slot.lane().is_some() || slot.chunk().is_some_and(|one| one.ciphertext().is_some()))
    }

    /// Whether a log may hold it: it lacks only what a publisher leaves out, or what has been erased.
    pub fn is_storable(&self) -> bool {
        let is_kept = |slot: &Slot| slot.chunk().is_some_and(|chunk| chunk.ciphertext().is_some() || chunk.is_erased());
        match self.header.kind {
            BatchKind::Events => self.slots.iter().all(is_kept),
            kind => kind == BatchKind::Heartbeat || self.header.partitioned.is_some() || self.is_whole(),
        }
    }

    /// Whether it is a heartbeat of a run with a large table, of which it shows no lane.
    pub fn is_summary(&self) -> bool {
        self.header.kind == BatchKind::Heartbeat && self.lanes().next().is_none() && !self.is_whole()
    }

    fn tree(&self) -> &Tree {
        self.tree.get_or_init(|| Tree::of(&self.slots))
    }

    /// Checks the proofs. Every authenticator must have given a good one.
    pub fn verify(&self, keys: &PublicKeys, authenticators: &Authenticators) -> Result<VerifiedBatch<'_>, Failure> {
        self.verify_as_reader(keys, None, authenticators)
    }

    /// Like [`Self::verify`], for a stack that may have `pairwise-mac`. Under that module, nothing verifies without
    /// `pair_key`.
    pub fn verify_as_reader(
        &self,
        keys: &PublicKeys,
        pair_key: Option<&PairKey>,
        authenticators: &Authenticators,
    ) -> Result<VerifiedBatch<'_>, Failure> {
        let statement = statement(&self.header, self.tree().shape.leaves(), self.root());
        authenticators
            .verify((self.header.signer_id(), keys), pair_key, &statement, &self.proofs)
            .map(|()| VerifiedBatch(self))
    }

    /// Like [`Self::verify`], but the result owns the batch.
    pub fn into_verified(self, keys: &PublicKeys, authenticators: &Authenticators) -> Result<SharedBatch, Failure> {
        self.verify(keys, authenticators)?;
        Ok(SharedBatch(self.into()))
    }
}

/// A batch whose header and chunks are proved to come from its signer.
#[derive(Debug, Clone, Copy)]
pub struct VerifiedBatch<'a>(&'a Batch);

impl<'a> VerifiedBatch<'a> {
    pub fn header(&self) -> &'a BatchHeader {
        &self.0.header
    }

    pub fn chunk(&self, view: ViewId) -> Option<&'a Chunk> {
        self.0.chunks().find(|chunk| chunk.header.view == view)
    }

    /// Decrypts the view's events: exactly as many as its chunk's header says, each within the limits.
    pub fn open(&self, view: ViewId, cipher: &mut ChunkCipher) -> Result<Vec<Event>, Failure> {
        self.open_chunk(self.chunk(view).ok_or(Failure::NotAuthentic)?, cipher)
    }

    /// Like [`Self::open`], for `chunk`, which must be one of this batch's.
    pub fn open_chunk(&self, chunk: &Chunk, cipher: &mut ChunkCipher) -> Result<Vec<Event>, Failure> {
        Payload::decode(self.open_bytes(chunk, cipher)?, chunk.header.count).ok_or(Failure::NotAuthentic)
    }

    pub fn chunks(&self) -> impl DoubleEndedIterator<Item = &'a Chunk> + use<'a> {
        self.0.chunks()
    }

    pub fn root(&self) -> Digest {
        self.0.root()
    }

    /// What the batch proves of the state of one lane, or with the empty path of a view. It must have no events.
    pub fn lane(&self, view: ViewId, path: &TagPath) -> Option<LaneState> {
        match path.is_empty() {
            true => self.chunk(view).map(|mark| mark.lane_before(0, self.header())),
            false => self.0.lanes().find_map(|lane| lane.state_of(path)),
        }
    }

    /// Decrypts `chunk`, which must be one of this batch's.
    pub fn open_bytes(&self, chunk: &Chunk, cipher: &mut ChunkCipher) -> Result<Bytes, Failure> {
        if chunk.is_lost() {
            return Err(Failure::Module);
        }
        let mut data = chunk.ciphertext().ok_or(Failure::NotAuthentic)?.to_vec();
        chunk.with_context(self.header(), |context| cipher.open(chunk.header.first, context, &mut data))?;
        Ok(data.into())
    }
}

/// A verified batch that owns its bytes.
#[derive(Debug, Clone)]
pub struct SharedBatch(Arc<Batch>);

impl SharedBatch {
    pub fn verified(&self) -> VerifiedBatch<'_> {
        VerifiedBatch(&self.0)
    }

    pub fn batch(&self) -> &Arc<Batch> {
        &self.0
    }
}

/// Signs and encodes slots, given the number of leaves that they stand for and their root.
fn sign_slots(
    header: &BatchHeader,
    audience: &Audience,
    slots: &[Slot],
    (leaves, root): (u64, Digest),
    signers: &Signers,
) -> Result<Bytes, Bytes> {
    let proofs = signers.sign(&statement(header, leaves, root));
    let encoded = codec::encode(header, &proofs, audience, slots);
    if proofs.iter().any(|(_, proof)| proof.is_empty()) { Err(encoded) } else { Ok(encoded) }
}

/// The bytes that authenticators sign: the header, the number of leaves and their Merkle root.
fn statement(header: &BatchHeader, leaves: u64, root: Digest) -> Vec<u8> {
    let mut statement = b"sealbus/v1/batch".to_vec();
    put_batch_header(&mut statement, header);
    statement.extend(&leaves.to_be_bytes()[if header.partitioned.is_some() { 4 } else { 6 }..]);
    statement.extend(root.0);
    statement
}
