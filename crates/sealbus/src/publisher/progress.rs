//! What a run reports in every mode: its progress, its totals, and why it refused an event.

use std::collections::BTreeMap;

use sealbus_model::{Rate, RunId, View};
use sealbus_proto::publish::{ErasedPartition, PublishError, ViewCount};

use crate::error::{Detail, Error, StreamUse};
use crate::handle::StreamHandle;

/// The counts of a run's events at one moment.
pub(super) struct RunProgress {
    pub(super) run: RunId,
    pub(super) accepted: u64,
    pub(super) acknowledged: u64,
    /// How many events a module failed on, or a new policy refused. They count as acknowledged.
    pub(super) lost: u64,
    /// How many events came before the first lost one. `None` if none was lost.
    pub(super) first_loss: Option<u64>,
    pub(super) rate: Option<Rate>,
}

/// The totals of a finished run.
pub(super) struct RunTally {
    pub(super) views: Vec<ViewCount>,
    pub(super) capsules: u64,
    /// How many events and gaps are left in its spool.
    pub(super) spooled: u64,
}

/// The counts of each view over two sets of runs.
pub(super) fn add_counts(earlier: &[ViewCount], later: Vec<ViewCount>) -> Vec<ViewCount> {
    let mut all = BTreeMap::from_iter(earlier.iter().map(|view| (view.id, view.clone())));
    for view in later {
        let (events, withheld) = all.get(&view.id).map_or((0, 0), |known| (known.events, known.withheld));
        all.insert(view.id, ViewCount { events: events + view.events, withheld: withheld + view.withheld, ..view });
    }
    all.into_values().collect()
}

/// The error for an event that the state machine refused. `allowed` gives what the member's grants cover.
pub(super) fn publish_error(error: PublishError, handle: &StreamHandle, allowed: impl FnOnce() -> View) -> Error {
    let usage = &handle.usage;
    let StreamUse { member, stream, .. } = usage.clone();
    match error {
        PublishError::Expired(expiry) => usage.expired(expiry),
        PublishError::Module(unusable) => handle.module_error(&unusable),
        PublishError::TooLarge { limit } => usage.invalid(format!(
            "the modules of {stream} make data longer, or it has a carrier, so its events are limited to {limit} bytes"
        )),
        PublishError::SharesNeedBroker => {
            usage.invalid(format!("only a broker can apply an event's shares, and {stream} is not in broker mode"))
        }
        PublishError::NoPartition(unusable) => usage.invalid(format!("the event has no partition: {unusable}")),
        PublishError::Erased => {
            let detail = Detail::from(format!("the event's partition has been erased from {stream}, for good"));
            usage.invalid(detail.with_cause(ErasedPartition))
        }
        PublishError::TableFull => usage.finished(),
        PublishError::OutsideIndex(outside) => usage.invalid(outside.to_string()),
        PublishError::OutsideGrant => Error::OutsideGrant { member, stream, allowed: allowed().to_string() },
    }
}
