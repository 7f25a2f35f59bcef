//! The commands for watching a system, auditing it, and restoring it.

pub(super) mod audit;
pub(super) mod backup;
pub(super) mod doctor;
pub(super) mod manual;
pub(super) mod recover;
pub(super) mod status;
