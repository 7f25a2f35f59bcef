//! The encoding of a whole batch. Integers are big-endian and of fixed width.

use bytes::{Buf, BufMut, Bytes};
use sealbus_model::{FixedBytes, ViewId};

use super::chunk::{Body, Chunk};
use super::header::{BatchHeader, BatchKind, get_batch_header, get_chunk_header, put_batch_header};
use super::input::{Malformed, get_array, require, take};
use super::lane::{Audience, LaneProof, LaneState, Levels, get_path, put_path};
use super::tree::{Shape, Slot};

/// Bytes in one encoded batch: room for the largest event on top of a chunk that was nearly full.
pub const MAX_BATCH_BYTES: usize = 2 << 20;
/// Bytes of chunks in one batch. The rest is room for its proofs.
pub const MAX_SEALED_BYTES: usize = MAX_BATCH_BYTES - (192 << 10);
/// Chunks of events in one batch.
pub const MAX_CHUNKS: usize = 1024;
/// Marks in one batch. A change of policy marks every view that ends and every view that begins.
pub const MAX_MARKS: usize = 16_384;
/// The number of lanes at which a run ends. Its last events can take it a little further.
pub const MAX_LANES: usize = 1 << 18;

const MAX_PROOFS: u8 = 32;
/// The longest batch header with its count of proofs. Knowing it lets a batch be encoded in one allocation.
const MAX_HEAD_BYTES: usize = 188;
/// The longest slot, without its levels and its body.
const MAX_SLOT_HEAD_BYTES: usize = 129;

const SLOT_WHOLE: u8 = 0;
const SLOT_OUTLINE: u8 = 1;
const SLOT_PRUNED: u8 = 2;
const SLOT_LANE: u8 = 3;
const SLOT_LANE_OUTLINE: u8 = 4;
const SLOT_PRUNED_LARGE: u8 = 5;
pub(super) const HASHES: u8 = 6;
/// The bit that marks a chunk with levels.
const HAS_LEVELS: u8 = 16;
const SLOT_ERASED: u8 = HAS_LEVELS | 2;

/// A batch's proofs, each with the code of its type.
pub(super) type Proofs = Vec<(u16, Bytes)>;

pub(super) fn encode(header: &BatchHeader, proofs: &[(u16, Bytes)], audience: &Audience, slots: &[Slot]) -> Bytes {
    let size = |slot: &Slot| match slot {
        Slot::Chunk(chunk) => {
            let levels = chunk.levels().map_or(0, |levels| 2 + 80 * levels.path.depth());
            MAX_SLOT_HEAD_BYTES + levels + chunk.ciphertext().map_or(0, Bytes::len)
        }
        Slot::Lane(_) => 2 * MAX_SLOT_HEAD_BYTES,
        Slot::Pruned { .. } => 37,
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
    has_audience(header).then(|| audience.put(&mut out));
    slots.iter().for_each(|slot| put_slot(&mut out, slot));
    out.into()
}

pub(super) fn put_slot(out: &mut Vec<u8>, slot: &Slot) {
    match slot {
        Slot::Chunk(chunk) => put_chunk(out, chunk),
        Slot::Lane(lane) => {
            out.put_u8(if lane.state.is_ok() { SLOT_LANE } else { SLOT_LANE_OUTLINE });
            [&lane.path, &lane.next_path].into_iter().for_each(|path| put_path(out, path));
            match &lane.state {
                Ok(state) => state.put(out),
                Err(hash) => out.put_slice(&hash.0),
            }
        }
        Slot::Pruned { leaves, hash } => {
            let is_large = *leaves > u16::MAX.into();
            out.put_u8(if is_large { SLOT_PRUNED_LARGE } else { SLOT_PRUNED });
            out.put_uint((*leaves).into(), if is_large { 4 } else { 2 });
            out.put_slice(&hash.0);
        }
    }
}

/// The body of a chunk with levels takes at least the room of its hash, so that erasing it moves nothing.
fn put_chunk(out: &mut Vec<u8>, chunk: &Chunk) {
    let flag = if chunk.levels().is_some() { HAS_LEVELS } else { 0 };
    out.put_u8(match chunk.body {
        Body::Whole(_) => SLOT_WHOLE | flag,
        Body::Outline => SLOT_OUTLINE | flag,
        Body::Erased { .. } => SLOT_ERASED,
    });
    chunk.put_headers(out);
    match &chunk.body {
        Body::Whole(body) => {
            out.put_u32(body.len() as u32);
            out.put_slice(body);
            out.put_bytes(0, if flag == 0 { 0 } else { 32_usize.saturating_sub(body.len()) });
        }
        Body::Outline => out.put_slice(&chunk.body_hash().0),
        Body::Erased { length } => {
            out.put_u32(*length);
            out.put_slice(&chunk.body_hash().0);
            out.put_bytes(0, (*length as usize).saturating_sub(32));
        }
    }
}

pub(super) fn decode(mut encoded: Bytes) -> Result<Parts, Malformed> {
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
    let audience = has_audience(&header).then(|| Audience::get(&mut input)).transpose()?.unwrap_or_default();
    let (is_partitioned, has_events) = (header.partitioned.is_some(), header.kind == BatchKind::Events);
    let (mut slots, mut places) = (Vec::new(), Vec::new());
    while input.first().is_some_and(|form| *form != HASHES) {
        require(slots.len() < if has_events { MAX_CHUNKS } else { 2 * MAX_MARKS })?;
        places.extend(is_partitioned.then_some((encoded.len() - input.len()) as u32));
        slots.push(get_slot(&mut input, &header)?);
    }
    let (shape, hashes) = (Shape::of(&slots), encoded.split_off(encoded.len() - input.len()));
    let most = if has_events { MAX_CHUNKS } else { MAX_MARKS + usize::from(is_partitioned) * 2 * MAX_LANES };
    require(shape.leaves() <= most as u64 && shape.is_well_formed())?;
    require(hashes.is_empty() || (is_partitioned && hashes.len() == 1 + 32 * (2 * slots.len() - 1)))?;
    let plain = slots.iter().filter_map(Slot::chunk).filter(|chunk| chunk.levels().is_none());
    let mut views: Vec<ViewId> = plain.map(|chunk| chunk.header.view).collect();
    views.sort_unstable();
    require(views.windows(2).all(|pair| pair[0] != pair[1]))?;
    Ok(Parts { header, proofs, audience, slots, encoded, places, hashes })
}

/// What decoding finds in a batch.
pub(super) struct Parts {
    pub(super) header: BatchHeader,
    pub(super) proofs: Proofs,
    pub(super) audience: Audience,
    pub(super) slots: Vec<Slot>,
    pub(super) encoded: Bytes,
    pub(super) places: Vec<u32>,
    pub(super) hashes: Bytes,
}

fn has_audience(header: &BatchHeader) -> bool {
    header.partitioned.is_some() && header.kind != BatchKind::Events
}

fn get_slot(input: &mut Bytes, batch: &BatchHeader) -> Result<Slot, Malformed> {
    let form = input.try_get_u8()?;
    require(form <= SLOT_PRUNED || batch.partitioned.is_some())?;
    match form {
        SLOT_PRUNED | SLOT_PRUNED_LARGE => {
            let leaves = if form == SLOT_PRUNED { input.try_get_u16()?.into() } else { input.try_get_u32()? };
            require(leaves > if form == SLOT_PRUNED { 0 } else { u16::MAX.into() })?;
            Ok(Slot::Pruned { leaves, hash: FixedBytes(get_array(input)?) })
        }
        SLOT_LANE | SLOT_LANE_OUTLINE if batch.kind != BatchKind::Events => {
            let (path, next_path) = (get_path(input)?, get_path(input)?);
            let state = if form == SLOT_LANE { Ok(LaneState::get(input)?) } else { Err(FixedBytes(get_array(input)?)) };
            Ok(Slot::Lane(LaneProof { path, next_path, state }.into()))
        }
        _ => get_chunk(input, form, batch.kind).map(Slot::Chunk),
    }
}

fn get_chunk(input: &mut Bytes, form: u8, kind: BatchKind) -> Result<Chunk, Malformed> {
    let header = get_chunk_header(input)?;
    require((header.count > 0) == (kind == BatchKind::Events) && header.end() < u64::MAX)?;
    let levels = (form & HAS_LEVELS != 0).then(|| Levels::get(input).map(Box::new)).transpose()?;
    require(header.count > 0 || form == SLOT_WHOLE)?;
    if form & !HAS_LEVELS == SLOT_OUTLINE {
        return Ok(Chunk::without_body(header, levels, Body::Outline, FixedBytes(get_array(input)?)));
    }
    let length = input.try_get_u32()?;
    require((length > 0) == (header.count > 0))?;
    let room = if levels.is_some() { length.max(32) } else { length };
    let mut body = take(input, room as usize).ok_or(Malformed::Structure)?;
    let rest = body.split_off(if form == SLOT_ERASED { 32 } else { length as usize });
    require(rest.iter().all(|byte| *byte == 0))?;
    match form {
        SLOT_ERASED => {
            Ok(Chunk::without_body(header, levels, Body::Erased { length }, FixedBytes(get_array(&mut body)?)))
        }
        _ if form & !HAS_LEVELS == SLOT_WHOLE => Ok(Chunk::with_body(header, levels, body)),
        _ => Err(Malformed::Structure),
    }
}
