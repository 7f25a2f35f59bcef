//! Gateways, through which devices and programs use Sealbus as they are. This crate is internal.
//!
//! A gateway is an ordinary member. It publishes and subscribes through the public client API, so it can do nothing
//! that its grants do not allow.

pub mod c37118;
mod error;
pub mod mqtt;
mod throttle;
mod timeouts;

pub use error::GatewayError;
