//! Working out, from what a draft has changed, which streams and members its end must look at.
//!
//! It goes by the records alone, so no step has to say what it touched, and none can forget to.

use std::collections::BTreeSet;

use sealbus_model::{Grant, NodeId, Principal, Time};

use crate::federation::tables::Partner;
use crate::identity::tables::NodeTag;
use crate::policy::tables::{ReaderTag, Stream, StreamTag, changed_members};
use crate::state::{Draft, Extent, Member, State, Touched};

/// Every stream, to this extent.
pub(super) fn all_streams(state: &State, extent: &Extent) -> Touched {
    let mut touched = Touched::default();
    state.streams.keys().for_each(|id| touched.set(*id, extent.clone()));
    touched
}

/// The streams and members on which the draft's changes, or the time, can have an effect.
pub(super) fn touched_by(draft: &Draft<'_>) -> Touched {
    let (before, state, now) = (&draft.before, &draft.state, draft.now);
    let differs_for_all = state.differs_for_all(before);
    let has_other_entries = differs_for_all && entry_points(before) != entry_points(state);
    if draft.reviews_all || has_other_entries || state.is_recovering() || before.is_recovering() {
        return all_streams(state, &Extent::Holders);
    }
    let mut touched =
        if differs_for_all { all_streams(state, &Extent::Members([].into())) } else { Touched::default() };
    draft.streams_to_rotate.iter().for_each(|id| touched.add(*id, []));
    state.streams_due(now).for_each(|stream| touched.add(stream.id, stream.members_due(now)));
    state.streams_tagged(StreamTag::OldRules).for_each(|stream| touched.set(stream.id, Extent::Holders));
    for (old, new) in state.stream_changes(before) {
        new.into_iter().for_each(|new| add_stream(&mut touched, old, new));
    }
    for (grant, _) in state.grant_changes(before) {
        add_grant(&mut touched, [before, state], grant);
    }
    for id in state.changed_nodes(before) {
        add_member(&mut touched, [before, state], id, now);
    }
    for (_, old, new) in state.partners.changes_since(&before.partners) {
        if old.map(|one| (&one.last_update, &one.excluded)) != new.map(|one| (&one.last_update, &one.excluded)) {
            old.into_iter().chain(new).for_each(|partner| add_partner(&mut touched, [before, state], partner));
        }
    }
    for (_, old, new) in state.reservations.changes_since(&before.reservations) {
        old.into_iter().chain(new).flat_map(|one| one.streams()).for_each(|stream| touched.add(stream, []));
    }
    // A partner's grant may run out while that partner is away.
    let subgrants = state.federation_updates().flat_map(|update| &update.subgrants);
    let expired = subgrants.filter(|grant| grant.until.is_some_and(|until| until <= now));
    expired.filter_map(|grant| state.stream_named(&grant.stream)).for_each(|stream| touched.add(stream.id, []));
    touched.retain(|id| state.streams.contains_key(id));
    touched
}

/// All that decides which relays a member can dial.
fn entry_points(state: &State) -> impl PartialEq {
    let own = state.nodes_tagged(NodeTag::Server).map(|node| (node.id, node.has_joined() && node.listens()));
    let foreign = state.foreign_relays().map(|relay| (relay.id, relay.listens));
    (state.settings.has_relay, own.chain(foreign).collect::<Vec<_>>())
}

fn add_stream(touched: &mut Touched, old: Option<&Stream>, new: &Stream) {
    let Some(old) = old.filter(|old| old.settings == new.settings) else { return touched.set(new.id, Extent::Holders) };
    touched.add(new.id, changed_members(Some(old), Some(new)));
    // What a narrowed reader is owed depends on the oldest keys.
    if *old.views != *new.views {
        touched.add(new.id, new.readers.tagged(ReaderTag::HasWithdrawal).map(|(id, _)| *id));
    }
}

/// Adds a grant's stream, with those who hold the grant or held it.
fn add_grant(touched: &mut Touched, states @ [_, state]: [&State; 2], grant: &Grant) {
    let Some(stream) = state.stream_named(&grant.stream) else { return };
    touched.add(stream.id, states.iter().flat_map(|state| state.members_with(&grant.who)).map(|member| member.id));
    let Principal::Member(name) = &grant.who else { return };
    for partner in states.iter().filter_map(|state| state.partner_named(name)) {
        add_partner(touched, states, partner);
    }
}

/// Adds the streams in which a node or a foreign member has a part, or is to have one.
fn add_member<'a>(touched: &mut Touched, [before, state]: [&'a State; 2], id: NodeId, now: Time) {
    let terms = |Member { name, roles, attributes, keys, earlier_fingerprints, at, .. }: Member<'a>| {
        (name, roles, attributes, keys, earlier_fingerprints, at)
    };
    let member = state.present_member(id);
    if before.present_member(id).map(terms) == member.map(terms) {
        return;
    }
    let whole =
        member.and_then(|member| state.partner(member.name.domain())).map(|one| Principal::Member(one.name.clone()));
    let named: BTreeSet<Principal> = member.iter().flat_map(Member::principals).chain(whole).collect();
    let granted =
        named.iter().flat_map(|who| state.grants_to(who, now)).filter_map(|one| state.stream_named(&one.stream));
    granted.chain(state.streams_of(id)).for_each(|stream| touched.add(stream.id, [id]));
}

/// Adds the streams that are shared with a partner, with its members that have a part in them.
fn add_partner(touched: &mut Touched, states @ [_, state]: [&State; 2], partner: &Partner) {
    let whole = Principal::Member(partner.name.clone());
    let theirs = state.grants_across(Time::MIN).filter(|grant| *grant.who.domain() == partner.domain);
    for stream in theirs.chain(state.grants_to(&whole, Time::MIN)).filter_map(|one| state.stream_named(&one.stream)) {
        touched.add(stream.id, []);
    }
    let members = states.iter().flat_map(|state| state.foreign_members.iter());
    for (id, _) in members.filter(|(_, foreign)| *foreign.shared.name.domain() == partner.domain) {
        state.streams_of(*id).for_each(|stream| touched.add(stream.id, [*id]));
    }
}
