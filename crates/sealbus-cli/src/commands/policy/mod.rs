//! The commands for who may do what on which stream, and with which modules.

mod access;
pub(super) mod carrier;
pub(super) mod erase;
pub(crate) mod file;
pub(super) mod grants;
pub(super) mod member;
pub(super) mod module;
pub(super) mod preview;
pub(super) mod stream;
