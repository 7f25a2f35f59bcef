//! What a relay knows of one stream's writes.

use std::collections::BTreeMap;

use sealbus_model::{NodeId, Time};

use crate::wire::management::DiskSpace;

/// The state of a stream's jobs for the disk, and what they have found.
#[derive(Debug)]
pub(super) struct Writing {
    /// The offset to which the job that is under way writes. `None` if there is no such job.
    pub(super) job_end: Option<u64>,
    /// Whether that job begins a new segment.
    pub(super) is_rolling: bool,
    /// Whether the last job failed, so that the next waits for upkeep.
    pub(super) has_failed: bool,
    /// Whether it failed to write its records, so that no more are taken.
    pub(super) is_refusing: bool,
    pub(super) is_upkeep_due: bool,
    pub(super) upkeep_at: Time,
    /// When records were last written. `None` once the log has been idle since.
    pub(super) appended_at: Option<Time>,
    pub(super) space: Option<DiskSpace>,
    /// While the disk is low, how much each publisher has stored.
    pub(super) usage: BTreeMap<NodeId, u64>,
    /// The bytes that the size cap has removed before their time.
    pub(super) evicted_bytes: u64,
    /// The move for which the checkpoint on disk says that the log is closed.
    pub(super) saved_closed_for: Option<Time>,
}

impl Writing {
    pub(super) fn new(saved_closed_for: Option<Time>) -> Self {
        Self {
            job_end: None,
            is_rolling: false,
            has_failed: false,
            is_refusing: false,
            is_upkeep_due: true,
            upkeep_at: Time::MIN,
            appended_at: None,
            space: None,
            usage: BTreeMap::new(),
            evicted_bytes: 0,
            saved_closed_for,
        }
    }
}
