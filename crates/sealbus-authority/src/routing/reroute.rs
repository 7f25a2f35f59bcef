//! Keeping each stream's routes in line with its members, their reservations and the network.

use std::collections::{BTreeMap, BTreeSet};

use sealbus_crypto::digest;
use sealbus_model::{Bandwidth, NodeId, StreamId, Time};
use sealbus_proto::wire;
use sealbus_proto::wire::routing::RouteRequirements;

use super::network::{DialableRelays, attachments, dialable_relays, gateway_of, path_to_relay};
use super::plan::{Network, Planner, PublisherGroup, RoutePlan, RouteRequest, Traffic};
use super::reservations::needs_of;
use super::tables::{OWNER, Routing};
use crate::policy::place_publishers;
use crate::policy::tables::{PublisherRecord, PublisherTag, Stream, changed_members};
use crate::state::{Draft, Extent, Member, State, Touched};

const MAX_RETIRED_ROUTES: usize = 1024;
/// The size that admission assumes for each tick of a stream that declares a rate but no bandwidth.
const ASSUMED_BITS_PER_TICK: u64 = 8 << 10;

/// One group of subscribers to one stream, whose routes are to be planned or kept.
struct PlanTask {
    /// The stream's place in the list of those being planned.
    traffic: usize,
    ask: RouteRequest,
    /// Whether the routes take capacity.
    reserves: bool,
    /// What was planned for the group before, if anything.
    earlier: Option<RoutePlan>,
}

/// Places the touched streams' publishers, and plans their routes. Routes stay as they are unless the network or the
/// stream's sources have changed.
pub(crate) fn reroute(draft: &mut Draft<'_>, touched: &Touched) {
    let removed = draft.state.stream_changes(&draft.before).filter_map(|(old, new)| old.filter(|_| new.is_none()));
    let mut streams: BTreeSet<StreamId> = removed.map(|stream| stream.id).chain(touched.streams()).collect();
    if streams.is_empty() {
        return;
    }
    let (network, differs_for_all) = (draft.state.network(), draft.state.differs_for_all(&draft.before));
    for id in touched.streams() {
        let (state, stream) = (&draft.state, &draft.state.streams[&id]);
        let placing = |one: &Stream| (one.relay, one.copy_relays.clone(), one.settings.clone());
        let old = draft.before.stream(id).filter(|old| !differs_for_all && placing(old) == placing(stream));
        let ids = match (touched.extent(id), old) {
            (Some(Extent::Members(ids)), Some(old)) => {
                let foreign = state.foreign_members.keys().copied();
                (ids | &changed_members(Some(old), Some(stream)))
                    .into_iter()
                    .chain(foreign)
                    .chain(state.admin().map(|admin| admin.id))
                    .collect()
            }
            _ => stream.publishers.keys().copied().collect(),
        };
        let origins = publisher_origins(state, stream, ids);
        place_publishers(draft, id, origins, |relay| network.relays.get(relay).map(|relay| relay.is_up));
    }
    // Streams depend on each other only through the capacity that reservations take.
    let is_reserved = |id: &StreamId| {
        [&draft.before, &draft.state].iter().any(|state| state.reservations.tagged(*id).next().is_some())
    };
    if streams.iter().any(is_reserved) {
        streams.extend(draft.state.reservations.values().flat_map(|reservations| reservations.streams()));
    }
    for id in streams.extract_if(.., |id| !draft.state.streams.get(id).is_some_and(|one| one.is_routed())) {
        draft.state.routing.edit(OWNER).remove(&id);
    }
    let basis = digest(&[&wire::encode(&network)]);
    let (mut traffics, mut routings, mut tasks) = (Vec::new(), Vec::new(), Vec::new());
    for stream in streams.iter().filter_map(|id| draft.state.stream(*id)) {
        let (traffic, old) = (
            stream_traffic(&draft.state, stream, &network),
            draft.state.routing.get(&stream.id).cloned().unwrap_or_default(),
        );
        let routing = Routing {
            basis: Some(digest(&[&basis.0, &wire::encode(&traffic)])),
            sources: traffic.sources.clone(),
            ..Routing::default()
        };
        for (ask, reserves) in route_requests(draft, stream, touched.extent(stream.id)) {
            let earlier = old.outcomes.get(&ask).cloned();
            // A need that could not be met is dropped as soon as no process has it.
            if reserves
                || ask.need == RouteRequirements::default()
                || earlier.as_ref().is_some_and(|earlier| earlier.shortfall.is_none())
            {
                tasks.push((old.basis == routing.basis, PlanTask { traffic: traffics.len(), ask, reserves, earlier }));
            }
        }
        traffics.push(traffic);
        routings.push((old, routing));
    }
    // Routes that are kept come first, then the default routes that others graft onto, then groups that were admitted
    // before.
    let is_kept = |is_current: bool, task: &PlanTask| {
        is_current && task.earlier.as_ref().is_some_and(|earlier| earlier.is_reserved || !task.reserves)
    };
    let was_admitted = |task: &PlanTask| task.earlier.as_ref().is_some_and(|earlier| earlier.is_reserved);
    tasks.sort_by_key(|(is_current, task)| {
        (!is_kept(*is_current, task), task.ask.need != RouteRequirements::default(), !was_admitted(task))
    });
    let mut planner = Planner::new(&network);
    for (is_current, task) in tasks {
        let (traffic, is_kept) = (&traffics[task.traffic], is_kept(is_current, &task));
        let outcome = match task.earlier.filter(|_| is_kept) {
            Some(earlier) => {
                let outcome = RoutePlan { is_reserved: task.reserves, ..earlier };
                planner.keep(traffic, &task.ask, &outcome);
                outcome
            }
            None => planner.plan(traffic, &task.ask, task.reserves),
        };
        routings[task.traffic].1.outcomes.insert(task.ask, outcome);
    }
    for (traffic, (old, mut routing)) in traffics.iter().zip(routings) {
        routing.retired = retired_routes(&old, &routing, &network, draft.now);
        draft.state.routing.edit(OWNER).insert(traffic.stream, routing);
    }
}

/// The groups of subscribers that need routes, each with whether it reserves capacity.
fn route_requests(draft: &Draft<'_>, stream: &Stream, extent: Option<&Extent>) -> BTreeMap<RouteRequest, bool> {
    let (state, mut dialable) = (&draft.state, DialableRelays::new(&draft.state));
    let by_default = |at| (RouteRequest { need: RouteRequirements::default(), at }, false);
    let mut asks: BTreeMap<_, _> = entry_groups(draft, stream, extent).into_iter().map(by_default).collect();
    for (member, _) in state.reservations.tagged(stream.id).filter(|(member, _)| stream.readers.contains_key(*member)) {
        let Some(at) = dialable.of(*member) else { continue };
        for (need, is_in_use) in needs_of(state, *member, stream.id) {
            *asks.entry(RouteRequest { need, at: at.clone() }).or_default() |= is_in_use;
        }
    }
    asks
}

/// Each different set of relays that one of the stream's readers can dial.
fn entry_groups(draft: &Draft<'_>, stream: &Stream, extent: Option<&Extent>) -> BTreeSet<BTreeSet<NodeId>> {
    let (before, none) = (&draft.before, BTreeSet::new());
    let [mut dialled, mut dialable] = [before, &draft.state].map(DialableRelays::new);
    let touched = extent.map_or(Some(&none), |extent| if let Extent::Members(ids) = extent { Some(ids) } else { None });
    let (Some(touched), Some(old), Some(routing)) = (touched, before.stream(stream.id), before.routing(stream.id))
    else {
        return stream.readers().filter_map(|id| dialable.of(id).cloned()).collect();
    };
    let touched = touched | &changed_members(Some(old), Some(stream));
    let present = touched.iter().filter(|id| stream.readers.contains_key(*id));
    let mut groups: BTreeSet<_> = present.filter_map(|id| dialable.of(*id).cloned()).collect();
    let earlier = touched.iter().filter(|id| old.readers.contains_key(*id));
    let left: BTreeSet<_> = earlier.filter_map(|id| dialled.of(*id).cloned()).collect();
    for RouteRequest { at, .. } in routing.outcomes.keys().filter(|ask| ask.need == RouteRequirements::default()) {
        if !groups.contains(at) && (!left.contains(at) || stream.readers().any(|id| dialable.of(id) == Some(at))) {
            groups.insert(at.clone());
        }
    }
    groups
}

/// The relays at which the batches of each of these members are to be stored, if it may publish.
fn publisher_origins(state: &State, stream: &Stream, ids: Vec<NodeId>) -> BTreeMap<NodeId, BTreeSet<NodeId>> {
    let publishing = |id: &NodeId| stream.publishers.get(id)?.current.as_ref().and(state.member(*id));
    let is_attached = |member: &Member<'_>| !attachments(state, member.at).is_empty();
    let own = || {
        stream
            .publishers
            .keys()
            .filter_map(publishing)
            .filter(|member| !member.is_admin && member.name.domain() == state.domain())
    };
    // If every other publisher here is attached, `admin` goes where the first of them does. Otherwise the stream's
    // own relay would have to be linked to the rest just for `admin`.
    let lead = own().all(|member| is_attached(&member)).then(|| own().min_by_key(|member| member.name)).flatten();
    let origins = |member: &Member<'_>| match lead.filter(|_| member.is_admin) {
        _ if !stream.settings.is_relayed() && (!stream.is_routed() || member.name.domain() == state.domain()) => {
            stream.relay.into_iter().collect()
        }
        _ if is_attached(member) => dialable_relays(state, *member),
        Some(lead) => dialable_relays(state, lead),
        None if member.name.domain() == state.domain() => stream
            .relay
            .iter()
            .chain(&stream.copy_relays)
            .copied()
            .filter(|id| path_to_relay(state, *id).is_some())
            .collect(),
        None => gateway_of(state, member.name.domain()).into_iter().collect(),
    };
    ids.iter().filter_map(publishing).map(|member| (member.id, origins(&member))).collect()
}

/// The stream as the planner sees it.
fn stream_traffic(state: &State, stream: &Stream, network: &Network) -> Traffic {
    let groups = || stream.one_publisher_of_each_origin().filter(|one| one.current.is_some());
    let sending_to = |one: &PublisherRecord| stream.publishers.tagged(PublisherTag::SendsTo(true, one.origins.clone()));
    let is_only_admin = groups().flat_map(sending_to).nth(1).is_none();
    // Their number matters only if each takes capacity.
    let most = if stream.settings.bandwidth.is_some() || stream.settings.rate.is_some() { usize::MAX } else { 1 };
    let counts_too =
        |(id, _): &(&NodeId, _)| is_only_admin || state.member(**id).is_some_and(|member| !member.is_admin);
    let count =
        |one: &PublisherRecord| (one.origins.clone(), sending_to(one).filter(counts_too).take(most).count() as u32);
    let mut counts = BTreeMap::from_iter(groups().map(count));
    let former = stream
        .one_publisher_of_each_origin()
        .flat_map(|publisher| &publisher.origins)
        .chain(stream.former_relays.keys());
    let former = former.chain(&stream.copy_relays).chain(stream.moves.values().flat_map(|one| &one.to));
    let unlisted =
        former.filter(|id| network.relays.contains_key(id) && counts.keys().all(|origins| !origins.contains(id)));
    counts.extend(unlisted.map(|id| ([*id].into(), 0)).collect::<Vec<_>>());
    let mut sources: Vec<PublisherGroup> =
        counts.into_iter().map(|(origins, publishers)| PublisherGroup { origins, publishers }).collect();
    sources.sort_by_key(|source| (source.publishers == 0, source.origins.len()));
    let assumed = stream.settings.rate.map(|rate| {
        let (ticks, seconds) = rate.as_fraction();
        Bandwidth((u64::from(ticks) * ASSUMED_BITS_PER_TICK).div_ceil(seconds.into()))
    });
    let bandwidth = stream.settings.bandwidth.or(assumed).unwrap_or_default();
    Traffic { stream: stream.id, owner: state.domain().clone(), rate: stream.settings.rate, bandwidth, sources }
}

/// The routes that are not in the new plan, but that relays can go on serving, each with when it was replaced.
fn retired_routes(old: &Routing, new: &Routing, network: &Network, now: Time) -> BTreeMap<Vec<NodeId>, Time> {
    let present: BTreeSet<&Vec<NodeId>> = new.routes().map(|(relays, _)| relays).collect();
    let (origins, ends) = (new.origins(), new.outcomes.keys().flat_map(|ask| &ask.at).collect::<BTreeSet<_>>());
    let is_allowed = |relays: &Vec<NodeId>| {
        let is_linked = |pair: &[NodeId]| network.links.contains_key(&[pair[0].min(pair[1]), pair[0].max(pair[1])]);
        origins.contains(&relays[0]) && ends.contains(&relays[relays.len() - 1]) && relays.windows(2).all(is_linked)
    };
    let all = old.retired.iter().map(|(relays, at)| (relays, *at)).chain(old.routes().map(|(relays, _)| (relays, now)));
    let mut kept: Vec<_> = all.filter(|(relays, _)| !present.contains(relays) && is_allowed(relays)).collect();
    kept.sort_by_key(|(_, at)| std::cmp::Reverse(*at));
    kept.into_iter().take(MAX_RETIRED_ROUTES).map(|(relays, at)| (relays.clone(), at)).collect()
}
