//! Finding a publisher's cutoff: how far its runs had come when it lost a right.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::batch::BatchHeader;
use sealbus_model::{RunId, StreamId, Time};

use super::store::StreamStore;
use crate::log::{Disk, Log, Record};
use crate::wire::management::ToAuthority;
use crate::wire::snapshot::{CutoffRequest, MAX_CUTOFF_RUNS, RunEnd};

/// How long after a right was lost a batch may arrive and still count: time for the news to reach a relay.
pub(crate) const CUTOFF_GRACE: Duration = Duration::from_secs(1);

/// A job that finds one publisher's cutoff. It borrows nothing, because a relay that heard late must read its whole log
/// to answer.
#[derive(Debug)]
pub struct CutoffJob<D> {
    stream: StreamId,
    awaited: CutoffRequest,
    boundary: Boundary,
    /// The ends of the runs that are remembered, and stored nothing after the boundary.
    settled: BTreeMap<RunId, RunEnd>,
    /// The log, if other runs must be looked for in it.
    log: Option<Log<D>>,
    queue: Vec<Arc<Record>>,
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
        Some(offset) <= self.finished_at
            || stored_at <= self.closed_at + error + CUTOFF_GRACE
            || stored_at > now + CUTOFF_GRACE
    }
}

impl<D: Disk> CutoffJob<D> {
    pub(super) fn new(stream: StreamId, awaited: CutoffRequest, store: &StreamStore<D>, clock: StoringClock) -> Self {
        let finished = awaited.last_finished.and_then(|run| store.runs.get(awaited.publisher, run));
        let finished_at = finished.and_then(|run| run.end_offset);
        let boundary = Boundary { finished_at, closed_at: awaited.closed_at, clock };
        let (settled, late): (Vec<_>, Vec<_>) =
            store.runs.of(awaited.publisher).partition(|run| boundary.admits(run.last_offset, run.last_stored_at));
        let has_forgotten = store.runs.forgotten_to > store.start();
        Self {
            stream,
            awaited,
            boundary,
            settled: settled.iter().map(|run| (run.end.run, run.end.clone())).collect(),
            log: store.log.clone().filter(|_| has_forgotten || !late.is_empty()),
            queue: store.tail.records().filter(|_| store.log.is_none()).cloned().collect(),
        }
    }

    /// Does the job, and returns the message for the authority.
    pub fn run(self) -> io::Result<ToAuthority> {
        let CutoffRequest { publisher, closed_policy, .. } = self.awaited;
        let mut rebuilt = BTreeMap::new();
        let mut note = |record: &Record| {
            let &BatchHeader { signer, run, .. } = record.batch.header();
            let has_room = self.settled.len() + rebuilt.len() < MAX_CUTOFF_RUNS || rebuilt.contains_key(&run);
            let is_wanted = signer == publisher && !self.settled.contains_key(&run) && has_room;
            if is_wanted && self.boundary.admits(record.offset, record.stored_at) {
                rebuilt.entry(run).or_insert_with(|| RunEnd::before(run)).advance(&record.batch);
            }
        };
        self.queue.iter().for_each(|record| note(record));
        for records in self.log.iter().flat_map(|log| log.scan(0)) {
            records?.iter().for_each(&mut note);
        }
        let ends = self.settled.into_values().chain(rebuilt.into_values()).collect();
        Ok(ToAuthority::Ends { stream: self.stream, publisher, closed_policy, ends })
    }
}
