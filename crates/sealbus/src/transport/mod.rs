//! How batches move. Sealing, verifying, ordering and de-duplicating all happen above this, so a transport is trusted
//! for nothing and may lose or repeat what it likes.

#[cfg_attr(not(any(feature = "mqtt", feature = "nats")), path = "no_carrier.rs")]
mod carrier;
mod channel;
mod connection;
mod relay;
mod supervisor;
mod warnings;

pub(crate) use channel::{Channel, Inbound, Outbound};
pub(crate) use connection::{Connection, Connector, outage};
pub(crate) use supervisor::{Session, Supervisor};
pub(crate) use warnings::Warnings;
