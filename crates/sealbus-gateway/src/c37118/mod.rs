//! IEEE C37.118: a concentrator toward devices, and a device toward concentrators. docs/phasors.md is its manual.

mod collect;
mod device;
mod dialogue;
mod serve;
mod switchboard;

pub use collect::{Collected, Collector};
pub use device::Device;
pub use serve::{Server, Serving};
