//! How much of each link's capacity has been reserved.

use std::collections::BTreeMap;

use sealbus_model::rate::Thinning;
use sealbus_model::{Bandwidth, Rate, StreamId, rate};

use super::disjoint::FlowGraph;
use super::types::{Hops, Traffic};

/// The account of the capacity that planned routes have taken.
#[derive(Default)]
pub(super) struct CapacityLedger {
    /// Bits per second, for each direction of each link that has a bandwidth.
    load: BTreeMap<(usize, usize), u64>,
    /// The rates at which a stream crosses the last link of a prefix. None includes another.
    rates: BTreeMap<(StreamId, Hops), Vec<Option<Rate>>>,
}

/// A link that cannot carry what is asked of it.
pub(super) struct LinkOverflow {
    /// The indices of the link's relays, in the direction of travel.
    pub(super) arc: (usize, usize),
    pub(super) needed: Bandwidth,
    pub(super) spare: Bandwidth,
}

impl CapacityLedger {
    /// The first link that could not also carry these routes.
    pub(crate) fn overflow<'a>(
        &self,
        graph: &FlowGraph<'_>,
        traffic: &Traffic,
        rate: Option<Rate>,
        routes: impl Iterator<Item = &'a Hops>,
    ) -> Option<LinkOverflow> {
        let prefixes: BTreeMap<&[usize], u64> = routes.flat_map(|hops| limited_prefixes(graph, hops)).collect();
        let mut extra = BTreeMap::<_, u64>::new();
        prefixes.into_iter().find_map(|(prefix, capacity)| {
            let arc = last_arc(prefix);
            let needed = extra.entry(arc).or_default();
            *needed = needed.saturating_add(self.with_rate(graph, traffic, rate, prefix).1);
            let spare = capacity.saturating_sub(self.load.get(&arc).copied().unwrap_or(0));
            (*needed > spare).then_some(LinkOverflow { arc, needed: Bandwidth(*needed), spare: Bandwidth(spare) })
        })
    }

    /// Reserves capacity along a route.
    pub(super) fn charge(&mut self, graph: &FlowGraph<'_>, traffic: &Traffic, rate: Option<Rate>, hops: &[usize]) {
        for (prefix, _) in limited_prefixes(graph, hops) {
            let (rates, extra) = self.with_rate(graph, traffic, rate, prefix);
            self.rates.insert((traffic.stream, prefix.to_vec()), rates);
            let load = self.load.entry(last_arc(prefix)).or_default();
            *load = load.saturating_add(extra);
        }
    }

    /// The prefix's rates with this one among them, and the bits per second that it adds.
    fn with_rate(
        &self,
        graph: &FlowGraph<'_>,
        traffic: &Traffic,
        wanted: Option<Rate>,
        prefix: &[usize],
    ) -> (Vec<Option<Rate>>, u64) {
        let mut rates = self.rates.get(&(traffic.stream, prefix.to_vec())).cloned().unwrap_or_default();
        let share_of =
            |rate: &Option<Rate>| traffic.rate.zip(*rate).map_or(1.0, |(all, some)| Thinning::new(all, some).share());
        let share = |rates: &[Option<Rate>]| rates.iter().map(share_of).sum::<f64>().min(1.0);
        let before = share(&rates);
        if !rates.iter().any(|carried| rate::includes(*carried, wanted)) {
            rates.retain(|carried| !rate::includes(wanted, *carried));
            rates.push(wanted);
        }
        let here = traffic.sources.iter().filter(|source| source.origins.contains(&graph.id(prefix[0])));
        let whole = here.map(|source| f64::from(source.publishers)).sum::<f64>() * traffic.bandwidth.0 as f64;
        let extra = ((share(&rates) - before) * whole).round() as u64;
        (rates, extra)
    }
}

/// The prefixes whose last link has a bandwidth, each with it.
fn limited_prefixes<'a>(graph: &FlowGraph<'_>, hops: &'a [usize]) -> impl Iterator<Item = (&'a [usize], u64)> {
    (1..hops.len()).filter_map(move |end| Some((&hops[..=end], graph.link(hops[end - 1], hops[end])?.bandwidth?.0)))
}

fn last_arc(prefix: &[usize]) -> (usize, usize) {
    (prefix[prefix.len() - 2], prefix[prefix.len() - 1])
}
