//! The presence that a server keeps in memory.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;
use sealbus_authority::{Presence, SessionId};
use sealbus_model::NodeId;

/// The presence of one server's sessions. With SQLite, it also has what an earlier server left.
#[derive(Default)]
pub(super) struct OwnPresence(Mutex<BTreeMap<(NodeId, SessionId), Presence>>);

impl OwnPresence {
    pub(super) fn put(&self, session: SessionId, presence: &Presence) {
        match presence.is_worth_keeping() {
            true => self.0.lock().insert((presence.node, session), presence.clone()),
            false => self.0.lock().remove(&(presence.node, session)),
        };
    }

    pub(super) fn remove(&self, node: NodeId, session: SessionId) {
        self.0.lock().remove(&(node, session));
    }

    /// That of these nodes, or of all.
    pub(super) fn of(&self, nodes: Option<&BTreeSet<NodeId>>) -> Vec<(SessionId, Presence)> {
        let all = self.0.lock();
        let copy = |((_, session), one): (&(NodeId, SessionId), &Presence)| (*session, one.clone());
        match nodes {
            Some(nodes) => nodes.iter().flat_map(|id| all.range((*id, 0)..=(*id, SessionId::MAX))).map(copy).collect(),
            None => all.iter().map(copy).collect(),
        }
    }
}
