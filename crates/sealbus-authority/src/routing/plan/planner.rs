//! The planner: choosing routes for one request after another.

use std::collections::BTreeMap;

use sealbus_model::{NodeId, StreamId};
use sealbus_proto::wire::routing::{MAX_HOPS, MAX_ROUTES, RouteRequirements, RouteRole, Shortfall};

use super::disjoint::{FlowGraph, SearchConditions};
use super::ledger::{CapacityLedger, LinkOverflow};
use super::types::{Hops, Network, PlannedRoute, RoutePlan, RouteRequest, Traffic};

/// How many full links one search goes round before it gives up.
const MAX_DETOURS: usize = 16;

/// The route planner for one network. It remembers what it has planned, so the order of calls is the order of
/// admission.
pub struct Planner<'a> {
    graph: FlowGraph<'a>,
    ledger: CapacityLedger,
    /// The first way by which a stream came from an origin to a relay.
    reached: BTreeMap<(StreamId, usize, usize), Hops>,
}

/// One search for routes, from a source's origins to the relays that subscribers can dial.
struct RouteQuery<'a> {
    traffic: &'a Traffic,
    need: RouteRequirements,
    from: Vec<usize>,
    to: &'a [usize],
    reserves: bool,
}

impl<'a> Planner<'a> {
    pub fn new(network: &'a Network) -> Self {
        Self { graph: FlowGraph::new(network), ledger: CapacityLedger::default(), reached: BTreeMap::new() }
    }

    /// Takes into account what was planned earlier on the same network.
    pub fn keep(&mut self, traffic: &Traffic, ask: &RouteRequest, outcome: &RoutePlan) {
        for route in outcome.routes.iter().filter(|route| route.duty != RouteRole::Spare) {
            let hops = self.graph.indices(&route.relays);
            self.note_reached(traffic.stream, &hops);
            if outcome.is_reserved && route.duty == RouteRole::Active {
                self.ledger.charge(&self.graph, traffic, ask.need.rate, &hops);
            }
        }
    }

    /// Plans routes from each of the stream's sources. With `reserves`, they must fit the links' capacity, and then
    /// take their share of it.
    pub fn plan(&mut self, traffic: &Traffic, ask: &RouteRequest, reserves: bool) -> RoutePlan {
        let (to, mut outcome) = (self.graph.indices(&ask.at), RoutePlan::default());
        let mut charged: Vec<Hops> = Vec::new();
        for (number, source) in (0..).zip(&traffic.sources) {
            let is_optional = source.publishers == 0;
            let need = if is_optional { RouteRequirements::default() } else { ask.need };
            let from = self.graph.indices(&source.origins);
            let query = RouteQuery { traffic, need, from, to: &to, reserves: reserves && !is_optional };
            let serves =
                |route: &PlannedRoute| route.duty != RouteRole::Spare && source.origins.contains(&route.relays[0]);
            let found = match outcome.routes.iter().find(|route| serves(route)).filter(|_| need.paths.unwrap_or(1) <= 1)
            {
                Some(route) => vec![self.graph.indices(&route.relays)],
                None => {
                    let (found, shortfall) = self.admit(&query, &charged);
                    outcome.shortfall = outcome.shortfall.or(shortfall.filter(|_| !is_optional));
                    charged.extend(found.iter().filter(|_| query.reserves).cloned());
                    found
                }
            };
            let unused = query.from.iter().filter(|origin| found.iter().all(|hops| hops[0] != **origin));
            let alone =
                |origin: &usize| RouteQuery { need: RouteRequirements::default(), from: vec![*origin], ..query };
            let spares: Vec<Hops> =
                unused.flat_map(|origin| self.search(&alone(origin), &SearchConditions::default())).collect();
            let duty = if is_optional { RouteRole::Optional } else { RouteRole::Active };
            for (hops, duty) in
                found.iter().map(|hops| (hops, duty)).chain(spares.iter().map(|hops| (hops, RouteRole::Spare)))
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

    /// Finds routes, and what they lack. A failure is no reason to refuse: what the whole network could give is
    /// admitted, on whatever is left of it.
    fn admit(&mut self, query: &RouteQuery<'_>, charged: &[Hops]) -> (Vec<Hops>, Option<Shortfall>) {
        let (found, shortfall) = self.fit(query, charged, false);
        if shortfall.is_some() && self.graph.has_failures() {
            return (found, self.fit(query, charged, true).1);
        }
        (found, shortfall)
    }

    /// The best routes that fit the links' capacity, or else the best routes and what they lack.
    fn fit(
        &mut self,
        query: &RouteQuery<'_>,
        charged: &[Hops],
        ignores_failures: bool,
    ) -> (Vec<Hops>, Option<Shortfall>) {
        let mut conditions = SearchConditions { ignores_failures, full: Vec::new() };
        let best = self.search(query, &conditions);
        if let Some(shortfall) = self.shortfall(query, &best) {
            return (best, Some(shortfall));
        }
        let Some(first) = self.overflow(query, charged, &best) else { return (best, None) };
        conditions.full.push(first.arc);
        while conditions.full.len() <= MAX_DETOURS {
            let detour = self.search(query, &conditions);
            match self.overflow(query, charged, &detour) {
                _ if self.shortfall(query, &detour).is_some() => break,
                Some(overflow) => conditions.full.push(overflow.arc),
                None => return (detour, None),
            }
        }
        let (from, to) = (self.graph.name(first.arc.0), self.graph.name(first.arc.1));
        (best, Some(Shortfall::Capacity { from, to, needed: first.needed, spare: first.spare }))
    }

    fn overflow(&self, query: &RouteQuery<'_>, charged: &[Hops], found: &[Hops]) -> Option<LinkOverflow> {
        let routes = charged.iter().chain(found).filter(|_| query.reserves);
        self.ledger.overflow(&self.graph, query.traffic, query.need.rate, routes)
    }

    /// What these routes lack, apart from capacity. `None` if they meet the need.
    fn shortfall(&self, query: &RouteQuery<'_>, found: &[Hops]) -> Option<Shortfall> {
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

    fn search(&mut self, query: &RouteQuery<'_>, conditions: &SearchConditions) -> Vec<Hops> {
        let wanted = query.need.paths.unwrap_or(1).into();
        let mut found = self.graph.disjoint_paths(&query.traffic.owner, &query.from, query.to, wanted, conditions);
        found.retain(|hops| hops.len() <= MAX_HOPS);
        for index in 0..found.len() {
            found[index] = self.grafted(query, conditions, &found, index).unwrap_or_else(|| found[index].clone());
        }
        found
    }

    /// The path with as much of it as possible replaced by a way that the stream already goes.
    fn grafted(
        &self,
        query: &RouteQuery<'_>,
        conditions: &SearchConditions,
        paths: &[Hops],
        index: usize,
    ) -> Option<Hops> {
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

    fn add_route(&self, routes: &mut Vec<PlannedRoute>, hops: &[usize], duty: RouteRole, source: u16) {
        let relays: Vec<NodeId> = hops.iter().map(|relay| self.graph.id(*relay)).collect();
        match routes.iter_mut().find(|route| route.relays == relays) {
            Some(route) => {
                route.duty = route.duty.min(duty);
                route.sources.push(source);
            }
            None => {
                routes.push(PlannedRoute { relays, duty, sources: vec![source], latency: self.graph.latency(hops) })
            }
        }
    }
}
