//! Routes through a network of relays, as members and relays are told of them.

use std::fmt;
use std::time::Duration;

use sealbus_model::{Bandwidth, NodeId, NodeName, Rate, ViewId};
use serde::{Deserialize, Serialize};

use super::snapshot::Path;

/// The most paths that one subscription can ask for, and so the most relays at which it is of use to attach.
pub const MAX_PATHS: u8 = 8;
/// The most relays on one route.
pub const MAX_HOPS: usize = 64;
/// The most routes that one subscription reads.
pub const MAX_ROUTES: usize = 1024;

/// A subscription's *need*: the rate, latency and number of paths that it asks of the network. The default asks for
/// nothing, and reserves nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RouteRequirements {
    pub rate: Option<Rate>,
    /// How many routes that share no relay are wanted.
    pub paths: Option<u8>,
    pub max_latency: Option<Duration>,
}

/// The routes that serve one member's subscriptions with one need.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    pub need: RouteRequirements,
    pub routes: Vec<Route>,
    /// Why the need is not met, if it is not. `routes` are then the best that there are.
    pub shortfall: Option<Shortfall>,
    /// False for a plan that is only kept so that a subscriber can start again while the authority is away.
    pub is_current: bool,
}

/// One way from a relay at which publishers attach, its origin, to a subscriber.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    /// The relay or carrier that the subscriber dials.
    pub path: Path,
    /// The relays before that one, the origin first.
    pub upstream: Vec<(NodeId, NodeName)>,
    pub duty: RouteRole,
    /// The sources that it serves. A source is all the publishers that attach at the same relays.
    pub sources: Vec<u16>,
    /// Whether some publisher has left its origin, whose log may then hold part of any run.
    #[serde(default)]
    pub is_former: bool,
    /// Whether the stream's relays copy from each other, so that its log can gain batches before those that it has sent.
    #[serde(default)]
    pub has_copies: bool,
    /// The one view that it carries, if it comes from a carrier.
    #[serde(default)]
    pub view: Option<ViewId>,
    /// The sum of the latencies that its links declare.
    pub latency: Duration,
}

/// The role of a route in its plan, which decides when the subscriber reads it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum RouteRole {
    /// Always read.
    Active,
    /// Read, but not waited for. Such a route leads to an earlier log, or to where only `admin` would publish.
    Optional,
    /// Read only while an active route is down, or to fill a gap.
    Spare,
}

impl Route {
    /// The relays on the route, the origin first.
    pub fn relays(&self) -> impl Iterator<Item = (NodeId, &NodeName)> {
        self.upstream.iter().map(|(id, name)| (*id, name)).chain([(self.path.relay(), self.path.name())])
    }

    pub fn origin(&self) -> NodeId {
        self.upstream.first().map_or(self.path.relay(), |(id, _)| *id)
    }
}

impl fmt::Display for RouteRole {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Active => "active",
            Self::Optional => "optional",
            Self::Spare => "spare",
        })
    }
}

/// The reason why a need cannot be met.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Shortfall {
    /// The stream's publishers, or the subscriber, have no relay that runs.
    NoRelay,
    /// Only `found` paths that share no relay lead from a source's relays to the subscriber's.
    Paths { found: u8, from: Vec<NodeName>, to: Vec<NodeName> },
    /// This route takes longer than the need allows.
    Latency { route: Vec<NodeName>, takes: Duration },
    /// The link between these two relays has too little bandwidth left.
    Capacity { from: NodeName, to: NodeName, needed: Bandwidth, spare: Bandwidth },
}

/// One stream as it reaches a relay from one origin, and where it may go on to.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Feed {
    /// The relays that it comes through, the origin first. Empty for the relay's own log.
    pub upstream: Vec<NodeId>,
    /// The relays that may fetch it, each with whether capacity is reserved for it.
    pub downstream: Vec<(NodeId, bool)>,
}

/// The other end of one of a relay's links.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Neighbour {
    pub id: NodeId,
    pub name: NodeName,
    /// How to dial it. `None` if it cannot be dialled from here, and so must do the dialling.
    pub path: Option<Path>,
    pub bandwidth: Option<Bandwidth>,
}

/// A link as an administrator declared it. It has the same latency and bandwidth in both directions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    /// The two relays, the lesser id first.
    pub ends: [NodeId; 2],
    pub latency: Duration,
    pub bandwidth: Option<Bandwidth>,
}

impl Link {
    pub const DEFAULT_LATENCY: Duration = Duration::from_millis(1);
    pub const MAX_LATENCY: Duration = Duration::from_secs(60);

    pub fn between(one: NodeId, other: NodeId) -> Self {
        Self { ends: [one.min(other), one.max(other)], latency: Self::DEFAULT_LATENCY, bandwidth: None }
    }

    pub fn other_end(&self, own: NodeId) -> Option<NodeId> {
        self.ends.iter().position(|end| *end == own).map(|index| self.ends[1 - index])
    }
}
