//! TODO

use std::ops::DerefMut;

use crate::log::Disk;
use crate::relay::StreamRelay;

/// The stream's log, which publishers write meanwhile. It is held only for an instant at a time.
pub trait Log {
    type Disk: Disk;
    fn hold(&self) -> impl DerefMut<Target = StreamRelay<Self::Disk>>;
}
