//! `status` in an authority's home: the whole domain.

use sealbus_authority::{Node, Presence, State};
use sealbus_proto::wire::management::{RunReport, SubscriptionReport};
use sealbus_server::authority::Authority;
use sealbus_server::status::{alarms_json, limits_json, stream_name};
use serde_json::{Value, json};

use crate::commands::shared::describe::brokers::describe_brokers;
use crate::commands::shared::describe::logs::{describe_disks, describe_logs};
use crate::commands::shared::describe::partners::{describe_limits, describe_partners};
use crate::commands::shared::describe::streams::describe_streams;
use crate::commands::shared::describe::{keys, mesh, network, pads, roots};
use crate::commands::shared::names;
use crate::failure::Failure;
use crate::report::{counted, or_dash, table, when};

/// The JSON, and the sections of the text.
pub(super) async fn describe(authority: &Authority, state: &State) -> Result<(Value, Vec<String>), Failure> {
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
        roots::describe(settings),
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
    let never = "never, and there is no backup key; make both with `sealbus backup FILE --new-key FILE`";
    head += &format!("backed up  {}\n", state.last_backup().map_or(never.into(), when));
    if state.is_recovering() {
        head += "recovery   under way, so no key is handed out; see `sealbus recover`\n";
    }
    if settings.is_child() {
        head += &format!("limits     {}\n", describe_limits(&state.limits()));
    }
    let ((links, link_table), (routes, route_table)) =
        (network::describe_links(state, &presence), network::describe_routes(state));
    let ((paths, path_table), (peers, peer_table)) =
        (network::describe_paths(state, &presence), describe_partners(state));
    let (streams, stream_table) = describe_streams(state);
    let ((logs, log_table), (disks, disk_table)) = (describe_logs(state, &presence), describe_disks(state, &presence));
    let (brokers, broker_table) = describe_brokers(state);
    let (mesh_peers, mesh_tables) = mesh::of_domain(state, &presence);
    let (views, view_table) = describe_views(state);
    let (processes, rows): (Vec<Value>, Vec<_>) = presence.iter().filter_map(|one| process(state, one)).unzip();
    let ((pads, pad_table), (alarms, alarm_table)) = (describe_pads(state), describe_alarms(state));
    let json = json!({
        "domain": settings.domain, "name": sealbus_authority::ADMIN, "kind": "authority", "serving": is_serving,
        "listen": settings.listen, "address": settings.address(), "streams": streams, "processes": processes,
        "root": roots::to_json(settings), "approver": settings.approver.0.to_string(), "pads": pads, "alarms": alarms,
        "links": links, "routes": routes, "paths": paths, "peers": peers, "brokers": brokers,
        "limits": limits_json(&state.limits()), "mesh": mesh_peers, "logs": logs, "disks": disks, "views": views,
        "store": store, "servers": servers, "recovering": state.is_recovering(), "has_backup_key": state.backup_sealing_key().is_some(),
        "backed_up": state.last_backup().map(|time| time.to_string()),
    });
    Ok((
        json,
        vec![
            head,
            peer_table,
            broker_table,
            stream_table,
            log_table,
            disk_table,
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
    let mut nodes: Vec<&Node> = names::running_nodes(state).collect();
    nodes.sort_by_key(|node| &node.name);
    for node in &nodes {
        pads::warn_if_low(&node.name, &node.link);
        keys::pending_step(node).inspect(|step| say!("warning: {} {step}", names::label(node)));
    }
    let row = |node @ Node { link, .. }: &Node| {
        let target = if link.is_refilling { "a new pad" } else { "the next key" };
        let switching = (!link.is_settled).then(|| format!("switching to {target}, with {}", link.intended_module));
        let notes = switching.into_iter().chain(link.is_low.then(|| "running out".into()));
        let (generation, module) = (link.generation.to_string(), link.keys.module.to_string());
        [names::label(node), generation, link.switches_left.to_string(), module, or_dash(notes)]
    };
    let text =
        table(["PAD OF", "GENERATION", "SWITCHES LEFT", "LINK MODULE", "NOTE"], nodes.iter().map(|node| row(node)));
    (nodes.iter().map(|node| pads::to_json(node)).collect(), text)
}

fn describe_alarms(state: &State) -> (Value, String) {
    let mut alarms: Vec<_> = state.alarms().collect();
    alarms.sort_by_key(|(_, alarm)| alarm.first_at);
    let rows = alarms.iter().map(|(node, alarm)| [names::label(node), when(alarm.last_at), alarm.cause.to_string()]);
    (alarms_json(state), table(["ALARM AT", "LAST RAISED", "WHAT"], rows))
}

/// Describes what one process has itself reported, which is not always what it should be using.
fn process(state: &State, presence: &Presence) -> Option<(Value, [String; 4])> {
    let node = state.node(presence.node)?;
    let name_of = |id| stream_name(state, id);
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
    let row = [names::label(node), link.into(), when(presence.leased_at), or_dash(doing)];
    let json = json!({
        "name": node.name.local(), "node": presence.signer_id().id().to_string(),
        "connected": presence.is_connected, "leased_at": presence.leased_at.to_string(),
        "publishing": presence.report.publishing.iter().map(run_json).collect::<Vec<_>>(), "subscribing": subscribing,
        "opening": opening, "relaying": relaying,
    });
    Some((json, row))
}
