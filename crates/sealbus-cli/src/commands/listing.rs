//! `grants`, `members` and `streams`.

use sealbus_authority::{Enrolment, Node, PolicyError, State, Stream, is_subgrant};
use sealbus_model::{Grant, StreamId, StreamName, describe_duration};
use sealbus_net::system_time;
use sealbus_node::Home;
use sealbus_server::authority::Authority;
use serde_json::{Value, json};

use super::access::describe_exclusion;
use super::mesh;
use crate::failure::Failure;
use crate::report::{self, or_dash, table, when};
use crate::values::describe_size;

pub(super) async fn grants(home: &Home, stream: Option<&str>, as_json: bool) -> Result<(), Failure> {
    let state = Authority::open(home).await?.state().await?;
    let stream = stream.map(|stream| StreamName::parse_in(stream, state.domain())).transpose()?;
    if let Some(unknown) =
        stream.as_ref().filter(|stream| stream.domain() == state.domain() && state.stream_named(stream).is_none())
    {
        return Err(PolicyError::NoSuchStream(unknown.clone()).into());
    }
    let subgrants = state.subgrants(system_time());
    let grants: Vec<&Grant> = state
        .grants(system_time())
        .chain(&subgrants)
        .filter(|grant| stream.as_ref().is_none_or(|stream| grant.stream == *stream))
        .collect();
    if grants.is_empty() && !as_json {
        say!("there are no grants; only admin has access");
    }
    let mut text = grant_table(&state, &grants);
    text.extend(state.exclusions().map(|(name, streams)| describe_exclusion(name, streams) + "\n"));
    report::print(as_json, &grants.iter().map(|grant| grant_json(&state, grant)).collect(), &text)
}

pub(super) async fn members(home: &Home, as_json: bool) -> Result<(), Failure> {
    let state = Authority::open(home).await?.state().await?;
    let mut nodes: Vec<&Node> =
        state.nodes().filter(|node| state.settings().has_relay || !node.is_built_in_relay()).collect();
    nodes.sort_by_key(|node| (&node.name, node.revoked_at.is_none()));
    let roles = |node: &Node| node.roles.iter().map(|role| role.seen_from(state.domain())).collect::<Vec<_>>();
    let at = |node: &Node| {
        node.at.iter().filter_map(|id| Some(state.node(*id)?.name.local().to_owned())).collect::<Vec<_>>()
    };
    let json = |node: &&Node| {
        let expires = match &node.enrolment {
            Enrolment::Joined { certificate, .. } => Some(certificate.expires_at.to_string()),
            Enrolment::Invited { .. } => None,
        };
        json!({
            "name": node.name.local(), "id": node.id.to_string(), "kind": node.kind.to_string(),
            "state": standing(node),
            "roles": roles(node), "address": node.address, "certificate_expires": expires,
            "at": at(node), "fingerprint": node.as_member().keys.map(|keys| keys.fingerprint().to_string()),
        })
    };
    let row = |node: &&Node| {
        [
            node.name.local().into(),
            node.kind.to_string(),
            standing(node).into(),
            or_dash(roles(node)),
            or_dash(&node.address),
            or_dash(at(node)),
        ]
    };
    report::print(
        as_json,
        &nodes.iter().map(json).collect(),
        &table(["NAME", "KIND", "STATE", "ROLES", "ADDRESS", "ATTACHES AT"], nodes.iter().map(row)),
    )
}

pub(super) async fn streams(home: &Home, as_json: bool) -> Result<(), Failure> {
    let state = Authority::open(home).await?.state().await?;
    if state.streams().next().is_none() && !as_json {
        say!("there are no streams; `sealbus stream add NAME` makes one");
    }
    let (json, text) = describe_streams(&state);
    report::print(as_json, &json, &text)
}

pub(super) fn describe_streams(state: &State) -> (Value, String) {
    let mut streams: Vec<&Stream> = state.streams().collect();
    streams.sort_by_key(|stream| &stream.name);
    let json = |stream: &&Stream| {
        let (settings, retention) = (&stream.settings, stream.settings.retention);
        let views = stream
            .live_views()
            .map(|(id, view, key)| json!({ "id": id.0, "description": view.to_string(), "key_version": key }));
        json!({
            "name": stream.name.local(), "mode": settings.mode(), "relay": relay_of(state, stream),
            "broker": settings.broker.map(|broker| json!({
                "shape": broker.mode.shape, "share_per_event": broker.mode.shares_per_event,
                "danger_simulated": broker.accepts_simulated, "trust_broker": broker.accepts_trusted,
            })),
            "carrier": settings.carrier.as_ref().map(|carrier| json!({
                "url": carrier.url.to_string(), "replicas": carrier.replicas,
                "max_message_bytes": carrier.max_message_bytes,
            })),
            "mesh": stream.facts().mesh.as_deref().map(mesh::settings_json),
            "origins": origins_of(state, stream), "rate": settings.rate,
            "bandwidth_bits": settings.bandwidth.map(|bandwidth| bandwidth.0),
            "stack": settings.stack.to_string(),
            "lease_seconds": settings.lease.as_secs(), "retain_seconds": retention.time.as_secs(),
            "retain_bytes": retention.bytes,
            "rotate_seconds": settings.rotate_every.map(|interval| interval.as_secs()),
            "overflow": retention.overflow.to_string(), "policy_version": stream.policy,
            "views": views.collect::<Vec<_>>(), "trust_foreign_publishers": settings.trusts_foreign_publishers,
        })
    };
    let rows = streams.iter().map(|stream| stream_row(state, stream));
    (
        streams.iter().map(json).collect(),
        table(["STREAM", "MODE", "LOG AT", "RATE", "RETAINS", "LEASE", "STACK", "ROTATES", "VIEWS"], rows),
    )
}

pub(super) fn stream_row(state: &State, stream: &Stream) -> [String; 9] {
    let (settings, retention) = (&stream.settings, stream.settings.retention);
    let retains = match retention.time.is_zero() {
        true => format!("nothing (overflow: {})", retention.overflow),
        false => format!("{} or {}", describe_duration(retention.time), describe_size(retention.bytes)),
    };
    let (origins, views) = (origins_of(state, stream), stream.live_views().count());
    let rate = settings
        .rate
        .map(|rate| format!("{rate} Hz"))
        .into_iter()
        .chain(settings.bandwidth.map(|bandwidth| bandwidth.to_string()))
        .chain(settings.broker.and_then(|broker| broker.mode.shape).map(|shape| format!("shaped {shape}")));
    [
        stream.name.local().into(),
        settings.mode().into(),
        if origins.is_empty() && settings.mesh.is_none() { "none yet".into() } else { or_dash(origins) },
        or_dash(rate),
        retains,
        describe_duration(settings.lease),
        settings.stack.to_string(),
        or_dash(settings.rotate_every.map(describe_duration)),
        views.to_string(),
    ]
}

pub(super) fn grant_json(state: &State, grant: &Grant) -> Value {
    json!({
        "id": (!is_subgrant(grant)).then_some(grant.id), "who": grant.who.seen_from(state.domain()),
        "action": grant.action.to_string(),
        "stream": grant.stream.seen_from(state.domain()), "where": grant.scope.filter, "fields": grant.scope.fields,
        "until": grant.until.map(|until| until.to_string()), "history": grant.history,
        "rate": grant.scope.rate, "pseudonyms": grant.scope.pseudonyms.as_ref().map(|pseudonyms| &pseudonyms.fields),
        "shows_publisher": grant.scope.pseudonyms.as_ref().is_none_or(|pseudonyms| pseudonyms.shows_publisher),
        "pin": grant.pin.map(|pin| pin.to_string()),
    })
}

pub(super) fn grant_table(state: &State, grants: &[&Grant]) -> String {
    let row = |grant: &&Grant| {
        let pin = grant.pin.map(|pin| format!(", pinned to {pin:.16}")).unwrap_or_default();
        let covers = format!("{}{}{pin}", grant.scope, if grant.history { ", with history" } else { "" });
        let id = if is_subgrant(grant) { format!("by {}", grant.who.domain()) } else { grant.id.to_string() };
        let (who, until) = (grant.who.seen_from(state.domain()), or_dash(grant.until.map(when)));
        [id, who, grant.action.to_string(), grant.stream.seen_from(state.domain()), until, covers]
    };
    table(["ID", "WHO", "MAY", "STREAM", "UNTIL", "COVERS"], grants.iter().map(row))
}

pub(super) fn stream_name(state: &State, id: StreamId) -> String {
    let name = state.stream(id).map(|stream| &stream.name).or_else(|| Some(&state.imported(id)?.name));
    name.map_or("?".into(), |name| name.seen_from(state.domain()))
}

fn origins_of(state: &State, stream: &Stream) -> Vec<String> {
    if let Some(carrier) = &stream.settings.carrier {
        return vec![carrier.url.to_string()];
    }
    if stream.settings.broker.is_some() {
        return relay_of(state, stream).into_iter().map(str::to_owned).collect();
    }
    let origins = state.routing(stream.id).map(|routing| routing.origins()).unwrap_or_default();
    let mut names: Vec<String> =
        origins.into_iter().filter_map(|id| Some(state.relay_name(id)?.seen_from(state.domain()))).collect();
    names.sort();
    names
}

fn relay_of<'a>(state: &'a State, stream: &Stream) -> Option<&'a str> {
    state.node(stream.relay?).map(|relay| relay.name.local())
}

fn standing(node: &Node) -> &'static str {
    match node.enrolment {
        _ if node.revoked_at.is_some() => "revoked",
        Enrolment::Joined { .. } => "joined",
        Enrolment::Invited { expires_at, .. } if expires_at <= system_time() => "expired",
        Enrolment::Invited { .. } => "invited",
    }
}
