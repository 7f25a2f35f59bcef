//! The servers of Sealbus: drivers that put the state machines of the authority, the relay and the broker on sockets
//! and disks, with the authority's store, the console and metrics.
//!
//! This crate is internal. Servers log names, addresses and causes, and never keys or event content.

pub mod authority;
pub mod broker;
pub mod console;
mod error;
pub mod metrics;
pub mod relay;
pub mod status;
pub mod store;
mod web;

pub use error::ServerError;
