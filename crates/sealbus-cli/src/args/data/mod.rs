//! The arguments of the commands that move events.

pub(super) mod bench;
pub(super) mod events;
pub(super) mod gateway;
