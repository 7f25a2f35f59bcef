//! `rekey`: orders nodes to replace their own private keys.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use sealbus_authority::{Draft, NewKeys, Node, PolicyError, State};
use sealbus_model::NodeId;
use sealbus_node::Agent;
use sealbus_server::authority::Authority;
use serde_json::json;
use tokio::time::Instant;

use crate::commands::shared::describe::keys;
use crate::commands::shared::names;
use crate::failure::{Exit, Failure};
use crate::report;

const CONFIRMATION_LIMIT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(25);

pub(crate) async fn run(
    authority: &Authority,
    name: &str,
    node: Option<&str>,
    admits_copy: bool,
    as_json: bool,
) -> Result<(), Failure> {
    let (state, presence) = (authority.state().await?, authority.presence().await?);
    let connected: BTreeSet<NodeId> = presence.iter().filter(|one| one.is_connected).map(|one| one.node).collect();
    let homes = names::homes(&state, name, node)?;
    let ids = match name {
        _ if admits_copy && (name == "*" || homes.len() > 1) => {
            let refusal =
                Failure::new(Exit::BadInput, format!("--admit-copy is for one node, and not for all of '{name}'"));
            return Err(
                refusal.help("name the one for which `sealbus status` shows the alarm, with --node if it has others")
            );
        }
        "*" => order_all(authority, &homes).await?,
        _ => order_each(authority, &homes, admits_copy).await?,
    };
    // The admin member has no process of its own, so this one connects as it.
    let is_admin = |id: &NodeId| state.node(*id).is_some_and(Node::is_admin);
    let is_own_turn = ids.iter().any(is_admin) && authority.is_serving().await?;
    let _own_link = if is_own_turn { Agent::start(authority.home().clone()).await.ok() } else { None };
    let is_connected = |id: &NodeId| (is_own_turn && is_admin(id)) || connected.contains(id);
    let state = await_new_keys(authority, &Vec::from_iter(ids.iter().copied().filter(is_connected))).await?;
    let nodes: Vec<&Node> = ids.iter().filter_map(|id| state.node(*id)).collect();
    nodes.iter().for_each(|node| describe_outcome(node, is_connected(&node.id)));
    let json = |node: &&Node| {
        let (name, fingerprint) = (node.name.local(), keys::fingerprint(node));
        json!({ "name": name, "id": node.id.to_string(), "fingerprint": fingerprint, "keys": keys::to_json(node) })
    };
    report::print(as_json, &nodes.iter().map(json).collect(), "")
}

async fn order_all(authority: &Authority, homes: &[&Node]) -> Result<Vec<NodeId>, Failure> {
    let all: Vec<NodeId> = homes.iter().filter(|node| node.has_lasting_keys()).map(|node| node.id).collect();
    let (ids, skipped) = authority.change(|draft| Ok::<_, PolicyError>(draft.rekey_nodes(&all))).await??.outcome;
    skipped.iter().for_each(|refusal| say!("warning: {refusal}, so it is skipped"));
    Ok(ids)
}

async fn order_each(authority: &Authority, homes: &[&Node], admits_copy: bool) -> Result<Vec<NodeId>, Failure> {
    let accepted = if admits_copy { NewKeys::FromAnyCopy } else { NewKeys::Signed };
    let order = |draft: &mut Draft<'_>| homes.iter().map(|node| draft.rekey_node(node.id, accepted)).collect();
    let ids = authority.change::<_, PolicyError>(order).await??.outcome;
    if admits_copy {
        let name = homes[0].name.local();
        say!("warning: the first copy of {name}'s home to answer becomes {name}. If it lacks the present keys, then:");
        say!("  the home that has them is locked out");
        say!("  grants that are pinned to {name} no longer hold, and must be made again");
        say!("  other domains accept {name} only under a new invite");
        say!("until one answers, `sealbus rekey {name}` withdraws this");
    }
    Ok(ids)
}

/// Waits for a short time until the nodes use new keys. Returns the state by then.
async fn await_new_keys(authority: &Authority, nodes: &[NodeId]) -> Result<Arc<State>, Failure> {
    let deadline = Instant::now() + CONFIRMATION_LIMIT;
    loop {
        let state = authority.state().await?;
        let is_done = nodes.iter().filter_map(|id| state.node(*id)).all(|node| keys::pending_step(node).is_none());
        if is_done || Instant::now() >= deadline || !authority.is_serving().await? {
            return Ok(state);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

fn describe_outcome(node: &Node, was_connected: bool) {
    let name = names::label(node);
    match keys::pending_step(node) {
        None => say!("{name} has new keys; fingerprint {}", keys::fingerprint(node).unwrap_or_default()),
        Some(step) if was_connected => say!("warning: {name} {step}"),
        Some(_) => {
            say!("warning: {name} will replace its keys when it next connects. Its old keys are valid until then")
        }
    }
}
