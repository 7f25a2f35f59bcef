//! How long the planner takes, on a network far larger than any test's.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use sealbus_authority::plan::{Network, Planner, PublisherGroup, Relay, RoutePlan, RouteRequest, Traffic};
use sealbus_model::{Bandwidth, NodeId, Rate, StreamId};
use sealbus_proto::wire::routing::{Link, RouteRequirements, RouteRole};

const RELAYS: u8 = 200;
const STREAMS: u8 = 100;
const ROUNDS: usize = 5;
const TIME_LIMIT: Duration = Duration::from_secs(2);
const MAX_GROWTH: f64 = 15.0;

/// Returns whether the targets were met.
pub fn measure() -> Result<bool> {
    let mut random = fastrand::Rng::with_seed(1);
    let network = network(&mut random)?;
    let traffic = |number| {
        let sources = vec![PublisherGroup { origins: two_relays(&mut random), publishers: 1 }];
        let (owner, rate) = ("bench".parse()?, Rate::new(120, 1).ok());
        Ok(Traffic {
            stream: StreamId::from_bytes([number; 16]),
            owner,
            rate,
            bandwidth: Bandwidth(1_000_000),
            sources,
        })
    };
    let streams = (0..STREAMS).map(traffic).collect::<Result<Vec<_>>>()?;
    println!(
        "planning routes on {RELAYS} relays and {} links, for {STREAMS} streams, median of {ROUNDS}:",
        network.links.len()
    );
    let mut times = Vec::new();
    for count in [1000, 10_000, 100_000] {
        let asks: Vec<(&Traffic, RouteRequest)> =
            (0..count).map(|_| (&streams[random.usize(..streams.len())], ask(&mut random))).collect();
        let (mut rounds, mut outcomes) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            let began = Instant::now();
            let mut planner = Planner::new(&network);
            outcomes = asks.iter().map(|(traffic, ask)| planner.plan(traffic, ask, true)).collect();
            rounds.push(began.elapsed());
        }
        asks.iter().zip(&outcomes).try_for_each(|((traffic, ask), outcome)| check(&network, traffic, ask, outcome))?;
        rounds.sort();
        let refused = outcomes.iter().filter(|outcome| outcome.shortfall.is_some()).count();
        println!(
            "  {count:>7} subscriptions {:>8.3} s; all disjoint, {refused} refused",
            rounds[ROUNDS / 2].as_secs_f64()
        );
        times.push(rounds[ROUNDS / 2]);
    }
    let growth = [0, 1].map(|step| times[step + 1].div_duration_f64(times[step]));
    println!(
        "  ten times the subscriptions: {:.1} and {:.1} times the time (targets: 10,000 in under \
         {TIME_LIMIT:?}; at most {MAX_GROWTH})",
        growth[0], growth[1]
    );
    Ok(times[1] < TIME_LIMIT && growth.iter().all(|growth| *growth <= MAX_GROWTH))
}

fn id(relay: u8) -> NodeId {
    NodeId::from_bytes([relay; 16])
}

/// Makes a ring of relays, with two more links from each to others at random.
fn network(random: &mut fastrand::Rng) -> Result<Network> {
    let mut network = Network::default();
    for relay in 0..RELAYS {
        network
            .relays
            .insert(id(relay), Relay { name: format!("r{relay}@bench").parse()?, listens: true, is_up: true });
        for other in
            [(relay + 1) % RELAYS, random.u8(..RELAYS), random.u8(..RELAYS)].into_iter().filter(|other| *other != relay)
        {
            let (latency, bandwidth) = (Duration::from_millis(random.u64(1..20)), Some(Bandwidth(1_000_000_000)));
            let link = Link { latency, bandwidth, ..Link::between(id(relay), id(other)) };
            network.links.insert(link.ends, (link, true));
        }
    }
    Ok(network)
}

fn two_relays(random: &mut fastrand::Rng) -> BTreeSet<NodeId> {
    let first = random.u8(..RELAYS);
    [first, ((u16::from(first) + random.u16(1..RELAYS.into())) % u16::from(RELAYS)) as u8].map(id).into()
}

/// Makes a random request for two paths. Each has relays of its own, so no search can be shared.
fn ask(random: &mut fastrand::Rng) -> RouteRequest {
    let rate = Rate::new([120, 60, 30, 10][random.usize(..4)], 1).ok();
    RouteRequest {
        at: two_relays(random),
        need: RouteRequirements { rate, paths: Some(2), max_latency: Some(Duration::from_millis(100)) },
    }
}

fn check(network: &Network, traffic: &Traffic, ask: &RouteRequest, outcome: &RoutePlan) -> Result<()> {
    let routes: Vec<&[NodeId]> =
        outcome.routes.iter().filter(|route| route.duty == RouteRole::Active).map(|route| &route.relays[..]).collect();
    ensure!(routes.len() == 2, "a ring always has two paths");
    ensure!(routes.concat().iter().collect::<BTreeSet<_>>().len() == routes.concat().len(), "two paths share a relay");
    for relays in routes {
        ensure!(
            traffic.sources[0].origins.contains(&relays[0]) && ask.at.contains(&relays[relays.len() - 1]),
            "a path has wrong ends"
        );
        ensure!(
            relays.windows(2).all(|pair| network.links.contains_key(&Link::between(pair[0], pair[1]).ends)),
            "a path leaves the links"
        );
    }
    Ok(())
}
