//! Choosing the relay or the broker that keeps each stream's log.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sealbus_model::{NodeId, StreamId};

use super::runs::settle_cutoffs;
use super::tables::{OWNER, Stream};
use crate::identity::tables::Node;
use crate::state::{Change, Draft};

/// Gives each stream on relays its default relay.
///
/// A stream stays with its relay, where its log is, for as long as that relay exists. Until it has a log, it prefers a
/// separate relay to the built-in one.
pub(crate) fn assign_relays(draft: &mut Draft<'_>) {
    let has_built_in = draft.state.settings.has_relay;
    let exists = |node: &&Node| node.revoked_at.is_none() && (has_built_in || !node.is_built_in_relay());
    let listening = draft.state.relays().filter(exists).filter(|node| node.listens());
    let best = listening.min_by_key(|node| (node.is_built_in_relay(), node.name.clone())).cloned();
    let should_move = |stream: &&Stream| {
        let present = stream.relay.and_then(|id| draft.state.node(id));
        let stays = present.filter(exists).is_some_and(|node| stream.is_relay_fixed || !node.is_built_in_relay());
        stream.settings.is_relayed() && !stays && stream.relay != best.as_ref().map(|node| node.id)
    };
    for stream in draft.state.streams().filter(should_move).cloned().collect::<Vec<_>>() {
        let (relay, name) = best.as_ref().map(|node| (node.id, node.name.clone())).unzip();
        draft.changes.push(Change::StreamMoved { name: stream.name.clone(), relay: name });
        draft.state.streams.edit(OWNER).insert(stream.id, Stream { relay, is_relay_fixed: false, ..stream }.into());
    }
}

/// Gives each stream in broker mode its broker.
///
/// A stream stays with its broker, where its log is. Its key changes whenever a process that held the key loses the
/// right to.
pub(crate) fn assign_brokers(draft: &mut Draft<'_>) {
    let concerned = |stream: &&Stream| stream.settings.broker.is_some() || stream.keyed_broker.is_some();
    for mut stream in draft.state.streams().filter(concerned).cloned().collect::<Vec<_>>() {
        stream.relay.take_if(|id| draft.state.node(*id).is_none_or(|node| node.revoked_at.is_some()));
        let serving = draft.state.serving_broker(&stream, draft.state.domain()).and_then(Result::ok);
        let (serving, holder) = serving.map(|(broker, _)| (broker.id, broker.keys)).unzip();
        if let (None, Some(id)) = (stream.relay, serving) {
            stream.relay = Some(id);
            draft
                .changes
                .push(Change::StreamMoved { name: stream.name.clone(), relay: draft.state.relay_name(id).cloned() });
        }

        if std::mem::replace(&mut stream.keyed_broker, holder).is_some_and(|earlier| Some(earlier) != holder) {
            draft.streams_to_rotate.insert(stream.id);
            draft.changes.push(Change::Rotated { stream: stream.name.clone() });
        }
        draft.state.streams.edit(OWNER).insert(stream.id, Arc::new(stream));
    }
}

/// Records the relays to which each of a stream's publishers is to publish, and then settles the cutoffs that are due.
///
/// A relay that publishers leave stays on the stream's routes until its log has expired. `is_up` says whether a relay
/// is running, and gives `None` for one that is not in the network.
pub(crate) fn place_publishers(
    draft: &mut Draft<'_>,
    id: StreamId,
    placed: BTreeMap<NodeId, BTreeSet<NodeId>>,
    is_up: impl Fn(&NodeId) -> Option<bool>,
) {
    let mut stream = Stream::clone(&draft.state.streams[&id]);
    for (publisher, origins) in placed {
        let Some(publisher) = stream.publishers.get_mut(&publisher) else { continue };
        // Any relay but the built-in one takes events while the authority is away, so it may hold runs that are unlisted.
        let may_hold_runs =
            |id: &&NodeId| stream.has_had_runs || !draft.state.node(**id).is_some_and(Node::is_built_in_relay);
        let left =
            publisher.origins.difference(&origins).filter(|_| stream.settings.is_relayed()).filter(may_hold_runs);
        stream.former_relays.extend(left.map(|relay| (*relay, draft.now)));
        publisher.origins = origins;
    }
    settle_cutoffs(draft, &mut stream, is_up);
    draft.state.streams.edit(OWNER).insert(id, stream.into());
}
