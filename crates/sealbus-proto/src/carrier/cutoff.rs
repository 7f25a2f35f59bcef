//! Finding how far a publisher's runs had come in a carrier's log when it lost a right, as a relay does in its own.

use std::collections::BTreeMap;

use sealbus_crypto::PublicKeys;
use sealbus_crypto::batch::Batch;
use sealbus_crypto::stack::Modules;
use sealbus_model::{NodeId, RunId, StreamId, Time, ViewId};

use crate::publish::verify_under_any_stack;
use crate::relay::CUTOFF_GRACE;
use crate::wire::partner::{ReportContent, StreamReport};
use crate::wire::snapshot::{CutoffRequest, FormerKeys, MAX_CUTOFF_RUNS, RunEnd, ViewEnd};

const MAX_VIEWS_PER_RUN: usize = sealbus_crypto::batch::MAX_MARKS;

/// A scan of a carrier's log for one publisher's cutoff. Pass it each stored batch, and then take its report.
pub struct CutoffScan {
    stream: StreamId,
    awaited: CutoffRequest,
    /// The publisher's keys. Batches must be verified, since a carrier, unlike a relay, lets any member write in the
    /// publisher's name.
    keys: PublicKeys,
    former_keys: Vec<FormerKeys>,
    modules: Modules,
    runs: BTreeMap<RunId, RunCutoff>,
}

/// The furthest point of one run that a scan has found.
#[derive(Default)]
struct RunCutoff {
    last_batch: u64,
    policy: u64,
    /// The end of each view, with the number of the batch that brought it. Anyone can store an earlier message again,
    /// so order in the log says nothing.
    views: BTreeMap<ViewId, (u64, ViewEnd)>,
}

impl CutoffScan {
    pub fn new(stream: StreamId, awaited: CutoffRequest, keys: PublicKeys, modules: Modules) -> Self {
        Self { stream, awaited, keys, former_keys: Vec::new(), modules, runs: BTreeMap::new() }
    }

    /// Also counts the batches that the publisher signed with keys that it has replaced.
    pub fn with_former_keys(self, former_keys: Vec<FormerKeys>) -> Self {
        Self { former_keys, ..self }
    }

    /// The id under which a scan of this stream reports, in place of a relay's.
    pub fn id(stream: StreamId) -> NodeId {
        NodeId::from_bytes(*stream.as_bytes())
    }

    pub fn publisher(&self) -> NodeId {
        self.awaited.publisher
    }

    /// The time after which stored batches do not count.
    pub fn cutoff(&self) -> Time {
        self.awaited.closed_at + CUTOFF_GRACE
    }

    /// Takes one stored batch. It counts only for the `view` under which it was stored, since only that view's readers
    /// are sent it.
    pub fn note(&mut self, view: ViewId, batch: &Batch, stored_at: Time) {
        let header = batch.header();
        let has_room = self.runs.len() < MAX_CUTOFF_RUNS || self.runs.contains_key(&header.run);
        let counts =
            (header.stream, header.signer) == (self.stream, self.awaited.publisher) && stored_at <= self.cutoff();
        let verified = FormerKeys::valid_at(&self.former_keys, &self.keys, header.policy)
            .filter(|_| counts && has_room)
            .find_map(|keys| verify_under_any_stack(batch, keys, None, &self.modules));
        let Some(chunk) = verified.and_then(|batch| batch.chunk(view)) else { return };
        let (run, last) = (self.runs.entry(header.run).or_default(), chunk.header());
        (run.last_batch, run.policy) = (header.number, header.policy).max((run.last_batch, run.policy));
        if run.views.get(&view).map_or(run.views.len() < MAX_VIEWS_PER_RUN, |(number, _)| *number < header.number) {
            let end = ViewEnd { view, next: last.end(), link: chunk.link(), ticks: last.ticks_after() };
            run.views.insert(view, (header.number, end));
        }
    }

    /// Ends the scan, and returns the report for the authority.
    pub fn report_cutoff(self) -> StreamReport {
        let end = |(run, RunCutoff { last_batch, policy, views })| RunEnd {
            run,
            last_batch,
            policy,
            views: views.into_values().map(|(_, end)| end).collect(),
            tail: None,
        };
        let CutoffRequest { publisher, closed_policy, .. } = self.awaited;
        let content = ReportContent::Ends { publisher, closed_policy, ends: self.runs.into_iter().map(end).collect() };
        StreamReport { reporter: Self::id(self.stream), stream: self.stream, content }
    }
}
