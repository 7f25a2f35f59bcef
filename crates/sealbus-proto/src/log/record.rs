//! Records: length, CRC-32, the time of storing, and one batch.

use std::io;

use bytes::{Buf, Bytes};
use sealbus_crypto::batch::{Batch, MAX_BATCH_BYTES};
use sealbus_model::Time;

use super::{Disk, SEGMENT_MAGIC, Segment};

pub(super) const RECORD_HEADER_BYTES: usize = 16;
const READ_BYTES: usize = 512 << 10;

#[derive(Debug)]
pub struct Record {
    pub offset: u64,
    pub stored_at: Time,
    pub batch: Batch,
}

impl Record {
    pub fn end(&self) -> u64 {
        self.offset + (RECORD_HEADER_BYTES + self.batch.encoded().len()) as u64
    }
}

pub(super) fn header(batch: &[u8], stored_at: Time) -> Vec<u8> {
    let stored_at = stored_at.unix_nanos();
    [&(batch.len() as u32).to_be_bytes()[..], &checksum(stored_at, batch).to_be_bytes(), &stored_at.to_be_bytes()]
        .concat()
}

fn checksum(stored_at: i64, batch: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&stored_at.to_be_bytes());
    hasher.update(batch);
    hasher.finalize()
}

/// A read from one segment.
#[derive(Debug)]
pub struct Fetch<D> {
    pub(super) disk: D,
    pub(super) segment: Segment,
    pub(super) offset: u64,
}

impl<D: Disk> Fetch<D> {
    /// Some records, and the offset from which to read next, which is always further on. A record that is damaged is
    /// left out; one whose length is damaged takes the rest of its segment with it.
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
    let (_, stated, stored_at) = (bytes.get_u32(), bytes.get_u32(), bytes.get_i64());
    let batch = Batch::decode(Some(bytes).filter(|batch| checksum(stored_at, batch) == stated)?).ok()?;
    Some(Record { offset, stored_at: Time::from_unix_nanos(stored_at), batch })
}
