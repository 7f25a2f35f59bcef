//! Choosing the relay or the broker that keeps each stream's log.

use std::collections::{BTreeMap, BTreeSet};

use sealbus_model::{NodeId, StreamId};

use super::copies::{review_moves, usable_relays};
use super::runs::settle_cutoffs;
use super::tables::{OWNER, Stream};
use crate::identity::tables::{Node, NodeTag};
use crate::state::{Change, Draft, State, Touched};

impl State {
    /// The relay that has taken over from a drained one, of this domain or of a partner. `None` for any other relay.
    pub fn successor_of(&self, relay: NodeId) -> Option<NodeId> {
        let own = self.settings.drained.get(&relay).copied().filter(|id| self.relays().any(|node| node.id == *id));
        own.or_else(|| self.foreign_relays().find(|foreign| foreign.id == relay)?.successor)
    }
}

/// Marks a relay as drained to another, or with `None` as in use again.
pub(crate) fn set_successor(state: &mut State, relay: NodeId, successor: Option<NodeId>) {
    let existing: BTreeSet<NodeId> = state.nodes_tagged(NodeTag::Server).map(|node| node.id).collect();
    let drained = state.settings.edit_drained(OWNER);
    drained.retain(|id, _| *id != relay && existing.contains(id));
    if let Some(successor) = successor {
        drained.values_mut().filter(|next| **next == relay).for_each(|next| *next = successor);
        drained.insert(relay, successor);
    }
}

/// Gives each stream on relays its default relay, and each that is shared from JetStream its bridge.
///
/// A stream stays with its relay, where its log is, until that is drained or gone. Until it has a log, it prefers a
/// separate relay to the built-in one.
pub(crate) fn assign_relays(draft: &mut Draft<'_>, touched: &Touched) {
    let state = draft.state.clone();
    let exists = |node: &&Node| node.revoked_at.is_none() && (state.settings.has_relay || !node.is_built_in_relay());
    let is_shared = |stream: &Stream| !state.foreign_grants_on(&stream.name, draft.now).is_empty();
    let streams: Vec<&Stream> = (touched.streams().filter_map(|id| state.stream(id)))
        .filter(|stream| stream.is_routed() || (stream.is_in_jetstream() && is_shared(stream)))
        .collect();
    for stream in streams {
        let present = stream.relay.and_then(|id| state.node(id)).filter(exists);
        let successor = present.and_then(|node| state.successor_of(node.id));
        if present.is_some_and(|node| stream.is_relay_fixed || !node.is_built_in_relay()) && successor.is_none() {
            continue;
        }
        let rank = |node: &&Node| {
            (
                successor != Some(node.id),
                !stream.copy_relays.contains(&node.id),
                node.is_built_in_relay(),
                node.name.clone(),
            )
        };
        let (relay, name) = usable_relays(&state).min_by_key(rank).map(|node| (node.id, node.name.clone())).unzip();
        if relay != stream.relay {
            draft.changes.push(Change::StreamMoved { name: stream.name.clone(), relay: name });
            let moved = Stream { relay, is_relay_fixed: successor.is_some(), ..stream.clone() };
            draft.state.streams.edit(OWNER).insert(stream.id, moved);
        }
    }
}

/// Gives each stream in broker mode its broker.
///
/// A stream stays with its broker, where its log is. Its key changes whenever a process that held the key loses the
/// right to.
pub(crate) fn assign_brokers(draft: &mut Draft<'_>, touched: &Touched) {
    let concerned = |stream: &&Stream| stream.settings.broker.is_some() || stream.keyed_broker.is_some();
    for mut stream in
        touched.streams().filter_map(|id| draft.state.stream(id)).filter(concerned).cloned().collect::<Vec<_>>()
    {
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
        draft.state.streams.edit(OWNER).insert(stream.id, stream);
    }
}

/// Records the relays to which each of a stream's publishers is to publish, and then settles the cutoffs that are due.
///
/// A relay that publishers leave stays on the stream's routes until its log has expired or moved. `is_up` says whether
/// a relay is running, and gives `None` for one that is not in the network.
pub(crate) fn place_publishers(
    draft: &mut Draft<'_>,
    id: StreamId,
    placed: BTreeMap<NodeId, BTreeSet<NodeId>>,
    is_up: impl Fn(&NodeId) -> Option<bool>,
) {
    let mut stream = Stream::clone(&draft.state.streams[&id]);
    for (member, origins) in placed {
        let Some(publisher) = stream.publishers.get(&member).filter(|one| one.origins != origins) else { continue };
        // Any relay but the built-in one takes events while the authority is away, so it may hold runs that are unlisted.
        let may_hold_runs =
            |id: &&NodeId| stream.has_had_runs || !draft.state.node(**id).is_some_and(Node::is_built_in_relay);
        let has_log = |id: &&NodeId| {
            stream.settings.is_relayed() || (stream.settings.carrier.is_some() && draft.state.node(**id).is_none())
        };
        let left = publisher.origins.difference(&origins).filter(has_log).filter(may_hold_runs);
        let left: Vec<_> = left.map(|relay| (*relay, draft.now)).collect();
        stream.former_relays.extend(left);
        stream.publishers.update(&member, |publisher| publisher.origins = origins);
    }
    review_moves(draft, &mut stream, |relay| is_up(relay).is_some());
    settle_cutoffs(draft, &mut stream, is_up);
    draft.state.streams.edit(OWNER).insert(id, stream);
}
