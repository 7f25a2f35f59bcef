//! The sealed batch: the one unit that relays, logs and peers carry. docs/wire-format.md gives its bytes.
//!
//! [`Batch::decode`] gives what anyone on the path can see. Only [`Batch::verify`] gives a [`VerifiedBatch`], and
//! only that opens chunks.

mod chunk;
mod codec;
mod header;
mod input;
mod payload;
#[cfg(test)]
mod tests;
mod ticks;
mod tree;

use std::sync::Arc;

use bytes::Bytes;
use chunk::sealing_context;
use header::put_batch_header;
use sealbus_model::{Event, ViewId};
use tree::Slot;

use crate::builtin::pairwise::PairKey;
use crate::module::Failure;
use crate::stack::{Authenticators, Signers};
use crate::{ChunkCipher, PublicKeys};

pub use chunk::Chunk;
pub use codec::{MAX_BATCH_BYTES, MAX_CHUNKS, MAX_SEALED_BYTES};
pub use header::{BatchHeader, BatchKind, ChunkHeader, MAX_SERIAL, NO_PRIOR, PreviousRun, RunLink};
pub use input::Malformed;
pub use payload::Payload;
pub use ticks::{Keep, Ticks};

/// A well-formed batch whose proofs have not been checked. Nothing in it can be trusted yet.
#[derive(Debug, Clone)]
pub struct Batch {
    header: BatchHeader,
    proofs: codec::Proofs,
    slots: Vec<Slot>,
    encoded: Bytes,
}

impl Batch {
    /// Signs and encodes 1 to `MAX_CHUNKS` chunks, at most one for each view. If an authenticator fails, the error
    /// holds the batch with that proof empty, which tells subscribers of the failure.
    pub fn sign(header: BatchHeader, chunks: Vec<Chunk>, signers: &Signers) -> Result<Bytes, Bytes> {
        let slots: Vec<Slot> = chunks.into_iter().map(Slot::Chunk).collect();
        let proofs = signers.sign(&statement(&header, &slots).expect("a batch has at least one chunk"));
        let encoded = codec::encode(&header, &proofs, &slots);
        if proofs.iter().any(|(_, proof)| proof.is_empty()) { Err(encoded) } else { Ok(encoded) }
    }

    /// Parses a batch, and checks only its structure.
    pub fn decode(encoded: Bytes) -> Result<Self, Malformed> {
        let (header, proofs, slots) = codec::decode(&encoded)?;
        Ok(Self { header, proofs, slots, encoded })
    }

    pub fn header(&self) -> &BatchHeader {
        &self.header
    }

    pub fn encoded(&self) -> &Bytes {
        &self.encoded
    }

    pub fn chunks(&self) -> impl Iterator<Item = &Chunk> {
        tree::chunks(&self.slots)
    }

    /// Whether it is as its publisher made it, with nothing replaced by a hash.
    pub fn is_whole(&self) -> bool {
        self.slots.iter().all(|slot| matches!(slot, Slot::Chunk(Chunk { body: Some(_), .. })))
    }

    /// The batch with only the chunks that `keep` chooses.
    pub fn pruned(&self, keep: impl Fn(&ChunkHeader) -> bool) -> Bytes {
        self.reduced(|header| if keep(header) { Keep::All } else { Keep::Nothing })
    }

    /// The batch with each chunk's header but no ciphertext: signed evidence of what it held.
    pub fn outline(&self) -> Bytes {
        self.reduced(|_| Keep::Header)
    }

    /// The batch with as much of each chunk as `keep` chooses. It needs no key, and the result still verifies.
    pub fn reduced(&self, keep: impl Fn(&ChunkHeader) -> Keep) -> Bytes {
        if self.chunks().all(|chunk| keep(&chunk.header) == Keep::All) {
            return self.encoded.clone();
        }
        let mut slots = tree::prune(&self.slots, &|header| keep(header) != Keep::Nothing);
        for slot in &mut slots {
            if let Slot::Chunk(chunk) = slot
                && chunk.header.count > 0
                && keep(&chunk.header) == Keep::Header
            {
                *chunk = Chunk::outline(chunk.header, chunk.body_hash());
            }
        }
        codec::encode(&self.header, &self.proofs, &slots)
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
        let statement = statement(&self.header, &self.slots).ok_or(Failure::NotAuthentic)?;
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
        let chunk = self.chunk(view).ok_or(Failure::NotAuthentic)?;
        Payload::decode(self.open_bytes(chunk, cipher)?, chunk.header.count).ok_or(Failure::NotAuthentic)
    }

    pub fn chunks(&self) -> impl Iterator<Item = &'a Chunk> + use<'a> {
        self.0.chunks()
    }

    /// Decrypts `chunk`, which must be one of this batch's.
    pub fn open_bytes(&self, chunk: &Chunk, cipher: &mut ChunkCipher) -> Result<Bytes, Failure> {
        if chunk.is_lost() {
            return Err(Failure::Module);
        }
        let mut data = chunk.body.as_ref().ok_or(Failure::NotAuthentic)?.to_vec();
        cipher.open(chunk.header.first, &sealing_context(self.header(), &chunk.header), &mut data)?;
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

/// The bytes that authenticators sign: the header, the number of chunks and their Merkle root.
fn statement(header: &BatchHeader, slots: &[Slot]) -> Option<Vec<u8>> {
    let mut statement = b"sealbus/v1/batch".to_vec();
    put_batch_header(&mut statement, header);
    statement.extend((tree::leaves(slots) as u16).to_be_bytes());
    statement.extend(tree::root(slots)?.0);
    Some(statement)
}
