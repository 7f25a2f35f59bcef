//! The system clock, and a node's estimate of its authority's clock.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, SystemTime};

use sealbus_model::Time;
use sealbus_proto::link::Lease;

use crate::sys::uptime;

/// This machine's time, uncorrected.
pub fn system_time() -> Time {
    SystemTime::now().into()
}

/// The system clock as this process first read it, plus the time that has passed since. Setting the system clock does
/// not move it.
pub fn steady_time() -> Time {
    static BOOTED_AT: LazyLock<Time> = LazyLock::new(|| system_time() - uptime());
    *BOOTED_AT + uptime()
}

/// Nanoseconds by which the system clock has been set forward since this process first read it.
fn system_clock_steps() -> i64 {
    system_time().unix_nanos().saturating_sub(steady_time().unix_nanos())
}

/// The authority's time at the last contact, plus the time that has passed since. So a device works whatever its own
/// clock says, and however that is set meanwhile.
#[derive(Debug, Default)]
pub struct Clock {
    offset: AtomicI64,
    /// When the machine started, according to the stored lease.
    restored_boot: OnceLock<Time>,
    /// In a broker, the last time that the authority signed. The clock never reads earlier.
    floor: AtomicI64,
}

impl Clock {
    /// The authority's time, as well as this node knows it.
    pub fn now(&self) -> Time {
        Time::from_unix_nanos(steady_time().unix_nanos().saturating_add(self.offset()).max(self.floor.load(Relaxed)))
    }

    /// Keeps the clock from ever reading earlier than `time`.
    pub fn raise_floor(&self, time: Time) {
        self.floor.fetch_max(time.unix_nanos(), Relaxed);
    }

    /// Nanoseconds by which the authority's clock is ahead of [`steady_time`].
    pub fn offset(&self) -> i64 {
        self.offset.load(Relaxed)
    }

    /// Nanoseconds by which the authority's clock is ahead of the system clock, which is all that a new process has.
    pub fn system_offset(&self) -> i64 {
        self.offset().saturating_sub(system_clock_steps())
    }

    pub fn set_offset(&self, offset: i64) {
        self.offset.store(offset, Relaxed);
    }

    /// When this machine started, by the authority's clock.
    pub fn booted_at(&self) -> Time {
        self.now() - uptime()
    }

    /// Sets the offset from a stored lease.
    pub fn restore(&self, lease: &Lease) {
        self.set_offset(lease.offset_at_start(system_time(), uptime()).saturating_add(system_clock_steps()));
        lease.booted_at.into_iter().for_each(|at| _ = self.restored_boot.set(at));
    }

    /// How far the authority's clock has gone back since the stored lease. Zero if the machine has started again since.
    pub fn set_back(&self) -> Duration {
        self.restored_boot.get().map_or(Duration::ZERO, |at| at.since(self.booted_at()))
    }
}

impl rustls::time_provider::TimeProvider for Clock {
    fn current_time(&self) -> Option<rustls::pki_types::UnixTime> {
        Some(rustls::pki_types::UnixTime::since_unix_epoch(self.now().since(Time::from_unix_nanos(0))))
    }
}
