//! The parts of a domain in text and in JSON, as both `status` and each part's own commands show them.
//!
//! A function that returns a value and a string gives the JSON, and a table that is empty if it has no rows.

pub(crate) mod brokers;
pub(crate) mod keys;
pub(crate) mod logs;
pub(crate) mod mesh;
pub(crate) mod network;
pub(crate) mod nodes;
pub(crate) mod pads;
pub(crate) mod partners;
pub(crate) mod roots;
pub(crate) mod streams;
