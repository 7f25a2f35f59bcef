//! What a change means for who holds which keys, as the audit log tells it.

use std::collections::{BTreeMap, BTreeSet};

use sealbus_model::{NodeId, Principal, View, ViewId};

use super::facts::{fact_about, fact_on_stream};
use super::log::{Fact, kind};
use super::tables::Text;
use crate::policy::tables::{Stream, changed_members};
use crate::state::State;

/// The facts about access, history and new keys, for each stream that differs between the two states.
pub(super) fn access_changes(before: &State, after: &State) -> Vec<Fact> {
    let mut facts = Vec::new();
    let name = |id| after.member(id).or_else(|| before.member(id)).map_or(format!("{id}"), |one| one.name.to_string());
    for (old, stream) in after.stream_changes(before).filter_map(|(old, new)| Some((old, new?))) {
        facts.extend(present_access_facts([before, after], old, stream, &name).chain(history_facts(
            [before, after],
            old,
            stream,
            &name,
        )));
        facts.extend(key_facts(old, stream));
    }
    for removed in after.stream_changes(before).filter_map(|(old, new)| old.filter(|_| new.is_none())) {
        let mut emptied = removed.clone();
        (emptied.readers, emptied.keyed_broker) = Default::default();
        facts.extend(present_access_facts([before, after], Some(removed), &emptied, &name));
    }
    facts
}

/// A fact for each member or broker whose view has changed. A member reads what its nodes do together. Access that ends
/// comes first, since a name can pass from one member to another.
fn present_access_facts(
    states: [&State; 2],
    old: Option<&Stream>,
    stream: &Stream,
    name: &dyn Fn(NodeId) -> String,
) -> impl Iterator<Item = Fact> {
    let changed = changed_members(old, Some(stream));
    let members: BTreeMap<NodeId, BTreeSet<NodeId>> = changed.iter().filter_map(|id| siblings(states, *id)).collect();
    let holders = |stream: &Stream| -> BTreeMap<NodeId, View> {
        let broker =
            stream.keyed_broker.and(stream.relay).zip(stream.live_views().next().map(|(_, full, _)| full.clone()));
        let together = |nodes: &BTreeSet<NodeId>| {
            let views = nodes.iter().filter_map(|id| Some(stream.reading(*id)?.1.clone()));
            let both = views.reduce(|all, one| View::new(all.scopes().iter().chain(one.scopes()).cloned()));
            Some((*nodes.first()?, both?))
        };
        members.values().filter_map(together).chain(broker).collect()
    };
    let (before, after) = (old.map(holders).unwrap_or_default(), holders(stream));
    let ended = before.keys().filter(|id| !after.contains_key(id)).map(|id| (*id, None));
    let begun = after.iter().filter(|(id, view)| before.get(id) != Some(view)).map(|(id, view)| (*id, Some(view)));
    let tell = |(id, view): (NodeId, Option<&View>)| {
        let text = format!("can read of {}: {}", stream.name, view.map_or("nothing".into(), View::to_string));
        Fact { stream: Some(stream.name.clone()), view: view.cloned(), ..fact_about(kind::ACCESS, name(id), text) }
    };
    ended.chain(begun).map(tell).collect::<Vec<_>>().into_iter()
}

/// The id of a node's member, with all the nodes that the member has in either state.
fn siblings(states @ [before, after]: [&State; 2], id: NodeId) -> Option<(NodeId, BTreeSet<NodeId>)> {
    let node = after.member(id).or_else(|| before.member(id))?;
    let named = states.into_iter().flat_map(|state| state.members_with(&Principal::Member(node.name.clone())));
    Some((
        node.member_id,
        named.filter(|other| other.member_id == node.member_id).map(|other| other.id).chain([id]).collect(),
    ))
}

/// A fact for each reader or broker that has been given earlier events.
fn history_facts(
    states: [&State; 2],
    old: Option<&Stream>,
    stream: &Stream,
    name: &dyn Fn(NodeId) -> String,
) -> impl Iterator<Item = Fact> {
    let changed = changed_members(old, Some(stream)).into_iter().filter_map(|id| Some((id, stream.readers.get(&id)?)));
    let all = changed.flat_map(|(id, reader)| reader.intervals.iter().map(move |held| (id, held)));
    let new = all.filter(move |(id, held)| {
        let has = |stream: &Stream, id| stream.readers.get(&id).is_some_and(|reader| reader.intervals.contains(held));
        // What a member has been given is told once, whichever of its nodes have it.
        let is_told = |other| old.is_some_and(|old| has(old, other)) || (other < *id && has(stream, other));
        held.is_history && !siblings(states, *id).is_some_and(|(_, nodes)| nodes.into_iter().any(is_told))
    });
    // A broker is given every key of the full view.
    let has_moved =
        |id: &NodeId| old.is_some_and(|old| old.has_had_runs && old.keyed_broker.and(old.relay) != Some(*id));
    let broker = stream.keyed_broker.and(stream.relay).filter(has_moved).map(|id| (id, ViewId::FULL, 0, None));
    new.map(|(id, held)| (id, held.interval.view, held.interval.from, held.granted.as_ref())).chain(broker).filter_map(
        move |(id, view, from, granted)| {
            let record = stream.views.get(&view)?;
            let first = record.keys.values().find(|key| key.end.is_none_or(|end| from < end.policy))?;
            let shown = granted.unwrap_or(&record.view);
            let text = format!("can read of {} since {}: {shown}", stream.name, first.made_at);
            let (stream, view, since) = (Some(stream.name.clone()), Some(shown.clone()), Some(Text(first.made_at)));
            Some(Fact { stream, view, since, ..fact_about(kind::HISTORY, name(id), text) })
        },
    )
}

/// A fact for each view that has a new key.
fn key_facts(old: Option<&Stream>, stream: &Stream) -> impl Iterator<Item = Fact> {
    let known: BTreeMap<_, _> = old.into_iter().flat_map(Stream::live).map(|(id, _, key)| (id, key.version)).collect();
    stream.live().filter(move |(id, _, key)| known.get(id) != Some(&key.version)).map(|(id, record, key)| {
        let text = format!("has key {} for the readers of view {id}: {}", key.version, record.view);
        Fact { view: Some(record.view.clone()), ..fact_on_stream("key", stream.name.clone(), text) }
    })
}
