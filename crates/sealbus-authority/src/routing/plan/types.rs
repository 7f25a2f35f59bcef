//! What the planner is given, and what it gives back.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sealbus_model::{Bandwidth, Domain, NodeId, NodeName, Rate, StreamId};
use sealbus_proto::wire::routing::{Link, RouteRequirements, RouteRole, Shortfall};
use serde::{Deserialize, Serialize};

/// The relays and links over which routes can go.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Network {
    pub relays: BTreeMap<NodeId, Relay>,
    /// The links by their ends, each with whether it is up. Both ends are in `relays`.
    pub links: BTreeMap<[NodeId; 2], (Link, bool)>,
}

/// A relay, as far as routes depend on it.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Relay {
    pub name: NodeName,
    /// Whether members can dial it.
    pub listens: bool,
    pub is_up: bool,
}

/// A stream, as far as routes depend on it.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Traffic {
    pub stream: StreamId,
    pub owner: Domain,
    pub rate: Option<Rate>,
    /// What each publisher sends.
    pub bandwidth: Bandwidth,
    pub sources: Vec<PublisherGroup>,
}

/// A *source*: the publishers that attach at the same relays. Each of those relays has all that they publish.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublisherGroup {
    pub origins: BTreeSet<NodeId>,
    /// How many there are. Zero for a source that no subscription is refused for, or waits for.
    pub publishers: u32,
}

/// A request for routes, shared by the subscribers that can dial the same relays and need the same.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RouteRequest {
    pub need: RouteRequirements,
    /// The relays that they can dial.
    pub at: BTreeSet<NodeId>,
}

/// The routes that were planned for one request.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoutePlan {
    pub routes: Vec<PlannedRoute>,
    /// What of the need could not be met. `None` if all of it was.
    pub shortfall: Option<Shortfall>,
    /// Whether its active routes have capacity set aside.
    pub is_reserved: bool,
}

/// One planned route.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlannedRoute {
    /// The relays along it, the origin first.
    pub relays: Vec<NodeId>,
    pub duty: RouteRole,
    /// The places in [`Traffic::sources`] of the sources that it carries.
    pub sources: Vec<u16>,
    pub latency: Duration,
}

/// A route as the indices of its relays in the graph, the origin first.
pub(super) type Hops = Vec<usize>;
