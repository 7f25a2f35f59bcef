//! Restoring the order of each run's batches, on a broker that does not keep it.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::batch::{Batch, BatchKind};
use sealbus_model::{RunId, Time, ViewId};

/// How long a batch waits for those that it has overtaken.
const WINDOW: Duration = Duration::from_millis(500);
/// With more than this waiting, nothing waits.
const MAX_HELD_BYTES: usize = 16 << 20;
const MAX_HELD_BATCHES: usize = 4096;
/// With more runs than this, all are forgotten, and each waits once more.
const MAX_RUNS: usize = 1 << 16;

/// A short delay for the batches of one view that come early. It verifies and drops nothing.
pub struct ReorderBuffer {
    view: ViewId,
    /// The waiting batches by run, number and order of arrival, each with when it came.
    held: BTreeMap<(RunId, u64, u64), (Batch, Time)>,
    held_bytes: usize,
    arrivals: u64,
    /// For each run, the policy and the next sequence number after what has been passed on.
    passed: BTreeMap<RunId, (u64, u64)>,
}

impl ReorderBuffer {
    pub fn new(view: ViewId) -> Self {
        Self { view, held: BTreeMap::new(), held_bytes: 0, arrivals: 0, passed: BTreeMap::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub fn push(&mut self, batch: Batch, now: Time) {
        (self.arrivals, self.held_bytes) = (self.arrivals + 1, self.held_bytes + batch.encoded().len());
        self.held.insert((batch.header().run, batch.header().number, self.arrivals), (batch, now));
    }

    /// Returns a batch that need wait no longer, if there is one.
    pub fn pop(&mut self, now: Time) -> Option<Bytes> {
        let is_full = self.held_bytes > MAX_HELD_BYTES || self.held.len() > MAX_HELD_BATCHES;
        let (&(run, ..), _) =
            self.held.iter().find(|(_, (batch, at))| is_full || self.follows(batch) || now.distance(*at) >= WINDOW)?;
        let earliest = *self.held.range((run, 0, 0)..).next()?.0;
        let (batch, _) = self.held.remove(&earliest)?;
        self.held_bytes -= batch.encoded().len();
        if self.passed.len() >= MAX_RUNS {
            self.passed.clear();
        }
        let end = batch.chunks().find(|chunk| chunk.header().view == self.view).map_or(0, |chunk| chunk.header().end());
        let (policy, next) = self.passed.entry(run).or_default();
        (*policy, *next) = (batch.header().policy.max(*policy), end.max(*next));
        Some(batch.encoded().clone())
    }

    /// Whether no event and no change of policy lies between this batch and those that have been passed on.
    fn follows(&self, batch: &Batch) -> bool {
        let header = batch.header();
        let Some(&(policy, next)) = self.passed.get(&header.run) else { return header.number == 0 };
        let policy_before = if let BatchKind::Switch { previous } = header.kind { previous } else { header.policy };
        policy_before <= policy
            && batch.chunks().all(|chunk| chunk.header().view != self.view || chunk.header().first <= next)
    }
}
