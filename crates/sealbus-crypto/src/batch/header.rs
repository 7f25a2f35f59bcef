//! The clear headers of a batch and of its chunks, and their encoding. Signatures and ciphers cover these same bytes.

use bytes::{Buf, BufMut, Bytes};
use sealbus_model::{FixedBytes, NodeId, Rate, RunId, SignerId, StreamId, Time, ViewId};

use super::input::{Malformed, get_array, require};
use super::ticks::Ticks;
use crate::Digest;

/// The version of a batch whose run has no number, of one whose run has, and of one that also names an instance.
const UNNUMBERED: u8 = 1;
const NUMBERED: u8 = 2;
const OF_INSTANCE: u8 = 3;
/// The version of a batch of a partitioned stream.
const PARTITIONED: u8 = 4;
/// The highest number of a run. It leaves room to add to any number without overflow.
pub const MAX_SERIAL: u64 = 1 << 62;

/// The `prior` of a view's first chunk in a run.
pub const NO_PRIOR: Digest = FixedBytes([0; 32]);

/// The part of a batch that says who sealed it and when. It is signed, and not encrypted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BatchHeader {
    pub kind: BatchKind,
    pub stream: StreamId,
    pub signer: NodeId,
    pub run: RunId,
    /// The batch's position in its run, from 0. In a mesh, the number of its round.
    pub number: u64,
    pub sealed_at: Time,
    /// The version of the stream's policy under which it was sealed.
    pub policy: u64,
    /// When the run began, and under which policy. They tell a late subscriber how much it has missed.
    pub began_at: Time,
    pub began_policy: u64,
    /// The run's place among its publisher's runs. `None` in a mesh, and in logs from before runs had numbers.
    pub link: Option<RunLink>,
    /// `None` unless the stream is partitioned.
    pub partitioned: Option<RunActivity>,
}

/// What the readers of a prefix must know of the whole run, since they are sent little of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RunActivity {
    /// When it last sealed events before this batch.
    pub active_at: Time,
    /// The number of the last batch with a loss of unknown partitions, and when that was sealed.
    pub last_loss: Option<(u64, Time)>,
}

/// A run's number, and the run before it. Together they let a subscriber notice a run of which nothing arrived.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RunLink {
    /// Which of a reusable invite's nodes made the run. Zero for a home.
    pub instance: u64,
    /// The run's number among those of its node on its stream, from 1.
    pub serial: u64,
    /// The latest earlier run that was acknowledged, if any was. The numbers between the two are void.
    pub previous: Option<PreviousRun>,
}

/// A run, as the next one describes it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PreviousRun {
    pub serial: u64,
    pub run: RunId,
    /// Whether its end had been acknowledged.
    pub is_finished: bool,
    /// When it ended, and under which policy version. If it had not ended, these are of its beginning.
    pub at: Time,
    pub policy: u64,
}

impl BatchHeader {
    /// The run's number, or zero if it has none.
    pub fn serial(&self) -> u64 {
        self.link.map_or(0, |link| link.serial)
    }

    /// The same, but zero in a run of an instance. Relays know runs by `signer`, and instances share that.
    pub fn home_serial(&self) -> u64 {
        self.link.filter(|link| link.instance == 0).map_or(0, |link| link.serial)
    }

    /// The node that signed the batch, and numbered its run.
    pub fn signer_id(&self) -> SignerId {
        SignerId { node: self.signer, instance: self.link.map_or(0, |link| link.instance) }
    }
}

/// The purpose of a batch. All kinds but `Events` hold only marks: an empty chunk for each view, which states the
/// view's next sequence number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BatchKind {
    Events,
    Heartbeat,
    /// The run moves here from the `previous` policy.
    Switch {
        previous: u64,
    },
    /// The run is about to end, and this shows some of its lanes.
    Ending,
    End,
}

/// The part of a chunk that gives its place in its view. It is signed, and not encrypted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ChunkHeader {
    /// The view whose events it holds. In a mesh, the number of the capsule that holds its key.
    pub view: ViewId,
    /// The version of the view's key. It is zero in the mark of a view that has ended.
    pub key_version: u32,
    /// The sequence number of the first event.
    pub first: u64,
    /// The number of events, which is zero in a mark.
    pub count: u32,
    /// The chunk's tick, or `None` unless the stream declares a rate.
    pub ticks: Option<Ticks>,
    /// When this view last had events in this run, or the run last changed policy.
    pub prior_at: Time,
    /// The leaf hash of the view's previous chunk with events, so that the last chunk commits to all before it.
    pub prior: Digest,
}

impl ChunkHeader {
    /// The mark that follows this chunk, given its link and when it was sealed.
    pub fn mark_after(&self, link: Digest, sealed_at: Time) -> Self {
        Self { first: self.end(), count: 0, ticks: self.ticks_after(), prior_at: sealed_at, prior: link, ..*self }
    }

    /// The sequence number after this chunk.
    pub fn end(&self) -> u64 {
        self.first.saturating_add(self.count.into())
    }

    /// The ticks that a mark right after this chunk would state.
    pub fn ticks_after(&self) -> Option<Ticks> {
        let is_rising = |ticks: Ticks| self.count == 0 || ticks.own > ticks.prior;
        self.ticks.map(|ticks| Ticks {
            prior: ticks.own,
            rising_from: if is_rising(ticks) { ticks.rising_from } else { self.first },
            ..ticks
        })
    }
}

pub(super) fn put_batch_header(out: &mut Vec<u8>, header: &BatchHeader) {
    let version = match header.link {
        None => UNNUMBERED,
        Some(_) if header.partitioned.is_some() => PARTITIONED,
        Some(link) if link.instance == 0 => NUMBERED,
        Some(_) => OF_INSTANCE,
    };
    out.put_u8(version);
    match header.kind {
        BatchKind::Events => out.put_u8(0),
        BatchKind::Heartbeat => out.put_u8(1),
        BatchKind::End => out.put_u8(2),
        BatchKind::Ending => out.put_u8(4),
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
    let Some(RunLink { instance, serial, previous }) = header.link else { return };
    (version != NUMBERED).then(|| out.put_u64(instance));
    out.put_u64(serial);
    out.put_u64(previous.map_or(0, |previous| previous.serial));
    if let Some(previous) = previous {
        out.put_slice(previous.run.as_bytes());
        out.put_u8(previous.is_finished.into());
        out.put_i64(previous.at.unix_nanos());
        out.put_u64(previous.policy);
    }
    if let Some(RunActivity { active_at, last_loss }) = header.partitioned {
        out.put_i64(active_at.unix_nanos());
        out.put_u64(last_loss.map_or(0, |(batch, _)| batch + 1));
        last_loss.inspect(|(_, at)| out.put_i64(at.unix_nanos()));
    }
}

pub(super) fn put_chunk_header(out: &mut impl BufMut, header: &ChunkHeader) {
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

pub(super) fn get_batch_header(input: &mut Bytes) -> Result<BatchHeader, Malformed> {
    let version = match input.try_get_u8()? {
        known @ UNNUMBERED..=PARTITIONED => known,
        other => return Err(Malformed::Version(other)),
    };
    let header = BatchHeader {
        kind: match input.try_get_u8()? {
            0 => BatchKind::Events,
            1 => BatchKind::Heartbeat,
            2 => BatchKind::End,
            3 => BatchKind::Switch { previous: input.try_get_u64()? },
            4 if version == PARTITIONED => BatchKind::Ending,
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
        link: (version != UNNUMBERED).then(|| get_run_link(input, version)).transpose()?,
        partitioned: (version == PARTITIONED).then(|| get_activity(input)).transpose()?,
    };
    require(header.signer_id().run_id(*header.run.as_bytes()) == header.run).map(|()| header)
}

fn get_activity(input: &mut Bytes) -> Result<RunActivity, Malformed> {
    let (active_at, batch) = (Time::from_unix_nanos(input.try_get_i64()?), input.try_get_u64()?.checked_sub(1));
    let last_loss = batch.map(|batch| input.try_get_i64().map(|at| (batch, Time::from_unix_nanos(at)))).transpose()?;
    Ok(RunActivity { active_at, last_loss })
}

fn get_run_link(input: &mut Bytes, version: u8) -> Result<RunLink, Malformed> {
    let instance = if version == NUMBERED { 0 } else { input.try_get_u64()? };
    require(version != OF_INSTANCE || instance > 0)?;
    let (serial, previous_serial) = (input.try_get_u64()?, input.try_get_u64()?);
    require(previous_serial < serial && serial <= MAX_SERIAL)?;
    if previous_serial == 0 {
        return Ok(RunLink { instance, serial, previous: None });
    }
    let (run, is_finished) = (RunId::from_bytes(get_array(input)?), input.try_get_u8()?);
    require(is_finished <= 1)?;
    let (at, policy) = (Time::from_unix_nanos(input.try_get_i64()?), input.try_get_u64()?);
    let previous = PreviousRun { serial: previous_serial, run, is_finished: is_finished == 1, at, policy };
    Ok(RunLink { instance, serial, previous: Some(previous) })
}

pub(super) fn get_chunk_header(input: &mut Bytes) -> Result<ChunkHeader, Malformed> {
    Ok(ChunkHeader {
        view: ViewId(input.try_get_u32()?),
        key_version: input.try_get_u32()?,
        first: input.try_get_u64()?,
        count: input.try_get_u32()?,
        ticks: get_ticks(input)?,
        prior_at: Time::from_unix_nanos(input.try_get_i64()?),
        prior: FixedBytes(get_array(input)?),
    })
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
