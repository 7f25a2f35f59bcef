//! What the commands of several groups share. Nothing here imports a command.

pub(crate) mod describe;
pub(crate) mod discards;
pub(crate) mod effect;
pub(crate) mod input;
pub(crate) mod modules;
pub(crate) mod monitoring;
pub(crate) mod moves;
pub(super) mod names;
