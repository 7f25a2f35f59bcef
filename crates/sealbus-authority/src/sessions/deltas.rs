//! What turns a node's snapshot of one state into its snapshot of another.
//!
//! Each part is made for both states by the code that makes snapshots, and is sent if the two differ. So a delta cannot
//! give what a snapshot would not. Indexes only say which parts can be passed over.

use std::collections::{BTreeMap, BTreeSet};

use sealbus_model::{NodeId, StreamId, Time};
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::partner::Export;
use sealbus_proto::wire::snapshot::{
    AccessChange, AssignmentChange, AssignmentEdits, Delta, Edits, Keyed, RelayAssignment, StreamAccess, StreamInfo,
};

use super::general::general_config;
use super::snapshots::own_access;
use crate::federation::{assignments_for, imports_for};
use crate::identity::tables::Node;
use crate::policy::tables::{Stream, concerned_members};
use crate::policy::{Lists, Reading, edits_between, policy_room, rounded_up};
use crate::routing::{carried_publishers, carried_readers, relay_assignment, streams_at};
use crate::state::State;

/// A member with no more streams than this has each compared. For one with more, the domain's changes are gone through.
const FEW_STREAMS: usize = 8;

/// Two states, between which one node's snapshot may differ.
#[derive(Clone, Copy)]
struct Comparison<'a> {
    before: &'a State,
    state: &'a State,
    node: NodeId,
}

impl State {
    /// The delta from the node's snapshot of `before` at the time `then`, with the revision and time of that as its
    /// base. `None` if the node must be sent a whole snapshot.
    pub fn delta(&self, (before, then): (&Self, Time), id: NodeId, now: Time) -> Option<Delta> {
        let (old, node) = (before.node(id)?, self.node(id)?);
        (node.kind != NodeKind::Broker && (old.kind, old.revoked_at) == (node.kind, node.revoked_at)).then_some(())?;
        let (general, comparison) = (general_config(self, node, now)?, Comparison { before, state: self, node: id });
        let mut delta = Delta {
            base: (before.revision(), then),
            revision: self.revision(),
            issued_at: now,
            head: self.head().clone().filter(|_| self.head() != before.head()),
            general: (general != general_config(before, old, then)?).then(|| general.into()),
            streams: Edits::new(),
            imported: Edits::new(),
            carried: Edits::new(),
            heard_at: BTreeMap::new(),
        };
        let (had, has) = (imports_for(before, old, then), imports_for(self, node, now));
        delta.imported = foreign_edits(had, has, |export: &mut Export| &mut export.stream, &mut delta.heard_at);
        if node.is_a(NodeKind::Member) {
            let changes = comparison.streams_of_member(old, node).into_iter();
            delta.streams = changes.filter_map(|id| Some((id, comparison.access_change(id)?))).collect();
        }
        if node.is_a(NodeKind::Relay) {
            let (had, has) = (assignments_for(before, id, then), assignments_for(self, id, now));
            let foreign = foreign_edits(had, has, |one: &mut RelayAssignment| &mut one.stream, &mut delta.heard_at);
            delta.carried = foreign.into_iter().map(|(id, new)| (id, new.map(whole_assignment))).collect();
            let changes = comparison.streams_of_relay().into_iter();
            delta
                .carried
                .extend(changes.filter_map(|(id, members)| Some((id, comparison.assignment_change(id, members)?))));
        }
        Some(delta)
    }
}

impl<'a> Comparison<'a> {
    fn differs_for_all(self) -> bool {
        self.before.shared_revision() != self.state.shared_revision()
    }

    fn streams(self, id: StreamId) -> [Option<&'a Stream>; 2] {
        [self.before.stream(id), self.state.stream(id)]
    }

    /// The streams to which the member's access may differ.
    fn streams_of_member(self, old: &Node, node: &Node) -> BTreeSet<StreamId> {
        let Self { before, state, node: id } = self;
        let mut own = state.streams_of(id).chain(before.streams_of(id)).map(|stream| stream.id);
        if self.differs_for_all()
            || (&old.at, &old.link.keys) != (&node.at, &node.link.keys)
            || before.reservations.get(&id) != state.reservations.get(&id)
        {
            return own.collect();
        }
        let first: Vec<StreamId> = own.by_ref().take(2 * FEW_STREAMS).collect();
        if own.next().is_none() {
            let is_same = |id: &StreamId| {
                before.streams.shares(&state.streams, id)
                    && before.routing.shares(&state.routing, id)
                    && before.runs.shares(&state.runs, id)
            };
            return first.into_iter().filter(|id| !is_same(id)).collect();
        }
        let with_runs = state.runs.changes_since(&before.runs).map(|(id, ..)| *id);
        state.changed_streams(before).into_iter().chain(with_runs).collect()
    }

    /// `None` if the member's access has not changed, and `Some(None)` if it has ended.
    fn access_change(self, id: StreamId) -> Option<Option<AccessChange>> {
        let (Self { before, state, node }, [old, new]) = (self, self.streams(id));
        let reading = |state: &'a State, stream: Option<&'a Stream>| {
            Some(Reading::new(state, stream?, Some(node), stream?.readers.get(&node)?))
        };
        let mut edits = reading(state, new).zip(reading(before, old)).and_then(|(new, old)| new.edits_since(&old));
        let generations = new.zip(old).and_then(|(new, old)| new.generation_edits(old, node));
        let has_generations =
            new.is_some_and(|new| new.settings.partition_by.is_some() && new.publishers.contains_key(&node));
        edits.take_if(|_| has_generations && generations.is_none());
        let lists = match (&edits, &generations) {
            (Some(_), _) => Lists::Empty,
            (None, Some(_)) => Lists::ForReading,
            (None, None) => Lists::Whole,
        };
        let access: Option<StreamAccess> = new.and_then(|stream| own_access(state, stream, node, lists));
        // A broker's readers have no keys.
        edits.iter_mut().filter(|_| access.iter().any(|one| one.broker.is_some())).for_each(|edits| edits.keys.clear());
        let is_changed = edits.as_ref().is_some_and(|edits| *edits != Default::default())
            || generations.as_ref().is_some_and(|edits| !edits.is_empty())
            || (access.is_some() && old.map(|old| old.policy) != new.map(|new| new.policy))
            || access != old.and_then(|stream| own_access(before, stream, node, lists));
        is_changed.then(|| access.map(|access| AccessChange { access, lists: edits, generations }))
    }

    /// The streams whose assignments may differ, each with the members whose own records have changed. `None` stands
    /// for all members.
    fn streams_of_relay(self) -> BTreeMap<StreamId, Option<BTreeSet<NodeId>>> {
        let Self { before, state, node } = self;
        if self.differs_for_all() || policy_room(before) != policy_room(state) {
            return streams_at(before, node).chain(streams_at(state, node)).map(|stream| (stream.id, None)).collect();
        }
        let mut changed: BTreeMap<_, _> =
            state.changed_streams(before).into_iter().map(|id| (id, BTreeSet::new())).collect();
        let terms = |state: &'a State, id| {
            let wrapper = state.foreign_members.get(&id).map(|foreign| &foreign.wrapper);
            state.member(id).map(|member| (member.at, member.keys, state.node(id).map(|node| &node.link.keys), wrapper))
        };
        for id in state.changed_nodes(before).into_iter().filter(|id| terms(before, *id) != terms(state, *id)) {
            state.streams_of(id).for_each(|stream| _ = changed.entry(stream.id).or_default().insert(id));
        }
        changed.into_iter().map(|(id, members)| (id, Some(members))).collect()
    }

    /// `None` if the relay's assignment has not changed, and `Some(None)` if it has ended.
    fn assignment_change(self, id: StreamId, members: Option<BTreeSet<NodeId>>) -> Option<Option<AssignmentChange>> {
        let (Self { before, state, node }, [old, new]) = (self, self.streams(id));
        let assignments =
            |lists| [(before, old), (state, new)].map(|(state, stream)| relay_assignment(state, stream?, node, lists));
        if let (Some(mut members), Some(old), Some(new)) = (members, old, new)
            && let [Some(earlier), Some(assignment)] = assignments(Lists::Empty)
        {
            let is_resized = rounded_up(old.publishers.len()) != rounded_up(new.publishers.len());
            let concerned = concerned_members(old, new).filter(|_| !is_resized);
            let all = || old.publishers.keys().chain(new.publishers.keys()).copied().collect();
            let publishers = &concerned.unwrap_or_else(all) | &members;
            members.extend(new.readers.changes_since(&old.readers).map(|(id, ..)| *id));
            let readers = |state, stream| carried_readers(state, stream, node, members.iter().copied());
            let publishers = |state, stream| carried_publishers(state, stream, node, publishers.iter().copied());
            let is_alike =
                old.views == new.views && old.latest_erasure() == new.latest_erasure() && !state.is_recovering();
            let erasures = |stream| (!is_alike).then(|| Stream::erasure_orders(stream)).into_iter().flatten();
            let edits = AssignmentEdits {
                readers: edits_between(readers(before, old), readers(state, new), Keyed::key),
                publishers: edits_between(publishers(before, old), publishers(state, new), Keyed::key),
                erasures: edits_between(erasures(old), erasures(new), Keyed::key),
            };
            let is_changed = assignment != earlier || edits != AssignmentEdits::default();
            return is_changed.then_some(Some(AssignmentChange { assignment, lists: Some(edits) }));
        }
        let [earlier, assignment] = assignments(Lists::Whole);
        (assignment != earlier).then(|| assignment.map(whole_assignment))
    }
}

fn whole_assignment(assignment: RelayAssignment) -> AssignmentChange {
    AssignmentChange { assignment, lists: None }
}

/// The edits between two lists about other domains' streams. When each domain was heard from goes to `heard_at`, and is
/// no reason for an edit.
fn foreign_edits<T: PartialEq>(
    had: Vec<T>,
    has: Vec<T>,
    info: fn(&mut T) -> &mut StreamInfo,
    heard_at: &mut BTreeMap<sealbus_model::Domain, Time>,
) -> Edits<StreamId, T> {
    let mut had: BTreeMap<StreamId, T> = had.into_iter().map(|mut old| (info(&mut old).id, old)).collect();
    let mut edits = Edits::new();
    for mut new in has {
        let StreamInfo { id, name, leased_at, .. } = info(&mut new).clone();
        heard_at.extend(leased_at.map(|at| (name.domain().clone(), at)));
        let mut old = had.remove(&id);
        old.iter_mut().for_each(|old| info(old).leased_at = leased_at);
        edits.extend((old.as_ref() != Some(&new)).then_some((id, Some(new))));
    }
    edits.extend(had.into_keys().map(|id| (id, None)));
    edits
}
