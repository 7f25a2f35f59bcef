//! Planning routes: which relays carry a stream to whom, within the latency and the capacity of their links.
//!
//! Routes from one origin share a prefix wherever they can, and a relay fetches each prefix once, whoever lies beyond.
//! A relay or link that is down is avoided, but stays in a route that cannot do without it, so that the route works
//! again as soon as it does, with no word from the authority.

mod disjoint;
mod ledger;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use disjoint::{Conditions, Graph};
use ledger::{Ledger, Overflow};
use sealbus_model::{Bandwidth, Domain, NodeId, NodeName, Rate, StreamId};
use serde::{Deserialize, Serialize};

use sealbus_proto::wire::routing::{Duty, Link, MAX_HOPS, MAX_ROUTES, Need, Shortfall};

/// Full links that one search goes round before it gives up.
const MAX_DETOURS: usize = 16;

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Network {
    pub relays: BTreeMap<NodeId, Relay>,
    /// Each with whether it is up. Both ends are in `relays`.
    pub links: BTreeMap<[NodeId; 2], (Link, bool)>,
}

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
    /// Of each publisher.
    pub bandwidth: Bandwidth,
    pub sources: Vec<Source>,
}

/// The publishers that attach at the same relays. Each of those relays has all that they publish.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    pub origins: BTreeSet<NodeId>,
    /// Zero for a source that no subscription is refused for, or waits for.
    pub publishers: u32,
}

/// Subscribers that can dial the same relays, and need the same, share their routes.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ask {
    pub need: Need,
    pub at: BTreeSet<NodeId>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub routes: Vec<Planned>,
    pub shortfall: Option<Shortfall>,
    /// Whether its active routes have capacity set aside.
    pub is_reserved: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Planned {
    /// The origin first.
    pub relays: Vec<NodeId>,
    pub duty: Duty,
    pub sources: Vec<u16>,
    pub latency: Duration,
}

/// Relays by their places in the graph, the origin first.
type Hops = Vec<usize>;

/// It remembers what it has planned, so the order of calls is the order of admission.
pub struct Planner<'a> {
    graph: Graph<'a>,
    ledger: Ledger,
    /// The first way by which a stream came from an origin to a relay.
    reached: BTreeMap<(StreamId, usize, usize), Hops>,
}

struct Query<'a> {
    traffic: &'a Traffic,
    need: Need,
    from: Vec<usize>,
    to: &'a [usize],
    reserves: bool,
}

impl<'a> Planner<'a> {
    pub fn new(network: &'a Network) -> Self {
        Self { graph: Graph::new(network), ledger: Ledger::default(), reached: BTreeMap::new() }
    }

    /// Takes into account what was planned earlier on the same network.
    pub fn keep(&mut self, traffic: &Traffic, ask: &Ask, outcome: &Outcome) {
        for route in outcome.routes.iter().filter(|route| route.duty != Duty::Spare) {
            let hops = self.graph.places(&route.relays);
            self.note_reached(traffic.stream, &hops);
            if outcome.is_reserved && route.duty == Duty::Active {
                self.ledger.charge(&self.graph, traffic, ask.need.rate, &hops);
            }
        }
    }

    /// With `reserves`, the routes must fit the links' capacity, and then take their share of it.
    pub fn plan(&mut self, traffic: &Traffic, ask: &Ask, reserves: bool) -> Outcome {
        let (to, mut outcome) = (self.graph.places(&ask.at), Outcome::default());
        let mut charged: Vec<Hops> = Vec::new();
        for (number, source) in (0..).zip(&traffic.sources) {
            let is_optional = source.publishers == 0;
            let need = if is_optional { Need::default() } else { ask.need };
            let from = self.graph.places(&source.origins);
            let query = Query { traffic, need, from, to: &to, reserves: reserves && !is_optional };
            let serves = |route: &Planned| route.duty != Duty::Spare && source.origins.contains(&route.relays[0]);
            let found = match outcome.routes.iter().find(|route| serves(route)).filter(|_| need.paths.unwrap_or(1) <= 1)
            {
                Some(route) => vec![self.graph.places(&route.relays)],
                None => {
                    let (found, shortfall) = self.admit(&query, &charged);
                    outcome.shortfall = outcome.shortfall.or(shortfall.filter(|_| !is_optional));
                    charged.extend(found.iter().filter(|_| query.reserves).cloned());
                    found
                }
            };
            let unused = query.from.iter().filter(|origin| found.iter().all(|hops| hops[0] != **origin));
            let alone = |origin: &usize| Query { need: Need::default(), from: vec![*origin], ..query };
            let spares: Vec<Hops> =
                unused.flat_map(|origin| self.search(&alone(origin), &Conditions::default())).collect();
            let duty = if is_optional { Duty::Optional } else { Duty::Active };
            for (hops, duty) in
                found.iter().map(|hops| (hops, duty)).chain(spares.iter().map(|hops| (hops, Duty::Spare)))
            {
                self.add_route(&mut outcome.routes, hops, duty, number);
            }
        }
        outcome.routes.sort_by_key(|route| route.duty);
        outcome.routes.truncate(MAX_ROUTES);
        outcome.shortfall = outcome.shortfall.or(outcome.routes.is_empty().then_some(Shortfall::NoRelay));
        outcome.is_reserved = reserves && outcome.shortfall.is_none();
        self.keep(traffic, ask, &outcome);
        outcome
    }

    /// A failure is no reason to refuse: what the whole network could give is admitted, on whatever is left of it.
    fn admit(&mut self, query: &Query<'_>, charged: &[Hops]) -> (Vec<Hops>, Option<Shortfall>) {
        let (found, shortfall) = self.fit(query, charged, false);
        if shortfall.is_some() && self.graph.has_failures() {
            return (found, self.fit(query, charged, true).1);
        }
        (found, shortfall)
    }

    fn fit(&mut self, query: &Query<'_>, charged: &[Hops], ignores_failures: bool) -> (Vec<Hops>, Option<Shortfall>) {
        let mut conditions = Conditions { ignores_failures, full: Vec::new() };
        let best = self.search(query, &conditions);
        if let Some(shortfall) = self.judge(query, &best) {
            return (best, Some(shortfall));
        }
        let Some(first) = self.overflow(query, charged, &best) else { return (best, None) };
        conditions.full.push(first.arc);
        while conditions.full.len() <= MAX_DETOURS {
            let detour = self.search(query, &conditions);
            match self.overflow(query, charged, &detour) {
                _ if self.judge(query, &detour).is_some() => break,
                Some(overflow) => conditions.full.push(overflow.arc),
                None => return (detour, None),
            }
        }
        let (from, to) = (self.graph.name(first.arc.0), self.graph.name(first.arc.1));
        (best, Some(Shortfall::Capacity { from, to, needed: first.needed, spare: first.spare }))
    }

    fn overflow(&self, query: &Query<'_>, charged: &[Hops], found: &[Hops]) -> Option<Overflow> {
        let routes = charged.iter().chain(found).filter(|_| query.reserves);
        self.ledger.overflow(&self.graph, query.traffic, query.need.rate, routes)
    }

    fn judge(&self, query: &Query<'_>, found: &[Hops]) -> Option<Shortfall> {
        let names = |relays: &[usize]| relays.iter().take(MAX_HOPS).map(|relay| self.graph.name(*relay)).collect();
        if query.from.is_empty() || query.to.is_empty() {
            return Some(Shortfall::NoRelay);
        }
        if found.len() < query.need.paths.unwrap_or(1).into() {
            return Some(Shortfall::Paths { found: found.len() as u8, from: names(&query.from), to: names(query.to) });
        }
        let (takes, slowest) = found.iter().map(|hops| (self.graph.latency(hops), hops)).max()?;
        (takes > query.need.max_latency?).then(|| Shortfall::Latency { route: names(slowest), takes })
    }

    fn search(&mut self, query: &Query<'_>, conditions: &Conditions) -> Vec<Hops> {
        let wanted = query.need.paths.unwrap_or(1).into();
        let mut found = self.graph.disjoint_paths(&query.traffic.owner, &query.from, query.to, wanted, conditions);
        found.retain(|hops| hops.len() <= MAX_HOPS);
        for index in 0..found.len() {
            found[index] = self.grafted(query, conditions, &found, index).unwrap_or_else(|| found[index].clone());
        }
        found
    }

    /// The path with as much of it as possible replaced by a way that the stream already goes.
    fn grafted(&self, query: &Query<'_>, conditions: &Conditions, paths: &[Hops], index: usize) -> Option<Hops> {
        let own = &paths[index];
        (1..own.len()).rev().find_map(|joint| {
            let prefix = self.reached.get(&(query.traffic.stream, own[0], own[joint]))?;
            let (rest, others) = (&own[joint + 1..], paths.iter().filter(|other| *other != own).flatten());
            let hops = [prefix, rest].concat();
            let is_as_good = rest.iter().chain(others).all(|relay| !prefix.contains(relay))
                && hops.len() <= MAX_HOPS
                && self.graph.failures(&hops) <= self.graph.failures(own)
                && self.graph.stays_within(&query.traffic.owner, &hops)
                && hops.windows(2).all(|pair| !conditions.full.contains(&(pair[0], pair[1])))
                && query.need.max_latency.is_none_or(|limit| self.graph.latency(&hops) <= limit);
            is_as_good.then_some(hops)
        })
    }

    fn note_reached(&mut self, stream: StreamId, hops: &[usize]) {
        for end in 1..hops.len() {
            self.reached.entry((stream, hops[0], hops[end])).or_insert_with(|| hops[..=end].to_vec());
        }
    }

    fn add_route(&self, routes: &mut Vec<Planned>, hops: &[usize], duty: Duty, source: u16) {
        let relays: Vec<NodeId> = hops.iter().map(|relay| self.graph.id(*relay)).collect();
        match routes.iter_mut().find(|route| route.relays == relays) {
            Some(route) => {
                route.duty = route.duty.min(duty);
                route.sources.push(source);
            }
            None => routes.push(Planned { relays, duty, sources: vec![source], latency: self.graph.latency(hops) }),
        }
    }
}
