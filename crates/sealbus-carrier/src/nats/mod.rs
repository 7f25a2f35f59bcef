//! Core NATS and JetStream, on `async-nats`. `no_nats.rs` has the same interface.

mod connection;
mod cursor;
mod log;
mod policies;
mod pubsub;
mod reader;
mod setup;

pub(crate) use log::Log;
pub(crate) use pubsub::open_client;
pub(crate) use reader::{LogReader, scan};
pub(crate) use setup::{delete_log, limit_log, may_change_log, provision_log, restore_limits};
