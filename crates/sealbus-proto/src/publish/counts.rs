//! TODO

use sealbus_model::ViewId;

/// How many of a run's events went to one view.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ViewTally {
    pub id: ViewId,
    /// Whether the publisher's grants let any event reach it.
    pub is_reachable: bool,
    pub events: u64,
    /// Events that were kept from it because they had no fields, or lacked a pseudonym's.
    pub withheld: u64,
}

/// The counts that are not zero.
pub(crate) fn withheld_of(tally: Vec<ViewTally>) -> Vec<(ViewId, u64)> {
    tally.iter().filter(|view| view.withheld > 0).map(|view| (view.id, view.withheld)).collect()
}
