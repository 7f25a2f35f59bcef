//! Reading the log for one subscriber, and pruning each batch to what that subscriber wants.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use sealbus_crypto::batch::Batch;
use sealbus_model::{NodeId, RunId, Time};

use super::access::Requester;
use super::tables::{Heartbeats, Tables};
use crate::log::{COPIES_START, Disk, ErasedPaths, READ_BYTES, Record, SegmentReader, Wanted};
use crate::wire::copy::Span;
use crate::wire::data::{Bookmark, RelayError, RelayFrame, Signal, SubscribeRequest};
use crate::wire::demand::Demand;

/// The widest gap between two wanted stretches of a segment that is read with them, to save a system call.
const MAX_READ_GAP: u64 = 2 << 10;
/// The most stretches in one read.
const MAX_STRETCHES: usize = 256;

/// A subscriber's place in a relay's log, with its request.
#[derive(Debug)]
pub struct Cursor {
    pub(super) id: u64,
    pub(super) reader: NodeId,
    pub(super) requester: Requester,
    /// How many batches of each run the subscriber already has.
    have: BTreeMap<(NodeId, RunId), u64>,
    /// Each publisher's runs that it has read to their ends, and when the last of those was sealed.
    finished: BTreeMap<NodeId, (Range<u64>, Time)>,
    pub(super) start: SubscribeRequest,
    /// The revision of the log that it reads, and its position in that.
    pub(super) revision: u64,
    pub(super) position: u64,
    /// Set while it is sent what repairs have put behind its bookmark.
    pub(super) behind: Option<Behind>,
    /// The end of the log when the subscription began, and how many segments had expired by then.
    pub(super) backlog_end: u64,
    pub(super) expirations: u64,
    pub(super) is_caught_up: bool,
    /// Whether it began at the subscriber's bookmark, and so is owed all from there on.
    pub(super) is_resumed: bool,
    selection: Option<Selection>,
    tables: Tables,
    heartbeats: Heartbeats,
    /// The segment in which the last read found damage, if it did.
    pub(super) suspect: Option<u64>,
    /// The last segment whose file was not found.
    missing: Option<u64>,
}

/// A bookmark of an earlier revision. The subscriber keeps it until it has all that was added before it.
#[derive(Debug, Clone, Copy)]
pub(super) struct Behind {
    pub(super) bookmark: Bookmark,
    pub(super) revision: u64,
    /// The bookmark's position in the present revision.
    pub(super) position: u64,
}

/// What the index says is worth reading, of the offsets up to `end` in one segment.
#[derive(Debug)]
struct Selection {
    end: u64,
    demand: Arc<Demand>,
    stretches: VecDeque<Wanted>,
}

/// A cursor's next read. It borrows nothing, so that disks and pruning hold up no one else.
#[derive(Debug)]
pub struct PendingRead<D> {
    pub(super) source: ReadSource<D>,
    /// The offsets that may be read, the first of which is at the cursor's position.
    pub(super) offsets: Range<u64>,
    /// The position before which everything was on disk when the read was made.
    pub(super) secured: u64,
    /// What the disk may still have, and must not be sent.
    pub(super) erased: Arc<ErasedPaths>,
}

/// The place from which a [`PendingRead`] takes its frames.
#[derive(Debug)]
pub(super) enum ReadSource<D> {
    Memory(Vec<Arc<Record>>),
    Disk(SegmentReader<D>),
    /// The records are gone. `evidence` is the last signed batches of the runs that went with them, and `is_accounted`
    /// says whether that covers all that the subscriber is owed.
    Expired {
        evidence: Vec<Bytes>,
        is_accounted: bool,
    },
    /// The cursor has come back to its bookmark, which is this one in the present revision.
    Rejoined(Bookmark),
    /// The cursor has reached the end of what was stored when it began.
    CaughtUp {
        is_unchecked: bool,
    },
}

impl<D> PendingRead<D> {
    /// Whether the read may be slow, and so should run off an async thread.
    pub fn may_block(&self) -> bool {
        matches!(self.source, ReadSource::Disk(_) | ReadSource::Expired { .. })
    }
}

impl Cursor {
    /// Makes a cursor at the start of an empty log.
    pub(super) fn new(id: u64, reader: NodeId, requester: Requester, start: SubscribeRequest, tables: Tables) -> Self {
        Self {
            id,
            reader,
            requester,
            have: start.have.iter().map(|(signer, run, batches)| ((*signer, *run), *batches)).collect(),
            finished: start.finished.iter().map(|(signer, serials, at)| (*signer, (serials.clone(), *at))).collect(),
            start,
            revision: 0,
            position: 0,
            behind: None,
            backlog_end: 0,
            expirations: 0,
            is_caught_up: false,
            is_resumed: false,
            selection: None,
            tables,
            heartbeats: Heartbeats::default(),
            suspect: None,
            missing: None,
        }
    }

    /// Whether it has been sent all that it asked for.
    pub fn is_finished(&self) -> bool {
        self.is_caught_up && !self.start.follow
    }

    /// Whether it is still being sent what was stored before it began.
    pub fn is_replaying(&self) -> bool {
        !self.is_caught_up
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn requester(&self) -> &Requester {
        &self.requester
    }

    /// Takes a downstream relay's new demand, and returns the answer to send.
    pub fn renew(&mut self, demand: Demand) -> Result<Signal, RelayError> {
        self.requester.renew(demand).map(|()| Signal::Adjusted { from: self.position })
    }

    /// Does the read, moves past it, and returns the frames to send.
    pub fn advance<D: Disk>(&mut self, reading: PendingRead<D>) -> Result<Vec<RelayFrame>, RelayError> {
        let PendingRead { source, offsets, secured, erased } = reading;
        let (frames, next) = match source {
            ReadSource::Memory(records) => {
                let mut frames = Vec::new();
                records.iter().for_each(|one| self.add_frames((one, one.end()), offsets.start, secured, &mut frames));
                (frames, records.last().map_or(offsets.end, |last| last.end()))
            }
            ReadSource::Disk(reader) => {
                let (records, next) = self.read(&reader, offsets.clone())?;
                let mut frames = Vec::new();
                for (mut record, end) in records {
                    record.batch = erased.apply(&record.batch).unwrap_or(record.batch);
                    self.add_frames((&record, end), offsets.start, secured, &mut frames);
                }
                (frames, next)
            }
            ReadSource::Expired { evidence, is_accounted } => {
                let (resume, end) = (self.resume_at(self.position), self.position + (offsets.end - offsets.start));
                let batches = evidence.into_iter().filter_map(|encoded| Batch::decode(encoded).ok());
                let wanted = batches.filter(|batch| batch.header().sealed_at >= self.start.since);
                let new = wanted.filter(|batch| self.is_new(batch));
                let frames = new.filter_map(|batch| self.requester.demand().reduce(&batch, Time::MIN));
                let frames = frames.map(|batch| RelayFrame::Batch { resume, end, batch });
                (frames.chain((!is_accounted).then_some(RelayFrame::Signal(Signal::Expired))).collect(), offsets.end)
            }
            ReadSource::Rejoined(start) => {
                self.behind = None;
                return Ok(vec![RelayFrame::Signal(Signal::Subscribed {
                    start,
                    from: self.position,
                    has_earlier: false,
                })]);
            }
            ReadSource::CaughtUp { is_unchecked } => {
                self.is_caught_up = true;
                let resume = Some(self.position.min(self.backlog_end).min(secured));
                let warning = (is_unchecked && !self.start.follow).then_some(Signal::Unchecked);
                return Ok(warning
                    .into_iter()
                    .chain([Signal::Idle { resume }, Signal::CaughtUp])
                    .map(RelayFrame::Signal)
                    .collect());
            }
        };
        self.position += next.min(offsets.end) - offsets.start;
        Ok(frames)
    }

    /// Reads some of the wanted records among these offsets. Returns each with its end, since it may be only a part,
    /// and then the offset to go on from.
    fn read<D: Disk>(
        &mut self,
        reader: &SegmentReader<D>,
        offsets: Range<u64>,
    ) -> Result<(Vec<(Record, u64)>, u64), RelayError> {
        let (base, end) = (reader.segment.base, offsets.end.min(reader.segment.end));
        let known = self
            .selection
            .take()
            .filter(|known| known.end == end && Arc::ptr_eq(&known.demand, self.requester.demand()));
        let mut selection = known.unwrap_or_else(|| self.select(reader, offsets.start..end));
        let (mut records, mut bytes) = (Vec::new(), 0);
        for _ in 0..MAX_STRETCHES {
            let Some(wanted) = selection.stretches.front_mut().filter(|_| bytes < READ_BYTES as u64) else { break };
            if let Some(record) = reader.read_part(wanted) {
                bytes += record.batch.stored_len() as u64;
                records.push((record, wanted.offsets.end));
                selection.stretches.pop_front();
                continue;
            }
            wanted.part = None;
            let stretch = &mut wanted.offsets;
            let fetched = match reader.read(stretch.clone()) {
                Ok(fetched) => fetched,
                // The segment may have expired just now, which the next read will find. If not, its file is lost.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    let is_lost = self.missing.replace(base) == Some(base);
                    self.suspect = is_lost.then_some(base);
                    return Ok((records, if is_lost { end } else { stretch.start }));
                }
                Err(_) => return Err(RelayError::Storage),
            };
            self.suspect = self.suspect.or(fetched.has_skipped.then_some(base));
            let whole = fetched.records.into_iter().map(|record| (record.end(), record));
            records.extend(whole.filter(|(_, record)| record.offset < end).map(|(end, record)| (record, end)));
            bytes += fetched.next - std::mem::replace(&mut stretch.start, fetched.next);
            selection.stretches.pop_front_if(|wanted| wanted.offsets.is_empty());
        }
        let next = selection.stretches.front().map_or(end, |wanted| wanted.offsets.start);
        self.selection = Some(selection).filter(|_| next < end);
        Ok((records, next))
    }

    /// Asks the segment's index which of these offsets are worth reading. Without an index, all are.
    fn select<D: Disk>(&self, reader: &SegmentReader<D>, offsets: Range<u64>) -> Selection {
        let (demand, since) = (self.requester.demand().clone(), self.wanted_since(offsets.start, self.position));
        let base = reader.segment.base;
        let is_wanted = |span: &Span| {
            let is_had = self.have.get(&(span.signer, span.run)).is_some_and(|had| span.numbers.end <= *had);
            let finished = self.finished.get(&span.signer);
            (self.goes_on(base, span.signer, span.run) || span.sealed_at.max(reader.segment.last_stored_at) >= since)
                && !is_had
                && finished.is_none_or(|(serials, at)| !serials.contains(&span.serial) || span.sealed_at > *at)
        };
        let by_views = || {
            let all = reader.with_index(|index| index.select(&demand, is_wanted)).unwrap_or(vec![offsets.clone()]);
            all.into_iter().map(|offsets| Wanted { offsets, part: None }).collect()
        };
        let lanes = demand.only_lanes();
        let selected = match reader.segment.last_sealed_at < since && base < COPIES_START {
            true => Vec::new(),
            false => lanes.as_ref().and_then(|lanes| reader.select_lanes(lanes)).unwrap_or_else(by_views),
        };
        let (mut stretches, max_gap) = (VecDeque::<Wanted>::new(), if lanes.is_some() { 0 } else { MAX_READ_GAP });
        for Wanted { offsets: all, part } in selected {
            let stretch = all.start.max(offsets.start)..all.end.min(offsets.end);
            let joins = |last: &&mut Wanted| {
                last.part.is_none() && part.is_none() && stretch.start <= last.offsets.end + max_gap
            };
            match stretches.back_mut().filter(joins) {
                _ if stretch.is_empty() => {}
                Some(last) => last.offsets.end = stretch.end,
                None => stretches.push_back(Wanted { part: part.filter(|_| stretch == all), offsets: stretch }),
            }
        }
        Selection { end: offsets.end, demand, stretches }
    }

    /// The time before which a record at this offset and position is not wanted. A bookmark says nothing of what a
    /// repair has added.
    fn wanted_since(&self, offset: u64, position: u64) -> Time {
        let is_sought = offset >= COPIES_START || (position < self.backlog_end && !self.is_resumed);
        if is_sought { self.start.since } else { Time::MIN }
    }

    /// Whether the record at this offset is a copy, of a run that the subscriber has begun to read. It is then wanted
    /// however old it is, or the run would have a hole.
    fn goes_on(&self, offset: u64, signer: NodeId, run: RunId) -> bool {
        offset >= COPIES_START && self.have.contains_key(&(signer, run))
    }

    /// Adds the frames for what is wanted of a record, given with its end. `first` is the offset at the cursor's position.
    fn add_frames(&mut self, (record, end): (&Record, u64), first: u64, secured: u64, frames: &mut Vec<RelayFrame>) {
        let (position, end) = (self.position + (record.offset - first), self.position + (end - first));
        let header = record.batch.header();
        let is_wanted = (self.goes_on(record.offset, header.signer, header.run)
            || record.time() >= self.wanted_since(record.offset, position))
            && (position < self.backlog_end || self.start.follow);
        if is_wanted && self.is_new(&record.batch) {
            // What a power cut could still undo must be read again after one, since other records may take its place.
            let resume = self.resume_at(end.min(secured));
            let batches =
                self.heartbeats.frames(&record.batch, record.stored_at, self.requester.demand(), &self.tables);
            frames.extend(batches.into_iter().map(|batch| RelayFrame::Batch { resume, end, batch }));
        }
    }

    fn is_new(&self, batch: &Batch) -> bool {
        let header = batch.header();
        self.have.get(&(header.signer, header.run)).is_none_or(|had| header.number >= *had)
    }

    /// The offset for the subscriber's bookmark, once it has all before this position.
    fn resume_at(&self, position: u64) -> u64 {
        self.behind.map_or(position, |behind| behind.bookmark.offset)
    }
}
