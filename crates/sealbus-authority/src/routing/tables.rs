//! The records that `routing/` owns: each stream's routes, and each member's reservations.

use std::collections::{BTreeMap, BTreeSet};

use sealbus_crypto::Digest;
use sealbus_model::{NodeId, StreamId, Time};
use sealbus_proto::wire::routing::{Feed, RouteRequirements, RouteRole};
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use super::plan::{PublisherGroup, RoutePlan, RouteRequest};
use crate::state::{Record, Table};

/// The token that lets `routing/`, and no other folder, write its records.
#[derive(Debug, Clone)]
pub(crate) struct RoutingOwner(());

pub(super) const OWNER: RoutingOwner = RoutingOwner(());

/// The routes of each stream that travels on relays.
pub(crate) type RoutingTable = Table<StreamId, Routing, RoutingOwner>;

/// Each member's reservations.
pub(crate) type ReservationTable = Table<NodeId, Reservations, RoutingOwner>;

impl ReservationTable {
    /// Forgets the reservations of each member for which `exists` does not hold.
    pub(crate) fn retain_members(&mut self, exists: impl Fn(&NodeId) -> bool) {
        self.edit(OWNER).retain(|id, _| exists(id));
    }
}

/// The routes that have been planned for one stream.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Routing {
    /// The hash of the network and the traffic for which `outcomes` were planned.
    pub(super) basis: Option<Digest>,
    /// The stream's publishers, grouped by the relays at which they attach.
    pub(super) sources: Vec<PublisherGroup>,
    pub(super) outcomes: BTreeMap<RouteRequest, RoutePlan>,
    /// Routes that have been replaced, and when. Relays go on serving them for a lease, for subscribers that have not
    /// heard of the change.
    pub(super) retired: BTreeMap<Vec<NodeId>, Time>,
}

impl Record for Routing {
    /// Each relay that has a part in the stream.
    type Tag = NodeId;

    fn tags(&self) -> BTreeSet<NodeId> {
        let routes = self.routes().map(|(relays, _)| relays).chain(self.retired.keys());
        routes.flatten().copied().chain(self.origins()).collect()
    }
}

impl Stored for Routing {
    const KIND: [u8; 4] = *b"rout";
    const VERSION: u16 = 2;
}

/// The paths, latencies and rates that one member's subscriptions need, each with when it was last given up. That is
/// `None` while a process uses it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Reservations(pub(super) BTreeMap<(StreamId, RouteRequirements), Option<Time>>);

impl Record for Reservations {
    /// The stream of each reservation.
    type Tag = StreamId;

    fn tags(&self) -> BTreeSet<StreamId> {
        self.streams().collect()
    }
}

impl Reservations {
    pub(crate) fn streams(&self) -> impl Iterator<Item = StreamId> {
        self.0.keys().map(|(stream, _)| *stream)
    }
}

impl Stored for Reservations {
    const KIND: [u8; 4] = *b"resv";
}

impl Routing {
    /// The part that readers are told.
    pub(crate) fn as_told(&self) -> impl PartialEq {
        &self.outcomes
    }

    /// What was planned for each group of subscribers.
    pub fn outcomes(&self) -> impl Iterator<Item = (&RouteRequest, &RoutePlan)> {
        self.outcomes.iter()
    }

    /// The relays that may hold a log of the stream.
    pub fn origins(&self) -> BTreeSet<NodeId> {
        self.sources.iter().flat_map(|source| &source.origins).copied().collect()
    }

    pub fn is_on_a_route(&self, relay: NodeId) -> bool {
        self.origins().contains(&relay) || self.routes().any(|(relays, _)| relays.contains(&relay))
    }

    /// Each way by which the stream comes to this relay, with the relays that it goes on to.
    pub(super) fn feeds_at(&self, relay: NodeId) -> Vec<Feed> {
        let mut feeds = BTreeMap::<&[NodeId], BTreeMap<NodeId, bool>>::new();
        feeds.extend(self.origins().contains(&relay).then(Default::default));
        for (relays, is_reserved) in self.routes().chain(self.retired.keys().map(|relays| (relays, false))) {
            let Some(place) = relays.iter().position(|id| *id == relay) else { continue };
            let downstream = feeds.entry(&relays[..place]).or_default();
            if let Some(next) = relays.get(place + 1) {
                *downstream.entry(*next).or_default() |= is_reserved;
            }
        }
        let feed = |(upstream, downstream): (&[NodeId], BTreeMap<_, _>)| Feed {
            upstream: upstream.to_vec(),
            downstream: downstream.into_iter().collect(),
        };
        feeds.into_iter().map(feed).collect()
    }

    /// Each route's relays, with whether capacity is reserved for it.
    pub(super) fn routes(&self) -> impl Iterator<Item = (&Vec<NodeId>, bool)> {
        self.outcomes.values().flat_map(|outcome| {
            outcome.routes.iter().map(|route| (&route.relays, outcome.is_reserved && route.duty == RouteRole::Active))
        })
    }
}
