//! Backups, and recovery from a restore or a rollback.
//!
//! An authority is in recovery once it has been restored, or a node has shown it a head that its history lacks. It then
//! hands out nothing, and nodes go on with their leases. Their heads bring back what was revoked, and their recovery
//! copies bring back keys and grants. The operator's confirmation ends it, with new keys and counters.

mod backups;
mod confirm;
mod copies;
mod heads;
mod merge;
mod narrowings;
mod parts;
mod report;
mod restore;
pub(crate) mod tables;

pub use backups::{Backup, StoredEntry};
pub use confirm::RecoveryStatus;
pub(crate) use copies::take_recovery_copy;
pub(crate) use heads::{is_news, lacks_revocations, take_head};
pub(crate) use parts::SealedParts;
pub use restore::revision_after_restore;
