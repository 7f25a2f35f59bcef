//! The commands for the servers, and the links between them.

pub(super) mod drain;
pub(super) mod links;
pub(super) mod servers;
pub(super) mod store;
