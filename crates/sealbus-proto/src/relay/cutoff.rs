//! Finding a publisher's cutoff: how far its runs had come when it lost a right.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use sealbus_model::{RunId, StreamId, Time};

use super::runs::RunTable;
use super::store::StreamStore;
use crate::log::{Disk, Log, Record};
use crate::wire::management::ToAuthority;
use crate::wire::snapshot::{CutoffRequest, RunEnd};

/// How long after a right was lost a batch may arrive and still count: time for the news to reach a relay.
pub(crate) const CUTOFF_GRACE: Duration = Duration::from_secs(1);

/// A job that finds one publisher's cutoff. It borrows nothing, because a relay that heard late must read its whole log
/// to answer.
#[derive(Debug)]
pub struct CutoffJob<D> {
    stream: StreamId,
    awaited: CutoffRequest,
    cutoff: Time,
    /// The ends of the runs that stored nothing after the cutoff.
    settled: Vec<RunEnd>,
    /// Runs that went on after the cutoff.
    late: BTreeSet<RunId>,
    log: Option<Log<D>>,
    queue: Vec<Arc<Record>>,
}

impl<D: Disk> CutoffJob<D> {
    pub(super) fn new(stream: StreamId, awaited: CutoffRequest, store: &StreamStore<D>) -> Self {
        let cutoff = awaited.closed_at + CUTOFF_GRACE;
        let (settled, late): (Vec<_>, Vec<_>) =
            store.runs.of(awaited.publisher).partition(|run| run.last_stored_at <= cutoff);
        Self {
            stream,
            awaited,
            cutoff,
            settled: settled.iter().map(|run| run.end.clone()).collect(),
            late: late.iter().map(|run| run.end.run).collect(),
            log: store.log.clone().filter(|_| !late.is_empty()),
            queue: store.tail.records().filter(|_| store.log.is_none()).cloned().collect(),
        }
    }

    /// Does the job, and returns the message for the authority.
    pub fn run(self) -> io::Result<ToAuthority> {
        let CutoffRequest { publisher, closed_policy, .. } = self.awaited;
        let mut rebuilt = RunTable::default();
        let mut note = |record: &Record| {
            let header = record.batch.header();
            if record.stored_at <= self.cutoff && header.signer == publisher && self.late.contains(&header.run) {
                rebuilt.note(record);
            }
        };
        self.queue.iter().for_each(|record| note(record));
        for records in self.log.iter().flat_map(|log| log.scan(0)) {
            records?.iter().for_each(&mut note);
        }
        let ends = self.settled.into_iter().chain(rebuilt.all().map(|run| run.end.clone())).collect();
        Ok(ToAuthority::Ends { stream: self.stream, publisher, closed_policy, ends })
    }
}
