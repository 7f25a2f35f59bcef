//! The records that `audit/` owns: the head of the audit log, the history, and alarms.

mod alarms;
mod head;
mod history;

pub(super) use alarms::Alarms;
pub use alarms::{Alarm, AlarmCause};
pub use head::{Head, Text};
pub(crate) use history::{HeadContent, HistoryPage, Narrowings};

use sealbus_model::NodeId;

use crate::state::Table;

/// The token that lets `audit/`, and no other folder, write its records.
#[derive(Debug, Clone)]
pub(crate) struct AuditOwner(());

pub(super) const OWNER: AuditOwner = AuditOwner(());

/// Each node's alarms.
pub(crate) type AlarmTable = Table<NodeId, Alarms, AuditOwner>;

/// The nonces of the latest heads, in pages by their numbers.
pub(crate) type HistoryTable = Table<u64, HistoryPage, AuditOwner>;
