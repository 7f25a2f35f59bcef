//! The arguments of the commands that say who may do what on which stream.

pub(super) mod grants;
pub(super) mod modules;
pub(super) mod streams;
