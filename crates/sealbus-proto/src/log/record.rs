//! Writing and reading records. Each has a length, a CRC-32, the time of storing, the offset that was durable then, and
//! one batch.

use std::io;
use std::time::Duration;

use bytes::{Buf, Bytes};
use sealbus_crypto::batch::{Batch, MAX_BATCH_BYTES};
use sealbus_model::Time;

use super::disk::Disk;
use super::segment::{SEGMENT_MAGIC, Segment};

const RECORD_HEADER_BYTES: usize = 24;
const READ_BYTES: usize = 512 << 10;

/// A batch in a log, with where and when it was stored.
#[derive(Debug)]
pub struct Record {
    pub offset: u64,
    pub stored_at: Time,
    /// All before this offset was known to be on disk when the record was written.
    pub durable_to: u64,
    pub batch: Batch,
}

impl Record {
    /// The time by which a subscriber seeks it: when it was stored, or when it was sealed if that is a little later. So
    /// a publisher whose clock is wrong neither hides its events nor has them served as fresh.
    pub fn time(&self) -> Time {
        self.batch.header().sealed_at.clamp(self.stored_at, self.stored_at + MAX_CLOCK_LEAD)
    }

    pub fn end(&self) -> u64 {
        self.offset + (RECORD_HEADER_BYTES + self.batch.encoded().len()) as u64
    }
}

/// How far ahead of the relay's clock a time of sealing is believed.
const MAX_CLOCK_LEAD: Duration = Duration::from_secs(300);

pub(super) fn header(record: &Record) -> Vec<u8> {
    let batch = record.batch.encoded();
    let stamps = [record.stored_at.unix_nanos().to_be_bytes(), record.durable_to.to_be_bytes()].concat();
    let mut checksum = crc32fast::Hasher::new();
    [&stamps[..], batch].iter().for_each(|part| checksum.update(part));
    [&(batch.len() as u32).to_be_bytes()[..], &checksum.finalize().to_be_bytes(), &stamps].concat()
}

/// A pending read from one segment.
#[derive(Debug)]
pub struct Fetch<D> {
    pub(super) disk: D,
    pub(super) segment: Segment,
    pub(super) offset: u64,
}

impl<D: Disk> Fetch<D> {
    /// Reads some records, and returns them with the offset from which to read next, which is always further on. A
    /// damaged record is left out. One whose length is damaged takes the rest of its segment with it.
    pub fn run(self) -> io::Result<(Vec<Record>, u64)> {
        let mut input = self.read(READ_BYTES)?;
        if let Some(size) = record_size(&input).filter(|size| *size > input.len()) {
            input = self.read(size)?;
        }
        let (mut records, mut offset) = (Vec::new(), self.offset);
        while let Some(size) = record_size(&input).filter(|size| *size <= input.len()) {
            records.extend(parse(input.split_to(size), offset));
            offset += size as u64;
        }
        Ok((records, if offset == self.offset { self.segment.end } else { offset }))
    }

    fn read(&self, length: usize) -> io::Result<Bytes> {
        let position = SEGMENT_MAGIC.len() as u64 + (self.offset - self.segment.base);
        let length = (self.segment.end - self.offset).min(length as u64) as usize;
        self.disk.read(&self.segment.file(), position, length).map(Bytes::from)
    }
}

fn record_size(input: &[u8]) -> Option<usize> {
    let length = u32::from_be_bytes(*input.first_chunk()?) as usize;
    (1..=MAX_BATCH_BYTES).contains(&length).then_some(RECORD_HEADER_BYTES + length)
}

fn parse(mut bytes: Bytes, offset: u64) -> Option<Record> {
    let (_, checksum) = (bytes.get_u32(), bytes.get_u32());
    (crc32fast::hash(&bytes) == checksum).then_some(())?;
    let (stored_at, durable_to) = (Time::from_unix_nanos(bytes.get_i64()), bytes.get_u64());
    Some(Record { offset, stored_at, durable_to, batch: Batch::decode(bytes).ok()? })
}
