//! `members`: lists the members, relays and brokers of the domain.

use sealbus_authority::{Enrolment, Node};
use sealbus_server::authority::Authority;
use serde_json::json;

use crate::commands::shared::describe::keys;
use crate::commands::shared::describe::nodes::{attachments, by_member, roles, standing};
use crate::failure::Failure;
use crate::report::{self, or_dash, table};

pub(crate) async fn list(authority: &Authority, as_json: bool) -> Result<(), Failure> {
    let state = authority.state().await?;
    let members = by_member(state.nodes().filter(|node| state.settings().has_relay || !node.is_built_in_relay()));
    let count = |nodes: &[&Node]| nodes.iter().filter(|node| node.revoked_at.is_none() && node.has_joined()).count();
    let json = |nodes: &Vec<&Node>| {
        let node = nodes[0];
        let expires = match &node.enrolment {
            Enrolment::Joined { certificate, .. } => Some(certificate.expires_at.to_string()),
            Enrolment::Invited { .. } => None,
        };
        json!({
            "name": node.name.local(), "id": node.id.to_string(), "kind": node.kind.to_string(),
            "state": standing(node), "nodes": count(nodes), "roles": roles(&state, node),
            "attributes": node.profile.attributes, "operator": node.profile.is_operator,
            "address": node.address, "certificate_expires": expires,
            "at": attachments(&state, node), "fingerprint": keys::fingerprint(node), "keys": keys::to_json(node),
        })
    };
    let row = |nodes: &Vec<&Node>| {
        let (node, more) = (nodes[0], Some(count(nodes)).filter(|count| *count > 1));
        [
            node.name.local().into(),
            if node.profile.is_operator { "operator".into() } else { node.kind.to_string() },
            format!("{}{}", standing(node), more.map_or(String::new(), |count| format!(" ({count} nodes)"))),
            or_dash(roles(&state, node)),
            or_dash(&node.address),
            or_dash(attachments(&state, node)),
        ]
    };
    report::print(
        as_json,
        &members.iter().map(json).collect(),
        &table(["NAME", "KIND", "STATE", "ROLES", "ADDRESS", "ATTACHES AT"], members.iter().map(row)),
    )
}
