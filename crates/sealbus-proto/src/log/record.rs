//! Encoding and parsing records. Each has a length, a CRC-32, the time of storing, the offset that was durable then,
//! and one batch.

use std::time::Duration;

use bytes::{Buf, Bytes};
use sealbus_crypto::batch::{Batch, MAX_BATCH_BYTES};
use sealbus_model::Time;

pub(super) const HEADER_BYTES: usize = 24;
pub(super) const MAX_RECORD_BYTES: usize = HEADER_BYTES + MAX_BATCH_BYTES;
/// How far ahead of the relay's clock a time of sealing is believed.
const MAX_CLOCK_LEAD: Duration = Duration::from_secs(300);
/// The bit that marks a copy, in the field of the durable offset.
const COPY_BIT: u64 = 1 << 63;

/// A batch in a log, with where and when it was stored.
#[derive(Debug)]
pub struct Record {
    pub offset: u64,
    /// When it was first stored. A copy keeps the time of its original.
    pub stored_at: Time,
    /// All before this offset was known to be on disk when the record was written.
    pub durable_to: u64,
    /// Whether it came from another relay, and not from its publisher.
    pub is_copy: bool,
    pub batch: Batch,
}

impl Record {
    /// The time by which a subscriber seeks it: when it was stored, or when it was sealed if that is a little later. So
    /// a publisher whose clock is wrong neither hides its events nor has them served as fresh.
    pub fn time(&self) -> Time {
        self.batch.header().sealed_at.clamp(self.stored_at, self.stored_at + MAX_CLOCK_LEAD)
    }

    pub fn end(&self) -> u64 {
        self.offset + (HEADER_BYTES + self.batch.stored_len()) as u64
    }

    /// The bytes that come before its batch.
    pub(super) fn header(&self) -> Vec<u8> {
        let (stamps, [batch, hashes], mut checksum) = (self.stamps(), self.batch.stored(), crc32fast::Hasher::new());
        [&stamps[..], batch, hashes].iter().for_each(|part| checksum.update(part));
        [&(self.batch.stored_len() as u32).to_be_bytes()[..], &checksum.finalize().to_be_bytes(), &stamps].concat()
    }

    /// The end of its header: when it was stored, and what was durable then.
    pub(super) fn stamps(&self) -> Vec<u8> {
        let durable_to = self.durable_to | if self.is_copy { COPY_BIT } else { 0 };
        [self.stored_at.unix_nanos().to_be_bytes(), durable_to.to_be_bytes()].concat()
    }

    /// A record of this batch, given its [`Self::stamps`].
    pub(super) fn with_stamps(offset: u64, mut stamps: &[u8], batch: Batch) -> Self {
        let (stored_at, flagged) = (Time::from_unix_nanos(stamps.get_i64()), stamps.get_u64());
        Self { offset, stored_at, durable_to: flagged & !COPY_BIT, is_copy: flagged & COPY_BIT != 0, batch }
    }

    /// The size that the record at the start of `input` claims, if a record could have that size.
    pub(super) fn claimed_size(input: &[u8]) -> Option<usize> {
        let length = u32::from_be_bytes(*input.first_chunk()?) as usize;
        (1..=MAX_BATCH_BYTES).contains(&length).then_some(HEADER_BYTES + length)
    }

    /// The record that begins `at` this index of `input`, and so at `offset` in its log. `None` unless a whole and
    /// undamaged one does.
    pub(super) fn parse(input: &Bytes, at: usize, offset: u64) -> Option<Self> {
        let end = Self::claimed_size(input.get(at..)?).map(|size| at + size).filter(|end| *end <= input.len())?;
        let checksum = (&input[at + 4..]).get_u32();
        // The checksum comes last, so that a search through damage is quick.
        let batch = Batch::decode(input.slice(at + HEADER_BYTES..end)).ok()?;
        (crc32fast::hash(&input[at + 8..end]) == checksum).then(|| Self::with_stamps(offset, &input[at + 8..], batch))
    }
}
