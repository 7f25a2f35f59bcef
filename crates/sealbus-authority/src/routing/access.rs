//! What a member and a relay are told of one stream: rights, and the routes that go with them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sealbus_model::{NodeId, NodeName, StreamId, ViewId};
use sealbus_proto::wire::routing::{Plan, Route, RouteRequirements};
use sealbus_proto::wire::snapshot::{
    CarriedPublisher, CarriedReader, ListedRun, Path, ReadRights, RelayAssignment, StreamAccess,
};

use super::bridge::{bridge_feeds, bridge_plan};
use super::copying::copying_of;
use super::network::{DialableRelays, dialable_relays};
use super::plan::RouteRequest;
use super::reservations::needs_of;
use super::tables::Routing;
use crate::identity::tables::Node;
use crate::policy::tables::{IntervalRecord, Stream, all_intervals, cutoff_requests};
use crate::policy::{Lists, Reading, carried_publisher, publish_rights};
use crate::state::State;

impl State {
    /// The routes of a stream. `None` unless some of it travels on relays.
    pub fn routing(&self, stream: StreamId) -> Option<&Routing> {
        self.routing.get(&stream).map(Arc::as_ref)
    }

    /// A reader's routes, for its default need and for each reservation. `path_to` gives what the reader would dial.
    pub fn plans(&self, stream: StreamId, reader: NodeId, path_to: &dyn Fn(NodeId) -> Option<Path>) -> Vec<Plan> {
        let member = self.stream(stream).filter(|one| one.readers.contains_key(&reader)).and(self.member(reader));
        let Some((routing, member)) = self.routing(stream).zip(member) else { return Vec::new() };
        let at = dialable_relays(self, member);
        let plan = |(need, is_current)| {
            let outcome = routing.outcomes.get(&RouteRequest { need, at: at.clone() })?;
            let routes = outcome.routes.iter().filter_map(|planned| {
                let (last, before) = planned.relays.split_last()?;
                let upstream =
                    before.iter().map(|id| Some((*id, self.relay_name(*id)?.clone()))).collect::<Option<_>>()?;
                Some(Route {
                    path: path_to(*last)?,
                    upstream,
                    duty: planned.duty,
                    sources: planned.sources.clone(),
                    is_former: self.stream(stream)?.former_relays.contains_key(&planned.relays[0]),
                    has_copies: self.stream(stream)?.has_copies,
                    view: None,
                    latency: planned.latency,
                })
            });
            Some(Plan { need, routes: routes.collect(), shortfall: outcome.shortfall.clone(), is_current })
        };
        [(RouteRequirements::default(), true)]
            .into_iter()
            .chain(needs_of(self, reader, stream))
            .filter_map(plan)
            .collect()
    }
}

/// A member's rights on a stream, and how it reaches the stream. `None` if it neither publishes nor reads it.
pub(crate) fn stream_access(
    state: &State,
    stream: &Stream,
    member: NodeId,
    path_to: &dyn Fn(NodeId) -> Option<Path>,
    lists: Lists,
) -> Option<StreamAccess> {
    let publisher = stream.publishers.get(&member).filter(|publisher| publisher.current.is_some());
    let publish = publisher.and_then(|publisher| publish_rights(state, stream, member, publisher, lists));
    let reader = stream.readers.get(&member);
    (publish.is_some() || reader.is_some()).then_some(())?;
    let service = state.serving_broker(stream, state.member(member)?.name.domain());
    let relays: BTreeSet<NodeId> = match &service {
        Some(service) => service.iter().map(|(broker, _)| broker.id).collect(),
        None => publisher.map(|publisher| publisher.origins.clone()).unwrap_or_default(),
    };
    let (carrier, domain, is_foreign) = (stream.via(), state.domain(), state.node(member).is_none());
    let mut plans = state.plans(stream.id, member, path_to);
    if let Some(direct) = carrier.as_ref().zip(reader).map(|(via, reader)| via.plan(domain, &all_intervals(reader))) {
        plans = match stream.relay.filter(|_| !plans.is_empty()) {
            Some(bridge) => plans.into_iter().map(|plan| bridge_plan(plan, &direct, bridge, is_foreign)).collect(),
            None => Vec::from_iter((!is_foreign).then_some(direct)),
        };
    }
    let via = carrier.filter(|_| !is_foreign).map(Arc::new);
    let paths = match &via {
        Some(via) => vec![via.path(domain, ViewId::FULL, false)],
        None => relays.into_iter().filter_map(path_to).collect(),
    };
    let reading = reader.map(|reader| Reading::new(state, stream, Some(member), reader));
    let read = reading.map(|one| if lists == Lists::Empty { one.rights_without_lists() } else { one.rights() });
    Some(StreamAccess {
        stream: stream.facts(),
        paths,
        plans,
        via,
        read: read.map(|rights| match service {
            Some(_) => ReadRights { keys: Vec::new(), ..rights },
            // Nobody in a mesh is told who publishes.
            None if stream.settings.mesh.is_some() => {
                let unnamed = |run: &ListedRun| ListedRun { publisher: NodeId::from_bytes([0; 16]).into(), ..*run };
                let mut runs: Vec<ListedRun> = rights.runs.iter().map(unnamed).collect();
                runs.sort_by_key(|run| run.run);
                ReadRights { signers: Vec::new(), runs, ..rights }
            }
            None => rights,
        }),
        broker: service.map(|service| service.map(|(_, served)| served)),
        publish,
    })
}

/// What a relay is to carry of a stream, and for whom. `None` if it has no part in the stream. A relay serves only its
/// own domain's members.
pub(crate) fn relay_assignment(state: &State, stream: &Stream, relay: NodeId, lists: Lists) -> Option<RelayAssignment> {
    let routing = state.routing(stream.id)?;
    let mut feeds = routing.feeds_at(relay);
    let bridge = bridge_feeds(state, stream, relay, &mut feeds);
    (!feeds.is_empty()).then_some(())?;
    let is_whole = lists == Lists::Whole;
    let readers = is_whole.then(|| stream.readers()).into_iter().flatten();
    let publishers = is_whole.then(|| stream.publishers.keys().copied()).into_iter().flatten();
    Some(RelayAssignment {
        stream: stream.facts(),
        narrowing: stream.lineage.last(),
        publishers: carried_publishers(state, stream, relay, publishers).collect(),
        readers: carried_readers(state, stream, relay, readers).collect(),
        erasures: is_whole.then(|| stream.erasure_orders()).into_iter().flatten().collect(),
        cutoff_requests: cutoff_requests(stream, relay),
        feeds,
        copying: copying_of(state, stream, relay),
        bridge,
    })
}

/// Those of these members that may publish the stream at a relay.
pub(crate) fn carried_publishers(
    state: &State,
    stream: &Stream,
    relay: NodeId,
    members: impl Iterator<Item = NodeId>,
) -> impl Iterator<Item = CarriedPublisher> {
    let domain = state.relay_name(relay).map(NodeName::domain).filter(|_| !stream.has_bridge_at(relay));
    let is_here = move |id: &NodeId| {
        // A publisher that has not heard of its move goes on publishing where it did.
        let is_origin = stream.publishers.get(id).is_some_and(|publisher| publisher.origins.contains(&relay));
        (is_origin || stream.former_relays.contains_key(&relay))
            && state.member(*id).is_some_and(|member| Some(member.name.domain()) == domain)
    };
    members.filter(is_here).filter_map(|id| carried_publisher(state, stream, id))
}

/// Those of these members that read the stream and can dial a relay, with their rights as that knows them.
pub(crate) fn carried_readers(
    state: &State,
    stream: &Stream,
    relay: NodeId,
    members: impl Iterator<Item = NodeId>,
) -> impl Iterator<Item = CarriedReader> {
    let mut dialable = DialableRelays::new(state);
    members.filter_map(move |id| {
        let reader = stream.readers.get(&id).filter(|_| dialable.of(id).is_some_and(|at| at.contains(&relay)));
        let paths = |held: &IntervalRecord| (held.interval.part, stream.paths_of(held.interval.view, &held.prefixes));
        reader.map(|reader| CarriedReader {
            parts: BTreeMap::from_iter(reader.intervals.iter().filter(|held| held.interval.part > 0).map(paths))
                .into_iter()
                .collect(),
            id,
            until: reader.until,
            intervals: reader.readable(),
            withdrawn: reader.withdrawn(),
            is_owner: state.node(id).is_some_and(Node::is_admin),
        })
    })
}

/// The streams in which a relay has a part.
pub(crate) fn streams_at(state: &State, relay: NodeId) -> impl Iterator<Item = &Stream> {
    state.routing.tagged(relay).filter_map(|(id, _)| state.stream(*id))
}
