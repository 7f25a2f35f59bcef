//! The commands for publishing, subscribing and looking at events.

pub(super) mod bench;
pub(super) mod gateway;
pub(super) mod inspect;
pub(super) mod publish;
pub(super) mod subscribe;
