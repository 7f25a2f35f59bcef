//! What a node is told whatever its streams are.

use sealbus_model::{StreamId, Time};
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::snapshot::NodeConfig;

use crate::federation::{federation_state, neighbour_roots};
use crate::identity::tables::{Enrolment, Node, NodeTag};
use crate::identity::{key_status, refused_keys, trusted_roots};
use crate::routing::relay_neighbours;
use crate::state::State;

/// The part of a node's config that is of no one stream. `None` for a node that has not joined.
pub(super) fn general_config(state: &State, node: &Node, now: Time) -> Option<NodeConfig> {
    let Enrolment::Joined { certificate, .. } = &node.enrolment else { return None };
    let (is_server, settings) = (node.is_a(NodeKind::Relay) || node.is_a(NodeKind::Broker), &state.settings);
    let neighbours = if node.is_a(NodeKind::Relay) { relay_neighbours(state, node.id) } else { Vec::new() };
    // A member meets only relays.
    let met = match is_server {
        true => Some(NodeTag::HasRefusedKeys),
        false => node.is_a(NodeKind::Member).then_some(NodeTag::Server),
    };
    Some(NodeConfig {
        revoked: node.revoked_at.is_some(),
        roles: node.roles.iter().cloned().collect(),
        is_operator: state.is_operator(node.id),
        certificate: certificate.clone(),
        keys: key_status(node),
        refused_keys: refused_keys(met.into_iter().flat_map(|tag| state.nodes_tagged(tag)), now),
        issuers: settings.retiring_root.iter().map(|old| old.endorsement.der.clone()).collect(),
        roots: trusted_roots(state),
        banned: settings.banned.clone(),
        successions: settings.successions.clone(),
        authority: settings.addresses_for(node.id),
        streams: Default::default(),
        imported: Default::default(),
        carried: Default::default(),
        removed: if is_server { removed_streams(state) } else { Vec::new() },
        foreign_roots: neighbour_roots(state, &neighbours),
        neighbours,
        federation: federation_state(state, node, now),
        provisioning: None,
        broker_assignment: None,
    })
}

/// The streams of this domain and of its partners that have been removed.
fn removed_streams(state: &State) -> Vec<StreamId> {
    let foreign = state.federation_updates().flat_map(|update| &update.removed).map(|(id, _)| *id);
    state.settings.removed_streams.iter().map(|removed| removed.id).chain(foreign).collect()
}
