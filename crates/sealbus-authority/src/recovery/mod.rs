//! Backups, and coming back from one.
//!
//! A restored authority hands out nothing at first, and nodes go on with their leases. It takes the newest recovery
//! copy that they bring, and then numbers its policies, keys, views and grants past any that it may have forgotten.

mod backups;
mod copies;
mod forks;
mod merge;
mod report;
mod restore;
mod revocations;
pub(crate) mod tables;
mod wait;

pub use backups::{Backup, StoredEntry};
pub(crate) use copies::seal_recovery_copy;
pub use restore::revision_after_restore;
pub(crate) use wait::{recover_if_due, recovery_deadline, take_recovery_copy};
