//! Keeping each stream's routes in line with its members, their reservations and the network.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sealbus_crypto::{Digest, digest};
use sealbus_model::{Bandwidth, NodeId, StreamId, Time};
use serde::{Deserialize, Serialize};

use super::draft::Draft;
use super::members::Member;
use super::records::Stream;
use super::state::State;
use crate::plan::{Ask, Network, Outcome, Planner, Source, Traffic};
use sealbus_proto::wire;
use sealbus_proto::wire::partner::Reservation;
use sealbus_proto::wire::routing::{Duty, Feed, MAX_PATHS, Need, Plan, Route};
use sealbus_proto::wire::snapshot::Path;
use sealbus_proto::wire::stored::Stored;

/// Different needs that one member can have on all streams together. Past it, the oldest unused one is forgotten.
const MAX_RESERVATIONS: usize = 256;
const MAX_RETIRED_ROUTES: usize = 1024;
/// What admission assumes for each tick of a stream that declares a rate but no bandwidth.
const ASSUMED_BITS_PER_TICK: u64 = 8 << 10;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Routing {
    /// The hash of the network and the traffic for which `outcomes` were planned.
    basis: Option<Digest>,
    pub(super) sources: Vec<Source>,
    pub(super) outcomes: BTreeMap<Ask, Outcome>,
    /// For each reader, the relays that it can dial.
    pub(super) entrances: BTreeMap<NodeId, Arc<BTreeSet<NodeId>>>,
    /// Relays go on serving these for a lease, for subscribers that have not heard of the change.
    retired: BTreeMap<Vec<NodeId>, Time>,
}

/// One member's, each with when it was last given up. `None` while a process uses it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Reservations(pub(super) BTreeMap<(StreamId, Need), Option<Time>>);

impl Stored for Routing {
    const KIND: [u8; 4] = *b"rout";
}

impl Stored for Reservations {
    const KIND: [u8; 4] = *b"resv";
}

impl Routing {
    pub fn outcomes(&self) -> impl Iterator<Item = (&Ask, &Outcome)> {
        self.outcomes.iter()
    }

    /// The relays that may hold a log of the stream.
    pub fn origins(&self) -> BTreeSet<NodeId> {
        self.sources.iter().flat_map(|source| &source.origins).copied().collect()
    }

    pub fn is_on_a_route(&self, relay: NodeId) -> bool {
        self.origins().contains(&relay) || self.routes().any(|(relays, _)| relays.contains(&relay))
    }

    pub(super) fn feeds_at(&self, relay: NodeId) -> Vec<Feed> {
        let mut feeds = BTreeMap::<&[NodeId], BTreeMap<NodeId, bool>>::new();
        feeds.extend(self.origins().contains(&relay).then(Default::default));
        for (relays, is_reserved) in self.routes().chain(self.retired.keys().map(|relays| (relays, false))) {
            let Some(place) = relays.iter().position(|id| *id == relay) else { continue };
            let downstream = feeds.entry(&relays[..place]).or_default();
            if let Some(next) = relays.get(place + 1) {
                *downstream.entry(*next).or_default() |= is_reserved;
            }
        }
        let feed = |(upstream, downstream): (&[NodeId], BTreeMap<_, _>)| Feed {
            upstream: upstream.to_vec(),
            downstream: downstream.into_iter().collect(),
        };
        feeds.into_iter().map(feed).collect()
    }

    fn routes(&self) -> impl Iterator<Item = (&Vec<NodeId>, bool)> {
        self.outcomes.values().flat_map(|outcome| {
            outcome.routes.iter().map(|route| (&route.relays, outcome.is_reserved && route.duty == Duty::Active))
        })
    }
}

impl State {
    pub fn routing(&self, stream: StreamId) -> Option<&Routing> {
        self.routing.get(&stream).map(Arc::as_ref)
    }

    /// The needs that a reader has told of, each with whether it is in use.
    pub(crate) fn needs_of(&self, member: NodeId, stream: StreamId) -> impl Iterator<Item = (Need, bool)> {
        let all = self.reservations.get(&member).into_iter().flat_map(|reservations| &reservations.0);
        all.filter(move |((id, _), _)| *id == stream).map(|((_, need), given_up)| (*need, given_up.is_none()))
    }

    /// `path_to` gives what the reader would dial.
    pub fn plans(&self, stream: StreamId, reader: NodeId, path_to: &dyn Fn(NodeId) -> Option<Path>) -> Vec<Plan> {
        let Some((routing, at)) =
            self.routing(stream).and_then(|routing| Some((routing, routing.entrances.get(&reader)?)))
        else {
            return Vec::new();
        };
        let plan = |(need, is_current)| {
            let outcome = routing.outcomes.get(&Ask { need, at: BTreeSet::clone(at) })?;
            let routes = outcome.routes.iter().filter_map(|planned| {
                let (last, before) = planned.relays.split_last()?;
                let upstream =
                    before.iter().map(|id| Some((*id, self.relay_name(*id)?.clone()))).collect::<Option<_>>()?;
                Some(Route {
                    path: path_to(*last)?,
                    upstream,
                    duty: planned.duty,
                    sources: planned.sources.clone(),
                    latency: planned.latency,
                })
            });
            Some(Plan { need, routes: routes.collect(), shortfall: outcome.shortfall.clone(), is_current })
        };
        [(Need::default(), true)].into_iter().chain(self.needs_of(reader, stream)).filter_map(plan).collect()
    }

    pub fn relay_name(&self, id: NodeId) -> Option<&sealbus_model::NodeName> {
        let foreign = self.foreign_relays().map(|relay| (relay.id, &relay.name));
        let mut foreign = foreign.chain(self.foreign_brokers().map(|broker| (broker.id, &broker.name)));
        self.node(id).map(|node| &node.name).or_else(|| Some(foreign.find(|(other, _)| *other == id)?.1))
    }

    /// Those in use by this domain's own members.
    pub(super) fn reservations_in_use(&self) -> BTreeSet<Reservation> {
        let own = self.reservations.iter().filter(|(member, _)| self.nodes.contains_key(member));
        let each = own.flat_map(|(member, all)| all.0.iter().map(move |(key, given_up)| (*member, *key, given_up)));
        each.filter(|(.., given_up)| given_up.is_none())
            .map(|(member, (stream, need), _)| Reservation { member, stream, need })
            .collect()
    }

    pub(super) fn may_reserve(&self, Reservation { member, stream, need }: &Reservation) -> bool {
        let is_reader = match self.stream(*stream) {
            Some(stream) => stream.readers.contains_key(member),
            None => self.imports(*member).any(|export| export.stream.id == *stream),
        };
        is_reader && *need != Need::default() && need.paths.is_none_or(|paths| (1..=MAX_PATHS).contains(&paths))
    }

    /// A member that attaches nowhere may dial any of its domain's relays.
    fn entrances(&self, member: Member<'_>, network: &Network) -> BTreeSet<NodeId> {
        let at = self.attachments(member.at, network);
        let own =
            network.relays.iter().filter(|(_, relay)| relay.listens && relay.name.domain() == member.name.domain());
        own.map(|(id, _)| *id).filter(|id| at.is_empty() || at.contains(id)).collect()
    }

    /// Where each present publisher's batches are stored.
    fn origins(&self, stream: &Stream, network: &Network) -> BTreeMap<NodeId, BTreeSet<NodeId>> {
        let current = stream.publishers.iter().filter(|(_, publisher)| publisher.current.is_some());
        let members: Vec<Member<'_>> = current.filter_map(|(id, _)| self.member(*id)).collect();
        let is_attached = |member: &Member<'_>| !self.attachments(member.at, network).is_empty();
        let own = || members.iter().filter(|member| !member.is_admin && member.name.domain() == self.domain());
        // Otherwise the stream's own relay would have to be linked to the rest just for `admin`.
        let lead = own().min_by_key(|member| member.name).filter(|_| own().all(is_attached));
        let origins = |member: &Member<'_>| match lead.filter(|_| member.is_admin) {
            _ if !stream.settings.is_relayed() => stream.relay.into_iter().collect(),
            _ if is_attached(member) => self.entrances(*member, network),
            Some(lead) => self.entrances(*lead, network),
            None if member.name.domain() == self.domain() => {
                stream.relay.filter(|id| self.path_to(*id).is_some()).into_iter().collect()
            }
            None => self.gateway_of(member.name.domain()).into_iter().collect(),
        };
        members.iter().map(|member| (member.id, origins(member))).collect()
    }

    fn traffic(&self, stream: &Stream, network: &Network) -> Traffic {
        let mut counts = BTreeMap::<BTreeSet<NodeId>, u32>::new();
        let current = || stream.publishers.iter().filter(|(_, publisher)| publisher.current.is_some());
        let is_only_admin = current().count() == 1;
        for (id, publisher) in current() {
            let counts_too = is_only_admin || self.member(*id).is_some_and(|member| !member.is_admin);
            *counts.entry(publisher.origins.clone()).or_default() += u32::from(counts_too);
        }
        let former = stream.publishers.values().flat_map(|publisher| &publisher.origins).chain(stream.archives.keys());
        let unlisted =
            former.filter(|id| network.relays.contains_key(id) && counts.keys().all(|origins| !origins.contains(id)));
        counts.extend(unlisted.map(|id| ([*id].into(), 0)).collect::<Vec<_>>());
        let mut sources: Vec<Source> =
            counts.into_iter().map(|(origins, publishers)| Source { origins, publishers }).collect();
        sources.sort_by_key(|source| (source.publishers == 0, source.origins.len()));
        let assumed = stream.settings.rate.map(|rate| {
            let (ticks, seconds) = rate.as_fraction();
            Bandwidth((u64::from(ticks) * ASSUMED_BITS_PER_TICK).div_ceil(seconds.into()))
        });
        let bandwidth = stream.settings.bandwidth.or(assumed).unwrap_or_default();
        Traffic { stream: stream.id, owner: self.domain().clone(), rate: stream.settings.rate, bandwidth, sources }
    }
}

/// One ask that is to be planned, or kept.
struct Task {
    traffic: usize,
    ask: Ask,
    reserves: bool,
    earlier: Option<Outcome>,
}

impl Draft<'_> {
    /// Makes these the reservations in use among the members for which `is_covered` holds.
    pub(super) fn set_reservations(
        &mut self,
        in_use: &BTreeSet<Reservation>,
        is_covered: impl Fn(&State, NodeId) -> bool,
    ) {
        let allowed: Vec<&Reservation> =
            in_use.iter().filter(|one| is_covered(&self.state, one.member) && self.state.may_reserve(one)).collect();
        let covered: Vec<NodeId> =
            self.state.reservations.keys().copied().filter(|id| is_covered(&self.state, *id)).collect();
        let before = self.state.reservations.clone();
        for member in covered {
            let all = self.state.reservations.get_mut(&member).into_iter().flat_map(|all| &mut Arc::make_mut(all).0);
            all.for_each(|(_, given_up)| _ = given_up.get_or_insert(self.now));
        }
        for Reservation { member, stream, need } in allowed {
            let all = &mut Arc::make_mut(self.state.reservations.entry(*member).or_default()).0;
            all.insert((*stream, *need), None);
            if all.len() > MAX_RESERVATIONS {
                let oldest = all.iter().min_by_key(|(_, given_up)| given_up.unwrap_or(Time::MAX)).map(|(key, _)| *key);
                all.retain(|key, _| Some(*key) != oldest);
            }
        }
        self.is_unsettled |= self.state.reservations != before;
    }

    /// An unused reservation keeps its routes for a lease, so that its subscriber can start again without the
    /// authority.
    pub(super) fn forget_old_routes(&mut self) {
        let (state, now) = (self.state.clone(), self.now);
        let lease = |id: StreamId| {
            state.stream(id).map(|stream| stream.settings.lease).or_else(|| state.imported(id).map(|facts| facts.lease))
        };
        let is_recent = |id: StreamId, at: Time| lease(id).is_some_and(|lease| now < at + lease);
        for all in self.state.reservations.values_mut() {
            Arc::make_mut(all).0.retain(|(stream, _), given_up| given_up.is_none_or(|at| is_recent(*stream, at)));
        }
        self.state.reservations.retain(|_, all| !all.0.is_empty());
        for (id, routing) in &mut self.state.routing {
            Arc::make_mut(routing).retired.retain(|_, at| is_recent(*id, *at));
        }
        self.is_unsettled |= self.state.reservations != state.reservations;
    }

    /// Routes stay as they are unless the network or the stream's sources have changed.
    pub(super) fn reroute(&mut self) {
        let network = self.state.network();
        self.place_publishers(&network);
        let basis = digest(&[&wire::encode(&network)]);
        let (mut traffics, mut routings, mut tasks) = (Vec::new(), Vec::new(), Vec::new());
        self.state.routing.retain(|id, _| self.state.streams[id].settings.is_relayed());
        for stream in self.state.streams().filter(|stream| stream.settings.is_relayed()) {
            let (traffic, old) =
                (self.state.traffic(stream, &network), self.state.routing.get(&stream.id).cloned().unwrap_or_default());
            let mut routing = Routing {
                basis: Some(digest(&[&basis.0, &wire::encode(&traffic)])),
                sources: traffic.sources.clone(),
                ..Routing::default()
            };
            for (ask, reserves) in self.asks(stream, &network, &mut routing) {
                let earlier = old.outcomes.get(&ask).cloned();
                // A refusal is forgotten with the process that got it.
                if reserves
                    || ask.need == Need::default()
                    || earlier.as_ref().is_some_and(|earlier| earlier.shortfall.is_none())
                {
                    tasks.push((old.basis == routing.basis, Task { traffic: traffics.len(), ask, reserves, earlier }));
                }
            }
            traffics.push(traffic);
            routings.push((old, routing));
        }
        // What is kept comes first, then the shortest paths that others graft onto, then those who were admitted
        // before.
        let is_kept = |is_current: bool, task: &Task| {
            is_current && task.earlier.as_ref().is_some_and(|earlier| earlier.is_reserved || !task.reserves)
        };
        let was_admitted = |task: &Task| task.earlier.as_ref().is_some_and(|earlier| earlier.is_reserved);
        tasks.sort_by_key(|(is_current, task)| {
            (!is_kept(*is_current, task), task.ask.need != Need::default(), !was_admitted(task))
        });
        let mut planner = Planner::new(&network);
        for (is_current, task) in tasks {
            let (traffic, is_kept) = (&traffics[task.traffic], is_kept(is_current, &task));
            let outcome = match task.earlier.filter(|_| is_kept) {
                Some(earlier) => {
                    let outcome = Outcome { is_reserved: task.reserves, ..earlier };
                    planner.keep(traffic, &task.ask, &outcome);
                    outcome
                }
                None => planner.plan(traffic, &task.ask, task.reserves),
            };
            routings[task.traffic].1.outcomes.insert(task.ask, outcome);
        }
        for (traffic, (old, mut routing)) in traffics.iter().zip(routings) {
            routing.retired = retired(&old, &routing, &network, self.now);
            self.state.routing.insert(traffic.stream, routing.into());
        }
    }

    /// Each with whether it reserves capacity.
    fn asks(&self, stream: &Stream, network: &Network, routing: &mut Routing) -> BTreeMap<Ask, bool> {
        let (mut asks, mut known) = (BTreeMap::new(), BTreeMap::new());
        for member in stream.readers.keys().filter_map(|id| self.state.member(*id)) {
            let at: &Arc<BTreeSet<NodeId>> = known.entry((member.name.domain(), member.at)).or_insert_with(|| {
                let at = self.state.entrances(member, network);
                asks.insert(Ask { need: Need::default(), at: at.clone() }, false);
                at.into()
            });
            for (need, is_in_use) in self.state.needs_of(member.id, stream.id) {
                *asks.entry(Ask { need, at: BTreeSet::clone(at) }).or_default() |= is_in_use;
            }
            routing.entrances.insert(member.id, at.clone());
        }
        asks
    }

    /// A relay that publishers leave stays on the stream's routes until its log has expired.
    fn place_publishers(&mut self, network: &Network) {
        for id in self.state.streams.keys().copied().collect::<Vec<_>>() {
            let mut stream = Stream::clone(&self.state.streams[&id]);
            for (publisher, origins) in self.state.origins(&stream, network) {
                let Some(publisher) = stream.publishers.get_mut(&publisher) else { continue };
                let left = publisher
                    .origins
                    .difference(&origins)
                    .filter(|_| stream.has_had_runs && stream.settings.is_relayed());
                stream.archives.extend(left.map(|relay| (*relay, self.now)));
                publisher.origins = origins;
            }
            stream.settle_pins(network, self.now, &mut self.changes, &self.state);
            self.state.streams.insert(id, stream.into());
        }
    }
}

fn retired(old: &Routing, new: &Routing, network: &Network, now: Time) -> BTreeMap<Vec<NodeId>, Time> {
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
