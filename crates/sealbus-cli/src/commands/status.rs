//! `status`.

use sealbus_model::{Time, ViewId};
use sealbus_net::{Agent, Home, data};
use sealbus_proto::authority::{Presence, State};
use sealbus_proto::wire::management::RunReport;
use sealbus_proto::wire::snapshot::{StreamAccess, StreamFacts};
use sealbus_server::authority::Authority;
use serde_json::{Value, json};

use super::listing;
use crate::failure::Failure;
use crate::report::{self, or_dash, table, when};

pub(super) async fn run(home: &Home, as_json: bool) -> Result<(), Failure> {
    let (json, sections) = match Authority::is_in(home) {
        true => of_authority(&Authority::open(home).await?).await?,
        false => of_node(&Agent::start(home.clone()).await?),
    };
    report::print(
        as_json,
        &json,
        &sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n"),
    )
}

async fn of_authority(authority: &Authority) -> Result<(Value, Vec<String>), Failure> {
    let (state, is_serving) = (authority.state().await?, authority.is_serving()?);
    let mut presence = authority.presence().await?;
    presence.sort_by_key(|one| state.node(one.node).map(|node| &node.name));
    let settings = state.settings();
    let running = if is_serving { "running" } else { "not running; start it with `sealbus serve`" };
    let head = format!("domain     {}\nauthority  {running}\naddress    {}\n", settings.domain, settings.address());
    let (streams, stream_table) = listing::describe_streams(&state);
    let views = state.streams().flat_map(|stream| {
        stream
            .live_views()
            .map(|(id, view, key)| [stream.name.local().into(), id.to_string(), key.to_string(), view.to_string()])
    });
    let (processes, rows): (Vec<Value>, Vec<_>) = presence.iter().filter_map(|one| process(&state, one)).unzip();
    let json = json!({
        "domain": settings.domain, "name": sealbus_proto::authority::ADMIN, "kind": "authority", "serving": is_serving,
        "listen": settings.listen, "address": settings.address(), "streams": streams, "processes": processes,
    });
    let view_table = table(["STREAM", "VIEW", "KEY", "LETS THROUGH"], views);
    Ok((json, vec![head, stream_table, view_table, table(["PROCESS OF", "LINK", "LAST LEASED", "DOING"], rows)]))
}

/// What one process has itself reported, which is not always what it should be using.
fn process(state: &State, presence: &Presence) -> Option<(Value, [String; 4])> {
    let node = state.node(presence.node)?;
    let name_of = |id| state.stream(id).map_or("?", |stream| stream.name.local());
    let subscribing: Vec<&str> = presence.report.subscribing.iter().map(|id| name_of(*id)).collect();
    let relaying: Vec<&str> =
        state.streams().filter(|stream| stream.relay == Some(node.id)).map(|stream| stream.name.local()).collect();
    let run_json = |run: &RunReport| {
        let views: Vec<Value> =
            run.key_versions.iter().rev().map(|(view, key)| json!({ "id": view.0, "key_version": key })).collect();
        json!({ "stream": name_of(run.stream), "run": run.run.to_string(), "policy_version": run.policy, "stack": run.stack, "views": views })
    };
    let run_text = |run: &RunReport| {
        let keys = run.key_versions.iter().rev().map(|(view, key)| format!("view {view} key {key}"));
        format!("publishing {} ({}; {})", name_of(run.stream), run.stack, or_dash(keys))
    };
    let doing = (presence.report.publishing.iter().map(run_text))
        .chain(subscribing.iter().map(|name| format!("subscribing to {name}")))
        .chain(relaying.iter().map(|name| format!("relaying {name}")));
    let link = if presence.is_connected { "connected" } else { "lost" };
    let row = [node.name.local().into(), link.into(), when(presence.leased_at), or_dash(doing)];
    let json = json!({
        "name": node.name.local(), "connected": presence.is_connected, "leased_at": presence.leased_at.to_string(),
        "publishing": presence.report.publishing.iter().map(run_json).collect::<Vec<_>>(), "subscribing": subscribing, "relaying": relaying,
    });
    Some((json, row))
}

fn of_node(agent: &Agent) -> (Value, Vec<String>) {
    let (identity, snapshot, link) = (agent.identity(), agent.snapshot(), agent.check_link());
    let (holdings, now) = (&snapshot.holdings, agent.clock().now());
    let roles: Vec<String> = holdings.roles.iter().map(|role| role.seen_from(identity.name.domain())).collect();
    let reach = link
        .as_ref()
        .map_or_else(ToString::to_string, |()| format!("reached at {}", agent.authority_addresses().join(", ")));
    let ends = |time: Time| format!("{}{}", when(time), if time <= now { " (ended)" } else { "" });
    let head = format!(
        "{:<13}{}{}\nroles        {}\nauthority    {reach}\ncertificate  until {}\n",
        identity.kind,
        identity.name,
        if holdings.revoked { " (revoked)" } else { "" },
        or_dash(&roles),
        ends(holdings.certificate.expires_at),
    );
    let describe = |stream: &StreamFacts, may: Vec<&str>, view: Option<(ViewId, u32)>, relays: Vec<String>| {
        let (name, lease_end) = (stream.name.seen_from(identity.name.domain()), snapshot.issued_at + stream.lease);
        let json = json!({
            "name": name, "may": may, "view": view.map(|(view, _)| view.0), "key_version": view.map(|(_, key)| key),
            "policy_version": stream.policy, "relays": relays, "lease_ends": lease_end.to_string(),
        });
        (
            json,
            [
                name,
                or_dash(may),
                or_dash(view.map(|(view, key)| format!("view {view} key {key}"))),
                or_dash(relays),
                ends(lease_end),
            ],
        )
    };
    let used = holdings.streams.iter().map(|access| {
        let may = access.publish.iter().map(|_| "publish").chain(access.read.iter().map(|_| "subscribe")).collect();
        describe(
            &access.stream,
            may,
            key_in_use(access),
            access.paths.iter().flat_map(|path| data::addresses(agent, path)).collect(),
        )
    });
    let carried = holdings.carried.iter().map(|carriage| describe(&carriage.stream, vec!["relay"], None, Vec::new()));
    let (streams, rows): (Vec<Value>, Vec<_>) = used.chain(carried).unzip();
    let json = json!({
        "domain": identity.name.domain(), "name": identity.name.local(), "kind": identity.kind.to_string(), "roles": roles,
        "revoked": holdings.revoked, "authority_reached": link.is_ok(), "streams": streams,
        "certificate_expires": holdings.certificate.expires_at.to_string(),
    });
    (json, vec![head, table(["STREAM", "MAY", "KEY", "RELAY", "LEASE ENDS"], rows)])
}

/// The view that a member reads, or else the full view that it seals, with the newest key that it holds for that.
fn key_in_use(access: &StreamAccess) -> Option<(ViewId, u32)> {
    let read = access.read.as_ref().and_then(|read| {
        let view = read.holds.iter().find(|hold| hold.to.is_none())?.view;
        Some((view, read.keys.iter().filter(|key| key.view == view).map(|key| key.version).max()?))
    });
    read.or_else(|| {
        access
            .publish
            .as_ref()?
            .views
            .iter()
            .find(|view| view.id == ViewId::FULL)
            .map(|view| (view.id, view.key_version))
    })
}
