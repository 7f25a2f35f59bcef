//! `link` and `attach`, and the network as `status` shows it.

use std::collections::BTreeMap;
use std::time::Duration;

use sealbus_authority::plan::Network;
use sealbus_authority::{Presence, State};
use sealbus_model::{Domain, NameError, NodeId, NodeName, describe_duration};
use sealbus_node::Home;
use sealbus_proto::wire::management::{LinkReport, PathReport};
use sealbus_proto::wire::routing::{Need, Route};
use sealbus_server::authority::Authority;
use serde_json::{Value, json};

use super::policy::await_effect;
use crate::args::{Attach, Ends, LinkCommand};
use crate::failure::Failure;
use crate::report::{self, or_dash, table};

pub(super) async fn link(home: &Home, command: LinkCommand) -> Result<(), Failure> {
    let authority = Authority::open(home).await?;
    let state = authority.state().await?;
    let parse = |Ends { one, other }: &Ends| {
        Ok::<_, NameError>([NodeName::parse_in(one, state.domain())?, NodeName::parse_in(other, state.domain())?])
    };
    match command {
        LinkCommand::Add { ends, latency, bandwidth } => {
            let [one, other] = parse(&ends)?;
            let committed = authority.change(|draft| draft.add_link([&one, &other], latency, bandwidth)).await??;
            let link = committed.outcome;
            let bandwidth = link.bandwidth.map_or("no limit on bandwidth".into(), |bandwidth| bandwidth.to_string());
            say!("linked {} and {}: {}, {bandwidth}", ends.one, ends.other, describe_duration(link.latency));
            if !committed.after.network().links.contains_key(&link.ends) {
                say!("note: it carries nothing until both relays have joined and can run");
            } else if [&one, &other].iter().all(|end| state.node_named(end).is_some_and(|relay| !relay.listens())) {
                say!("note: neither relay has a port yet, and the link is down until one runs with --listen");
            }
            await_effect(&authority, &committed).await
        }
        LinkCommand::Remove(ends) => {
            let [one, other] = parse(&ends)?;
            let committed = authority.change(|draft| draft.remove_link([&one, &other])).await??;
            say!("removed the link between {} and {}", ends.one, ends.other);
            let network = committed.after.network();
            if network
                .links
                .keys()
                .any(|ends| ends.iter().all(|end| [&one, &other].contains(&&network.relays[end].name)))
            {
                say!(
                    "note: it stays in use, since the other domain has declared it too, or no other \
                     joins the two domains"
                );
            }
            await_effect(&authority, &committed).await
        }
        LinkCommand::List(json) => {
            let (links, text) = describe_links(&state, &authority.presence().await?);
            if text.is_empty() && !json.json {
                say!("there are no links; `sealbus link add RELAY RELAY` declares one");
            }
            report::print(json.json, &links, &text)
        }
    }
}

pub(super) async fn attach(home: &Home, attach: Attach) -> Result<(), Failure> {
    let authority = Authority::open(home).await?;
    let state = authority.state().await?;
    let (name, at) = (super::partners::local_name(&state, &attach.name)?, relay_names(&attach.at, state.domain())?);
    let committed = authority.change(|draft| draft.attach(&name, &at)).await??;
    let relays = if at.is_empty() { "any relay".into() } else { or_dash(&attach.at) };
    match committed.after.partner_named(&name) {
        Some(partner) => say!("links from {} may now end at {relays}", partner.domain),
        None => say!("{} now attaches at {relays}", attach.name),
    }
    let is_portless = |name: &&NodeName| state.node_named(name).is_some_and(|relay| !relay.listens());
    for relay in at.iter().filter(is_portless).filter(|_| state.partner_named(&name).is_none()) {
        say!("warning: {} has no port, and serves no member until it runs with --listen", relay.local());
    }
    await_effect(&authority, &committed).await
}

pub(super) fn relay_names(texts: &[String], home: &Domain) -> Result<Vec<NodeName>, NameError> {
    texts.iter().flat_map(|text| text.split(',')).map(|text| NodeName::parse_in(text, home)).collect()
}

pub(super) fn describe_links(state: &State, presence: &[Presence]) -> (Value, String) {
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
    let describe = |(link, standing): (&sealbus_proto::wire::routing::Link, &str)| {
        let mut ends =
            link.ends.map(|id| (state.relay_name(id).map_or("?".into(), |name| name.seen_from(state.domain())), id));
        ends.sort();
        let [(one, from), (other, to)] = ends;
        let directions = [reports.get(&(from, to)), reports.get(&(to, from))];
        let round_trip = directions.iter().flatten().find_map(|report| report.round_trip);
        let json = json!({
            "relays": [one, other], "state": standing, "latency_ms": milliseconds(link.latency),
            "bandwidth_bits": link.bandwidth.map(|bandwidth| bandwidth.0),
            "round_trip_ms": round_trip.map(milliseconds),
            "bytes_sent": directions.map(|report| report.map(|report| report.bytes_sent)),
        });
        let measured = or_dash(round_trip.map(describe_measured));
        (
            [
                format!("{one} - {other}"),
                standing.into(),
                describe_duration(link.latency),
                or_dash(link.bandwidth),
                measured,
            ],
            json,
        )
    };
    let mut all: Vec<_> = present.chain(waiting.map(|link| (link, "unusable"))).map(describe).collect();
    all.sort_by(|one, other| one.0.cmp(&other.0));
    let (rows, json): (Vec<_>, Vec<_>) = all.into_iter().unzip();
    (json.into(), table(["LINK", "STATE", "LATENCY", "BANDWIDTH", "ROUND TRIP"], rows))
}

/// What has been planned. Streams on a single relay, which have no routes to speak of, are only in the JSON.
pub(super) fn describe_routes(state: &State) -> (Value, String) {
    let (network, mut json, mut rows) = (state.network(), Vec::new(), Vec::new());
    let path_to = |id| {
        Some(sealbus_proto::wire::snapshot::Path::Relay {
            id,
            name: state.relay_name(id)?.clone(),
            address: None,
            process: None,
        })
    };
    for stream in state.streams() {
        let mut shared = BTreeMap::<_, Vec<String>>::new();
        for member in stream.readers().filter_map(|id| state.member(id)) {
            for plan in state.plans(stream.id, member.id, &path_to).iter().filter(|plan| plan.is_current) {
                for route in &plan.routes {
                    let key = (
                        plan.need,
                        route.duty,
                        relays_of(route, state.domain()),
                        route.latency,
                        is_up(route, &network),
                    );
                    shared.entry(key).or_default().push(member.name.seen_from(state.domain()));
                }
            }
        }
        let is_plain = shared.keys().all(|(_, _, relays, ..)| relays.len() == 1) && shared.len() <= 1;
        for ((need, duty, relays, latency, is_up), mut members) in shared {
            members.sort();
            let (name, standing) = (stream.name.local(), if is_up { "up" } else { "down" });
            json.push(json!({
                "stream": name, "subscribers": members, "need": need_json(need), "relays": relays,
                "duty": duty.to_string(),
                "latency_ms": milliseconds(latency), "state": standing,
            }));
            let who = if members.len() > 4 {
                format!("{} and {} more", members[..3].join(", "), members.len() - 3)
            } else {
                or_dash(members)
            };
            let row = [
                name.into(),
                who,
                describe_need(need),
                relays.join(" > "),
                duty.to_string(),
                describe_duration(latency),
                standing.into(),
            ];
            rows.extend((!is_plain).then_some(row));
        }
    }
    (json.into(), table(["STREAM", "ROUTE TO", "ASKED FOR", "RELAYS", "DUTY", "LATENCY", "STATE"], rows))
}

/// What running subscribers have measured.
pub(super) fn describe_paths(state: &State, presence: &[Presence]) -> (Value, String) {
    let (mut json, mut rows) = (Vec::new(), Vec::new());
    for (node, subscription) in presence
        .iter()
        .filter(|one| one.is_connected)
        .flat_map(|one| one.report.subscribing.iter().map(|each| (one.node, each)))
    {
        let (Some(node), stream) = (state.node(node), super::listing::stream_name(state, subscription.stream)) else {
            continue;
        };
        for path in &subscription.paths {
            let relays: Vec<String> = path.relays.iter().map(|name| name.seen_from(state.domain())).collect();
            let share =
                (path.batches_due > 0).then(|| path.batches.min(path.batches_due) as f64 / path.batches_due as f64);
            json.push(json!({
                "name": node.name.local(), "stream": stream, "relays": relays, "duty": path.duty.to_string(),
                "health": health(path),
                "completeness": share, "latency_ms": path.latency.map(milliseconds),
            }));
            let complete = or_dash(share.map(|share| format!("{:.1}%", (share * 1000.0).floor() / 10.0)));
            rows.push([
                node.name.local().into(),
                stream.clone(),
                relays.join(" > "),
                health(path).into(),
                complete,
                or_dash(path.latency.map(describe_measured)),
            ]);
        }
    }
    (json.into(), table(["SUBSCRIBER", "STREAM", "PATH", "HEALTH", "COMPLETE", "LATENCY"], rows))
}

pub(super) fn relays_of(route: &Route, home: &Domain) -> Vec<String> {
    route.relays().map(|(_, name)| name.seen_from(home)).collect()
}

pub(super) fn describe_need(Need { rate, paths, max_latency }: Need) -> String {
    let parts = [
        rate.map(|rate| format!("{rate} Hz")),
        paths.map(|paths| report::counted(paths.into(), "path")),
        max_latency.map(|latency| format!("within {}", describe_duration(latency))),
    ];
    or_dash(parts.into_iter().flatten())
}

pub(super) fn need_json(need: Need) -> Value {
    json!({ "rate": need.rate, "paths": need.paths, "max_latency_ms": need.max_latency.map(milliseconds) })
}

pub(super) fn milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}

fn describe_measured(duration: Duration) -> String {
    format!("{:.1}ms", milliseconds(duration))
}

fn health(path: &PathReport) -> &'static str {
    match path.is_up {
        None => "standing by",
        Some(false) => "down",
        Some(true) if path.has_lied => "faulty",
        Some(true) => "up",
    }
}

fn is_up(route: &Route, network: &Network) -> bool {
    let ids: Vec<NodeId> = route.relays().map(|(id, _)| id).collect();
    let is_link_up = |pair: &[NodeId]| {
        network.links.get(&[pair[0].min(pair[1]), pair[0].max(pair[1])]).is_some_and(|(_, is_up)| *is_up)
    };
    ids.iter().all(|id| network.relays.get(id).is_some_and(|relay| relay.is_up)) && ids.windows(2).all(is_link_up)
}
