//! TODO

use std::sync::Arc;

use sealbus_model::{NodeId, RunId};

/// How a subscriber knows a run's publisher.
pub(super) fn pseudonym(run: RunId) -> Arc<str> {
    format!("anonymous-{run:.8}").into()
}

/// A publisher's pseudonym is also its run's id.
pub(super) fn run_of(peer: NodeId) -> RunId {
    RunId::from_bytes(*peer.as_bytes())
}
