//! The sealed batch: the one unit that relays, logs and peers carry. docs/wire-format.md gives its bytes.
//!
//! [`Batch::decode`] gives what anyone on the path can see. Only [`Batch::verify`] gives a [`VerifiedBatch`], and
//! only that opens chunks.

mod codec;
mod payload;
#[cfg(test)]
mod tests;
mod ticks;
mod tree;

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
pub use payload::Payload;
use sealbus_model::{Event, FixedBytes, NodeId, RunId, StreamId, Time, ViewId};

pub use ticks::Ticks;

use crate::builtin::pairwise::PairKey;
use crate::digest::bulk_digest;
use crate::module::Failure;
use crate::stack::{Authenticators, Signers};
use crate::{ChunkCipher, Digest, PublicKeys};

/// Bytes in one encoded batch: room for the largest event on top of a chunk that was nearly full.
pub const MAX_BATCH_BYTES: usize = 2 << 20;
/// Bytes of chunks in one batch. The rest is room for its proofs.
pub const MAX_SEALED_BYTES: usize = MAX_BATCH_BYTES - (192 << 10);
/// Chunks in one batch. A change of policy marks every view that ends and every view that begins.
pub const MAX_CHUNKS: usize = 1024;
/// The `prior` of a view's first chunk in a run.
pub const NO_PRIOR: Digest = FixedBytes([0; 32]);
/// The body of a chunk whose events a module failed on. It is shorter than any ciphertext.
const LOST: &[u8] = &[0];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BatchHeader {
    pub kind: BatchKind,
    pub stream: StreamId,
    pub signer: NodeId,
    pub run: RunId,
    /// Counts a run's batches from 0; in a mesh, its rounds.
    pub number: u64,
    pub sealed_at: Time,
    /// The version of the stream's policy under which it was sealed.
    pub policy: u64,
    /// When the run began, and under which policy. They tell a late subscriber how much it has missed.
    pub began_at: Time,
    pub began_policy: u64,
}

/// All kinds but `Events` hold only marks: an empty chunk for each view, which states its next sequence number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BatchKind {
    Events,
    Heartbeat,
    /// The run moves here from the `previous` policy.
    Switch {
        previous: u64,
    },
    End,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ChunkHeader {
    /// In a mesh, the number of the capsule that holds its key.
    pub view: ViewId,
    /// Zero in the mark of a view that has ended.
    pub key_version: u32,
    pub first: u64,
    pub count: u32,
    /// In a stream with a declared rate.
    pub ticks: Option<Ticks>,
    /// When this view last had events in this run, or the run last changed policy.
    pub prior_at: Time,
    /// The leaf hash of the view's previous chunk with events, so that the last chunk commits to all before it.
    pub prior: Digest,
}

impl ChunkHeader {
    /// The sequence number after this chunk.
    pub fn end(&self) -> u64 {
        self.first.saturating_add(self.count.into())
    }
}

#[derive(Debug, Clone)]
pub struct Chunk {
    header: ChunkHeader,
    /// `None` where a forwarder kept only the header.
    body: Option<Bytes>,
    /// Of the body, and of the leaf. A relay that passes a batch on whole, and a subscriber that has it already, need
    /// neither.
    hashes: OnceLock<(Digest, Digest)>,
}

impl Chunk {
    /// `header.first` must not repeat under one cipher. If a module fails, the chunk is lost.
    pub fn seal(batch: &BatchHeader, header: ChunkHeader, payload: Payload, cipher: &mut ChunkCipher) -> Self {
        Self::seal_bytes(batch, header, payload.into_bytes(), cipher)
    }

    /// For a mesh, whose chunks hold more than their events.
    pub fn seal_bytes(batch: &BatchHeader, header: ChunkHeader, mut data: Vec<u8>, cipher: &mut ChunkCipher) -> Self {
        match cipher.seal(header.first, &sealing_context(batch, &header), &mut data) {
            Ok(()) => Self::with_body(header, data.into()),
            Err(_) => Self::lost(header),
        }
    }

    /// It takes up its sequence numbers, so that subscribers can be told exactly what they did not get.
    pub fn lost(header: ChunkHeader) -> Self {
        Self::with_body(header, Bytes::from_static(LOST))
    }

    pub fn is_lost(&self) -> bool {
        self.body.as_deref() == Some(LOST)
    }

    pub fn mark(header: ChunkHeader) -> Self {
        Self::with_body(header, Bytes::new())
    }

    pub fn header(&self) -> &ChunkHeader {
        &self.header
    }

    pub fn ciphertext(&self) -> Option<&Bytes> {
        self.body.as_ref()
    }

    /// The `prior` that the view's next chunk must state.
    pub fn link(&self) -> Digest {
        if self.header.count == 0 { self.header.prior } else { self.leaf() }
    }

    fn with_body(header: ChunkHeader, body: Bytes) -> Self {
        Self { header, body: Some(body), hashes: OnceLock::new() }
    }

    fn outline(header: ChunkHeader, body_hash: Digest) -> Self {
        Self { header, body: None, hashes: (body_hash, tree::leaf(&header, &body_hash)).into() }
    }

    fn body_hash(&self) -> Digest {
        self.hashes().0
    }

    fn leaf(&self) -> Digest {
        self.hashes().1
    }

    fn hashes(&self) -> &(Digest, Digest) {
        self.hashes.get_or_init(|| {
            let body_hash = bulk_digest(self.body.as_deref().unwrap_or_default());
            (body_hash, tree::leaf(&self.header, &body_hash))
        })
    }
}

#[derive(Debug, Clone)]
enum Slot {
    Chunk(Chunk),
    /// A whole subtree of chunks that a forwarder dropped.
    Pruned {
        leaves: u16,
        hash: Digest,
    },
}

/// How much of a chunk a forwarder passes on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Keep {
    Nothing,
    Header,
    All,
}

/// A well-formed batch from anywhere. Nothing in it can be trusted yet.
#[derive(Debug, Clone)]
pub struct Batch {
    header: BatchHeader,
    proofs: Vec<(u16, Bytes)>,
    slots: Vec<Slot>,
    encoded: Bytes,
}

impl Batch {
    /// `chunks` are 1 to `MAX_CHUNKS`, at most one for each view. If an authenticator fails, the error is the batch
    /// without its proof, which tells subscribers so.
    pub fn sign(header: BatchHeader, chunks: Vec<Chunk>, signers: &Signers) -> Result<Bytes, Bytes> {
        let slots: Vec<Slot> = chunks.into_iter().map(Slot::Chunk).collect();
        let proofs = signers.sign(&statement(&header, &slots).expect("a batch has at least one chunk"));
        let encoded = codec::encode(&header, &proofs, &slots);
        if proofs.iter().any(|(_, proof)| proof.is_empty()) { Err(encoded) } else { Ok(encoded) }
    }

    pub fn decode(encoded: Bytes) -> Result<Self, Malformed> {
        codec::decode(encoded)
    }

    pub fn header(&self) -> &BatchHeader {
        &self.header
    }

    pub fn encoded(&self) -> &Bytes {
        &self.encoded
    }

    pub fn chunks(&self) -> impl Iterator<Item = &Chunk> {
        self.slots.iter().filter_map(|slot| match slot {
            Slot::Chunk(chunk) => Some(chunk),
            Slot::Pruned { .. } => None,
        })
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

    /// Requires a good proof from every authenticator.
    pub fn verify(&self, keys: &PublicKeys, authenticators: &Authenticators) -> Result<VerifiedBatch<'_>, Failure> {
        self.verify_as_reader(keys, None, authenticators)
    }

    /// For a stack that may have `pairwise-mac`, under which nothing verifies without `pair_key`.
    pub fn verify_as_reader(
        &self,
        keys: &PublicKeys,
        pair_key: Option<&PairKey>,
        authenticators: &Authenticators,
    ) -> Result<VerifiedBatch<'_>, Failure> {
        let statement = statement(&self.header, &self.slots).ok_or(Failure::NotAuthentic)?;
        authenticators.verify(keys, pair_key, &statement, &self.proofs).map(|()| VerifiedBatch(self))
    }

    pub fn into_verified(self, keys: &PublicKeys, authenticators: &Authenticators) -> Result<SharedBatch, Failure> {
        self.verify(keys, authenticators)?;
        Ok(SharedBatch(self.into()))
    }
}

/// A batch whose header and chunks are its signer's.
#[derive(Debug, Clone, Copy)]
pub struct VerifiedBatch<'a>(&'a Batch);

impl<'a> VerifiedBatch<'a> {
    pub fn header(&self) -> &'a BatchHeader {
        &self.0.header
    }

    pub fn chunk(&self, view: ViewId) -> Option<&'a Chunk> {
        self.0.chunks().find(|chunk| chunk.header.view == view)
    }

    /// The view's events: exactly as many as its chunk's header says, each within the limits.
    pub fn open(&self, view: ViewId, cipher: &mut ChunkCipher) -> Result<Vec<Event>, Failure> {
        let chunk = self.chunk(view).ok_or(Failure::NotAuthentic)?;
        Payload::decode(self.open_bytes(chunk, cipher)?, chunk.header.count).ok_or(Failure::NotAuthentic)
    }

    pub fn chunks(&self) -> impl Iterator<Item = &'a Chunk> + use<'a> {
        self.0.chunks()
    }

    /// The plaintext of one of its own chunks.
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("the batch has format version {0}, which this release cannot read")]
    Version(u8),
    #[error("the batch is malformed")]
    Structure,
}

fn statement(header: &BatchHeader, slots: &[Slot]) -> Option<Vec<u8>> {
    let mut statement = b"sealbus/v1/batch".to_vec();
    codec::put_batch_header(&mut statement, header);
    statement.extend((tree::leaves(slots) as u16).to_be_bytes());
    statement.extend(tree::root(slots)?.0);
    Some(statement)
}

fn sealing_context(batch: &BatchHeader, chunk: &ChunkHeader) -> Vec<u8> {
    let mut context = b"sealbus/v1/chunk".to_vec();
    context.extend([batch.stream.as_bytes(), batch.signer.as_bytes(), batch.run.as_bytes()].into_iter().flatten());
    context.extend(batch.policy.to_be_bytes());
    codec::put_chunk_header(&mut context, chunk);
    context
}
