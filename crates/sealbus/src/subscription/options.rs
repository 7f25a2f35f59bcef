//! What to subscribe to.

use std::time::Duration;

use sealbus_model::{Filter, Rate, Time};
use sealbus_proto::wire::routing::RouteRequirements;

/// The point at which a subscription begins. It goes by when events were published, and not by the times that they
/// carry.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum StartAt {
    /// With the next event. A stream with no log always begins here.
    #[default]
    Now,
    /// With the oldest event that the relay has and the member may read.
    Beginning,
    /// With the first event published at or after this time.
    Time(Time),
    /// With the newest retained event of each partition, and then as [`StartAt::Now`] does. A stream without
    /// partitions has one such event. It is not for a stream in broker mode.
    Last,
}

/// The choice of which events a subscription gets, and by what routes.
///
/// The default is every granted event from now on, for as long as the subscription is kept.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct SubscribeOptions {
    pub(super) filter: Option<Filter>,
    pub(super) start: StartAt,
    pub(super) durable: Option<String>,
    /// Whether the position may be kept in a home that is in memory.
    pub(super) may_be_in_memory: bool,
    pub(super) stop_at_end: bool,
    pub(super) need: RouteRequirements,
}

impl SubscribeOptions {
    /// Delivers only the events that match. It runs after the grant has removed what is hidden: here, or in
    /// broker mode inside the broker.
    pub fn filter(self, filter: Filter) -> Self {
        Self { filter: Some(filter), ..self }
    }

    /// Sets where to begin. A durable subscription uses this only the first time.
    pub fn start_at(self, start: StartAt) -> Self {
        Self { start, ..self }
    }

    /// Resumes from the last [`commit`](crate::Subscription::commit) under this name in this home.
    pub fn durable(self, name: impl Into<String>) -> Self {
        Self { durable: Some(name.into()), ..self }
    }

    /// Like [`durable`](Self::durable), but a node in memory may use it too, to subscribe again while it runs. It is no
    /// part of the stable API.
    #[doc(hidden)]
    pub fn internal_resumable(self, name: String) -> Self {
        Self { may_be_in_memory: true, ..self.durable(name) }
    }

    /// Delivers only the ticks that this lower rate selects, of a stream that declares its own. Relays drop the rest.
    pub fn rate(self, rate: Rate) -> Self {
        Self { need: RouteRequirements { rate: Some(rate), ..self.need }, ..self }
    }

    /// Reads every event by this many paths that share no relay, and delivers the first copy that verifies.
    pub fn paths(self, paths: u8) -> Self {
        Self { need: RouteRequirements { paths: Some(paths), ..self.need }, ..self }
    }

    /// Takes only paths whose links declare no more than this in sum.
    pub fn max_latency(self, latency: Duration) -> Self {
        Self { need: RouteRequirements { max_latency: Some(latency), ..self.need }, ..self }
    }

    /// Ends with the last event that is stored when the subscription begins.
    pub fn stop_at_end(self) -> Self {
        Self { stop_at_end: true, ..self }
    }
}
