//! Choosing the relays that keep a stream's copies, and following the moves of its logs from one relay to another.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use sealbus_model::{NodeId, StreamId};

use super::tables::{LogMove, OWNER, Stream, cutoff_requests};
use crate::audit::tables::AlarmCause;
use crate::identity::tables::Node;
use crate::state::{Change, Draft, PolicyError, State, Touched, require};

/// The most copies of a stream. A publisher sends to each, and attaches at no more relays than this.
const MAX_COPIES: u8 = 8;

/// The relays that can be given a log.
pub(crate) fn usable_relays(state: &State) -> impl Iterator<Item = &Node> {
    state.relays().filter(|node| node.listens() && !state.settings.drained.contains_key(&node.id))
}

/// Fails unless the domain's relays can keep as many copies as the stream asks for.
pub(crate) fn require_room_for_copies(state: &State, stream: &Stream) -> Result<(), PolicyError> {
    let (copies, relays) = (stream.settings.copies, usable_relays(state).count());
    require((1..=MAX_COPIES).contains(&copies), "a stream has from 1 to 8 copies")?;
    require(
        copies == 1 || relays >= copies.into(),
        PolicyError::TooFewRelays { stream: stream.name.clone(), copies, relays },
    )
}

/// Gives each stream as many copy relays as it is to have copies. The log of one that it loses is moved.
pub(crate) fn assign_copy_relays(draft: &mut Draft<'_>, touched: &Touched) {
    let is_concerned = |stream: &&Stream| stream.settings.copies > 1 || !stream.copy_relays.is_empty();
    for mut stream in
        touched.streams().filter_map(|id| draft.state.stream(id)).filter(is_concerned).cloned().collect::<Vec<_>>()
    {
        let (chosen, earlier) = (choose_copy_relays(&draft.state, &stream), std::mem::take(&mut stream.copy_relays));
        stream.copy_relays = chosen.iter().copied().collect();
        if let Some(first) = chosen.first().filter(|_| stream.relay.is_none_or(|relay| !chosen.contains(&relay))) {
            stream.relay = Some(*first);
        }
        stream.is_relay_fixed |= !chosen.is_empty();
        for left in earlier.iter().filter(|id| !chosen.contains(id)) {
            // The stream's own relay keeps its log, and must stay on the routes even if no publisher sends to it.
            stream.former_relays.insert(*left, draft.now);
            (stream.relay != Some(*left)).then(|| stream.begin_move(*left, draft.now));
        }
        // A new copy lacks the past until its relay says otherwise.
        let has_past = !stream.is_new(draft.now);
        for new in stream.copy_relays.difference(&earlier).filter(|_| has_past) {
            draft.raise(*new, AlarmCause::FewCopies { stream: stream.name.clone() });
        }
        if stream.copy_relays != earlier && !chosen.is_empty() {
            let relays = chosen.iter().filter_map(|id| draft.state.relay_name(*id).cloned()).collect();
            draft.changes.push(Change::CopiesPlaced { name: stream.name.clone(), relays });
        }
        draft.state.streams.edit(OWNER).insert(stream.id, stream);
    }
}

/// The relays that are to keep the stream's copies, the best first. A relay keeps its copy while it is away.
fn choose_copy_relays(state: &State, stream: &Stream) -> Vec<NodeId> {
    let wanted = if stream.settings.has_log_on_relays() { stream.settings.copies } else { 0 };
    let kept = Vec::from_iter(usable_relays(state).map(|node| node.id).filter(|id| stream.copy_relays.contains(id)));
    if wanted > 1 && kept.len() == usize::from(wanted) && stream.relay.is_some_and(|own| kept.contains(&own)) {
        return kept;
    }
    let successors: BTreeSet<NodeId> = stream.copy_relays.iter().filter_map(|id| state.successor_of(*id)).collect();
    let rank = |node: &&Node| {
        let current = stream
            .publishers
            .iter()
            .filter(|(id, one)| one.current.is_some() && !state.node(**id).is_some_and(Node::is_admin));
        let attached = current.filter(|(id, _)| state.member(**id).is_some_and(|member| member.at.contains(&node.id)));
        let is_named = stream.is_relay_fixed && stream.relay == Some(node.id);
        let is_kept = (is_named, stream.copy_relays.contains(&node.id), successors.contains(&node.id));
        (Reverse(is_kept), Reverse(attached.count()), node.is_built_in_relay(), node.health.is_away, node.name.clone())
    };
    let mut relays: Vec<&Node> = usable_relays(state).filter(|_| wanted > 1).collect();
    relays.sort_by_cached_key(rank);
    relays.into_iter().take(wanted.into()).map(|node| node.id).collect()
}

/// Starts the moves that a drained relay calls for, and drops those that have lost their purpose. Call this once the
/// publishers have been placed. `exists` says whether a relay is in the network.
pub(super) fn review_moves(draft: &mut Draft<'_>, stream: &mut Stream, exists: impl Fn(&NodeId) -> bool) {
    let state = &draft.state;
    let earlier = stream
        .former_relays
        .keys()
        .chain(stream.one_publisher_of_each_origin().flat_map(|publisher| &publisher.origins));
    let drained = earlier.filter(|id| state.successor_of(**id).is_some());
    drained.copied().collect::<Vec<_>>().into_iter().for_each(|relay| stream.begin_move(relay, draft.now));
    let current = stream.one_publisher_of_each_origin().filter(|publisher| publisher.current.is_some());
    let sends_to_several = current.clone().any(|one| one.origins.len() > 1);
    let in_use: BTreeSet<NodeId> = current.flat_map(|one| &one.origins).chain(&stream.copy_relays).copied().collect();
    for (from, LogMove { since, .. }) in std::mem::take(&mut stream.moves) {
        let is_own = state.node(from).is_some();
        let to: BTreeSet<NodeId> = match state.successor_of(from) {
            _ if is_own && !stream.copy_relays.is_empty() => stream.copy_relays.clone(),
            successor => successor.or(stream.relay.filter(|_| is_own)).into_iter().filter(&exists).collect(),
        };
        let is_left = stream.former_relays.contains_key(&from) && !in_use.contains(&from) && !to.contains(&from);
        if stream.settings.has_log_on_relays() && exists(&from) && is_left && !to.is_empty() {
            stream.moves.insert(from, LogMove { to, since });
        }
    }
    stream.has_copies |= !stream.moves.is_empty() || !stream.copy_relays.is_empty() || sends_to_several;
}

/// Takes a relay's word that its log has closed, and that these relays have all of it.
pub(super) fn finish_move(
    draft: &mut Draft<'_>,
    stream: StreamId,
    from: NodeId,
    kept_by: &BTreeSet<NodeId>,
) -> Option<()> {
    let mut stream = draft.state.stream(stream)?.clone();
    let LogMove { to, .. } = stream.moves.remove(&from)?;
    (kept_by.is_superset(&to) && cutoff_requests(&stream, from).is_empty()).then_some(())?;
    stream.former_relays.remove(&from);
    stream.publishers.update_where(|one| one.origins.contains(&from), |_, one| _ = one.origins.remove(&from));
    // Such a relay now has runs of publishers that do not send to it, so it is read as an earlier log is.
    let current = || stream.publishers.values().filter(|publisher| publisher.current.is_some());
    let unlisted =
        to.iter().filter(|id| !stream.copy_relays.contains(id) && current().any(|one| !one.origins.contains(id)));
    stream.former_relays.extend(unlisted.map(|id| (*id, draft.now)).collect::<Vec<_>>());
    let names = |ids: &BTreeSet<NodeId>| ids.iter().filter_map(|id| draft.state.relay_name(*id).cloned()).collect();
    let (from, to) = (draft.state.relay_name(from)?.clone(), names(&to));
    draft.changes.push(Change::LogMoved { name: stream.name.clone(), from, to });
    draft.state.streams.edit(OWNER).insert(stream.id, stream);
    Some(())
}
