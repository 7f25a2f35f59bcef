//! `status` in the home of a member, a relay or a broker.

use std::collections::BTreeSet;

use sealbus_authority::LinkSummary;
use sealbus_crypto::certificate::fingerprint;
use sealbus_model::{Domain, Time, ViewId, describe_duration};
use sealbus_node::Agent;
use sealbus_proto::pad::ParentLink;
use sealbus_proto::wire::snapshot::{Path, StreamAccess, StreamInfo};
use sealbus_server::status::{milliseconds, need_json, relays_of};
use serde_json::{Value, json};

use crate::commands::shared::describe::{network, pads};
use crate::report::{or_dash, table, when};

/// The JSON, and the sections of the text.
pub(super) fn describe(agent: &Agent, pad: &ParentLink) -> (Value, Vec<String>) {
    let (identity, snapshot, link) = (agent.keys(), agent.snapshot(), agent.check_link());
    let (config, now) = (&snapshot.config, agent.clock().now());
    let roles: Vec<String> = config.roles.iter().map(|role| role.seen_from(identity.name.domain())).collect();
    let reach = link
        .as_ref()
        .map_or_else(ToString::to_string, |()| format!("reached at {}", agent.authority_addresses().join(", ")));
    let (root, algorithm) =
        (config.roots.certificates.first().map(|der| fingerprint(der).to_string()), config.certificate.algorithm);
    // A node in memory has a new pad at each start, and is not known by keys of its own.
    let (mut pad, is_home) = (LinkSummary::of(pad), !agent.home().is_in_memory());
    pad.is_low &= is_home;
    let pad = &pad;
    pads::warn_if_low(&identity.name, pad);
    let keys = is_home.then(|| identity.public_keys().fingerprint().to_string());
    let node = identity.signer_id().id();
    let ends = |time: Time| format!("{}{}", when(time), if time <= now { " (ended)" } else { "" });
    let mut head = format!(
        "{:<13}{}{}\nnode         {node}\nroles        {}\nauthority    {reach}\ncertificate  until {}\nroot         {algorithm} {:.16}\n\
         link         generation {}, module {}; switches left: {}\nfingerprint  {}\n",
        identity.kind,
        identity.name,
        if config.revoked {
            " (this node is revoked)"
        } else if config.is_operator {
            " (an operator)"
        } else {
            ""
        },
        or_dash(&roles),
        ends(config.certificate.expires_at),
        or_dash(&root),
        pad.generation,
        pad.keys.module,
        pad.switches_left,
        or_dash(&keys),
    );
    let attestation = config
        .provisioning
        .as_ref()
        .map(|provisioning| provisioning.bundle.as_ref().map_or_else(String::clone, |_| "passed".into()));
    head.extend(attestation.iter().map(|standing| format!("attestation  {standing}\n")));
    let describe = |stream: &StreamInfo,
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
        "roles": roles, "node": node.to_string(), "operator": config.is_operator,
        "revoked": config.revoked, "authority_reached": link.is_ok(), "streams": streams,
        "certificate_expires": config.certificate.expires_at.to_string(),
        "root": { "algorithm": algorithm.to_string(), "fingerprint": root }, "pad": pads::link_json(pad),
        "fingerprint": keys, "routes": routes, "neighbours": neighbours, "attestation": attestation,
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
            let (stream, relays) = (access.stream.name.seen_from(home), relays_of(route, home));
            json.push(json!({
                "stream": stream, "need": need_json(plan.need), "relays": relays,
                "duty": route.duty.to_string(),
                "latency_ms": milliseconds(route.latency),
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
        let view = read.intervals.iter().find(|interval| interval.to.is_none())?.view;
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
