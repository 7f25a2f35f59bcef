//! Noticing that the authority's own clock has been set.

use std::time::Duration;

use sealbus_model::Time;

use crate::state::State;

/// The least step that counts as a jump. A time service's usual corrections are far smaller.
const MIN_JUMP: Duration = Duration::from_secs(30);

/// The comparison of the system clock with a monotonic one.
#[derive(Debug, Default)]
pub(super) struct ClockWatch {
    /// The last reading of each: the system clock, and then the monotonic one.
    last: Option<(Time, Time)>,
    /// Whether a jump that has yet to be reported was forward.
    jump: Option<bool>,
}

impl ClockWatch {
    /// Takes a reading of both clocks. The first is compared with the audit log, which shows a clock that was set back
    /// while no server ran.
    pub(super) fn compare(&mut self, state: &State, system: Time, steady: Time) {
        let expected = match self.last.replace((system, steady)) {
            Some((last_system, last_steady)) => last_system + steady.since(last_steady),
            None => state.audit_head().map_or(system, |head| head.time.0.max(system)),
        };
        if system.distance(expected) >= MIN_JUMP {
            self.jump = Some(system > expected);
        }
    }

    /// Returns, once, whether the clock has jumped forward or back.
    pub(super) fn take_jump(&mut self) -> Option<bool> {
        self.jump.take()
    }
}
