//! The messages and state machines of Sealbus. This crate is internal.
//!
//! A state machine takes frames from an authenticated peer, and the time, as input. It owns no socket, file, clock or
//! random generator, so the `sealbus` binary and the simulator drive the same code.

pub mod broker;
pub mod carrier;
pub mod link;
pub mod log;
pub mod mesh;
pub mod pad;
pub mod publish;
pub mod relay;
pub mod subscribe;
pub mod wire;
