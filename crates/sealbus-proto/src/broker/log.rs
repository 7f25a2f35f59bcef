//! The broker's access to its stream's log.

use std::ops::DerefMut;

use crate::log::Disk;
use crate::relay::StreamRelay;

/// A handle to the stream's log, which publishers write while the broker reads.
pub trait LogHandle {
    type Disk: Disk;
    /// Locks the log. The broker keeps the guard only for an instant at a time.
    fn lock(&self) -> impl DerefMut<Target = StreamRelay<Self::Disk>>;
}
