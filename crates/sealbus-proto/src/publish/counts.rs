//! The counts of a run's events in each view.

use sealbus_model::ViewId;

/// The count of a run's events that went to one view.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ViewCount {
    pub id: ViewId,
    /// Whether the publisher's grants let any event reach the view.
    pub is_reachable: bool,
    pub events: u64,
    /// How many events were kept from the view because they had no fields, or lacked one that a pseudonym needs.
    pub withheld: u64,
}

/// The number of withheld events for each view that has any.
pub(crate) fn withheld_of(tally: Vec<ViewCount>) -> Vec<(ViewId, u64)> {
    tally.iter().filter(|view| view.withheld > 0).map(|view| (view.id, view.withheld)).collect()
}
