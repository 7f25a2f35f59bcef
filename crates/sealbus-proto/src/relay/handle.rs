//! Access to a stream's state machine, for work that goes on beside its publishers.

use std::ops::DerefMut;

use super::StreamRelay;
use crate::log::Disk;

/// A handle to the stream's log, which publishers write while a broker or a repair reads.
pub trait LogHandle {
    type Disk: Disk;
    /// Locks the log. Keep the guard only for an instant at a time.
    fn lock(&self) -> impl DerefMut<Target = StreamRelay<Self::Disk>>;
}
