//! `member show` and `member set`.

use std::collections::BTreeSet;

use sealbus_authority::{MemberChange, Node, Presence, State};
use sealbus_model::{Action, NodeId, NodeName, Principal, StreamName};
use sealbus_server::authority::Authority;
use serde_json::{Value, json};

use super::access;
use crate::args::{self, MemberCommand};
use crate::commands::shared::describe::keys;
use crate::commands::shared::describe::nodes::{attachments, roles, standing};
use crate::commands::shared::discards::DiscardGuard;
use crate::commands::shared::effect::await_effect;
use crate::commands::shared::names::{attributes, role_names};
use crate::failure::Failure;
use crate::report::{self, counted, or_dash, table, when};

pub(crate) async fn run(authority: &Authority, command: MemberCommand) -> Result<(), Failure> {
    let state = authority.state().await?;
    match command {
        MemberCommand::Set(flags) => set(authority, &NodeName::parse_in(&flags.name, state.domain())?, flags).await,
        MemberCommand::Show { name, json } => {
            show(authority, &state, &NodeName::parse_in(&name, state.domain())?, json.json).await
        }
    }
}

async fn set(authority: &Authority, name: &NodeName, flags: args::MemberSet) -> Result<(), Failure> {
    let given = role_names(&flags.roles, name.domain())?;
    let change = MemberChange {
        roles: (flags.no_roles || !given.is_empty()).then_some(given),
        attributes: attributes(&flags.attributes)?,
        is_operator: flags.operator,
    };
    let committed = authority.change(|draft| draft.set_member(name, &change)).await??;
    let (before, after) = (committed.before.member_named(name)?, committed.after.member_named(name)?);
    let lost = before.roles.difference(&after.roles).map(|role| role.seen_from(name.domain()));
    match Vec::from_iter(lost) {
        _ if before == after => say!("{} already is as you ask", name.local()),
        none if none.is_empty() => say!("changed {}", name.local()),
        lost => say!("changed {}, which no longer has {}", name.local(), or_dash(lost)),
    }
    let reads = |state: &State| {
        let held = access::grants_of(state, &Principal::Member(name.clone()), None).into_iter();
        Vec::from_iter(held.filter(|grant| grant.action == Action::Subscribe))
    };
    let (had, has) = (reads(&committed.before), reads(&committed.after));
    let narrowed =
        BTreeSet::from_iter(had.iter().filter(|grant| !has.contains(grant)).map(|grant| grant.stream.local()));
    if !narrowed.is_empty() {
        say!("note: on {}, it loses the past events that only its earlier grants covered", or_dash(narrowed));
    }
    await_effect(authority, &committed).await?;
    show(authority, &committed.after, name, flags.json.json).await
}

/// `revoke --node`.
pub(super) async fn revoke_node(
    authority: &Authority,
    node: &Node,
    guard: DiscardGuard,
    as_json: bool,
) -> Result<(), Failure> {
    let (id, name) = (node.id, node.name.local());
    let committed = guard.change(authority, |draft| draft.revoke_one_node(id)).await?;
    match node.reusable {
        Some(_) => say!("revoked the reusable invite {id:.8} of {name}, and every node that has joined with it"),
        None => say!("revoked the node {id:.8} of {name}"),
    }
    if committed.after.nodes_named(&node.name).all(Node::is_vacant) {
        say!("note: {name} keeps its grants and history; give it a node with: sealbus invite {name} --node --out FILE");
    }
    await_effect(authority, &committed).await?;
    show(authority, &committed.after, &node.name, as_json).await
}

async fn show(authority: &Authority, state: &State, name: &NodeName, as_json: bool) -> Result<(), Failure> {
    let member = state.member_named(name)?;
    let nodes: Vec<&Node> = state.nodes_named(name).filter(|node| !node.is_vacant()).collect();
    let presence = authority.presence_of(Some(&nodes.iter().map(|node| node.id).collect())).await?;
    let (nodes, rows): (Vec<Value>, Vec<_>) =
        nodes.iter().flat_map(|node| describe_node(state, node, &presence)).unzip();
    let (profile, roles, at) = (&member.profile, roles(state, member), attachments(state, member));
    let head = format!(
        "member       {name}\nroles        {}\nattributes   {}\noperator     {}\nattaches at  {}\n",
        or_dash(&roles),
        or_dash(profile.attributes.iter().map(|(key, value)| format!("{key}={value}"))),
        if profile.is_operator || member.is_admin() { "yes" } else { "no" },
        if at.is_empty() { "any relay".into() } else { or_dash(&at) },
    );
    let details = json!({
        "name": name.local(), "roles": roles, "attributes": profile.attributes,
        "operator": profile.is_operator || member.is_admin(), "at": at, "nodes": nodes,
    });
    let who = Principal::Member(name.clone());
    let (mut json, mut access) = access::describe(state, &who, None, "has", details);
    if member.is_admin() {
        let unlimited =
            |stream: &StreamName| [Action::Publish, Action::Subscribe].map(|action| (stream.clone(), action));
        let all = state.streams().flat_map(|stream| unlimited(&stream.name));
        let own = all.map(
            |(stream, action)| json!({ "who": name.local(), "action": action.to_string(), "stream": stream.local() }),
        );
        json["access"] = own.collect();
        access = format!("{} may publish on and subscribe to every stream of {}\n", name.local(), state.domain());
    }
    let nodes = table(["NODE", "STATE", "CONNECTED", "FINGERPRINT", "NOTE"], rows);
    let sections = [head, nodes, access].into_iter().filter(|section| !section.is_empty());
    report::print(as_json, &json, &Vec::from_iter(sections).join("\n"))
}

/// One home. Or one reusable invite, and then its nodes that are connected.
fn describe_node(state: &State, node: &Node, presence: &[Presence]) -> Vec<(Value, [String; 5])> {
    let connected = presence.iter().filter(|one| one.node == node.id && one.is_connected);
    let connected = BTreeSet::from_iter(connected.map(|one| one.signer_id().id()));
    let describe = |id: NodeId, standing: &str, is_connected: bool, note: Option<String>| {
        let fingerprint = keys::fingerprint(node);
        let json =
            json!({ "id": id.to_string(), "state": standing, "connected": is_connected, "fingerprint": fingerprint });
        (
            json,
            [
                id.to_string(),
                standing.into(),
                if is_connected { "yes" } else { "no" }.into(),
                or_dash(fingerprint),
                or_dash(note),
            ],
        )
    };
    let Some(terms) = &node.reusable else {
        return vec![describe(node.id, standing(node), !connected.is_empty(), None)];
    };
    let (joins, until) = (state.joins_with(node.id), terms.expires_at.map(|at| format!(", until {}", when(at))));
    let note = format!(
        "{} of {} nodes; {}{}",
        connected.len(),
        terms.max_nodes,
        counted(joins, "join"),
        until.unwrap_or_default()
    );
    let (mut json, row) = describe(node.id, standing(node), !connected.is_empty(), Some(note));
    (json["joins"], json["max_nodes"]) = (joins.into(), terms.max_nodes.into());
    let own = connected.iter().map(|id| describe(*id, "in memory", true, None));
    [(json, row)].into_iter().chain(own).collect()
}
