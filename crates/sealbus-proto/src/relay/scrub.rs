//! Looking for damage in a log before anyone needs the records, so that another copy can still mend it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;

use sealbus_model::Time;

use crate::log::{Disk, Log, SegmentReader};

/// The pace of a pass over the log.
const BYTES_PER_SECOND: u64 = 2 << 20;
/// How much of the first pass is not paced, so that a small log is checked as soon as its relay starts.
const UNPACED_BYTES: u64 = 8 << 20;
/// The pause between two passes.
const PASS_INTERVAL: Duration = Duration::from_secs(86_400);
/// How long a segment that readers stumble on is left alone after a check. Old damage trips every reader.
const RECHECK_INTERVAL: Duration = Duration::from_secs(600);

/// The state of the checks of one log: a slow pass over all of it, and the segments in which readers found damage.
#[derive(Debug, Default)]
pub(super) struct Scrub {
    /// The offset that the pass has reached. `None` between passes.
    reached: Option<u64>,
    /// When the pass last checked a segment, or ended. `None` before the first pass.
    stepped_at: Option<Time>,
    checked_bytes: u64,
    /// The segments to check at once, and those that were lately, by their first offsets.
    suspects: BTreeSet<u64>,
    cleared: BTreeMap<u64, Time>,
    is_busy: bool,
}

/// A check of one segment. It borrows nothing, and reads the whole segment.
#[derive(Debug)]
pub struct CheckJob<D>(SegmentReader<D>);

/// The result of a [`CheckJob`].
#[derive(Debug)]
pub struct Checked {
    pub(super) base: u64,
    damaged_bytes: io::Result<u64>,
}

impl<D: Disk> CheckJob<D> {
    /// Does the job. Pass the result to [`super::StreamRelay::handle_checked`].
    pub fn run(self) -> Checked {
        Checked { base: self.0.segment.base, damaged_bytes: self.0.check() }
    }
}

impl Scrub {
    /// Notes that a reader could not read part of a segment.
    pub(super) fn suspect(&mut self, base: u64, now: Time) {
        self.cleared.retain(|_, at| now.distance(*at) < RECHECK_INTERVAL);
        self.suspects.extend((!self.cleared.contains_key(&base)).then_some(base));
    }

    pub(super) fn suspects(&self, base: u64) -> bool {
        self.suspects.contains(&base)
    }

    /// When `poll` may next have a job.
    pub(super) fn next_check(&self, now: Time) -> Time {
        let is_between_passes = self.suspects.is_empty() && self.reached.is_none();
        self.stepped_at.filter(|_| is_between_passes).map_or(now, |at| at.min(now) + PASS_INTERVAL)
    }

    pub(super) fn poll<D: Disk>(&mut self, log: &Log<D>, now: Time) -> Option<CheckJob<D>> {
        (!self.is_busy).then_some(())?;
        // The open segment is checked once it has been finished.
        let open = log.open_segment().map(|open| open.base);
        let reader = match self.suspects.extract_if(.., |base| Some(*base) != open).next() {
            Some(base) => log.reader(base..base + 1).inspect(|_| _ = self.cleared.insert(base, now)),
            None => self.next_of_pass(log, open, now),
        };
        self.is_busy = reader.is_some();
        reader.map(CheckJob)
    }

    /// Returns how many bytes the check found newly damaged.
    pub(super) fn finish(&mut self, checked: Checked) -> io::Result<u64> {
        self.is_busy = false;
        checked.damaged_bytes
    }

    fn next_of_pass<D: Disk>(&mut self, log: &Log<D>, open: Option<u64>, now: Time) -> Option<SegmentReader<D>> {
        if self.reached.is_none() && self.stepped_at.is_none_or(|at| now.distance(at) >= PASS_INTERVAL) {
            (self.reached, self.stepped_at) = (Some(0), Some(now));
        }
        let (reached, waited) = (self.reached?, now.distance(self.stepped_at?));
        let Some(next) =
            log.segments_after(reached).find(|one| one.end > reached.max(one.base) && Some(one.base) != open)
        else {
            self.reached = None;
            return None;
        };
        let pause = Duration::from_millis(next.bytes().saturating_mul(1000) / BYTES_PER_SECOND);
        (waited >= pause || self.checked_bytes + next.bytes() <= UNPACED_BYTES).then_some(())?;
        (self.reached, self.stepped_at) = (Some(next.end), Some(now));
        self.checked_bytes = self.checked_bytes.saturating_add(next.bytes());
        log.reader(next.base..next.end)
    }
}
