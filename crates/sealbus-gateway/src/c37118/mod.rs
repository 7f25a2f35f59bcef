//! The IEEE C37.118 gateways. [`Collector`] acts as a concentrator toward devices, and [`Server`] as a device toward
//! concentrators. docs/phasors.md is their manual.

mod collect;
mod data_port;
mod device;
mod device_reader;
mod device_session;
mod fanout;
mod serve;

pub use collect::{Collector, Devices};
pub use device::Device;
pub use device_reader::CollectorStats;
pub use serve::{Server, ServerOptions};
