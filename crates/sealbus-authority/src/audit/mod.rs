//! The audit log: lines of JSON, each with the SHA-256 of the one before, and a signed head.
//!
//! A line is stored and exported as it was first written, so that anyone can check the chain with ordinary tools. This
//! folder also keeps alarms.

mod access;
mod alarms;
mod append;
mod facts;
mod history;
mod log;
mod readers;
pub(crate) mod tables;
mod verify;

pub(crate) use append::append_to_audit_log;
pub(crate) use history::{ended_grants, extend_history, has_new_narrowings, join_ranges, open_head, root_summary};
pub use log::{AuditEntry, Fact};
pub use readers::{AccessHistory, AccessPeriod};
pub use tables::{Head, Text};
pub use verify::{LogVerifier, VerifyError};
