//! A home's record of its runs on one stream.

use sealbus_model::StreamId;
use serde::{Deserialize, Serialize};

use crate::wire::management::ToAuthority;
use crate::wire::snapshot::{ListedRun, PolicyHead, REMEMBERED_RUNS, Snapshot, StreamAccess};
use crate::wire::stored::Stored;

/// The numbers that a home has given its runs on one stream, and its last few runs.
///
/// A process holds the ledger's lock from numbering a run until it has recorded the first acknowledgement. So a number
/// that was given out and not recorded belongs to a run that is dead and had no events, and the next run declares it
/// void.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunLedger {
    /// The highest number that has been given out.
    pub(super) highest: u64,
    /// The latest runs that were acknowledged, in order.
    pub(super) runs: Vec<ListedRun>,
}

impl Stored for RunLedger {
    const KIND: [u8; 4] = *b"ldgr";
}

impl RunLedger {
    /// The messages that tell the authority of runs that it has yet to hear of, or to hear the end of. `read` gives the
    /// home's ledger of a stream.
    ///
    /// Call this with no `earlier` when a connection opens. Call it again with each snapshot and the one before it, in
    /// case the authority has lost what it had heard.
    pub fn reports(
        snapshot: &Snapshot,
        earlier: Option<&Snapshot>,
        read: impl Fn(StreamId) -> Self,
    ) -> Vec<ToAuthority> {
        let epoch = |snapshot: &Snapshot| PolicyHead::rank_of(&snapshot.head).epoch;
        let report = |access: &StreamAccess| {
            let (stream, listed) = (access.stream.id, &access.publish.as_ref()?.runs);
            let from = match earlier {
                None => mark(listed),
                Some(earlier) if epoch(earlier) != epoch(snapshot) => 0,
                Some(earlier) => {
                    let has_gone_back = snapshot.revision < earlier.revision;
                    (has_gone_back || has_lost_runs(&earlier.stream(stream)?.publish.as_ref()?.runs, listed))
                        .then_some(0)?
                }
            };
            let is_unreported = |own: &ListedRun| match listed.iter().find(|run| run.run == own.run) {
                Some(known) => known.end_sealed_at.is_none() && own.end_sealed_at.is_some(),
                None => own.serial >= from,
            };
            let runs: Vec<ListedRun> = read(stream).runs.into_iter().filter(is_unreported).collect();
            (!runs.is_empty()).then_some(ToAuthority::Runs { stream, runs })
        };
        snapshot.config.streams.iter().filter_map(report).collect()
    }

    pub(super) fn record(&mut self, run: ListedRun) {
        self.highest = self.highest.max(run.serial);
        self.runs.retain(|other| other.run != run.run);
        self.runs.insert(self.runs.partition_point(|other| other.serial <= run.serial), run);
        self.runs.drain(..self.runs.len().saturating_sub(REMEMBERED_RUNS));
    }
}

/// Whether a list lacks runs that an earlier one had. The authority drops the oldest by design, and never others.
fn has_lost_runs(earlier: &[ListedRun], listed: &[ListedRun]) -> bool {
    let oldest = listed.iter().filter(|run| run.ended_at.is_some()).map(|run| run.serial).min().unwrap_or(u64::MAX);
    let is_lost = |known: &ListedRun| known.serial > oldest && listed.iter().all(|run| run.run != known.run);
    mark(listed) < mark(earlier) || earlier.iter().any(is_lost)
}

/// The highest number among one publisher's runs.
fn mark(runs: &[ListedRun]) -> u64 {
    runs.iter().map(|run| run.serial).max().unwrap_or(0)
}
