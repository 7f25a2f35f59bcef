//! What a subscription yields. The `sealbus` crate re-exports these types.

use std::sync::Arc;

use sealbus_model::{Event, RunId, ViewId};

use crate::wire::notice::Notice;

/// An event, or word of why there is none.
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
    /// The member that signed it. Under a grant with pseudonyms, a label that is stable within that grant. In a mesh, a
    /// label that lasts for the run.
    pub publisher: Arc<str>,
    /// The life of the publisher to which it belongs.
    pub run: RunId,
    /// Counts from 0 in each run, among the events of this subscriber's view. In a mesh, a view is shared
    /// by readers with different filters, and the numbers are in order only within a cell.
    pub seq: u64,
    /// As much of the event as this subscriber was granted.
    pub event: Event,
    pub(crate) view: ViewId,
    /// From a broker that hides the run's numbers: its batch, and its place among this view's events there.
    pub(crate) order: Option<(u64, u32)>,
}

impl Received {
    /// Text that no other event has, and that is the same each time this one is delivered under the same grants.
    pub fn id(&self) -> String {
        match self.order {
            Some((batch, place)) => format!("{}-{}-{batch}.{place}", self.run, self.view),
            None => format!("{}-{}-{}", self.run, self.view, self.seq),
        }
    }

    /// For gateways: the view in which it was read. It is no part of the stable API.
    #[doc(hidden)]
    pub fn internal_view(&self) -> ViewId {
        self.view
    }
}
