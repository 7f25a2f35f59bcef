//! `rekey`: orders nodes to replace their own private keys.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use sealbus_authority::{NewKeys, Node, PolicyError, State};
use sealbus_model::{NodeId, NodeName};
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

pub(crate) async fn run(authority: &Authority, name: &str, admits_copy: bool, as_json: bool) -> Result<(), Failure> {
    let (state, presence) = (authority.state().await?, authority.presence().await?);
    let connected: BTreeSet<NodeId> = presence.iter().filter(|one| one.is_connected).map(|one| one.node).collect();
    let ids = match name {
        "*" if admits_copy => {
            let refusal = Failure::new(Exit::BadInput, "--admit-copy is for one node, and not for '*'");
            return Err(refusal.help("name the node for which `sealbus status` shows the alarm"));
        }
        "*" => order_all(authority, &state).await?,
        name => vec![order_one(authority, &names::local_name(&state, name)?, admits_copy).await?],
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
        json!({ "name": name, "fingerprint": fingerprint, "keys": keys::to_json(node) })
    };
    report::print(as_json, &nodes.iter().map(json).collect(), "")
}

async fn order_all(authority: &Authority, state: &State) -> Result<Vec<NodeId>, Failure> {
    let nodes = names::running_nodes(state).filter(|node| node.has_lasting_keys());
    let names: Vec<NodeName> = nodes.map(|node| node.name.clone()).collect();
    let (ids, skipped) = authority.change(|draft| Ok::<_, PolicyError>(draft.rekey_nodes(&names))).await??.outcome;
    skipped.iter().for_each(|refusal| say!("warning: {refusal}, so it is skipped"));
    Ok(ids)
}

async fn order_one(authority: &Authority, name: &NodeName, admits_copy: bool) -> Result<NodeId, Failure> {
    let accepted = if admits_copy { NewKeys::FromAnyCopy } else { NewKeys::Signed };
    let id = authority.change(|draft| draft.rekey_node(name, accepted)).await??.outcome;
    if admits_copy {
        let name = name.local();
        say!("warning: the first copy of {name}'s home to answer becomes {name}. If it lacks the present keys, then:");
        say!("  the home that has them is locked out");
        say!("  grants that are pinned to {name} no longer hold, and must be made again");
        say!("  other domains accept {name} only under a new invite");
        say!("until one answers, `sealbus rekey {name}` withdraws this");
    }
    Ok(id)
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
    let name = node.name.local();
    match keys::pending_step(node) {
        None => say!("{name} has new keys; fingerprint {}", keys::fingerprint(node).unwrap_or_default()),
        Some(step) if was_connected => say!("warning: {name} {step}"),
        Some(_) => {
            say!("warning: {name} will replace its keys when it next connects. Its old keys are valid until then")
        }
    }
}
