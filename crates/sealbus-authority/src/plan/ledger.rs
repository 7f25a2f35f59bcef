//! How much of each link's capacity has been reserved.

use std::collections::BTreeMap;

use sealbus_model::rate::{self, Thinning};
use sealbus_model::{Bandwidth, Rate, StreamId};

use super::disjoint::Graph;
use super::{Hops, Traffic};

#[derive(Default)]
pub(super) struct Ledger {
    /// Bits per second, for each direction of each link that has a bandwidth.
    load: BTreeMap<(usize, usize), u64>,
    /// The rates at which a stream crosses the last link of a prefix. None includes another.
    rates: BTreeMap<(StreamId, Hops), Vec<Option<Rate>>>,
}

pub(super) struct Overflow {
    pub(super) arc: (usize, usize),
    pub(super) needed: Bandwidth,
    pub(super) spare: Bandwidth,
}

impl Ledger {
    /// The first link that could not also carry these routes.
    pub(super) fn overflow<'a>(
        &self,
        graph: &Graph<'_>,
        traffic: &Traffic,
        rate: Option<Rate>,
        routes: impl Iterator<Item = &'a Hops>,
    ) -> Option<Overflow> {
        let prefixes: BTreeMap<&[usize], u64> = routes.flat_map(|hops| limited_prefixes(graph, hops)).collect();
        let mut extra = BTreeMap::<_, u64>::new();
        prefixes.into_iter().find_map(|(prefix, capacity)| {
            let arc = last_arc(prefix);
            let needed = extra.entry(arc).or_default();
            *needed = needed.saturating_add(self.with_rate(graph, traffic, rate, prefix).1);
            let spare = capacity.saturating_sub(self.load.get(&arc).copied().unwrap_or(0));
            (*needed > spare).then_some(Overflow { arc, needed: Bandwidth(*needed), spare: Bandwidth(spare) })
        })
    }

    pub(super) fn charge(&mut self, graph: &Graph<'_>, traffic: &Traffic, rate: Option<Rate>, hops: &[usize]) {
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
        graph: &Graph<'_>,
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
fn limited_prefixes<'a>(graph: &Graph<'_>, hops: &'a [usize]) -> impl Iterator<Item = (&'a [usize], u64)> {
    (1..hops.len()).filter_map(move |end| Some((&hops[..=end], graph.link(hops[end - 1], hops[end])?.bandwidth?.0)))
}

fn last_arc(prefix: &[usize]) -> (usize, usize) {
    (prefix[prefix.len() - 2], prefix[prefix.len() - 1])
}
