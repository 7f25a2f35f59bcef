//! A batch to and from bytes. Integers are big-endian and of fixed width, so each batch has one encoding.

use bytes::{Buf, BufMut, Bytes, TryGetError};
use sealbus_model::{FixedBytes, NodeId, Rate, RunId, StreamId, Time, ViewId};

use super::{
    Batch, BatchHeader, BatchKind, Chunk, ChunkHeader, MAX_BATCH_BYTES, MAX_CHUNKS, Malformed, Slot, Ticks, tree,
};

const VERSION: u8 = 1;
const MAX_PROOFS: u8 = 32;
/// With these a batch is encoded in one allocation.
const MAX_HEAD_BYTES: usize = 99;
const MAX_SLOT_HEAD_BYTES: usize = 97;

const SLOT_WHOLE: u8 = 0;
const SLOT_OUTLINE: u8 = 1;
const SLOT_PRUNED: u8 = 2;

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

pub(super) fn put_batch_header(out: &mut Vec<u8>, header: &BatchHeader) {
    out.put_u8(VERSION);
    match header.kind {
        BatchKind::Events => out.put_u8(0),
        BatchKind::Heartbeat => out.put_u8(1),
        BatchKind::End => out.put_u8(2),
        BatchKind::Switch { previous } => {
            out.put_u8(3);
            out.put_u64(previous);
        }
    }
    out.put_slice(header.stream.as_bytes());
    out.put_slice(header.signer.as_bytes());
    out.put_slice(header.run.as_bytes());
    out.put_u64(header.number);
    out.put_i64(header.sealed_at.unix_nanos());
    out.put_u64(header.policy);
    out.put_i64(header.began_at.unix_nanos());
    out.put_u64(header.began_policy);
}

pub(super) fn put_chunk_header(out: &mut Vec<u8>, header: &ChunkHeader) {
    out.put_u32(header.view.0);
    out.put_u32(header.key_version);
    out.put_u64(header.first);
    out.put_u32(header.count);
    let (events, seconds) = header.ticks.map_or((0, 0), |ticks| ticks.rate.as_fraction());
    out.put_u32(events);
    out.put_u32(seconds);
    if let Some(ticks) = header.ticks {
        out.put_i64(ticks.own);
        out.put_i64(ticks.prior);
        out.put_u64(ticks.rising_from);
    }
    out.put_i64(header.prior_at.unix_nanos());
    out.put_slice(&header.prior.0);
}

pub(super) fn decode(encoded: Bytes) -> Result<Batch, Malformed> {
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
    let batch = Batch { header, proofs, slots, encoded };
    let mut views: Vec<ViewId> = batch.chunks().map(|chunk| chunk.header.view).collect();
    views.sort_unstable();
    require(views.windows(2).all(|pair| pair[0] != pair[1]))?;
    Ok(batch)
}

fn get_batch_header(input: &mut Bytes) -> Result<BatchHeader, Malformed> {
    match input.try_get_u8()? {
        VERSION => {}
        other => return Err(Malformed::Version(other)),
    }
    Ok(BatchHeader {
        kind: match input.try_get_u8()? {
            0 => BatchKind::Events,
            1 => BatchKind::Heartbeat,
            2 => BatchKind::End,
            3 => BatchKind::Switch { previous: input.try_get_u64()? },
            _ => return Err(Malformed::Structure),
        },
        stream: StreamId::from_bytes(get_array(input)?),
        signer: NodeId::from_bytes(get_array(input)?),
        run: RunId::from_bytes(get_array(input)?),
        number: input.try_get_u64()?,
        sealed_at: Time::from_unix_nanos(input.try_get_i64()?),
        policy: input.try_get_u64()?,
        began_at: Time::from_unix_nanos(input.try_get_i64()?),
        began_policy: input.try_get_u64()?,
    })
}

fn get_slot(input: &mut Bytes, kind: BatchKind) -> Result<Slot, Malformed> {
    let form = input.try_get_u8()?;
    if form == SLOT_PRUNED {
        let leaves = input.try_get_u16()?;
        require(leaves > 0)?;
        return Ok(Slot::Pruned { leaves, hash: FixedBytes(get_array(input)?) });
    }
    let header = ChunkHeader {
        view: ViewId(input.try_get_u32()?),
        key_version: input.try_get_u32()?,
        first: input.try_get_u64()?,
        count: input.try_get_u32()?,
        ticks: get_ticks(input)?,
        prior_at: Time::from_unix_nanos(input.try_get_i64()?),
        prior: FixedBytes(get_array(input)?),
    };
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

fn get_ticks(input: &mut Bytes) -> Result<Option<Ticks>, Malformed> {
    let fraction = (input.try_get_u32()?, input.try_get_u32()?);
    if fraction == (0, 0) {
        return Ok(None);
    }
    let rate = Rate::new(fraction.0.into(), fraction.1.into()).map_err(|_| Malformed::Structure)?;
    require(rate.as_fraction() == fraction)?;
    Ok(Some(Ticks { rate, own: input.try_get_i64()?, prior: input.try_get_i64()?, rising_from: input.try_get_u64()? }))
}

pub(super) fn take(input: &mut Bytes, length: usize) -> Option<Bytes> {
    (length <= input.len()).then(|| input.split_to(length))
}

fn get_array<const N: usize>(input: &mut Bytes) -> Result<[u8; N], Malformed> {
    let mut array = [0; N];
    input.try_copy_to_slice(&mut array)?;
    Ok(array)
}

fn require(condition: bool) -> Result<(), Malformed> {
    if condition { Ok(()) } else { Err(Malformed::Structure) }
}

impl From<TryGetError> for Malformed {
    fn from(_: TryGetError) -> Self {
        Self::Structure
    }
}
