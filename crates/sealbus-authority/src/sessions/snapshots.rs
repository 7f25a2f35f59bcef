//! What each node is given, and so all that it can know.

use sealbus_model::{NodeId, Time};
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::snapshot::{NodeConfig, Snapshot, StreamAccess};

use super::general::general_config;
use super::provisioning::provisioning_for;
use crate::federation::{assignments_for, imports_for};
use crate::policy::Lists;
use crate::policy::tables::Stream;
use crate::routing::{path_to_relay, relay_assignment, stream_access, streams_at};
use crate::state::State;

impl State {
    /// All that one node is told: its certificate, its rights and keys, and what it is to carry. `None` for a node that
    /// has not joined.
    pub fn snapshot(&self, id: NodeId, now: Time) -> Option<Snapshot> {
        let node = self.node(id)?;
        let streams = self.streams_of(id).filter(|_| node.is_a(NodeKind::Member));
        let carried = streams_at(self, id).filter_map(|stream| relay_assignment(self, stream, id, Lists::Whole));
        let carried = carried.chain(assignments_for(self, id, now)).filter(|_| node.is_a(NodeKind::Relay)).collect();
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

/// A member's access to one of its own domain's streams.
pub(super) fn own_access(state: &State, stream: &Stream, member: NodeId, lists: Lists) -> Option<StreamAccess> {
    stream_access(state, stream, member, &|relay| path_to_relay(state, relay), lists)
}
