//! The monotonic clock.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The time since the machine started. Unlike `Instant`, it goes on while the machine is suspended, as leases must.
pub(crate) fn uptime() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().expect("it is never negative")
}
