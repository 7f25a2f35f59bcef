//! Finding a publisher's cutoff: how far its runs had come when it lost a right.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::batch::BatchHeader;
use sealbus_model::{RunId, StreamId, Time};

use super::store::StreamStore;
use crate::log::{COPIES_START, Disk, Log, Record};
use crate::wire::management::ToAuthority;
use crate::wire::snapshot::{CutoffRequest, LaneEnd, MAX_CUTOFF_LANES, MAX_CUTOFF_RUNS, RunEnd, Tail};

/// How long after a right was lost a batch may arrive and still count: time for the news to reach a relay.
pub(crate) const CUTOFF_GRACE: Duration = Duration::from_secs(1);

/// The most unfinished runs with many lanes for which the log is read, each time in full.
const MAX_SCANNED_RUNS: usize = 16;

/// A job that finds one publisher's cutoff. It borrows nothing, because a relay that heard late must read its whole log
/// to answer.
#[derive(Debug)]
pub struct CutoffJob<D> {
    stream: StreamId,
    awaited: CutoffRequest,
    /// What was received, and what was copied. Each gives its own ends, so that a copy cannot disown the rest.
    parts: [Part; 2],
    /// The log, if other runs must be looked for in it.
    log: Option<Log<D>>,
    queue: Vec<Arc<Record>>,
}

/// The runs of one of a store's tables.
#[derive(Debug)]
struct Part {
    boundary: Boundary,
    /// The ends of the runs that are remembered, and stored nothing after the boundary.
    settled: BTreeMap<RunId, RunEnd>,
}

/// A relay's clock, as it bears on the times at which batches were stored.
#[derive(Debug, Clone, Copy)]
pub(super) struct StoringClock {
    pub(super) now: Time,
    /// How far it is ahead of the authority's. A relay learns of a step there only at its next renewal.
    pub(super) lead: Duration,
    /// The end of the log when it was last set back, and by how much that was.
    pub(super) set_back: (u64, Duration),
}

/// The line between what was stored before a right was lost, and after.
#[derive(Debug, Clone, Copy)]
struct Boundary {
    /// The offset of the end of the last run that was known to be finished.
    finished_at: Option<u64>,
    closed_at: Time,
    clock: StoringClock,
}

impl Boundary {
    /// A time of storing that lies ahead is from before a clock was set back, and so from before the cutoff too.
    fn admits(&self, offset: u64, stored_at: Time) -> bool {
        let StoringClock { now, lead, set_back: (set_back_at, step) } = self.clock;
        let error = lead + if offset < set_back_at { step } else { Duration::ZERO };
        self.finished_at.is_some_and(|end| offset <= end && (offset < COPIES_START) == (end < COPIES_START))
            || stored_at <= self.closed_at + error + CUTOFF_GRACE
            || stored_at > now + CUTOFF_GRACE
    }
}

impl<D: Disk> CutoffJob<D> {
    pub(super) fn new(stream: StreamId, awaited: CutoffRequest, store: &StreamStore<D>, clock: StoringClock) -> Self {
        let mut needs_log = false;
        let parts = store.tables().map(|table| {
            let finished = awaited.last_finished.and_then(|run| table.get(awaited.publisher, run));
            let boundary =
                Boundary { finished_at: finished.and_then(|run| run.end_offset), closed_at: awaited.closed_at, clock };
            let (settled, late): (Vec<_>, Vec<_>) =
                table.of(awaited.publisher).partition(|run| boundary.admits(run.last_offset, run.last_stored_at));
            let has_unlisted = settled.iter().any(|run| run.end.tail == Some(Tail::Unlisted));
            needs_log |= has_unlisted || !late.is_empty() || store.first_kept(0..table.forgotten_to).is_some();
            Part { boundary, settled: settled.iter().map(|run| (run.end.run, run.end.clone())).collect() }
        });
        let queue = if store.is_logged { store.unwritten.clone() } else { store.tail.records().cloned().collect() };
        Self { stream, awaited, parts, log: store.readable_log().filter(|_| needs_log).cloned(), queue }
    }

    /// Does the job, and returns the message for the authority.
    pub fn run(self) -> io::Result<ToAuthority> {
        let CutoffRequest { publisher, closed_policy, .. } = self.awaited;
        let mut rebuilt = BTreeMap::new();
        let note = |record: &Record| {
            let (&BatchHeader { signer, run, number, .. }, part) =
                (record.batch.header(), &self.parts[usize::from(record.is_copy)]);
            let has_room =
                part.settled.len() + rebuilt.len() < MAX_CUTOFF_RUNS || rebuilt.contains_key(&(record.is_copy, run));
            let is_wanted = signer == publisher && !part.settled.contains_key(&run) && has_room;
            if is_wanted && part.boundary.admits(record.offset, record.stored_at) {
                let end: &mut RunEnd = rebuilt.entry((record.is_copy, run)).or_insert_with(|| RunEnd::before(run));
                (number >= end.last_batch).then(|| end.advance(&record.batch));
            }
        };
        self.scan(note)?;
        let settled = self.parts.iter().flat_map(|part| part.settled.values().cloned());
        let mut ends: Vec<RunEnd> = settled.chain(rebuilt.into_values()).collect();
        self.list_lanes(&mut ends)?;
        Ok(ToAuthority::Ends { stream: self.stream, publisher, closed_policy, ends })
    }

    /// Finds the lanes of the runs that have too many to be remembered, as far as one report has room.
    fn list_lanes(&self, ends: &mut [RunEnd]) -> io::Result<()> {
        let mut room = MAX_CUTOFF_LANES;
        for end in ends.iter_mut().filter(|end| end.tail == Some(Tail::Unlisted)).take(MAX_SCANNED_RUNS) {
            let (mut lanes, mut last_loss) = (BTreeMap::<_, LaneEnd>::new(), None);
            self.scan(|Record { batch, .. }| {
                let BatchHeader { signer, run, number, partitioned, .. } = *batch.header();
                if (signer, run) == (self.awaited.publisher, end.run) && number <= end.last_batch && lanes.len() <= room
                {
                    last_loss = last_loss.max(partitioned.and_then(|activity| activity.last_loss));
                    for lane in LaneEnd::all_of(batch) {
                        let known = lanes.entry(lane.path).or_insert(lane);
                        *known = if known.next < lane.next { lane } else { *known };
                    }
                }
            })?;
            if let Some(left) = room.checked_sub(lanes.len()) {
                (room, end.tail) = (left, Some(Tail::Lanes { lanes: lanes.into_values().collect(), last_loss }));
            }
        }
        Ok(())
    }

    fn scan(&self, mut note: impl FnMut(&Record)) -> io::Result<()> {
        for records in self.log.iter().flat_map(Log::scan) {
            match records {
                // The segment has expired since the job was made.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                records => records?.iter().for_each(&mut note),
            }
        }
        self.queue.iter().for_each(|record| note(record));
        Ok(())
    }
}
