//! The description of one file of a log.

use sealbus_model::Time;
use serde::{Deserialize, Serialize};

/// The first bytes of a segment file, which end in the format version. Version 1 has no copied records.
pub(super) const SEGMENT_MAGIC: &[u8; 8] = b"SBUSlog\x02";
/// The offset at which segments of copies begin. What a relay receives never comes near it.
pub(crate) const COPIES_START: u64 = 1 << 62;

/// One file of a log: the offsets `base..end`, and the times of the records in it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    pub(crate) base: u64,
    pub(crate) end: u64,
    pub(crate) first_stored_at: Time,
    pub(crate) last_stored_at: Time,
    pub(crate) last_sealed_at: Time,
}

impl Segment {
    pub(super) fn empty(base: u64) -> Self {
        Self { base, end: base, first_stored_at: Time::MAX, last_stored_at: Time::MIN, last_sealed_at: Time::MIN }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.end - self.base
    }

    pub(super) fn file(&self) -> String {
        format!("{:016x}.log", self.base)
    }

    pub(super) fn index_file(&self) -> String {
        format!("{:016x}.index", self.base)
    }

    pub(super) fn tags_file(&self) -> String {
        format!("{:016x}.tags", self.base)
    }

    /// Takes in the times of one of its records.
    pub(super) fn note(&mut self, stored_at: Time, time: Time) {
        self.first_stored_at = self.first_stored_at.min(stored_at);
        self.last_stored_at = self.last_stored_at.max(stored_at);
        self.last_sealed_at = self.last_sealed_at.max(time);
    }
}
