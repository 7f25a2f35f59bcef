//! Planning routes: which relays carry a stream to whom, within the latency and the capacity of their links.
//!
//! Routes from one origin share a prefix wherever they can, and a relay fetches each prefix once, whoever lies beyond.
//! A relay or link that is down is avoided, but stays in a route that cannot do without it, so that the route works
//! again as soon as it does, with no word from the authority.

mod disjoint;
mod ledger;
mod planner;
#[cfg(test)]
mod tests;
mod types;

pub use planner::Planner;
pub use types::{Network, PlannedRoute, PublisherGroup, Relay, RoutePlan, RouteRequest, Traffic};
