//! Lanes: one run's events in one view under one prefix. docs/partition-format.md gives their bytes.

use bytes::{Buf, BufMut, Bytes};
use sealbus_model::{FixedBytes, MAX_LEVELS, TagPath, Time, ViewId};

use super::header::NO_PRIOR;
use super::input::{Malformed, get_array, require};
use crate::{Digest, digest};

/// How far a lane has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LaneState {
    /// The sequence number of its next event.
    pub next: u64,
    /// When its last chunk was sealed, and under which policy version.
    pub prior_at: Time,
    pub prior_policy: u64,
    /// The leaf hash of that chunk.
    pub prior: Digest,
}

/// The part of a chunk's header that names its partition. It is signed, and not encrypted.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Levels {
    pub path: TagPath,
    /// How many of the levels are the publisher's own prefix.
    pub publisher_depth: u8,
    /// For each tag of the path, its generation, and its lane's state before this chunk. The rest are zero.
    pub generations: [u64; MAX_LEVELS],
    pub lanes: [LaneState; MAX_LEVELS],
}

/// One lane of a run's table. It also proves that there is none between it and the next.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LaneProof {
    pub path: TagPath,
    /// The next lane's path. Empty after the last.
    pub(super) next_path: TagPath,
    /// Its state, or only the hash of that.
    pub(super) state: Result<LaneState, Digest>,
}

/// Whom a batch without events concerns. It is not signed, and only tells relays where to send the batch.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Audience {
    /// The publisher's prefixes. Empty if it has the whole stream.
    pub reach: Vec<(ViewId, TagPath)>,
    /// In a switch, the prefixes whose keys it changes.
    pub changed: Vec<(ViewId, TagPath)>,
}

impl LaneState {
    /// The state of a lane that has had no events.
    pub const UNUSED: Self = Self { next: 0, prior_at: Time::MIN, prior_policy: 0, prior: NO_PRIOR };

    pub(super) fn put(&self, out: &mut impl BufMut) {
        out.put_u64(self.next);
        out.put_i64(self.prior_at.unix_nanos());
        out.put_u64(self.prior_policy);
        out.put_slice(&self.prior.0);
    }

    pub(super) fn get(input: &mut Bytes) -> Result<Self, Malformed> {
        let next = input.try_get_u64()?;
        require(next < u64::MAX >> 1)?;
        let (prior_at, prior_policy) = (Time::from_unix_nanos(input.try_get_i64()?), input.try_get_u64()?);
        Ok(Self { next, prior_at, prior_policy, prior: FixedBytes(get_array(input)?) })
    }

    pub(super) fn hash(&self) -> Digest {
        let mut encoded = [0; 56];
        self.put(&mut &mut encoded[..]);
        digest(&[&encoded])
    }
}

impl Levels {
    /// The greatest length of its encoding.
    pub(super) const MAX_BYTES: usize = 2 + 80 * MAX_LEVELS;

    pub(super) fn put(&self, out: &mut impl BufMut) {
        out.put_slice(&[self.path.depth() as u8, self.publisher_depth]);
        for (level, tag) in self.path.tags().iter().enumerate() {
            out.put_slice(&tag.0);
            out.put_u64(self.generations[level]);
            self.lanes[level].put(out);
        }
    }

    pub(super) fn get(input: &mut Bytes) -> Result<Self, Malformed> {
        let [depth, publisher_depth] = get_array(input)?;
        require((1..=MAX_LEVELS).contains(&depth.into()) && publisher_depth <= depth)?;
        let (generations, lanes) = ([0; MAX_LEVELS], [LaneState::UNUSED; MAX_LEVELS]);
        let mut levels = Self { path: TagPath::EMPTY, publisher_depth, generations, lanes };
        for level in 0..depth.into() {
            levels.path = levels.path.child(FixedBytes(get_array(input)?));
            (levels.generations[level], levels.lanes[level]) = (input.try_get_u64()?, LaneState::get(input)?);
        }
        Ok(levels)
    }
}

impl LaneProof {
    /// What this proves of the lane with that path, if anything.
    pub fn state_of(&self, path: &TagPath) -> Option<LaneState> {
        match self.path == *path {
            true => self.state.ok(),
            false => self.spans(path).then_some(LaneState::UNUSED),
        }
    }

    /// Whether the path is this lane's, or lies before the next.
    pub fn spans(&self, path: &TagPath) -> bool {
        self.path <= *path && (self.next_path.is_empty() || *path < self.next_path)
    }

    /// The greatest [`TagPath::key`] of a path that it spans.
    pub fn last_key(&self) -> u64 {
        if self.next_path.is_empty() { u64::MAX } else { self.next_path.key() }
    }

    pub(super) fn outline(&self) -> Self {
        Self { state: Err(self.state_hash()), ..*self }
    }

    pub(super) fn leaf(&self) -> Digest {
        let mut encoded = [0; 2 * (1 + 16 * MAX_LEVELS)];
        let mut rest = &mut encoded[..];
        [&self.path, &self.next_path].into_iter().for_each(|path| put_path(&mut rest, path));
        let unused = rest.len();
        digest(&[&[2], &encoded[..encoded.len() - unused], &self.state_hash().0])
    }

    fn state_hash(&self) -> Digest {
        self.state.map_or_else(|hash| hash, |state| state.hash())
    }
}

impl Audience {
    pub(super) fn put(&self, out: &mut impl BufMut) {
        for list in [&self.reach, &self.changed] {
            out.put_u32(list.len() as u32);
            for (view, path) in list {
                out.put_u32(view.0);
                put_path(out, path);
            }
        }
    }

    pub(super) fn get(input: &mut Bytes) -> Result<Self, Malformed> {
        let mut list = || -> Result<_, Malformed> {
            let count = input.try_get_u32()?;
            require(count as usize <= Self::MAX_LISTED)?;
            (0..count).map(|_| Ok((ViewId(input.try_get_u32()?), get_path(input)?))).collect()
        };
        Ok(Self { reach: list()?, changed: list()? })
    }

    /// The most entries in each list.
    pub const MAX_LISTED: usize = 8192;
}

pub(super) fn put_path(out: &mut impl BufMut, path: &TagPath) {
    out.put_u8(path.depth() as u8);
    path.tags().iter().for_each(|tag| out.put_slice(&tag.0));
}

pub(super) fn get_path(input: &mut Bytes) -> Result<TagPath, Malformed> {
    let depth = input.try_get_u8()?;
    require(usize::from(depth) <= MAX_LEVELS)?;
    (0..depth).map(|_| get_array(input).map(FixedBytes)).collect()
}
