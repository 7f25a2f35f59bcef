//! The messages that cross links and the records that lie in files, apart from the sealed batch. See
//! docs/wire-format.md.
//!
//! Control messages are CBOR maps keyed by field name, so **the names of fields and variants here are the format**.
//! A reader ignores fields that it does not know, and a new field needs a default.

mod address;
pub mod attest;
pub mod broker;
pub mod carrier;
mod codec;
pub mod copy;
pub mod data;
pub mod demand;
pub mod enrol;
pub mod erasures;
pub mod management;
#[cfg(feature = "full")]
pub mod mesh;
pub(crate) mod notice;
pub mod pad;
pub mod partner;
pub mod policy;
pub(crate) mod position;
pub mod routing;
pub mod snapshot;
pub mod stored;
mod token;

pub use address::{is_address, split_address};
pub use codec::{BadMessage, decode, encode};
