//! What holds for all of a relay's streams. Each takes it in when it is next used, so a change wakes none of them.

use sealbus_model::Time;

use crate::wire::management::DiskSpace;
use crate::wire::snapshot::PolicyHead;

/// A relay's lease, clock and disk, as its [`Schedule`](super::Schedule) last knew them.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct RelayStatus {
    /// How many snapshots the relay has applied, and the time of issue and the head of the last.
    pub(super) lease: Option<(u64, Time, Option<PolicyHead>)>,
    /// When the relay last read its clock. Every stream has been told of any step before that.
    pub(super) clock_read_at: Option<Time>,
    /// When the disk was last measured, and the room on it if that could be found.
    pub(super) disk: Option<(Time, Option<DiskSpace>)>,
    /// While the disk is low, the most that any publisher has stored on any stream.
    pub(super) largest_publisher_bytes: u64,
}

impl RelayStatus {
    pub fn disk_space(&self) -> Option<DiskSpace> {
        self.disk?.1
    }
}
