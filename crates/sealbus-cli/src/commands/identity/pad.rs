//! `pad`: moves nodes' links to their next keys, to another module, or to new pads.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use sealbus_authority::{Node, PolicyError, State};
use sealbus_model::{NodeId, Time};
use sealbus_net::system_time;
use sealbus_node::Agent;
use sealbus_server::authority::Authority;
use tokio::time::Instant;

use crate::args::PadCommand;
use crate::commands::shared::describe::pads;
use crate::commands::shared::{modules, names};
use crate::failure::{Exit, Failure};
use crate::report::{self, or_dash, when};

const CONFIRMATION_LIMIT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(25);

pub(crate) async fn run(authority: &Authority, command: PadCommand) -> Result<(), Failure> {
    let is_refill = matches!(command, PadCommand::Refill { .. });
    let (switch, request) = match command {
        PadCommand::Rekey { switch } | PadCommand::Refill { switch } => (switch, None),
        PadCommand::Remodule { switch, module } => (switch, Some(module)),
    };
    let state = authority.state().await?;
    if let Some(request) = &request {
        let layers = [state.link_module(request)?];
        modules::check_parameters(&state, &layers).await?;
        modules::warn_of_legacy(&state, &layers);
    }
    let named = Vec::from_iter(names::homes(&state, &switch.name, switch.node.as_deref())?.iter().map(|node| node.id));
    let (connected, asked_at) = (connected_since(authority, &named, Time::MIN).await?, system_time());
    let committed = authority
        .change_with_pads(&named, |draft| {
            let switched = named.iter().map(|id| match is_refill {
                true => draft.refill_pad(*id, switch.deadline),
                false => draft.switch_link(*id, request.as_ref(), switch.deadline),
            });
            switched.collect::<Result<Vec<NodeId>, PolicyError>>()
        })
        .await??;
    let ids = committed.outcome;
    // The admin member has no process of its own, so this one connects as it to make the switch.
    let is_admin = |id: &NodeId| state.node(*id).is_some_and(Node::is_admin);
    let is_own_turn = ids.iter().any(is_admin) && authority.is_serving().await?;
    let _own_link = if is_own_turn { Agent::start(authority.home().clone()).await.ok() } else { None };
    let is_connected = |id: &NodeId| is_admin(id) || connected.contains(id);
    let awaited: Vec<NodeId> = ids.iter().copied().filter(|id| is_connected(id)).collect();
    let state = await_switches(authority, &awaited, asked_at).await?;
    let nodes: Vec<&Node> = ids.iter().filter_map(|id| state.node(*id)).collect();
    for node in &nodes {
        let earlier = committed.before.node(node.id).map(|before| before.link.first_generation);
        describe_outcome(node, is_connected(&node.id), earlier != Some(node.link.first_generation));
    }
    report::print(switch.json.json, &nodes.iter().map(|node| pads::to_json(node)).collect(), "")?;
    let refusals = nodes.iter().filter(|node| node.link.is_settled).filter_map(|node| {
        let (name, module) = (names::label(node), &node.link.keys.module);
        match node.link.receipt?.refusal {
            Some(refusal) => Some(format!("{name} refused the module: {refusal}")),
            None if committed.after.node(node.id)?.link.intended_module == *module || request.is_none() => None,
            None => Some(format!("{name} kept {module}, as this authority was restored; run the command again")),
        }
    });
    match refusals.collect::<Vec<_>>() {
        none if none.is_empty() => Ok(()),
        refusals => Err(Failure::new(Exit::Other, or_dash(refusals))),
    }
}

/// Waits for a short time until the nodes have switched and connected again. Returns the state by then.
async fn await_switches(authority: &Authority, nodes: &[NodeId], since: Time) -> Result<Arc<State>, Failure> {
    let deadline = Instant::now() + CONFIRMATION_LIMIT;
    loop {
        let state = authority.state().await?;
        let back = connected_since(authority, nodes, since).await?;
        let is_back = |node: &Node| node.is_admin() || back.contains(&node.id);
        let is_done = nodes.iter().filter_map(|id| state.node(*id)).all(|node| node.link.is_settled && is_back(node));
        if is_done || Instant::now() >= deadline || !authority.is_serving().await? {
            return Ok(state);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Those of the nodes that are connected, and have been given a lease since this time.
async fn connected_since(authority: &Authority, nodes: &[NodeId], since: Time) -> Result<BTreeSet<NodeId>, Failure> {
    let presence = authority.presence_of(Some(&nodes.iter().copied().collect())).await?;
    Ok(presence.iter().filter(|one| one.is_connected && one.leased_at > since).map(|one| one.node).collect())
}

fn describe_outcome(node: &Node, was_connected: bool, has_new_pad: bool) {
    let (name, link) = (names::label(node), &node.link);
    if link.is_settled {
        let (generation, module, left) = (link.generation, &link.keys.module, link.switches_left);
        let done = if has_new_pad { "refilled the pad" } else { "switched the link" };
        say!("{done} of {name}: generation {generation}, module {module}; switches left: {left}");
    } else {
        let why = match (was_connected, link.is_refilling) {
            (true, _) => "has not confirmed the switch yet",
            (false, true) => "will refill its pad when it next connects",
            (false, false) => "will switch when it next connects",
        };
        let alarm = node.switch_due.map_or(String::new(), |due| format!("; an alarm follows at {}", when(due)));
        say!("warning: {name} {why}. Its old key is already refused{alarm}");
    }
    pads::warn_if_low(&node.name, link);
}
