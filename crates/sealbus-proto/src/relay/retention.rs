//! How long a relay keeps a stream, given that its clock may be wrong.

use std::time::Duration;

use sealbus_model::Time;

use super::StreamRelay;
use super::cutoff::CUTOFF_GRACE;
use crate::log::Disk;
use crate::wire::snapshot::{Overflow, Retention};

/// The retention of a log that has never been assigned one.
const KEEP_ALL: Retention =
    Retention { time: Duration::from_secs(100 * 366 * 86_400), bytes: Retention::NO_CAP, overflow: Overflow::Gap };
/// The least step forward of the clock, between two readings, that retention does not follow at once.
const MIN_CLOCK_JUMP: Duration = Duration::from_secs(300);

/// Whether the clock has been set between two readings, by enough for a stream to take note.
pub(super) fn is_clock_step(last: Time, now: Time) -> bool {
    last.since(now) >= CUTOFF_GRACE || now.since(last) >= MIN_CLOCK_JUMP
}

impl<D: Disk> StreamRelay<D> {
    /// Notes any step that the clock has made since it was last read.
    pub(super) fn read_clock(&mut self, now: Time) {
        let (last, retained) = (self.clock_read_at.replace(now).unwrap_or(now), self.retention().time);
        if last.since(now) >= CUTOFF_GRACE {
            self.set_back = (self.store.end, last.since(now));
        }
        // A jump is over once all that was stored before it is due anyway, or the clock has been set back again.
        self.clock_jump.take_if(|(_, until)| !(*until - retained - MIN_CLOCK_JUMP..*until).contains(&now));
        if now.since(last) >= MIN_CLOCK_JUMP && !retained.is_zero() {
            self.clock_jump =
                Some((now.since(last) + self.clock_jump.map_or(Duration::ZERO, |(by, _)| by), now + retained));
        }
    }

    pub(super) fn retention(&self) -> Retention {
        self.store.retention.unwrap_or(KEEP_ALL)
    }

    /// The retention to apply. It is longer while the clock is in doubt, so that a wrong clock deletes nothing early.
    pub(super) fn retention_at(&mut self, now: Time) -> Retention {
        self.read_clock(now);
        let (retention, issued_at) = (self.soonest_retention(), self.issued_at);
        let lead = match issued_at {
            Time::MIN => KEEP_ALL.time,
            _ => Some(*self.first_lead.get_or_insert((issued_at, now.since(issued_at))))
                .filter(|(first, _)| *first == issued_at)
                .map_or(Duration::ZERO, |(_, lead)| lead),
        };
        Retention { time: retention.time + lead, ..retention }
    }

    /// The retention that applies once the authority has been heard from, which can happen without a tick.
    pub(super) fn soonest_retention(&self) -> Retention {
        let retention = self.retention();
        Retention { time: retention.time + self.clock_jump.map_or(Duration::ZERO, |(by, _)| by), ..retention }
    }
}
