//! Tests of the route planner, on small networks that are written as text.

use std::collections::BTreeSet;
use std::time::Duration;

use sealbus_model::{Bandwidth, NodeId, StreamId};
use sealbus_proto::wire::routing::{Link, RouteRequirements, RouteRole, Shortfall};

use super::*;

fn id(relay: u8) -> NodeId {
    NodeId::from_bytes([relay; 16])
}

fn ids(relays: &str) -> BTreeSet<NodeId> {
    relays.bytes().map(id).collect()
}

/// Parses a network. Each link is two letters, a latency in milliseconds and perhaps `/` and a bandwidth.
/// Capital letters are another domain's relays.
fn network(links: &str) -> Network {
    let mut network = Network::default();
    for text in links.split_whitespace() {
        let (ends, figures) = text.split_at(2);
        for end in ends.chars() {
            let name = format!("{end}@{}", if end.is_uppercase() { "other" } else { "own" }).parse().unwrap();
            network.relays.insert(id(end as u8), Relay { name, listens: true, is_up: true });
        }
        let (latency, bandwidth) = figures.split_once('/').unwrap_or((figures, ""));
        let link = Link {
            latency: Duration::from_millis(latency.parse().unwrap()),
            bandwidth: bandwidth.parse().ok(),
            ..Link::between(id(ends.as_bytes()[0]), id(ends.as_bytes()[1]))
        };
        network.links.insert(link.ends, (link, true));
    }
    network
}

fn traffic(number: u8, origins: &str) -> Traffic {
    Traffic {
        stream: StreamId::from_bytes([number; 16]),
        owner: "own".parse().unwrap(),
        rate: "120".parse().ok(),
        bandwidth: Bandwidth(1200),
        sources: vec![PublisherGroup { origins: ids(origins), publishers: 1 }],
    }
}

fn ask(at: &str, paths: u8, rate: &str) -> RouteRequest {
    RouteRequest {
        at: ids(at),
        need: RouteRequirements { paths: Some(paths), rate: rate.parse().ok(), max_latency: None },
    }
}

fn routes(outcome: &RoutePlan, duty: RouteRole) -> Vec<String> {
    let letters = |route: &PlannedRoute| route.relays.iter().map(|relay| relay.as_bytes()[0] as char).collect();
    outcome.routes.iter().filter(|route| route.duty == duty).map(letters).collect()
}

fn active(network: &Network, origins: &str, ask: &RouteRequest) -> Vec<String> {
    routes(&Planner::new(network).plan(&traffic(0, origins), ask, true), RouteRole::Active)
}

#[test]
fn two_paths_are_found_where_the_shortest_would_block_the_second() {
    let network = network("am1 mn1 ny1 mx5 bn6");
    assert_eq!(active(&network, "ab", &ask("xy", 1, "")), ["amny"]);
    assert_eq!(active(&network, "ab", &ask("xy", 2, "")), ["amx", "bny"]);
}

#[test]
fn paths_that_would_share_a_relay_are_refused() {
    let outcome = Planner::new(&network("am1 bm1 mx1 my1")).plan(&traffic(0, "ab"), &ask("xy", 2, ""), true);
    assert!(matches!(outcome.shortfall, Some(Shortfall::Paths { found: 1, .. })) && !outcome.is_reserved);
}

#[test]
fn a_failure_is_avoided_if_it_can_be_and_refuses_nobody() {
    let mut network = network("am1 mx1 an5 nx5");
    let quick = RouteRequest {
        at: ids("x"),
        need: RouteRequirements { max_latency: Some(Duration::from_millis(3)), ..RouteRequirements::default() },
    };
    network.relays.get_mut(&id(b'm')).unwrap().is_up = false;
    let outcome = Planner::new(&network).plan(&traffic(0, "a"), &quick, true);
    assert_eq!((routes(&outcome, RouteRole::Active), outcome.shortfall), (vec!["anx".into()], None));
    network.links.get_mut(&[id(b'n'), id(b'x')]).unwrap().1 = false;
    assert_eq!(active(&network, "a", &quick), ["amx"]);
}

#[test]
fn capacity_is_shared_by_a_stream_counted_by_rate_and_routed_around() {
    let network = network("ax1/1500 am1/300 mx1");
    let mut planner = Planner::new(&network);
    let mut plan = |stream, rate| planner.plan(&traffic(stream, "a"), &ask("x", 1, rate), true);
    for (stream, rate, route) in [(0, "30", "ax"), (0, "", "ax"), (1, "30", "ax"), (1, "10", "ax"), (2, "30", "amx")] {
        let outcome = plan(stream, rate);
        assert_eq!((routes(&outcome, RouteRole::Active), outcome.shortfall), (vec![route.into()], None));
    }
    assert!(matches!(
        plan(3, "1").shortfall,
        Some(Shortfall::Capacity { needed: Bandwidth(10), spare: Bandwidth(0), .. })
    ));
}

#[test]
fn another_domains_relays_are_no_short_cut() {
    let network = network("aP1 Px1 ax9");
    assert_eq!(active(&network, "a", &ask("x", 1, "")), ["ax"]);
    assert_eq!(active(&network, "a", &ask("P", 1, "")), ["aP"]);
}

#[test]
fn an_unused_origin_is_a_spare() {
    let outcome = Planner::new(&network("ax1 bx2")).plan(&traffic(0, "ab"), &ask("x", 1, ""), true);
    assert_eq!([routes(&outcome, RouteRole::Active), routes(&outcome, RouteRole::Spare)], [["ax"], ["bx"]]);
}

/// Every graph on five relays, loops and all, against Menger's theorem: two paths exist unless one relay cuts them.
#[test]
fn every_small_network_gets_the_paths_that_exist_and_single_paths_form_a_tree() {
    let pairs: Vec<[char; 2]> = "abmxy"
        .chars()
        .flat_map(|one| "abmxy".chars().map(move |other| [one, other]))
        .filter(|[one, other]| one < other)
        .collect();
    for chosen in 0..1 << pairs.len() {
        let links: Vec<_> = pairs.iter().enumerate().filter(|(bit, _)| chosen >> bit & 1 == 1).collect();
        let text: Vec<String> =
            links.iter().map(|(bit, [one, other])| format!("{one}{other}{}", 1 + bit % 3)).collect();
        let network = network(&text.join(" "));
        let is_connected_without = |cut: char| {
            let mut seen: Vec<char> = "ab".chars().filter(|relay| *relay != cut).collect();
            for (_, [one, other]) in links.iter().cycle().take(5 * links.len()).filter(|(_, pair)| !pair.contains(&cut))
            {
                seen.extend(
                    [*one, *other]
                        .into_iter()
                        .filter(|_| seen.contains(one) != seen.contains(other))
                        .collect::<Vec<_>>(),
                );
            }
            seen.contains(&'x') || seen.contains(&'y')
        };
        let found = active(&network, "ab", &ask("xy", 2, ""));
        let expected = usize::from(is_connected_without('-')) + usize::from("abmxy".chars().all(is_connected_without));
        assert_eq!(found.len(), expected, "{text:?}");
        assert_eq!(found.concat().len(), found.concat().chars().collect::<BTreeSet<_>>().len(), "{text:?}");

        let mut planner = Planner::new(&network);
        let mut to = |at| routes(&planner.plan(&traffic(0, "a"), &ask(at, 1, ""), false), RouteRole::Active);
        let all: Vec<String> = ["y", "x", "m", "b"].into_iter().flat_map(&mut to).collect();
        assert!(all.iter().all(|route| route.len() == 2 || all.iter().any(|other| *other == route[..route.len() - 1])));
    }
}
