//! What each node is given, and so all that it can know.

use sealbus_model::{NodeId, StreamId, Time};
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::snapshot::{NodeConfig, RelayAssignment, Snapshot, StreamAccess};

use super::provisioning::provisioning_for;
use crate::federation::{assignments_for, federation_state, imports_for, neighbour_roots};
use crate::identity::tables::{Enrolment, Node, NodeTag};
use crate::identity::{key_status, refused_keys, trusted_roots};
use crate::policy::tables::Stream;
use crate::routing::{Lists, path_to_relay, relay_assignment, relay_neighbours, stream_access, streams_at};
use crate::state::State;

impl State {
    /// All that one node is told: its certificate, its rights and keys, and what it is to carry. `None` for a node that
    /// has not joined.
    pub fn snapshot(&self, id: NodeId, now: Time) -> Option<Snapshot> {
        let node = self.node(id)?;
        let streams = self.streams_of(id).filter(|_| node.is_a(NodeKind::Member));
        let carried = streams_at(self, id).filter_map(|stream| relay_assignment(self, stream, id, Lists::Whole));
        let mut carried: Vec<RelayAssignment> =
            carried.chain(assignments_for(self, id, now)).filter(|_| node.is_a(NodeKind::Relay)).collect();
        carried.sort_by_key(|assignment| assignment.stream.id);
        let config = NodeConfig {
            streams: streams.filter_map(|stream| own_access(self, stream, id, Lists::Whole)).collect(),
            imported: imports_for(self, node, now),
            carried,
            ..general_config(self, node, now)?
        };
        let mut snapshot = Snapshot { revision: self.revision(), issued_at: now, head: self.head().clone(), config };
        let provisioning = node.is_a(NodeKind::Broker).then(|| provisioning_for(self, node, &snapshot).into());
        snapshot.config.provisioning = provisioning;
        Some(snapshot)
    }
}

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

/// A member's access to one of its own domain's streams.
pub(super) fn own_access(state: &State, stream: &Stream, member: NodeId, lists: Lists) -> Option<StreamAccess> {
    stream_access(state, stream, member, &|relay| path_to_relay(state, relay), lists)
}

/// The streams of this domain and of its partners that have been removed.
fn removed_streams(state: &State) -> Vec<StreamId> {
    let foreign = state.federation_updates().flat_map(|update| &update.removed).map(|(id, _)| *id);
    state.settings.removed_streams.iter().map(|removed| removed.id).chain(foreign).collect()
}
