//! The state of the links between relays, and of the routes over them.

use std::collections::BTreeMap;
use std::time::Duration;

use sealbus_authority::plan::Network;
use sealbus_authority::{Presence, State};
use sealbus_model::{Bandwidth, Domain, NodeId, describe_duration};
use sealbus_proto::wire::management::LinkReport;
use sealbus_proto::wire::routing::{Link, Route, RouteRequirements};
use sealbus_proto::wire::snapshot::Path;
use serde_json::{Value, json};

/// One link between two relays, as it was declared and as they have measured it.
pub struct LinkStatus {
    /// The names of its ends, in alphabetical order.
    pub relays: [String; 2],
    /// `up`, `down`, or `unusable` while either relay cannot run.
    pub state: &'static str,
    /// The declared latency, one way.
    pub latency: Duration,
    /// `None` if the link has no limit.
    pub bandwidth: Option<Bandwidth>,
    /// `None` if neither end has measured it.
    pub round_trip: Option<Duration>,
    /// From each end to the other. `None` for an end that has not reported.
    bytes_sent: [Option<u64>; 2],
}

/// One planned route of a stream, with the subscribers that share it.
pub struct RouteStatus {
    pub stream: String,
    pub subscribers: Vec<String>,
    /// What those subscribers asked for.
    pub need: RouteRequirements,
    pub relays: Vec<String>,
    /// The route's part in its plan.
    pub duty: String,
    /// The sum of its links' declared latencies.
    pub latency: Duration,
    /// `up` or `down`.
    pub state: &'static str,
    /// Whether this is the stream's only route, and has only one relay.
    pub is_trivial: bool,
}

impl LinkStatus {
    /// Both ends, as in `east - west`.
    pub fn name(&self) -> String {
        self.relays.join(" - ")
    }

    pub fn to_json(&self) -> Value {
        json!({
            "relays": self.relays, "state": self.state, "latency_ms": milliseconds(self.latency),
            "bandwidth_bits": self.bandwidth.map(|bandwidth| bandwidth.0),
            "round_trip_ms": self.round_trip.map(milliseconds), "bytes_sent": self.bytes_sent,
        })
    }
}

impl RouteStatus {
    pub fn to_json(&self) -> Value {
        json!({
            "stream": self.stream, "subscribers": self.subscribers, "need": need_json(self.need), "relays": self.relays,
            "duty": self.duty, "latency_ms": milliseconds(self.latency), "state": self.state,
        })
    }
}

/// Every link that is declared or in use, by name.
pub fn links(state: &State, presence: &[Presence]) -> Vec<LinkStatus> {
    let network = state.network();
    let reports = presence
        .iter()
        .flat_map(|one| one.report.links.iter().flatten().map(|link| ((one.node, link.neighbour), link)));
    let reports: BTreeMap<(NodeId, NodeId), &LinkReport> = reports.collect();
    let waiting = state.settings().links.iter().filter(|link| !network.links.contains_key(&link.ends));
    let present = network.links.values().map(|(link, is_up)| {
        let is_up = *is_up && link.ends.iter().any(|end| network.relays[end].is_up);
        (link, if is_up { "up" } else { "down" })
    });
    let describe = |(link, link_state): (&Link, &'static str)| {
        let mut ends =
            link.ends.map(|id| (state.relay_name(id).map_or("?".into(), |name| name.seen_from(state.domain())), id));
        ends.sort();
        let [(one, from), (other, to)] = ends;
        let directions = [reports.get(&(from, to)), reports.get(&(to, from))];
        LinkStatus {
            relays: [one, other],
            state: link_state,
            latency: link.latency,
            bandwidth: link.bandwidth,
            round_trip: directions.iter().flatten().find_map(|report| report.round_trip),
            bytes_sent: directions.map(|report| report.map(|report| report.bytes_sent)),
        }
    };
    let mut all: Vec<_> = present.chain(waiting.map(|link| (link, "unusable"))).map(describe).collect();
    all.sort_by_cached_key(|link| {
        (link.name(), link.state, describe_duration(link.latency), link.bandwidth.map(|limit| limit.to_string()))
    });
    all
}

/// The routes that are planned for the readers of this domain's streams.
pub fn routes(state: &State) -> Vec<RouteStatus> {
    let (network, mut all) = (state.network(), Vec::new());
    let path_to = |id| Some(Path::Relay { id, name: state.relay_name(id)?.clone(), address: None, process: None });
    for stream in state.streams() {
        let mut shared = BTreeMap::<_, Vec<String>>::new();
        for member in stream.readers().filter_map(|id| state.member(id)) {
            for plan in state.plans(stream.id, member.id, &path_to).iter().filter(|plan| plan.is_current) {
                for route in &plan.routes {
                    let relays = relays_of(route, state.domain());
                    let key = (plan.need, route.duty, relays, route.latency, is_up(route, &network));
                    shared.entry(key).or_default().push(member.name.seen_from(state.domain()));
                }
            }
        }
        let is_trivial = shared.keys().all(|(_, _, relays, ..)| relays.len() == 1) && shared.len() <= 1;
        for ((need, duty, relays, latency, is_up), mut subscribers) in shared {
            subscribers.sort();
            subscribers.dedup();
            all.push(RouteStatus {
                stream: stream.name.local().into(),
                subscribers,
                need,
                relays,
                duty: duty.to_string(),
                latency,
                state: if is_up { "up" } else { "down" },
                is_trivial,
            });
        }
    }
    all
}

/// The names of a route's relays, as the domain `home` writes them.
pub fn relays_of(route: &Route, home: &Domain) -> Vec<String> {
    route.relays().map(|(_, name)| name.seen_from(home)).collect()
}

/// What a subscriber has asked of its routes, in JSON.
pub fn need_json(need: RouteRequirements) -> Value {
    json!({ "rate": need.rate, "paths": need.paths, "max_latency_ms": need.max_latency.map(milliseconds) })
}

/// A duration in milliseconds, to the microsecond.
pub fn milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}

fn is_up(route: &Route, network: &Network) -> bool {
    let ids: Vec<NodeId> = route.relays().map(|(id, _)| id).collect();
    let is_link_up = |pair: &[NodeId]| {
        network.links.get(&[pair[0].min(pair[1]), pair[0].max(pair[1])]).is_some_and(|(_, is_up)| *is_up)
    };
    ids.iter().all(|id| network.relays.get(id).is_some_and(|relay| relay.is_up)) && ids.windows(2).all(is_link_up)
}
