//! What a subscription yields. The `sealbus` crate re-exports these types.

use std::sync::Arc;

use sealbus_model::{Event, RunId, ViewId};

use crate::wire::notice::Notice;

/// An item from a subscription: an event, or a notice about missing ones.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Delivery {
    /// The next event of some run, verified and opened.
    Event(Received),
    /// Something that the subscriber should know. The subscription goes on.
    Notice(Notice),
}

/// An event and where it came from.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// The member that signed the event. Under a grant with pseudonyms, a label that is stable within that grant. In a
    /// mesh, a label that lasts for the run.
    pub publisher: Arc<str>,
    /// The run that the event belongs to. A run is one publisher from its start to its end.
    pub run: RunId,
    /// The event's sequence number. It counts from 0 in each run, among the events of this subscriber's view. In a
    /// partitioned stream it counts apart under each prefix that the subscriber is granted. In a
    /// mesh, a view is shared by readers with different filters, and the numbers are in order only within a cell.
    pub seq: u64,
    /// As much of the event as this subscriber was granted.
    pub event: Event,
    pub(crate) view: ViewId,
    /// The event's batch, and its index among this view's events there. It is set only by a broker that hides the run's
    /// numbers.
    pub(crate) order: Option<(u64, u32)>,
    /// Its number in the whole view.
    pub(crate) number: u64,
}

impl Received {
    /// Text that no other event has, and that is the same each time this one is delivered under the same grants.
    pub fn id(&self) -> String {
        match self.order {
            Some((batch, place)) => format!("{}-{}-{batch}.{place}", self.run, self.view),
            None => format!("{}-{}-{}", self.run, self.view, self.number),
        }
    }

    /// The view in which the event was read. It is for gateways, and is no part of the stable API.
    #[doc(hidden)]
    pub fn internal_view(&self) -> ViewId {
        self.view
    }
}
