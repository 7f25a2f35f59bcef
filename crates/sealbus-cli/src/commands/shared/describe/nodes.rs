//! Nodes, and the members that they make up.

use std::collections::BTreeMap;

use sealbus_authority::{Enrolment, Node, State};
use sealbus_net::system_time;

/// The records of each member, relay and broker, by name. The first of each stands for it: one that has joined if any
/// has.
pub(crate) fn by_member<'a>(nodes: impl Iterator<Item = &'a Node>) -> Vec<Vec<&'a Node>> {
    let mut members = BTreeMap::<_, Vec<&Node>>::new();
    nodes.for_each(|node| members.entry(node.member_id()).or_default().push(node));
    let mut members: Vec<Vec<&Node>> = members.into_values().collect();
    let rank = |node: &&Node| (node.revoked_at.is_some(), !node.has_joined(), standing(node) != "invited");
    members.iter_mut().for_each(|nodes| nodes.sort_by_key(rank));
    members.sort_by_key(|nodes| (&nodes[0].name, nodes[0].revoked_at.is_none()));
    members
}

pub(crate) fn standing(node: &Node) -> &'static str {
    match node.enrolment {
        _ if node.revoked_at.is_some() => "revoked",
        _ if node.is_vacant() => "no node",
        _ if node.reusable.as_ref().is_some_and(|terms| terms.expires_at.is_some_and(|at| at <= system_time())) => {
            "expired"
        }
        _ if node.reusable.is_some() => "reusable",
        Enrolment::Joined { .. } => "joined",
        Enrolment::Invited { expires_at, .. } if expires_at <= system_time() => "expired",
        Enrolment::Invited { .. } => "invited",
    }
}

pub(crate) fn roles(state: &State, node: &Node) -> Vec<String> {
    node.roles.iter().map(|role| role.seen_from(state.domain())).collect()
}

/// The relays at which it attaches, or none if it may use any.
pub(crate) fn attachments<'a>(state: &'a State, node: &Node) -> Vec<&'a str> {
    node.at.iter().filter_map(|id| Some(state.node(*id)?.name.local())).collect()
}
