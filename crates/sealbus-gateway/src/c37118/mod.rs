//! The IEEE C37.118 gateways. [`Collector`] acts as a concentrator toward devices, and [`Server`] as a device toward
//! concentrators. docs/phasors.md is their manual.

mod collect;
mod device;
mod device_session;
mod fanout;
mod serve;

pub use collect::{Collector, CollectorStats};
pub use device::Device;
pub use serve::{Server, ServerOptions};
