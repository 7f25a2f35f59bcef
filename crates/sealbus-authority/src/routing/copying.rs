//! Which relays copy from which.

use std::collections::BTreeSet;

use sealbus_model::NodeId;
use sealbus_proto::wire::erasures;
use sealbus_proto::wire::snapshot::{CopySource, Copying};

use super::network::path_to_relay;
use crate::policy::policy_key;
use crate::policy::tables::{Stream, cutoff_requests};
use crate::state::State;

impl State {
    /// The relays from which this one copies a stream, each with whether it copies all of that one's log.
    ///
    /// A copy relay takes all from every other origin, and so does the relay to which a log moves. Two relays at which a
    /// publisher attaches keep that publisher's batches for each other.
    pub fn copy_sources(&self, stream: &Stream, relay: NodeId) -> Vec<(NodeId, bool)> {
        let Some(routing) =
            self.routing(stream.id).filter(|_| stream.has_copies && stream.settings.has_log_on_relays())
        else {
            return Vec::new();
        };
        let are_linked =
            |one: NodeId, other: NodeId| self.network().links.contains_key(&[one.min(other), one.max(other)]);
        // Another domain's relay can be reached only over a link. Copy relays that have none copy from one that has.
        let is_nearest = |source: NodeId| {
            self.node(source).is_some()
                || are_linked(relay, source)
                || stream.copy_relays.iter().all(|other| !are_linked(*other, source))
        };
        let shared = routing.sources.iter().filter(|group| group.publishers > 0 && group.origins.contains(&relay));
        let shared: BTreeSet<NodeId> = shared.flat_map(|group| &group.origins).copied().collect();
        let describe = |source: NodeId| {
            let is_whole = (stream.copy_relays.contains(&relay) && is_nearest(source))
                || stream.moves.get(&source).is_some_and(|one| one.to.contains(&relay));
            (source != relay && (is_whole || shared.contains(&source))).then_some((source, is_whole))
        };
        routing.origins().into_iter().filter_map(describe).collect()
    }
}

/// A relay's part in the copying of a stream.
pub(super) fn copying_of(state: &State, stream: &Stream, relay: NodeId) -> Copying {
    let source = |(id, is_whole): (NodeId, bool)| {
        let (name, is_paused) = (state.relay_name(id)?.clone(), !cutoff_requests(stream, id).is_empty());
        Some(CopySource {
            id,
            name,
            path: path_to_relay(state, id).filter(|_| state.node(relay).is_some()),
            is_whole,
            is_moving: stream.moves.contains_key(&id),
            is_paused,
        })
    };
    let origins =
        state.routing(stream.id).filter(|_| stream.has_copies).map(|routing| routing.origins()).unwrap_or_default();
    let copies_from_it = |other: &NodeId| state.copy_sources(stream, *other).iter().any(|(id, _)| *id == relay);
    let moving = stream.moves.get(&relay);
    let copiers: BTreeSet<_> =
        moving.map_or_else(|| origins.into_iter().filter(copies_from_it).collect(), |one| one.to.clone());
    let key_of = |id: NodeId| policy_key(state, stream.id, id).filter(|_| stream.settings.partition_by.is_some());
    let seal = |id: &NodeId| Some((*id, erasures::seal(stream.erasure_orders().rev(), &key_of(*id)?)?));
    Copying {
        erasures: copiers.iter().filter_map(seal).collect(),
        erasure_key: key_of(relay).filter(|_| stream.has_copies),
        sources: state.copy_sources(stream, relay).into_iter().filter_map(source).collect(),
        copiers,
        moving_since: moving.map(|one| one.since),
    }
}
