//! The messages and state machines of Sealbus. This crate is internal.
//!
//! A state machine takes frames from an authenticated peer, and the time, as input. It owns no socket, file, clock or
//! random generator, so the `sealbus` binary and the simulator drive the same code.
//!
//! [`wire`] holds the messages and stored records, and imports nothing else from this crate. The state machines are:
//!
//! - [`publish`]: one run of a publisher, which seals events into batches.
//! - [`relay`]: one stream at a relay, which stores batches in a [`log`] and sends them on unopened.
//! - [`subscribe`]: one subscription, which verifies, orders and opens batches.
//! - [`broker`]: one stream at a broker, which opens events and matches them for its subscribers.
//! - [`carrier`]: batches as messages on NATS or MQTT.
//! - `mesh`: publishers and subscribers that forward to each other, with no server between them. It needs the
//!   feature of that name.
//! - [`link`] and [`pad`]: a node's management link to its authority, and the keys of that link.
//!
//! To follow one event, read `publish`, `relay` and `subscribe` in that order. In all of them, a `handle_*` method
//! takes input and a `poll_*` method gives output. The *driver* is the code outside this crate that calls those methods
//! and does the I/O.

// Without `full`, some helpers have no caller.
#![cfg_attr(not(feature = "full"), allow(dead_code))]

pub mod broker;
#[cfg(feature = "full")]
pub mod carrier;
pub mod link;
pub mod log;
#[cfg(feature = "mesh")]
pub mod mesh;
pub mod pad;
#[cfg(feature = "full")]
pub mod publish;
pub mod relay;
#[cfg(feature = "full")]
pub mod spool;
pub mod subscribe;
pub mod wire;
