//! Handing a spool's entries to one run after another.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use sealbus_model::{NodeId, RunId, Time};

use super::block::{Entry, RunMark};
use super::files::{SpoolEntries, SpoolRead};
use super::{Delivery, Spool};
use crate::log::Disk;

/// How long the other relays have to say what they stored of a run, once one has.
const PROOF_WAIT: Duration = Duration::from_secs(30);

impl<D: Disk> Spool<D> {
    /// The earlier run of which relays must be asked, before another can begin.
    pub fn unsettled_run(&self) -> Option<RunId> {
        self.marks.run.filter(|_| matches!(self.delivery, Delivery::Unsettled(..))).map(|mark| mark.run)
    }

    /// Takes a relay's proof of how many sequence numbers that run has there.
    pub fn handle_proof(&mut self, relay: NodeId, count: u64, now: Time) {
        if let Delivery::Unsettled(proofs, first_at) = &mut self.delivery {
            let known = proofs.entry(relay).or_default();
            *known = count.max(*known);
            first_at.get_or_insert(now);
        }
    }

    /// Passes over what the earlier run has stored, once all these relays have answered or the rest are late. Returns
    /// whether a run may begin. Until then, keep asking: if the run had other relays, its end may still be on its way.
    pub fn settle(&mut self, relays: &[NodeId], now: Time) -> bool {
        let Delivery::Unsettled(proofs, first_at) = &self.delivery else { return true };
        let has_all = relays.iter().all(|relay| proofs.contains_key(relay))
            && self.marks.run.is_some_and(|run| run.relays == hash_of(relays));
        let is_settled = first_at.is_some_and(|at| has_all || now.distance(at) >= PROOF_WAIT);
        if is_settled {
            self.handle_acknowledged(proofs.values().copied().max().unwrap_or(0));
            (self.marks.run, self.delivery, self.is_offline) = (None, Delivery::AwaitingRun, false);
        }
        is_settled
    }

    /// Takes a run that has started, and has had no event. It gets none until its id is on disk, or that write has
    /// failed: only delivery can then free a full disk.
    pub fn begin_run(&mut self, run: RunId, relays: &[NodeId]) {
        let first = self.marks.done;
        self.marks.run = Some(RunMark { run, relays: hash_of(relays), first, end: u64::MAX });
        (self.delivery, self.is_offline) = (Delivery::Running { next: first, loaded: VecDeque::new() }, false);
    }

    /// Notes that the run gets no more entries. Its relays must be asked how far it came, unless it had none that are
    /// unacknowledged.
    pub fn abandon_run(&mut self) {
        if matches!(self.delivery, Delivery::Unsettled(..)) {
            return;
        }
        let is_settled = matches!(self.delivery, Delivery::Running { next, .. } if next == self.marks.done);
        self.marks.run.take_if(|_| is_settled);
        self.delivery = self.marks.run.map_or(Delivery::AwaitingRun, |_| Delivery::Unsettled(BTreeMap::new(), None));
    }

    /// Notes whether the run has a relay that works, and the right to use it. Pass `false` after any failed attempt too.
    pub fn set_connected(&mut self, has_relay: bool) {
        self.is_offline = !has_relay;
    }

    /// Whether entries are being delivered, or may be in a moment: no attempt has failed, or a relay has answered.
    pub fn is_draining(&self) -> bool {
        !self.is_offline || matches!(self.delivery, Delivery::Unsettled(_, Some(_)))
    }

    /// Takes the run's count of acknowledged events.
    pub fn handle_acknowledged(&mut self, count: u64) {
        let Some(RunMark { first, end, .. }) = self.marks.run else { return };
        self.marks.done = self.marks.done.max(first.saturating_add(count).min(end).min(self.end));
        self.forget_before(self.marks.done);
    }

    /// Up to `limit` entries for the run, which must be given them all, in order.
    pub fn next_entries(&mut self, limit: usize) -> Vec<Entry> {
        let may_give = self.saved.run == self.marks.run || self.has_failed;
        let (Delivery::Running { next, loaded, .. }, true) = (&mut self.delivery, may_give) else {
            return Vec::new();
        };
        let entries: Vec<Entry> = match loaded.is_empty() && *next >= self.safe_to {
            true => {
                let at = self.recent.partition_point(|one| one.index < *next);
                self.recent.range(at..).take(limit).map(|one| one.entry.clone()).collect()
            }
            false => loaded.drain(..limit.min(loaded.len())).collect(),
        };
        *next += entries.iter().map(Entry::width).sum::<u64>();
        self.given_to = self.given_to.max(*next);
        entries
    }

    /// Whether the run has been given every entry.
    pub fn has_given_all(&self) -> bool {
        matches!(self.delivery, Delivery::Running { next, .. } if next == self.end)
    }

    /// Returns a read, if the run's next entries are on disk only.
    pub fn poll_read(&self) -> Option<SpoolRead<D>> {
        let Delivery::Running { next, loaded, .. } = &self.delivery else { return None };
        (loaded.is_empty() && *next < self.safe_to).then_some(())?;
        let after = self.files.partition_point(|file| file.first <= *next);
        let end = self.files.get(after).map_or(self.safe_to, |file| file.first.min(self.safe_to));
        let file = *self.files.get(after.saturating_sub(1))?;
        Some(SpoolRead { folder: self.folder.clone(), file, indexes: *next..end })
    }

    pub fn handle_read(&mut self, read: SpoolEntries) {
        if let Delivery::Running { next, loaded, .. } = &mut self.delivery
            && *next == read.first
        {
            (*loaded, self.damaged) = (read.entries.into(), self.damaged + read.damaged);
        }
    }
}

/// Ids are random, so their sum tells one set of them from another.
fn hash_of(relays: &[NodeId]) -> u128 {
    relays.iter().fold(0, |sum, relay| sum.wrapping_add(u128::from_be_bytes(*relay.as_bytes())))
}
