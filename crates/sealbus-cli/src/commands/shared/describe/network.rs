//! Links, routes, and the paths that subscribers have measured.

use std::time::Duration;

use sealbus_authority::{Presence, State};
use sealbus_model::describe_duration;
use sealbus_proto::wire::management::PathReport;
use sealbus_proto::wire::routing::RouteRequirements;
use sealbus_server::status::{self, LinkStatus, RouteStatus, milliseconds, stream_name};
use serde_json::{Value, json};

use crate::report::{self, or_dash, table};

pub(crate) fn describe_links(state: &State, presence: &[Presence]) -> (Value, String) {
    let links = status::links(state, presence);
    let row = |link: &LinkStatus| {
        let measured = or_dash(link.round_trip.map(describe_measured));
        [link.name(), link.state.into(), describe_duration(link.latency), or_dash(link.bandwidth), measured]
    };
    let text = table(["LINK", "STATE", "LATENCY", "BANDWIDTH", "ROUND TRIP"], links.iter().map(row));
    (links.iter().map(LinkStatus::to_json).collect(), text)
}

/// The planned routes. Those of streams on a single relay are only in the JSON.
pub(crate) fn describe_routes(state: &State) -> (Value, String) {
    let routes = status::routes(state);
    let row = |route: &RouteStatus| {
        let who = match route.subscribers.len() {
            count @ 5.. => format!("{} and {} more", route.subscribers[..3].join(", "), count - 3),
            _ => or_dash(&route.subscribers),
        };
        [
            route.stream.clone(),
            who,
            describe_need(route.need),
            route.relays.join(" > "),
            route.duty.clone(),
            describe_duration(route.latency),
            route.state.into(),
        ]
    };
    let rows = routes.iter().filter(|route| !route.is_trivial).map(row);
    let text = table(["STREAM", "ROUTE TO", "ASKED FOR", "RELAYS", "DUTY", "LATENCY", "STATE"], rows);
    (routes.iter().map(RouteStatus::to_json).collect(), text)
}

/// The paths that running subscribers have measured.
pub(crate) fn describe_paths(state: &State, presence: &[Presence]) -> (Value, String) {
    let (mut json, mut rows) = (Vec::new(), Vec::new());
    for (node, subscription) in presence
        .iter()
        .filter(|one| one.is_connected)
        .flat_map(|one| one.report.subscribing.iter().map(|each| (one.node, each)))
    {
        let (Some(node), stream) = (state.node(node), stream_name(state, subscription.stream)) else {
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

pub(crate) fn describe_need(RouteRequirements { rate, paths, max_latency }: RouteRequirements) -> String {
    let parts = [
        rate.map(|rate| format!("{rate} Hz")),
        paths.map(|paths| report::counted(paths.into(), "path")),
        max_latency.map(|latency| format!("within {}", describe_duration(latency))),
    ];
    or_dash(parts.into_iter().flatten())
}

fn describe_measured(duration: Duration) -> String {
    format!("{:.1}ms", milliseconds(duration))
}

fn health(path: &PathReport) -> &'static str {
    match path.is_up {
        None => "standing by",
        Some(false) => "down",
        Some(true) if path.is_faulty => "faulty",
        Some(true) => "up",
    }
}
