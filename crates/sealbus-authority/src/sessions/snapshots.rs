//! What each node is given, and so all that it can know.

use sealbus_model::{NodeId, StreamId, Time};
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::snapshot::{NodeConfig, Path, Snapshot};

use super::provisioning::provisioning_for;
use crate::federation::{assignments_for, federation_state, imports_for, neighbour_roots};
use crate::identity::tables::Enrolment;
use crate::identity::{key_status, refused_keys, trusted_roots};
use crate::routing::{path_to_relay, relay_assignment, relay_neighbours, stream_access};
use crate::state::State;

impl State {
    /// All that one node is told: its certificate, its rights and keys, and what it is to carry. `None` for a node that
    /// has not joined.
    pub fn snapshot(&self, id: NodeId, now: Time) -> Option<Snapshot> {
        let node = self.node(id)?;
        let Enrolment::Joined { certificate, .. } = &node.enrolment else { return None };
        let is_a = |kind| node.kind == kind && node.revoked_at.is_none();
        let (is_member, is_relay, settings) = (is_a(NodeKind::Member), is_a(NodeKind::Relay), &self.settings);
        let streams = self
            .streams()
            .filter(|_| is_member)
            .filter_map(|stream| stream_access(self, stream, id, &|relay| path_to_relay(self, relay)));
        let carried = self.streams().filter(|_| is_relay).filter_map(|stream| relay_assignment(self, stream, id));
        let neighbours = if is_relay { relay_neighbours(self, id) } else { Vec::new() };
        let mut config = NodeConfig {
            revoked: node.revoked_at.is_some(),
            roles: node.roles.iter().cloned().collect(),
            certificate: certificate.clone(),
            keys: key_status(node),
            refused_keys: Default::default(),
            issuers: settings.retiring_root.iter().map(|old| old.endorsement.der.clone()).collect(),
            roots: trusted_roots(self),
            banned: settings.banned.clone(),
            successions: settings.successions.clone(),
            authority: settings.addresses_for(id),
            streams: streams.collect(),
            imported: imports_for(self, node, now),
            carried: carried.chain(assignments_for(self, id, now).into_iter().filter(|_| is_relay)).collect(),
            removed: if is_relay || is_a(NodeKind::Broker) { removed_streams(self) } else { Vec::new() },
            foreign_roots: neighbour_roots(self, &neighbours),
            neighbours,
            federation: federation_state(self, node, now),
            provisioning: None,
            broker_assignment: None,
        };
        config.refused_keys = match is_relay || is_a(NodeKind::Broker) {
            true => refused_keys(self.nodes(), now),
            false => refused_keys(dialled_relays(&config).filter_map(|id| self.node(id)), now),
        };
        let mut snapshot = Snapshot { revision: self.revision(), issued_at: now, head: self.head().clone(), config };
        snapshot.config.provisioning = is_a(NodeKind::Broker).then(|| provisioning_for(self, node, &snapshot).into());
        Some(snapshot)
    }
}

/// The relays that a member may dial.
fn dialled_relays(config: &NodeConfig) -> impl Iterator<Item = NodeId> {
    let own = config.streams.iter().map(|access| (&access.paths, &access.plans));
    let all = own.chain(config.imported.iter().map(|export| (&export.paths, &export.plans)));
    all.flat_map(|(paths, plans)| {
        let routes = plans.iter().flat_map(|plan| &plan.routes);
        paths.iter().chain(routes.map(|route| &route.path)).map(Path::relay)
    })
}

/// The streams of this domain and of its partners that have been removed.
fn removed_streams(state: &State) -> Vec<StreamId> {
    let foreign = state.federation_updates().flat_map(|update| &update.removed).map(|(id, _)| *id);
    state.settings.removed_streams.iter().map(|removed| removed.id).chain(foreign).collect()
}
