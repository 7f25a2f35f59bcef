//! Reading the log for one subscriber, and pruning each batch to what that subscriber wants.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use sealbus_crypto::batch::Batch;
use sealbus_model::{NodeId, RunId, Time};

use super::access::Requester;
use crate::log::{Disk, Fetch, Record};
use crate::wire::data::{RelayError, RelayFrame, Signal, SubscribeRequest};
use crate::wire::demand::Demand;

/// A subscriber's place in a relay's log, with its request.
#[derive(Debug)]
pub struct Cursor {
    pub(super) id: u64,
    pub(super) reader: NodeId,
    pub(super) requester: Requester,
    /// How many batches of each run the subscriber already has.
    pub(super) have: BTreeMap<(NodeId, RunId), u64>,
    pub(super) start: SubscribeRequest,
    pub(super) offset: u64,
    /// The end of the log when the subscription began.
    pub(super) backlog_end: u64,
    pub(super) is_caught_up: bool,
    /// Whether it began at the subscriber's bookmark, and so is owed all from there on.
    pub(super) is_resumed: bool,
}

/// A cursor's next read. It borrows nothing, so that disks and pruning hold up no one else.
#[derive(Debug)]
pub struct PendingRead<D> {
    pub(super) source: ReadSource<D>,
    /// The relay's `secured` offset, before which everything may be acknowledged, when the read was made.
    pub(super) secured: u64,
}

/// The place from which a [`PendingRead`] takes its frames.
#[derive(Debug)]
pub(super) enum ReadSource<D> {
    Memory(Vec<Arc<Record>>),
    Disk(Fetch<D>),
    /// The records up to `to` are gone. `evidence` is the last signed batches of the runs that went with them, and
    /// `is_complete` says whether it covers all those runs.
    Expired {
        to: u64,
        evidence: Vec<Bytes>,
        is_complete: bool,
    },
    /// The cursor has reached the end of what was stored when it began.
    CaughtUp,
}

impl<D> PendingRead<D> {
    /// Whether the read may be slow, and so should run off an async thread.
    pub fn may_block(&self) -> bool {
        matches!(self.source, ReadSource::Disk(_) | ReadSource::Expired { .. })
    }
}

impl Cursor {
    /// Whether it has been sent all that it asked for.
    pub fn is_finished(&self) -> bool {
        self.is_caught_up && !self.start.follow
    }

    /// Whether it is still being sent what was stored before it began.
    pub fn is_replaying(&self) -> bool {
        !self.is_caught_up
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub fn requester(&self) -> &Requester {
        &self.requester
    }

    /// Takes a downstream relay's new demand, and returns the answer to send.
    pub fn renew(&mut self, demand: Demand) -> Result<Signal, RelayError> {
        self.requester.renew(demand).map(|()| Signal::Adjusted { from: self.offset })
    }

    /// Does the read, moves past it, and returns the frames to send.
    pub fn advance<D: Disk>(&mut self, reading: PendingRead<D>) -> Result<Vec<RelayFrame>, RelayError> {
        let PendingRead { source, secured } = reading;
        let prune = |batch: &Batch, stored_at| {
            let header = batch.header();
            let is_new = self.have.get(&(header.signer, header.run)).is_none_or(|had| header.number >= *had);
            is_new.then(|| self.requester.demand().reduce(batch, stored_at)).flatten()
        };
        let frame = |record: &Record| {
            let is_wanted = match record.offset < self.backlog_end {
                true => record.time() >= self.start.since || self.is_resumed,
                false => self.start.follow,
            };
            // What a power cut could still undo must be read again after one, since other records may take its place.
            let resume = record.end().min(secured);
            is_wanted.then(|| prune(&record.batch, record.stored_at)).flatten().map(|batch| RelayFrame::Batch {
                resume,
                end: record.end(),
                batch,
            })
        };
        let (frames, next) = match source {
            ReadSource::Memory(records) => {
                (records.iter().filter_map(|record| frame(record)).collect(), records.last().map(|last| last.end()))
            }
            ReadSource::Disk(fetch) => match fetch.run() {
                Ok((records, next)) => (records.iter().filter_map(frame).collect(), Some(next)),
                // The segment expired just now, which the next read will find.
                Err(error) if error.kind() == io::ErrorKind::NotFound => (Vec::new(), None),
                Err(_) => return Err(RelayError::Storage),
            },
            ReadSource::Expired { to, evidence, is_complete } => {
                let batches = evidence.into_iter().filter_map(|encoded| Batch::decode(encoded).ok());
                let wanted = batches.filter(|batch| batch.header().sealed_at >= self.start.since);
                // Offset zero is where a subscriber starts that asks for whatever is left.
                let is_unaccounted = (self.is_resumed || self.offset > 0) && !is_complete;
                let frames = wanted.filter_map(|batch| prune(&batch, Time::MIN)).map(|batch| RelayFrame::Batch {
                    resume: self.offset,
                    end: to,
                    batch,
                });
                (frames.chain(is_unaccounted.then_some(RelayFrame::Signal(Signal::Expired))).collect(), Some(to))
            }
            ReadSource::CaughtUp => {
                self.is_caught_up = true;
                let resume = Some(self.offset.min(self.backlog_end).min(secured));
                return Ok(vec![RelayFrame::Signal(Signal::Idle { resume }), RelayFrame::Signal(Signal::CaughtUp)]);
            }
        };
        self.offset = next.unwrap_or(self.offset);
        Ok(frames)
    }
}
