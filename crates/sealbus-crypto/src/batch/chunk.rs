//! A chunk: the sealed events of one view within a batch.

use std::sync::OnceLock;

use bytes::Bytes;

use super::header::{BatchHeader, ChunkHeader, put_chunk_header};
use super::payload::Payload;
use crate::digest::bulk_digest;
use crate::{ChunkCipher, Digest, digest};

/// The body of a chunk whose events a module failed on. It is shorter than any ciphertext.
const LOST: &[u8] = &[0];
/// The bodies of a chunk that stands for events which its publisher dropped: as many as it counts, or any number.
const DROPPED: &[u8] = &[1];
const DROPPED_SOME: &[u8] = &[2];

/// The encrypted events of one view in a batch, with their header.
#[derive(Debug, Clone)]
pub struct Chunk {
    pub(super) header: ChunkHeader,
    /// The ciphertext, or `None` where a forwarder kept only the header.
    pub(super) body: Option<Bytes>,
    /// The hashes of the body and of the Merkle leaf, computed on first use. A relay that passes a batch on whole needs
    /// neither, nor does a subscriber that has the batch already.
    hashes: OnceLock<(Digest, Digest)>,
}

impl Chunk {
    /// Encrypts the events. `header.first` must not repeat under one cipher. If a module fails, the result is a lost
    /// chunk.
    pub fn seal(batch: &BatchHeader, header: ChunkHeader, payload: Payload, cipher: &mut ChunkCipher) -> Self {
        Self::seal_bytes(batch, header, payload.into_bytes(), cipher)
    }

    /// Like [`Self::seal`], for a mesh, whose chunks hold more than their events.
    pub fn seal_bytes(batch: &BatchHeader, header: ChunkHeader, mut data: Vec<u8>, cipher: &mut ChunkCipher) -> Self {
        match cipher.seal(header.first, &sealing_context(batch, &header), &mut data) {
            Ok(()) => Self::with_body(header, data.into()),
            Err(_) => Self::lost(header),
        }
    }

    /// A chunk that stands for events which a module failed on. It takes up their sequence numbers, so that subscribers
    /// can be told exactly what they did not get.
    pub fn lost(header: ChunkHeader) -> Self {
        Self::with_body(header, Bytes::from_static(LOST))
    }

    pub fn is_lost(&self) -> bool {
        self.body.as_deref() == Some(LOST)
    }

    /// A signed gap: a chunk that stands for events which its publisher dropped before sealing them. With `is_counted`
    /// there were as many as its header says.
    pub fn dropped(header: ChunkHeader, is_counted: bool) -> Self {
        Self::with_body(header, Bytes::from_static(if is_counted { DROPPED } else { DROPPED_SOME }))
    }

    /// For a signed gap, whether its count is that of the events. `None` for any other chunk.
    pub fn is_counted_gap(&self) -> Option<bool> {
        self.body.as_deref().filter(|body| [DROPPED, DROPPED_SOME].contains(body)).map(|body| body == DROPPED)
    }

    /// A chunk with no events, which states the view's next sequence number.
    pub fn mark(header: ChunkHeader) -> Self {
        Self::with_body(header, Bytes::new())
    }

    pub fn header(&self) -> &ChunkHeader {
        &self.header
    }

    pub fn ciphertext(&self) -> Option<&Bytes> {
        self.body.as_ref()
    }

    /// This chunk's link in its view's hash chain, which the view's next chunk must state as its `prior`.
    pub fn link(&self) -> Digest {
        if self.header.count == 0 { self.header.prior } else { self.leaf() }
    }

    pub(super) fn with_body(header: ChunkHeader, body: Bytes) -> Self {
        Self { header, body: Some(body), hashes: OnceLock::new() }
    }

    /// A chunk whose body has been replaced by its hash.
    pub(super) fn outline(header: ChunkHeader, body_hash: Digest) -> Self {
        Self { header, body: None, hashes: (body_hash, leaf_hash(&header, &body_hash)).into() }
    }

    pub(super) fn body_hash(&self) -> Digest {
        self.hashes().0
    }

    pub(super) fn leaf(&self) -> Digest {
        self.hashes().1
    }

    fn hashes(&self) -> &(Digest, Digest) {
        self.hashes.get_or_init(|| {
            let body_hash = bulk_digest(self.body.as_deref().unwrap_or_default());
            (body_hash, leaf_hash(&self.header, &body_hash))
        })
    }
}

fn leaf_hash(header: &ChunkHeader, body_hash: &Digest) -> Digest {
    let mut encoded = Vec::with_capacity(72);
    put_chunk_header(&mut encoded, header);
    digest(&[&[0], &encoded, &body_hash.0])
}

/// The associated data of a chunk's cipher.
pub(super) fn sealing_context(batch: &BatchHeader, chunk: &ChunkHeader) -> Vec<u8> {
    let mut context = b"sealbus/v1/chunk".to_vec();
    context.extend([batch.stream.as_bytes(), batch.signer.as_bytes(), batch.run.as_bytes()].into_iter().flatten());
    context.extend(batch.policy.to_be_bytes());
    put_chunk_header(&mut context, chunk);
    context
}
