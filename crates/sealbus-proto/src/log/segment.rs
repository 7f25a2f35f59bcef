//! The description of one file of a log.

use sealbus_model::Time;
use serde::{Deserialize, Serialize};

/// The first bytes of a segment file, which end in the format version.
pub(super) const SEGMENT_MAGIC: &[u8; 8] = b"SBUSlog\x01";

/// One file of a log: the offsets `base..end`, and the times of the records in it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    pub(super) base: u64,
    pub(super) end: u64,
    pub(super) first_stored_at: Time,
    pub(super) last_stored_at: Time,
    pub(super) last_sealed_at: Time,
}

impl Segment {
    pub(super) fn empty(base: u64) -> Self {
        Self { base, end: base, first_stored_at: Time::MAX, last_stored_at: Time::MIN, last_sealed_at: Time::MIN }
    }

    pub(super) fn file(&self) -> String {
        format!("{:016x}.log", self.base)
    }
}
