//! The authority's server: the driver that puts its state machines on sockets, with its store, the console and metrics.
//!
//! This crate is internal. Servers log names, addresses and causes, and never keys or event content.

pub mod authority;
pub mod console;
mod error;
pub mod metrics;
pub mod status;
pub mod store;
mod web;

pub use error::ServerError;
