//! The names of publishers in a mesh.

use std::sync::Arc;

use sealbus_model::{NodeId, RunId};

/// The label by which a subscriber knows a run's publisher.
pub(super) fn pseudonym(run: RunId) -> Arc<str> {
    format!("anonymous-{run:.8}").into()
}

/// The id of a publisher's run, which has the same bytes as its peer id.
pub(super) fn run_of(peer: NodeId) -> RunId {
    RunId::from_bytes(*peer.as_bytes())
}
