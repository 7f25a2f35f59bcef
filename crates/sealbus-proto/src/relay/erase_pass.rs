//! Taking in erasures, and passing over the log to carry them out.

use std::sync::Arc;

use super::StreamRelay;
use super::erasing::{EraseJob, Erasing, Pass};
use crate::log::{COPIES_START, Disk, ErasedPaths, SegmentReader};
use crate::wire::erasures;
use crate::wire::management::Erased;
use crate::wire::snapshot::{Erasure, SortedList};

impl<D: Disk> StreamRelay<D> {
    /// The policy version of the latest erasure that it knows of.
    pub fn latest_erasure(&self) -> u64 {
        self.erasing.orders.last().map_or(0, |order| order.policy)
    }

    /// Takes the orders of a new assignment.
    pub(super) fn set_erasures(&mut self, orders: &SortedList<Erasure>) {
        if *orders == self.erasing.orders {
            return;
        }
        self.erasing.orders = orders.clone();
        self.begin_pass();
    }

    /// Like [`Self::latest_erasure`], but counts those that were handed over.
    pub fn latest_erasure_heard(&self) -> u64 {
        self.erasing.handed.first().map_or(0, |order| order.policy).max(self.latest_erasure())
    }

    /// Takes the orders that another copy hands over, if they are the authority's and are new.
    pub(super) fn handle_erasures(&mut self, sealed: &[u8]) {
        let orders = self.copying.erasure_key.as_ref().and_then(|key| erasures::open(sealed, key)).unwrap_or_default();
        let heard = self.latest_erasure_heard();
        if orders.first().is_some_and(|order| order.policy > heard) {
            self.erasing.handed.splice(..0, orders.into_iter().filter(|order| order.policy > heard));
            self.begin_pass();
            self.tick_soon();
        }
    }

    /// Stops serving what is erased, and begins a pass if the disk may have some of that.
    fn begin_pass(&mut self) {
        let (done, latest) = (self.store.erased_through, self.latest_erasure());
        let Erasing { orders, handed, all, pass, unreported, .. } = &mut self.erasing;
        handed.retain(|order| order.policy > latest);
        let known = || orders.iter().chain(handed.iter());
        *all = ErasedPaths::of(known()).into();
        self.store.tail.erase(all);
        let new = || known().filter(|order| order.policy > done);
        let (events, clean_from) = (pass.as_ref().map_or(*unreported, |pass| pass.events), self.store.end);
        let paths = ErasedPaths::of(new()).into();
        *pass = new().next().map(|_| Pass { paths, through: latest.max(done), reached: 0, clean_from, events });
    }

    /// Whether the segment that is being appended to may have something to erase, and so must be finished.
    pub(super) fn must_roll_to_erase(&self) -> bool {
        let open = self.store.readable_log().and_then(|log| log.open_segment());
        self.erasing.pass.as_ref().zip(open).is_some_and(|(pass, open)| open.base < pass.clean_from)
    }

    /// The next segment to erase from. If none is left, and none is being copied, the pass is complete.
    pub(super) fn poll_erase(&mut self) -> Option<EraseJob<D>> {
        let pass = self.erasing.pass.as_ref().filter(|_| !self.must_roll_to_erase())?;
        let is_due = |reader: &SegmentReader<D>| reader.segment.base < pass.clean_from;
        let next = self.store.readable_log().and_then(|log| {
            let received = log.reader(pass.reached..COPIES_START).filter(is_due);
            received.or_else(|| log.reader(pass.reached.max(COPIES_START)..u64::MAX))
        });
        let is_written = self.store.secured >= pass.clean_from;
        if next.is_none() && is_written && !self.is_repairing && self.staged.is_none() {
            (self.erasing.events, self.erasing.unreported) = match pass.through > self.store.erased_through {
                true => (pass.events, 0),
                false => (self.erasing.events, pass.events),
            };
            self.store.erased_through = pass.through;
            (self.erasing.pass, self.store.is_checkpoint_due) = (None, self.store.is_logged);
            self.tick_soon();
            return None;
        }
        next.filter(|_| is_written).map(|reader| EraseJob { reader, paths: pass.paths.clone() })
    }

    /// Takes the count of events that a job has erased. A pass that has begun again meanwhile must still go there.
    pub(super) fn handle_erased(&mut self, job: &EraseJob<D>, events: u64) {
        if let Some(pass) = &mut self.erasing.pass {
            pass.events += events;
            pass.reached = if Arc::ptr_eq(&pass.paths, &job.paths) { job.reader.segment.end } else { pass.reached };
        }
    }

    pub(super) fn is_erasing(&self) -> bool {
        self.erasing.pass.is_some()
    }

    pub(super) fn erased(&self) -> Erased {
        Erased { through: self.store.erased_through, events: self.erasing.events }
    }
}
