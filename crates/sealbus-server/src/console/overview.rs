//! The JSON of everything that the console shows. The authority has no event content to put in it.

use std::collections::BTreeMap;

use sealbus_authority::{Presence, State, Stream};
use sealbus_crypto::Stack;
use sealbus_model::{Scope, StreamId, Time, View, ViewId};
use sealbus_net::system_time;
use sealbus_node::Totals;
use serde_json::{Value, json};

use super::expiring::{self, unix_millis};
use crate::authority::TrafficLog;
use crate::status::{self, LinkStatus, RouteStatus};

/// The most rows in one table.
const MAX_ROWS: usize = 200;
/// The most names in one cell.
const MAX_NAMES: usize = 20;

pub(super) fn describe(state: &State, presence: &[Presence], traffic: &TrafficLog) -> Value {
    let now = system_time();
    let mut streams: Vec<&Stream> = state.streams().collect();
    streams.sort_by_key(|stream| &stream.name);
    let own = streams.into_iter().map(|stream| {
        json!({
            "name": stream.name.local(), "mode": stream.settings.mode(), "points": points(&traffic.history(stream.id)),
            "readers": readers(state, stream),
        })
    });
    let imported = traffic.totals().into_keys().filter_map(|id| state.imported(id)).map(|stream| {
        json!({ "name": stream.name, "mode": "from another domain", "points": points(&traffic.history(stream.id)), "readers": [] })
    });
    let (processes, more_processes) = processes(state, presence);
    let partners: Value = status::partners(state).iter().map(|partner| partner.to_json(state)).collect();
    let links: Value = status::links(state, presence).iter().map(LinkStatus::to_json).collect();
    let routes: Value = status::routes(state).iter().map(RouteStatus::to_json).collect();
    json!({
        "domain": state.domain(), "now": unix_millis(now), "peers": partners, "servers": servers(state, now),
        "links": links, "routes": routes,
        "streams": own.chain(imported).collect::<Vec<_>>(), "processes": processes, "more_processes": more_processes,
        "expiring": expiring::describe(state, presence, now), "alarms": status::alarms_json(state),
    })
}

fn servers(state: &State, now: Time) -> Vec<Value> {
    let relays = state.network().relays.into_values().map(|relay| (relay.name, "relay", relay.is_up));
    let is_attested = |id| state.attested(id).is_some_and(|(_, until)| now < until);
    let brokers = state.brokers().map(|node| (node.name.clone(), "broker", is_attested(node.id)));
    let foreign = state.foreign_brokers().map(|broker| (broker.name.clone(), "broker", now < broker.until));
    let mut all: Vec<_> = relays.chain(brokers).chain(foreign).collect();
    all.sort();
    let describe = |(name, kind, is_up): &(sealbus_model::NodeName, &str, bool)| json!({ "name": name.seen_from(state.domain()), "label": name.local(), "domain": name.domain(), "kind": kind, "up": is_up });
    all.iter().map(describe).collect()
}

/// The points of a stream's chart, one for each round of counting traffic.
fn points(history: &[(Time, Totals)]) -> Vec<Value> {
    let point = |[(earlier, before), (time, after)]: &[(Time, Totals); 2]| {
        let rate = |before: u64, after: u64| (after - before) as f64 / time.distance(*earlier).as_secs_f64();
        json!({
            "time": unix_millis(*time), "published": rate(before.published, after.published),
            "delivered": rate(before.delivered, after.delivered), "losses": after.losses - before.losses,
            "latency": after.latency.map(status::milliseconds),
        })
    };
    history.array_windows().map(point).collect()
}

/// A stream's readers, in one row for each set of grants, with the full view first.
fn readers(state: &State, stream: &Stream) -> Vec<Value> {
    let mut groups = BTreeMap::<(ViewId, String), (&View, Vec<String>)>::new();
    for (member, id, view) in stream.readings().filter_map(|(node, id, view)| Some((state.member(node)?, id, view))) {
        groups
            .entry((id, view.to_string()))
            .or_insert((view, Vec::new()))
            .1
            .push(member.name.seen_from(state.domain()));
    }
    let scope = |scope: &Scope| {
        let pseudonyms = scope.pseudonyms.as_ref().map(|pseudonyms| &pseudonyms.fields);
        json!({ "fields": scope.fields, "where": scope.filter, "rate": scope.rate, "pseudonyms": pseudonyms })
    };
    let row = |((id, _), (view, mut names)): ((ViewId, String), (&View, Vec<String>))| {
        names.sort();
        names.dedup();
        let more = names.split_off(names.len().min(MAX_NAMES)).len();
        json!({ "view": id.0, "names": names, "more": more, "scopes": view.scopes().iter().map(scope).collect::<Vec<_>>() })
    };
    groups.into_iter().take(MAX_ROWS).map(row).collect()
}

/// What each process has itself reported, with those that are behind first. Also returns how many rows are left out.
fn processes(state: &State, presence: &[Presence]) -> (Vec<Value>, usize) {
    let mut rows = Vec::new();
    for (node, one) in presence.iter().filter_map(|one| Some((state.node(one.node)?, one))) {
        let runs = one.report.publishing.iter().filter(|run| !run.stage.is_finished());
        let full_key = |keys: &[(ViewId, u32)]| keys.iter().min().copied();
        let sealing = runs.map(|run| (run.stream, "publishes", full_key(&run.key_versions), Some(&run.stack)));
        let opening =
            one.report.subscribing.iter().map(|each| (each.stream, "subscribes", each.key, each.stack.as_ref()));
        for (stream, action, key, stack) in sealing.chain(opening) {
            let key_state = if one.is_connected { key_state(state, stream, key, stack) } else { "cut off" };
            let (stream, stack) = (status::stream_name(state, stream), stack.map(ToString::to_string));
            rows.push((
                !["cut off", "old key"].contains(&key_state),
                stream,
                node.name.local(),
                action,
                key,
                stack,
                key_state,
            ));
        }
    }
    rows.sort();
    let more = rows.split_off(rows.len().min(MAX_ROWS)).len();
    let describe = |(is_fine, stream, name, action, key, stack, key_state): (
        _,
        _,
        _,
        _,
        Option<(ViewId, u32)>,
        _,
        _,
    )| {
        let key = key.map(|(view, version)| format!("view {view}, key {version}"));
        json!({ "name": name, "stream": stream, "action": action, "key": key, "stack": stack, "standing": key_state, "fine": is_fine })
    };
    (rows.into_iter().map(describe).collect(), more)
}

fn key_state(state: &State, stream: StreamId, key: Option<(ViewId, u32)>, stack: Option<&Stack>) -> &'static str {
    match (state.stream(stream), key) {
        (Some(stream), Some(key)) if stream.live_views().any(|(id, _, version)| (id, version) == key) => "newest key",
        (Some(_), Some(_)) => "old key",
        (Some(stream), None) if stream.settings.is_relayed() && stack.is_none() => "nothing yet",
        _ => "connected",
    }
}
