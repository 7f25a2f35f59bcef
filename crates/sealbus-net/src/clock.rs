//! The system clock, and a node's estimate of its authority's clock.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::SystemTime;

use sealbus_model::Time;
use sealbus_proto::link::Lease;

/// This machine's time, uncorrected.
pub fn system_time() -> Time {
    SystemTime::now().into()
}

/// This machine's clock plus its offset from the authority's, so that a device which wakes in 1970 still works.
#[derive(Debug, Default)]
pub struct Clock {
    offset: AtomicI64,
    /// In a broker, the last time that the authority signed. The clock never reads earlier.
    floor: AtomicI64,
}

impl Clock {
    /// The authority's time, as well as this node knows it.
    pub fn now(&self) -> Time {
        Time::from_unix_nanos(system_time().unix_nanos().saturating_add(self.offset()).max(self.floor.load(Relaxed)))
    }

    /// Keeps the clock from ever reading earlier than `time`.
    pub fn raise_floor(&self, time: Time) {
        self.floor.fetch_max(time.unix_nanos(), Relaxed);
    }

    /// Nanoseconds by which the authority's clock is ahead of this machine's.
    pub fn offset(&self) -> i64 {
        self.offset.load(Relaxed)
    }

    pub fn set_offset(&self, offset: i64) {
        self.offset.store(offset, Relaxed);
    }

    /// Sets the offset from a stored lease. Even if the machine's clock has been reset since, this one then reads no
    /// earlier than the lease's time of issue.
    pub fn restore(&self, lease: &Lease) {
        let least = lease.snapshot.issued_at.unix_nanos().saturating_sub(system_time().unix_nanos());
        self.set_offset(lease.clock_offset.max(least));
    }
}

impl rustls::time_provider::TimeProvider for Clock {
    fn current_time(&self) -> Option<rustls::pki_types::UnixTime> {
        Some(rustls::pki_types::UnixTime::since_unix_epoch(self.now().since(Time::from_unix_nanos(0))))
    }
}
