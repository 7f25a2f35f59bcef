//! The encoding of a whole batch. Integers are big-endian and of fixed width, so each batch has one encoding.

use bytes::{Buf, BufMut, Bytes};
use sealbus_model::{FixedBytes, ViewId};

use super::chunk::Chunk;
use super::header::{BatchHeader, BatchKind, get_batch_header, get_chunk_header, put_batch_header, put_chunk_header};
use super::input::{Malformed, get_array, require, take};
use super::tree::{self, Slot};

/// Bytes in one encoded batch: room for the largest event on top of a chunk that was nearly full.
pub const MAX_BATCH_BYTES: usize = 2 << 20;
/// Bytes of chunks in one batch. The rest is room for its proofs.
pub const MAX_SEALED_BYTES: usize = MAX_BATCH_BYTES - (192 << 10);
/// Chunks in one batch. A change of policy marks every view that ends and every view that begins.
pub const MAX_CHUNKS: usize = 1024;
const MAX_PROOFS: u8 = 32;
/// The longest batch header with its count of proofs. Knowing it lets a batch be encoded in one allocation.
const MAX_HEAD_BYTES: usize = 156;
/// The longest slot, without its body or its body's hash.
const MAX_SLOT_HEAD_BYTES: usize = 97;

const SLOT_WHOLE: u8 = 0;
const SLOT_OUTLINE: u8 = 1;
const SLOT_PRUNED: u8 = 2;

/// A batch's proofs, each with the code of its type.
pub(super) type Proofs = Vec<(u16, Bytes)>;

pub(super) fn encode(header: &BatchHeader, proofs: &[(u16, Bytes)], slots: &[Slot]) -> Bytes {
    let size = |slot: &Slot| match slot {
        Slot::Chunk(Chunk { body: Some(body), .. }) => MAX_SLOT_HEAD_BYTES + body.len(),
        _ => MAX_SLOT_HEAD_BYTES + 32,
    };
    let mut out = Vec::with_capacity(
        MAX_HEAD_BYTES
            + proofs.iter().map(|(_, proof)| 4 + proof.len()).sum::<usize>()
            + slots.iter().map(size).sum::<usize>(),
    );
    put_batch_header(&mut out, header);
    out.put_u8(proofs.len() as u8);
    for (code, proof) in proofs {
        out.put_u16(*code);
        out.put_u16(proof.len() as u16);
        out.put_slice(proof);
    }
    for slot in slots {
        match slot {
            Slot::Chunk(Chunk { header, body: Some(body), .. }) => {
                out.put_u8(SLOT_WHOLE);
                put_chunk_header(&mut out, header);
                out.put_u32(body.len() as u32);
                out.put_slice(body);
            }
            Slot::Chunk(chunk @ Chunk { header, body: None, .. }) => {
                out.put_u8(SLOT_OUTLINE);
                put_chunk_header(&mut out, header);
                out.put_slice(&chunk.body_hash().0);
            }
            Slot::Pruned { leaves, hash } => {
                out.put_u8(SLOT_PRUNED);
                out.put_u16(*leaves);
                out.put_slice(&hash.0);
            }
        }
    }
    out.into()
}

pub(super) fn decode(encoded: &Bytes) -> Result<(BatchHeader, Proofs, Vec<Slot>), Malformed> {
    require(encoded.len() <= MAX_BATCH_BYTES)?;
    let mut input = encoded.clone();
    let header = get_batch_header(&mut input)?;
    let proof_count = input.try_get_u8()?;
    require(proof_count <= MAX_PROOFS)?;
    let mut proofs = Vec::new();
    for _ in 0..proof_count {
        let (code, length) = (input.try_get_u16()?, input.try_get_u16()?);
        proofs.push((code, take(&mut input, length.into()).ok_or(Malformed::Structure)?));
    }
    let mut slots = Vec::new();
    while input.has_remaining() {
        require(slots.len() < MAX_CHUNKS)?;
        slots.push(get_slot(&mut input, header.kind)?);
    }
    require(tree::leaves(&slots) <= MAX_CHUNKS && tree::is_well_formed(&slots))?;
    let mut views: Vec<ViewId> = tree::chunks(&slots).map(|chunk| chunk.header.view).collect();
    views.sort_unstable();
    require(views.windows(2).all(|pair| pair[0] != pair[1]))?;
    Ok((header, proofs, slots))
}

fn get_slot(input: &mut Bytes, kind: BatchKind) -> Result<Slot, Malformed> {
    let form = input.try_get_u8()?;
    if form == SLOT_PRUNED {
        let leaves = input.try_get_u16()?;
        require(leaves > 0)?;
        return Ok(Slot::Pruned { leaves, hash: FixedBytes(get_array(input)?) });
    }
    let header = get_chunk_header(input)?;
    require((header.count > 0) == (kind == BatchKind::Events) && header.end() < u64::MAX)?;
    match form {
        SLOT_WHOLE => {
            let length = input.try_get_u32()?;
            require((length > 0) == (header.count > 0))?;
            Ok(Slot::Chunk(Chunk::with_body(header, take(input, length as usize).ok_or(Malformed::Structure)?)))
        }
        SLOT_OUTLINE if header.count > 0 => Ok(Slot::Chunk(Chunk::outline(header, FixedBytes(get_array(input)?)))),
        _ => Err(Malformed::Structure),
    }
}
