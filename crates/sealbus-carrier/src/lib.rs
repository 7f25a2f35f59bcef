//! Sealed batches over NATS and over MQTT brokers. This crate is internal, and docs/carriers.md describes it.
//!
//! Nothing here reconnects. A connection that breaks fails for good, and its user opens another from the last place
//! that it is sure of, so that nothing can fall unseen between two connections.
//!
//! The features `nats` and `mqtt` each bring one protocol. A carrier whose protocol is off cannot be connected to.

// Each protocol uses only some of the common code. A build with both finds what is really unused.
#![cfg_attr(not(all(feature = "nats", feature = "mqtt")), allow(dead_code))]

mod bus;
mod context;
mod health;
mod inbox;
mod live;
mod log_changes;
#[cfg_attr(not(feature = "mqtt"), path = "no_mqtt.rs")]
mod mqtt;
#[cfg_attr(not(feature = "nats"), path = "no_nats.rs")]
mod nats;
mod permissions;
mod sender;
mod session;
mod setup;
pub mod tls;

pub use context::SessionState;
pub use inbox::CarrierInfo;
pub use log_changes::LogChanges;
pub use permissions::MemberPermissions;
pub use sender::{PolicyFeed, Sender};
pub use session::{CarrierReader, CarrierSession};
pub use setup::{
    check_connections, check_limit, delete_log, limit_log, may_change_log, provision, restore_limits, survey,
};
