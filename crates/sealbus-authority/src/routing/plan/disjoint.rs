//! Paths that share no relay, with the least latency in sum.
//!
//! This is minimum-cost flow by successive shortest paths (Bhandari's form of Suurballe's method). Each relay is an arc
//! from its entrance to its exit, which one path can use. A later path may run backwards along an earlier one, and so
//! reroute it; taking the shortest path and removing it would miss pairs that exist.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use petgraph::Directed;
use petgraph::algo::bellman_ford::Paths;
use petgraph::algo::spfa;
use petgraph::csr::{Csr, EdgeReference};
use petgraph::visit::{EdgeFiltered, EdgeRef, IntoEdgeReferences};
use sealbus_model::{Domain, NodeId, NodeName};
use sealbus_proto::wire::routing::Link;

use super::types::{Hops, Network, Relay};

/// The cost of going through a relay or link that is down. It is in microseconds, and more than any route's latency.
const FAILURE_COST: i64 = 1 << 40;

/// The restrictions on one search.
#[derive(Default)]
pub(super) struct SearchConditions {
    /// Whether relays and links that are down count as up.
    pub(super) ignores_failures: bool,
    /// Links that may not be used in this direction.
    pub(super) full: Vec<(usize, usize)>,
}

/// A directed edge of the flow graph.
#[derive(Clone)]
struct FlowArc {
    micros: i64,
    /// The arc's index, which it shares with its reverse.
    number: usize,
    is_reverse: bool,
    is_down: bool,
}

/// The shortest paths from a set of origins to every node of the graph.
type ShortestPaths = Paths<usize, i64>;

/// The network as a flow graph. Relay `r` has its entrance at node `2r` and its exit at `2r + 1`; the last node leads
/// to every entrance.
pub(super) struct FlowGraph<'a> {
    pub(super) relays: Vec<(NodeId, &'a Relay)>,
    /// A small number for each relay's domain.
    domains: Vec<usize>,
    pub(super) links: BTreeMap<(usize, usize), &'a (Link, bool)>,
    arcs: Csr<(), FlowArc, Directed, usize>,
    /// A cache of the first search from each set of origins, which is the same for every subscriber in one domain.
    trees: BTreeMap<(Vec<usize>, [usize; 3], bool), Rc<ShortestPaths>>,
}

impl<'a> FlowGraph<'a> {
    pub(crate) fn new(network: &'a Network) -> Self {
        let relays: Vec<(NodeId, &Relay)> = network.relays.iter().map(|(id, relay)| (*id, relay)).collect();
        let (domains, links, arcs, trees) = Default::default();
        let mut graph = Self { relays, domains, links, arcs, trees };
        graph.domains = graph.relays.iter().map(|(_, relay)| graph.domain_number(relay.name.domain())).collect();
        let start = 2 * graph.relays.len();
        let mut forward = BTreeMap::new();
        for (relay, (_, Relay { is_up, .. })) in graph.relays.iter().enumerate() {
            forward.extend([((start, 2 * relay), (0, false)), ((2 * relay, 2 * relay + 1), (1, !is_up))]);
        }
        for entry @ (link, is_up) in network.links.values() {
            let [one, other] = graph.indices(&link.ends)[..] else { continue };
            for (from, to) in [(one, other), (other, one)].into_iter().filter(|_| one != other) {
                forward.insert((2 * from + 1, 2 * to), (link.latency.as_micros() as i64, !is_up));
                graph.links.insert((from, to), entry);
            }
        }
        let both_ways = |(number, ((tail, head), (micros, is_down)))| {
            let arc = |is_reverse| FlowArc { micros, number, is_reverse, is_down };
            [(tail, head, arc(false)), (head, tail, arc(true))]
        };
        let mut arcs: Vec<_> = forward.into_iter().enumerate().flat_map(both_ways).collect();
        arcs.sort_by_key(|(tail, head, _)| (*tail, *head));
        graph.arcs = Csr::from_sorted_edges(&arcs).expect("they are sorted, and none is repeated");
        graph
    }

    /// The indices of these relays. Those that the network lacks are left out.
    pub(super) fn indices<'b>(&self, ids: impl IntoIterator<Item = &'b NodeId>) -> Vec<usize> {
        ids.into_iter().filter_map(|id| self.relays.binary_search_by_key(id, |(id, _)| *id).ok()).collect()
    }

    pub(crate) fn id(&self, relay: usize) -> NodeId {
        self.relays[relay].0
    }

    pub(crate) fn name(&self, relay: usize) -> NodeName {
        self.relays[relay].1.name.clone()
    }

    pub(crate) fn link(&self, from: usize, to: usize) -> Option<&Link> {
        self.links.get(&(from, to)).map(|(link, _)| link)
    }

    pub(crate) fn latency(&self, hops: &[usize]) -> Duration {
        hops.windows(2).filter_map(|pair| self.link(pair[0], pair[1])).map(|link| link.latency).sum()
    }

    /// How many of a route's relays and links are down.
    pub(super) fn failures(&self, hops: &[usize]) -> usize {
        let links = hops.windows(2).filter(|pair| self.links.get(&(pair[0], pair[1])).is_none_or(|(_, is_up)| !is_up));
        links.count() + hops.iter().filter(|relay| !self.relays[**relay].1.is_up).count()
    }

    pub(super) fn has_failures(&self) -> bool {
        self.arcs.edge_references().any(|edge| edge.weight().is_down)
    }

    /// Whether a route keeps to the domains of its two ends and of the stream's owner. No domain's relays carry a
    /// stream between two others, unless the stream is its own.
    pub(super) fn stays_within(&self, owner: &Domain, hops: &[usize]) -> bool {
        let allowed = self.allowed_domains(owner, hops[0], hops[hops.len() - 1]);
        hops.iter().all(|relay| allowed.contains(&self.domains[*relay]))
    }

    /// As many disjoint paths as there are, up to `wanted`, the quickest first. `from` are all in one domain, and so
    /// are `to`.
    pub(super) fn disjoint_paths(
        &mut self,
        owner: &Domain,
        from: &[usize],
        to: &[usize],
        wanted: usize,
        conditions: &SearchConditions,
    ) -> Vec<Hops> {
        let (Some(origin), Some(destination)) = (from.first(), to.first()) else { return Vec::new() };
        let allowed = self.allowed_domains(owner, *origin, *destination);
        let (mut used, mut ends) = (vec![false; self.arcs.edge_count() / 2], BTreeSet::new());
        while ends.len() < wanted.min(from.len()).min(to.len()) {
            let key = (from.to_vec(), allowed, conditions.ignores_failures);
            let is_shared = ends.is_empty() && conditions.full.is_empty();
            let known = self.trees.get(&key).filter(|_| is_shared).cloned();
            let Some(tree) = known.or_else(|| self.shortest(from, allowed, &used, conditions).map(Rc::new)) else {
                break;
            };
            if is_shared {
                self.trees.insert(key, tree.clone());
            }
            let exits =
                to.iter().filter(|relay| !ends.contains(*relay)).map(|relay| (tree.distances[2 * relay + 1], *relay));
            let Some((_, end)) = exits.filter(|(distance, _)| *distance < i64::MAX).min() else { break };
            let mut node = 2 * end + 1;
            while let Some(before) = tree.predecessors[node] {
                let edge = self.arcs.edges(node).find(|edge| edge.target() == before);
                used[edge.expect("the search came this way").weight().number] ^= true;
                node = before;
            }
            ends.insert(end);
        }
        let mut paths: Vec<Hops> = ends.into_iter().map(|end| self.trace_back(end, &used)).collect();
        paths.sort_by_key(|hops| self.latency(hops));
        paths
    }

    fn shortest(
        &self,
        from: &[usize],
        allowed: [usize; 3],
        used: &[bool],
        conditions: &SearchConditions,
    ) -> Option<ShortestPaths> {
        let start = 2 * self.relays.len();
        let is_open = |edge: EdgeReference<'_, FlowArc, Directed, usize>| {
            let (FlowArc { number, is_reverse, .. }, relay) = (edge.weight(), edge.target() / 2);
            if *is_reverse {
                return used[*number] && edge.target() != start;
            }
            !used[*number]
                && allowed.contains(&self.domains[relay])
                && (edge.source() != start || from.contains(&relay))
                && !conditions.full.contains(&(edge.source() / 2, relay))
        };
        let cost = |edge: EdgeReference<'_, FlowArc, Directed, usize>| {
            let FlowArc { micros, is_reverse, is_down, .. } = *edge.weight();
            let cost = micros + if is_down && !conditions.ignores_failures { FAILURE_COST } else { 0 };
            if is_reverse { -cost } else { cost }
        };
        spfa(&EdgeFiltered::from_fn(&self.arcs, is_open), start, cost).ok()
    }

    fn trace_back(&self, end: usize, used: &[bool]) -> Hops {
        let before = |relay: &usize| {
            let mut reverses = self.arcs.edges(2 * relay).filter(|edge| edge.weight().is_reverse);
            let tail = reverses.find(|edge| used[edge.weight().number])?.target() / 2;
            (tail < self.relays.len()).then_some(tail)
        };
        let mut hops: Hops = std::iter::successors(Some(end), before).take(self.relays.len()).collect();
        hops.reverse();
        hops
    }

    fn allowed_domains(&self, owner: &Domain, origin: usize, destination: usize) -> [usize; 3] {
        [self.domain_number(owner), self.domains[origin], self.domains[destination]]
    }

    fn domain_number(&self, domain: &Domain) -> usize {
        self.relays.iter().position(|(_, relay)| relay.name.domain() == domain).unwrap_or(usize::MAX)
    }
}
