//! The records that `audit/` owns: the head of the audit log, and alarms.

mod alarms;
mod head;

pub use alarms::{Alarm, AlarmCause};
pub use head::{Head, Text};

use sealbus_model::NodeId;

use crate::state::Table;
use alarms::Alarms;

/// The token that lets `audit/`, and no other folder, write its records.
#[derive(Debug, Clone)]
pub(crate) struct AuditOwner(());

pub(super) const OWNER: AuditOwner = AuditOwner(());

/// Each node's alarms.
pub(crate) type AlarmTable = Table<NodeId, Alarms, AuditOwner>;
