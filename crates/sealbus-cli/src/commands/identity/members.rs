//! `members`: lists the nodes of the domain.

use sealbus_authority::{Enrolment, Node};
use sealbus_net::system_time;
use sealbus_server::authority::Authority;
use serde_json::json;

use crate::commands::shared::describe::keys;
use crate::failure::Failure;
use crate::report::{self, or_dash, table};

pub(crate) async fn list(authority: &Authority, as_json: bool) -> Result<(), Failure> {
    let state = authority.state().await?;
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
            "state": enrolment_state(node),
            "roles": roles(node), "address": node.address, "certificate_expires": expires,
            "at": at(node), "fingerprint": keys::fingerprint(node), "keys": keys::to_json(node),
        })
    };
    let row = |node: &&Node| {
        [
            node.name.local().into(),
            node.kind.to_string(),
            enrolment_state(node).into(),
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

fn enrolment_state(node: &Node) -> &'static str {
    match node.enrolment {
        _ if node.revoked_at.is_some() => "revoked",
        Enrolment::Joined { .. } => "joined",
        Enrolment::Invited { expires_at, .. } if expires_at <= system_time() => "expired",
        Enrolment::Invited { .. } => "invited",
    }
}
