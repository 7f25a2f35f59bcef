//! Writing copied batches into a segment of their own.

use std::io;

use sealbus_crypto::batch::Batch;
use sealbus_model::{NodeId, Time};

use super::inventory::{Copied, Inventory};
use crate::log::{Disk, Layout, MAX_SEGMENT_BYTES, Record, SegmentWriter};
use crate::relay::runs::RunTable;
use crate::relay::staged::StagedCopy;

/// How much is gathered for one write.
const WRITE_BYTES: u64 = 1 << 20;
/// The most that a source may send for one request. An honest one sends part of one segment.
const MAX_BYTES: u64 = 2 * MAX_SEGMENT_BYTES;

/// A segment of copies that is being written.
#[derive(Debug)]
pub(super) struct Stage<D> {
    writer: SegmentWriter<D>,
    unwritten: Vec<Record>,
    batches: Vec<Copied>,
    runs: RunTable,
}

impl<D: Disk> Stage<D> {
    /// Begins a segment at `base`. `runs` is the stream's table of copied runs.
    pub(super) fn begin(disk: D, base: u64, runs: RunTable) -> io::Result<Self> {
        Ok(Self { writer: SegmentWriter::create(disk, base)?, unwritten: Vec::new(), batches: Vec::new(), runs })
    }

    /// Adds a batch. After an error, the stage must be dropped.
    pub(super) fn add(&mut self, batch: Batch, stored_at: Time) -> io::Result<()> {
        let (header, offset) = (*batch.header(), self.unwritten.last().map_or(self.writer.segment.end, Record::end));
        if offset - self.writer.segment.base > MAX_BYTES {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "it sent more than a segment holds"));
        }
        let record = Record { offset, stored_at, durable_to: 0, is_copy: true, batch };
        self.runs.note(&record);
        let (signer, run, serial, number) = (header.signer, header.run, header.home_serial(), header.number);
        self.batches.push(Copied { signer, run, serial, number, stored_at, offsets: offset..record.end() });
        let is_due = record.end() - self.writer.segment.end >= WRITE_BYTES;
        self.unwritten.push(record);
        if is_due {
            self.writer.append(&std::mem::take(&mut self.unwritten))?;
            self.writer.write_back();
        }
        Ok(())
    }

    /// Makes the segment durable, and finds the places of its batches. `None` if it has none.
    pub(super) fn finish(
        mut self,
        source: NodeId,
        inventory: &Inventory,
        (layout, end): (&Layout, u64),
    ) -> io::Result<Option<StagedCopy>> {
        if self.batches.is_empty() {
            return Ok(None);
        }
        self.writer.append(&self.unwritten)?;
        self.writer.sync()?;
        self.writer.write_index()?;
        let places = inventory.place(&self.batches, layout, end);
        Ok(Some(StagedCopy { source, segment: self.writer.segment, places, runs: self.runs }))
    }
}
