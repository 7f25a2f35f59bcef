//! A chunk: the sealed events of one view, or of one partition of a view, within a batch.

use std::sync::OnceLock;

use bytes::{BufMut, Bytes};
use sealbus_model::TagPath;

use super::header::{BatchHeader, ChunkHeader, put_chunk_header};
use super::lane::{LaneState, Levels};
use super::payload::Payload;
use crate::digest::bulk_digest;
use crate::{ChunkCipher, Digest, digest};

/// The body of a chunk whose events a module failed on. It is shorter than any ciphertext.
const LOST: &[u8] = &[0];
/// The bodies of a chunk that stands for events which its publisher dropped: as many as it counts, or any number.
const DROPPED: &[u8] = &[1];
const DROPPED_SOME: &[u8] = &[2];
/// The body of a chunk that stands for events which were erased before they were sealed.
const SKIPPED: &[u8] = &[3];

/// The longest encoding of a chunk's header and levels.
const MAX_HEADERS_BYTES: usize = 88 + Levels::MAX_BYTES;

/// Encrypted events of one view, with their header.
#[derive(Debug, Clone)]
pub struct Chunk {
    pub(super) header: ChunkHeader,
    /// `None` unless its events are of one partition.
    levels: Option<Box<Levels>>,
    pub(super) body: Body,
    /// The hashes of the body and of the Merkle leaf, computed on first use. A relay that passes a batch on whole needs
    /// neither, nor does a subscriber that has the batch already.
    hashes: OnceLock<(Digest, Digest)>,
}

/// What a batch has of a chunk's ciphertext.
#[derive(Debug, Clone)]
pub(super) enum Body {
    Whole(Bytes),
    /// Only its hash, since a forwarder has left it out.
    Outline,
    /// Only its hash, in the room of this many bytes. A relay says that it was ordered to erase it.
    Erased {
        length: u32,
    },
}

impl Chunk {
    /// Encrypts the events. `header.first` must not repeat under one cipher. If a module fails, the result is a lost
    /// chunk.
    pub fn seal(batch: &BatchHeader, header: ChunkHeader, payload: Payload, cipher: &mut ChunkCipher) -> Self {
        Self::seal_bytes(batch, (header, None), payload.into_bytes(), cipher)
    }

    /// Like [`Self::seal`], for a chunk that may have levels, or as in a mesh more than its events.
    pub fn seal_bytes(
        batch: &BatchHeader,
        (header, levels): (ChunkHeader, Option<Box<Levels>>),
        mut data: Vec<u8>,
        cipher: &mut ChunkCipher,
    ) -> Self {
        let lost = Self::lost(header, levels);
        match lost.with_context(batch, |context| cipher.seal(header.first, context, &mut data)) {
            Ok(()) => Self { body: Body::Whole(data.into()), ..lost },
            Err(_) => lost,
        }
    }

    /// A chunk that stands for events which a module failed on. It takes up their sequence numbers, so that subscribers
    /// can be told exactly what they did not get.
    pub fn lost(header: ChunkHeader, levels: Option<Box<Levels>>) -> Self {
        Self::with_body(header, levels, Bytes::from_static(LOST))
    }

    pub fn is_lost(&self) -> bool {
        self.ciphertext().is_some_and(|body| body == LOST)
    }

    /// A signed gap: a chunk that stands for events which its publisher dropped before sealing them. With `is_counted`
    /// there were as many as its header says.
    pub fn dropped(header: ChunkHeader, is_counted: bool) -> Self {
        Self::with_body(header, None, Bytes::from_static(if is_counted { DROPPED } else { DROPPED_SOME }))
    }

    /// For a signed gap, whether its count is that of the events. `None` for any other chunk.
    pub fn is_counted_gap(&self) -> Option<bool> {
        self.ciphertext().filter(|body| *body == DROPPED || *body == DROPPED_SOME).map(|body| body == DROPPED)
    }

    /// A chunk that takes up the numbers of events which were erased before they were sealed. It is no loss.
    pub fn skipped(header: ChunkHeader) -> Self {
        Self::with_body(header, None, Bytes::from_static(SKIPPED))
    }

    pub fn is_skipped(&self) -> bool {
        self.ciphertext().is_some_and(|body| body == SKIPPED)
    }

    /// A chunk with no events, which states the view's next sequence number.
    pub fn mark(header: ChunkHeader) -> Self {
        Self::with_body(header, None, Bytes::new())
    }

    pub fn header(&self) -> &ChunkHeader {
        &self.header
    }

    pub fn levels(&self) -> Option<&Levels> {
        self.levels.as_deref()
    }

    /// The path of its partition. Empty if it has none.
    pub fn path(&self) -> &TagPath {
        self.levels().map_or(&TagPath::EMPTY, |levels| &levels.path)
    }

    /// The state before this chunk of its lane at this depth, where 0 is the view. A view's header does not say under
    /// which policy its last chunk was sealed, so the batch's stands in.
    pub fn lane_before(&self, depth: usize, batch: &BatchHeader) -> LaneState {
        let ChunkHeader { first: next, prior_at, prior, .. } = self.header;
        let deeper = self.levels().zip(depth.checked_sub(1)).map(|(levels, level)| levels.lanes[level]);
        deeper.unwrap_or(LaneState { next, prior_at, prior_policy: batch.policy, prior })
    }

    /// The same after this chunk, which must have events.
    pub fn lane_after(&self, depth: usize, batch: &BatchHeader) -> LaneState {
        let next = self.lane_before(depth, batch).next.saturating_add(self.header.count.into());
        LaneState { next, prior_at: batch.sealed_at, prior_policy: batch.policy, prior: self.leaf() }
    }

    /// `None` where a forwarder kept only the header.
    pub fn ciphertext(&self) -> Option<&Bytes> {
        if let Body::Whole(body) = &self.body { Some(body) } else { None }
    }

    /// Whether a relay says that it was ordered to erase the ciphertext. Nothing signs that.
    pub fn is_erased(&self) -> bool {
        matches!(self.body, Body::Erased { .. })
    }

    /// This chunk's link in its view's hash chain, which the view's next chunk must state as its `prior`.
    pub fn link(&self) -> Digest {
        if self.header.count == 0 { self.header.prior } else { self.leaf() }
    }

    pub(super) fn with_body(header: ChunkHeader, levels: Option<Box<Levels>>, body: Bytes) -> Self {
        Self { header, levels, body: Body::Whole(body), hashes: OnceLock::new() }
    }

    /// A chunk whose body has been replaced by its hash.
    pub(super) fn without_body(header: ChunkHeader, levels: Option<Box<Levels>>, body: Body, hash: Digest) -> Self {
        let chunk = Self { header, levels, body, hashes: OnceLock::new() };
        chunk.hashes.get_or_init(|| (hash, chunk.leaf_hash(&hash)));
        chunk
    }

    /// The same chunk, with only its body's hash.
    pub(super) fn reduced_to(&self, body: Body) -> Self {
        Self { header: self.header, levels: self.levels.clone(), body, hashes: (*self.hashes()).into() }
    }

    pub(super) fn body_hash(&self) -> Digest {
        self.hashes().0
    }

    pub(super) fn leaf(&self) -> Digest {
        self.hashes().1
    }

    pub(super) fn put_headers(&self, out: &mut impl BufMut) {
        put_chunk_header(out, &self.header);
        self.levels().inspect(|levels| levels.put(out));
    }

    /// Calls `work` with the associated data of the chunk's cipher.
    pub(super) fn with_context<T>(&self, batch: &BatchHeader, work: impl FnOnce(&[u8]) -> T) -> T {
        let mut context = [0; 72 + MAX_HEADERS_BYTES];
        let mut rest = &mut context[..];
        [b"sealbus/v1/chunk", batch.stream.as_bytes(), batch.signer.as_bytes(), batch.run.as_bytes()]
            .into_iter()
            .for_each(|part| rest.put_slice(part));
        rest.put_u64(batch.policy);
        self.put_headers(&mut rest);
        let unused = rest.len();
        work(&context[..context.len() - unused])
    }

    fn hashes(&self) -> &(Digest, Digest) {
        self.hashes.get_or_init(|| {
            let body_hash = bulk_digest(self.ciphertext().map_or(&[], |body| body));
            (body_hash, self.leaf_hash(&body_hash))
        })
    }

    fn leaf_hash(&self, body_hash: &Digest) -> Digest {
        let mut encoded = [0; MAX_HEADERS_BYTES];
        let mut rest = &mut encoded[..];
        self.put_headers(&mut rest);
        let unused = rest.len();
        digest(&[&[0], &encoded[..encoded.len() - unused], &body_hash.0])
    }
}
