//! A home's record of its runs on one stream.

use serde::{Deserialize, Serialize};

use crate::wire::snapshot::{ListedRun, REMEMBERED_RUNS};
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
    /// The runs that the authority has yet to hear of, or to hear the end of. `listed` are those that it has.
    pub fn unreported(&self, listed: &[ListedRun]) -> Vec<ListedRun> {
        let mark = listed.iter().map(|run| run.serial).max().unwrap_or(0);
        let is_unreported = |own: &&ListedRun| match listed.iter().find(|run| run.run == own.run) {
            Some(known) => known.end_sealed_at.is_none() && own.end_sealed_at.is_some(),
            None => own.serial >= mark,
        };
        self.runs.iter().filter(is_unreported).cloned().collect()
    }

    pub(super) fn record(&mut self, run: ListedRun) {
        self.highest = self.highest.max(run.serial);
        self.runs.retain(|other| other.run != run.run);
        self.runs.insert(self.runs.partition_point(|other| other.serial <= run.serial), run);
        self.runs.drain(..self.runs.len().saturating_sub(REMEMBERED_RUNS));
    }
}
