//! `status`.

use std::collections::BTreeSet;

use sealbus_authority::{Node, Presence, State};
use sealbus_crypto::certificate::fingerprint;
use sealbus_model::{Domain, Time, ViewId, describe_duration};
use sealbus_node::{Agent, Home};
use sealbus_proto::pad::ParentLink;
use sealbus_proto::wire::management::{RunReport, SubscriptionReport};
use sealbus_proto::wire::snapshot::{Path, StreamAccess, StreamFacts};
use sealbus_server::authority::Authority;
use serde_json::{Value, json};

use super::{attest, listing, mesh, network, pad, partners, root};
use crate::failure::Failure;
use crate::report::{self, counted, or_dash, table, when};

pub(super) async fn run(home: &Home, clear_alarms: bool, as_json: bool) -> Result<(), Failure> {
    let print = |(json, sections): (Value, Vec<String>)| {
        let shown: Vec<String> = sections.into_iter().filter(|section| !section.is_empty()).collect();
        report::print(as_json, &json, &shown.join("\n"))
    };
    if !clear_alarms && !Authority::is_in(home) {
        let agent = Agent::start(home.clone()).await?;
        let ((mut json, mut sections), (peers, tables)) =
            (of_node(&agent, &ParentLink::new(home.pad()?)), mesh::of_member(&agent).await);
        json["mesh"] = peers;
        sections.push(tables);
        return print((json, sections));
    }
    let authority = Authority::open(home).await?;
    let state = authority.state().await?;
    print(of_authority(&authority, &state).await?)?;
    if clear_alarms {
        authority.always(|draft| draft.clear_alarms(&state)).await?;
        say!("cleared {}", counted(state.alarms().count() as u64, "alarm"));
    }
    Ok(())
}

async fn of_authority(authority: &Authority, state: &State) -> Result<(Value, Vec<String>), Failure> {
    let running_servers = authority.running_servers().await?;
    let is_serving = !running_servers.is_empty();
    let mut presence = authority.presence().await?;
    presence.sort_by_key(|one| state.node(one.node).map(|node| &node.name));
    let settings = state.settings();
    let running = if is_serving { "running" } else { "not running; start it with `sealbus serve`" };
    let mut head = format!(
        "domain     {}\nauthority  {running}\naddress    {}\nroot       {}\napprover   {:.16}\n",
        settings.domain,
        settings.address(),
        root::describe(settings),
        settings.approver.0
    );
    let store = authority.store_url().map(ToString::to_string);
    let is_running = |address: &str| running_servers.iter().any(|running| running == address);
    let servers: Vec<Value> =
        settings.addresses().map(|address| json!({ "address": address, "running": is_running(address) })).collect();
    if let Some(store) = &store {
        let describe = |address| format!("{address} ({})", if is_running(address) { "running" } else { "stopped" });
        head += &format!("store      {store}\nservers    {}\n", or_dash(settings.addresses().map(describe)));
    }
    head += &format!("backed up  {}\n", state.last_backup().map_or("never; see `sealbus backup --help`".into(), when));
    if settings.is_child() {
        head += &format!("limits     {}\n", partners::describe_limits(&state.limits()));
    }
    let ((links, link_table), (routes, route_table)) =
        (network::describe_links(state, &presence), network::describe_routes(state));
    let ((paths, path_table), (peers, peer_table)) =
        (network::describe_paths(state, &presence), partners::describe(state));
    let (streams, stream_table) = listing::describe_streams(state);
    let (brokers, broker_table) = attest::describe_brokers(state);
    let (mesh_peers, mesh_tables) = mesh::of_domain(state, &presence);
    let (views, view_table) = describe_views(state);
    let (processes, rows): (Vec<Value>, Vec<_>) = presence.iter().filter_map(|one| process(state, one)).unzip();
    let ((pads, pad_table), (alarms, alarm_table)) = (describe_pads(state), describe_alarms(state));
    let json = json!({
        "domain": settings.domain, "name": sealbus_authority::ADMIN, "kind": "authority", "serving": is_serving,
        "listen": settings.listen, "address": settings.address(), "streams": streams, "processes": processes,
        "root": root::to_json(settings), "approver": settings.approver.0.to_string(), "pads": pads, "alarms": alarms,
        "links": links, "routes": routes, "paths": paths, "peers": peers, "brokers": brokers,
        "limits": partners::limits_json(&state.limits()), "mesh": mesh_peers, "views": views,
        "store": store, "servers": servers, "backed_up": state.last_backup().map(|time| time.to_string()),
    });
    Ok((
        json,
        vec![
            head,
            peer_table,
            broker_table,
            stream_table,
            view_table,
            link_table,
            route_table,
            path_table,
            mesh_tables,
            table(["PROCESS OF", "LINK", "LAST LEASED", "DOING"], rows),
            pad_table,
            alarm_table,
        ],
    ))
}

fn describe_views(state: &State) -> (Value, String) {
    let (mut json, mut rows) = (Vec::new(), Vec::new());
    for stream in state.streams() {
        for (id, view, key) in stream.live_views() {
            let (name, withheld) = (stream.name.local(), state.withheld_from(stream.id, id));
            json.push(json!({
                "stream": name, "id": id.0, "key_version": key, "description": view.to_string(), "withheld": withheld,
            }));
            let withheld = or_dash((withheld > 0).then(|| counted(withheld, "event")));
            rows.push([name.into(), id.to_string(), key.to_string(), withheld, view.to_string()]);
        }
    }
    (json.into(), table(["STREAM", "VIEW", "KEY", "WITHHELD", "LETS THROUGH"], rows))
}

fn describe_pads(state: &State) -> (Value, String) {
    let mut nodes: Vec<&Node> =
        state.linked_nodes().filter(|node| state.settings().has_relay || !node.is_built_in_relay()).collect();
    nodes.sort_by_key(|node| &node.name);
    nodes.iter().for_each(|node| pad::warn_if_low(&node.name, &node.link));
    let row = |Node { name, link, .. }: &Node| {
        let switching =
            (!link.is_settled()).then(|| format!("switching to the next key, with {}", link.intended_module()));
        let notes = switching.into_iter().chain(pad::is_low(link).then(|| "running out".into()));
        let (generation, module) = (link.current.pad.generation().to_string(), link.current.module.to_string());
        [name.local().into(), generation, link.switches_left().to_string(), module, or_dash(notes)]
    };
    let text =
        table(["PAD OF", "GENERATION", "SWITCHES LEFT", "LINK MODULE", "NOTE"], nodes.iter().map(|node| row(node)));
    (nodes.iter().map(|node| pad::to_json(node)).collect(), text)
}

pub(super) fn describe_alarms(state: &State) -> (Value, String) {
    let mut alarms: Vec<_> = state.alarms().collect();
    alarms.sort_by_key(|(_, alarm)| alarm.first_at);
    let json = alarms.iter().map(|(node, alarm)| {
        json!({
            "name": node.name.local(), "kind": alarm.trouble.kind(), "message": alarm.trouble.to_string(),
            "first": alarm.first_at.to_string(), "last": alarm.last_at.to_string(),
        })
    });
    let rows =
        alarms.iter().map(|(node, alarm)| [node.name.local().into(), when(alarm.last_at), alarm.trouble.to_string()]);
    (json.collect(), table(["ALARM AT", "LAST RAISED", "WHAT"], rows))
}

/// What one process has itself reported, which is not always what it should be using.
fn process(state: &State, presence: &Presence) -> Option<(Value, [String; 4])> {
    let node = state.node(presence.node)?;
    let name_of = |id| listing::stream_name(state, id);
    let subscriptions = || presence.report.subscribing.iter();
    let subscribing: Vec<String> = subscriptions().map(|one| name_of(one.stream)).collect();
    let stack_of = |one: &SubscriptionReport| one.stack.as_ref().map(ToString::to_string);
    let opening: Vec<Value> = subscriptions()
        .map(|one| {
            let (view, key_version) = one.key.map(|(view, version)| (view.0, version)).unzip();
            json!({
                "stream": name_of(one.stream), "stack": stack_of(one), "view": view, "key_version": key_version,
                "foreign_messages": one.foreign_messages,
            })
        })
        .collect();
    let own = state
        .streams()
        .map(|stream| stream.id)
        .filter(|id| state.routing(*id).is_some_and(|routing| routing.is_on_a_route(node.id)));
    let relaying: Vec<String> =
        own.chain(state.foreign_streams_at(node.id).map(|stream| stream.id)).map(name_of).collect();
    let run_json = |run: &RunReport| {
        let views: Vec<Value> =
            run.key_versions.iter().rev().map(|(view, key)| json!({ "id": view.0, "key_version": key })).collect();
        json!({
            "stream": name_of(run.stream), "run": run.run.to_string(), "policy_version": run.policy,
            "stack": run.stack.to_string(), "views": views,
        })
    };
    let run_text = |run: &RunReport| {
        let keys = run.key_versions.iter().rev().map(|(view, key)| format!("view {view} key {key}"));
        format!("publishing {} ({}; {})", name_of(run.stream), run.stack, or_dash(keys))
    };
    let doing = (presence.report.publishing.iter().map(run_text))
        .chain(subscriptions().map(|one| {
            let dropped = (one.foreign_messages > 0)
                .then(|| format!("; dropped {}", counted(one.foreign_messages, "foreign message")));
            let stack = stack_of(one).unwrap_or("nothing yet".into());
            let key = one.key.map(|(view, key)| format!("; view {view} key {key}")).unwrap_or_default();
            format!("subscribing to {} ({stack}{key}{})", name_of(one.stream), dropped.unwrap_or_default())
        }))
        .chain(relaying.iter().map(|name| format!("relaying {name}")));
    let link = if presence.is_connected { "connected" } else { "lost" };
    let row = [node.name.local().into(), link.into(), when(presence.leased_at), or_dash(doing)];
    let json = json!({
        "name": node.name.local(), "connected": presence.is_connected, "leased_at": presence.leased_at.to_string(),
        "publishing": presence.report.publishing.iter().map(run_json).collect::<Vec<_>>(), "subscribing": subscribing,
        "opening": opening, "relaying": relaying,
    });
    Some((json, row))
}

fn of_node(agent: &Agent, pad: &ParentLink) -> (Value, Vec<String>) {
    let (identity, snapshot, link) = (agent.identity(), agent.snapshot(), agent.check_link());
    let (config, now) = (&snapshot.config, agent.clock().now());
    let roles: Vec<String> = config.roles.iter().map(|role| role.seen_from(identity.name.domain())).collect();
    let reach = link
        .as_ref()
        .map_or_else(ToString::to_string, |()| format!("reached at {}", agent.authority_addresses().join(", ")));
    let (root, algorithm) =
        (config.roots.certificates.first().map(|der| fingerprint(der).to_string()), config.certificate.algorithm);
    pad::warn_if_low(&identity.name, pad);
    let keys = identity.public_keys().fingerprint();
    let ends = |time: Time| format!("{}{}", when(time), if time <= now { " (ended)" } else { "" });
    let mut head = format!(
        "{:<13}{}{}\nroles        {}\nauthority    {reach}\ncertificate  until {}\nroot         {algorithm} {:.16}\n\
         link         generation {}, module {}; switches left: {}\nfingerprint  {keys}\n",
        identity.kind,
        identity.name,
        if config.revoked { " (revoked)" } else { "" },
        or_dash(&roles),
        ends(config.certificate.expires_at),
        or_dash(&root),
        pad.current.pad.generation(),
        pad.current.module,
        pad.switches_left(),
    );
    let attestation = config
        .provisioning
        .as_ref()
        .map(|provisioning| provisioning.bundle.as_ref().map_or_else(String::clone, |_| "passed".into()));
    head.extend(attestation.iter().map(|standing| format!("attestation  {standing}\n")));
    let describe = |stream: &StreamFacts,
                    may: Vec<&str>,
                    stack: Option<String>,
                    view: Option<(ViewId, u32)>,
                    relays: Vec<String>| {
        let (name, lease_end) = (stream.name.seen_from(identity.name.domain()), stream.lease_end(snapshot.issued_at));
        let json = json!({
            "name": name, "may": may, "view": view.map(|(view, _)| view.0), "key_version": view.map(|(_, key)| key),
            "stack": stack, "policy_version": stream.policy, "relays": relays, "lease_ends": lease_end.to_string(),
        });
        (
            json,
            [
                name,
                or_dash(may),
                or_dash(view.map(|(view, key)| format!("view {view} key {key}"))),
                or_dash(stack),
                or_dash(relays),
                ends(lease_end),
            ],
        )
    };
    let used = config.streams.iter().map(|access| {
        let may = access.publish.iter().map(|_| "publish").chain(access.read.iter().map(|_| "subscribe")).collect();
        describe(
            &access.stream,
            may,
            newest_stack(access),
            key_in_use(access),
            dialled(access)
                .flat_map(|path| agent.relay_addresses(path))
                .chain(access.via.iter().map(|via| via.carrier.url.to_string()))
                .collect::<BTreeSet<_>>()
                .into_iter()
                .collect(),
        )
    });
    let carried =
        config.carried.iter().map(|assignment| describe(&assignment.stream, vec!["relay"], None, None, Vec::new()));
    let (streams, rows): (Vec<Value>, Vec<_>) = used.chain(carried).unzip();
    let (routes, route_table) = own_routes(&config.streams, identity.name.domain());
    let neighbours: Vec<String> =
        config.neighbours.iter().map(|neighbour| neighbour.name.seen_from(identity.name.domain())).collect();
    let json = json!({
        "domain": identity.name.domain(), "name": identity.name.local(), "kind": identity.kind.to_string(),
        "roles": roles,
        "revoked": config.revoked, "authority_reached": link.is_ok(), "streams": streams,
        "certificate_expires": config.certificate.expires_at.to_string(),
        "root": { "algorithm": algorithm.to_string(), "fingerprint": root }, "pad": pad::link_json(pad),
        "fingerprint": keys.to_string(), "routes": routes, "neighbours": neighbours, "attestation": attestation,
    });
    (
        json,
        vec![
            head,
            table(["STREAM", "MAY", "KEY", "STACK", "RELAY", "LEASE ENDS"], rows),
            route_table,
            table(["LINKED TO"], neighbours.into_iter().map(|name| [name])),
        ],
    )
}

fn dialled(access: &StreamAccess) -> impl Iterator<Item = &Path> {
    access.paths.iter().chain(access.plans.iter().flat_map(|plan| &plan.routes).map(|route| &route.path))
}

fn own_routes(streams: &[StreamAccess], home: &Domain) -> (Value, String) {
    let (mut json, mut rows) = (Vec::new(), Vec::new());
    for (access, plan) in streams.iter().flat_map(|access| access.plans.iter().map(move |plan| (access, plan))) {
        for route in &plan.routes {
            let (stream, relays) = (access.stream.name.seen_from(home), network::relays_of(route, home));
            json.push(json!({
                "stream": stream, "need": network::need_json(plan.need), "relays": relays,
                "duty": route.duty.to_string(),
                "latency_ms": network::milliseconds(route.latency),
            }));
            rows.push([
                stream,
                network::describe_need(plan.need),
                relays.join(" > "),
                route.duty.to_string(),
                describe_duration(route.latency),
            ]);
        }
    }
    (json.into(), table(["STREAM", "ASKED FOR", "ROUTE", "DUTY", "LATENCY"], rows))
}

fn newest_stack(access: &StreamAccess) -> Option<String> {
    let read = access.read.iter().flat_map(|read| &read.keys).max_by_key(|key| key.from_policy).map(|key| &key.stack);
    read.or(access.publish.as_ref().map(|rights| &rights.stack)).map(ToString::to_string)
}

/// The view that a member reads, or else the full view that it seals, with the newest key that it holds for that.
fn key_in_use(access: &StreamAccess) -> Option<(ViewId, u32)> {
    let read = access.read.as_ref().and_then(|read| {
        let view = read.intervals.iter().find(|hold| hold.to.is_none())?.view;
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
