//! Deciding how far a committed change has reached those who must act on it.

use std::collections::{BTreeMap, BTreeSet};

use sealbus_model::{NodeId, NodeName, StreamId, StreamName, Time};

use super::presence::Presence;
use crate::identity::tables::Node;
use crate::policy::tables::{Stream, concerned_members};
use crate::routing::tables::Routing;
use crate::state::State;

/// How far a committed change has taken effect.
#[derive(Debug)]
pub struct Effect {
    /// Whether any of the authority's servers is running.
    pub is_serving: bool,
    /// The running publishers and relays that have not confirmed it.
    pub stragglers: Vec<Straggler>,
    /// For each stream on which a reader lost something, the other publishers that have yet to hear of that.
    pub unaware: Vec<Unaware>,
    /// Streams whose relay has yet to say where a revoked publisher's runs end.
    pub awaiting_cutoff: Vec<StreamName>,
    /// Whether a node that is connected has yet to act, so that waiting would help.
    pub is_pending: bool,
}

/// A publisher or relay that has not confirmed a change to a stream.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Straggler {
    pub node: NodeName,
    pub stream: StreamName,
    /// The time until which the node can go on under the old policy.
    pub lease_end: Time,
    pub is_connected: bool,
}

/// The publishers of one stream that are not connected to the authority.
#[derive(Debug, PartialEq, Eq)]
pub struct Unaware {
    pub stream: StreamName,
    pub publishers: BTreeSet<NodeName>,
    /// The time by which each has heard, or has stopped.
    pub lease_end: Time,
}

/// A committed change, with the streams that it concerns.
#[derive(Debug)]
pub struct PendingChange<'a> {
    before: &'a State,
    after: &'a State,
    streams: Vec<&'a Stream>,
}

impl<'a> PendingChange<'a> {
    pub fn between(before: &'a State, after: &'a State) -> Self {
        let streams = match before.settings().root != after.settings().root {
            true => after.streams().collect(),
            false => after.changed_streams(before).into_iter().filter_map(|id| after.stream(id)).collect(),
        };
        Self { before, after, streams }
    }

    /// The streams that it changed.
    pub fn streams(&self) -> impl Iterator<Item = StreamId> {
        self.streams.iter().map(|stream| stream.id)
    }

    /// The nodes whose processes may have to act on it: its streams' publishers, and all relays and brokers.
    pub fn nodes(&self) -> BTreeSet<NodeId> {
        let publishers = self.streams.iter().flat_map(|stream| self.publishers_of(stream));
        publishers.chain(self.before.relays().chain(self.before.brokers()).map(|node| node.id)).collect()
    }

    /// The members that have published a stream, and that the change concerns.
    fn publishers_of(&self, stream: &Stream) -> Vec<NodeId> {
        let Some(old) = self.before.stream(stream.id) else { return Vec::new() };
        let is_same_root = self.before.settings().root == self.after.settings().root;
        match concerned_members(old, stream).filter(|_| is_same_root) {
            Some(members) => members.into_iter().filter(|id| old.publishers.contains_key(id)).collect(),
            None => old.publishers.keys().copied().collect(),
        }
    }

    /// How far it has come, given the present state and what the processes of [`Self::nodes`] have reported.
    pub fn effect(&self, state: &State, presence: &[Presence], is_serving: bool, now: Time) -> Effect {
        let (behind, confirmed): (Vec<&Presence>, Vec<&Presence>) =
            presence.iter().partition(|one| one.confirmed < self.after.revision());
        let (servers, members): (Vec<&Presence>, Vec<&Presence>) =
            behind.into_iter().partition(|one| one.report.links.is_some());
        let mut publishing = BTreeMap::<NodeId, Vec<&Presence>>::new();
        for one in members.into_iter().filter(|one| one.may_be_publishing()) {
            publishing.entry(one.node).or_default().push(one);
        }
        let (mut stragglers, present) = (Vec::new(), presence.iter().map(|one| one.node).collect::<BTreeSet<_>>());
        let absent: Vec<&Node> = self
            .after
            .relays()
            .filter(|relay| is_serving && relay.has_joined() && !present.contains(&relay.id))
            .collect();
        for stream in &self.streams {
            stragglers.extend(absent.iter().filter_map(|relay| self.absent_relay(relay, stream, now)));
            let concerned =
                self.publishers_of(stream).into_iter().filter_map(|id| publishing.get(&id)).flatten().chain(&servers);
            stragglers.extend(concerned.filter_map(|one| self.straggler(one, stream, now)));
        }
        stragglers.sort();
        let confirmed: BTreeSet<NodeId> = confirmed.iter().map(|one| one.node).collect();
        let unaware =
            self.streams.iter().filter_map(|stream| self.unaware(stream, &confirmed, &stragglers, now)).collect();
        let present = self.streams.iter().filter_map(|stream| state.stream(stream.id));
        // A recovery leaves cutoffs of its own, which wait for the confirmation and hold no reader up.
        let is_from_recovery = |stream: &Stream| {
            state.is_recovering() && self.before.stream(stream.id).is_some_and(|old| self.before.awaits_cutoff(old))
        };
        let awaiting: Vec<&Stream> =
            present.filter(|stream| state.awaits_cutoff(stream) && !is_from_recovery(stream)).collect();
        let can_report = |stream: &&Stream| is_serving && has_running_log(state, stream);
        let is_pending = !state.is_recovering()
            && (stragglers.iter().any(|one| one.is_connected) || awaiting.iter().any(can_report));
        let awaiting_cutoff = awaiting.iter().map(|stream| stream.name.clone()).collect();
        Effect { is_serving, stragglers, unaware, awaiting_cutoff, is_pending }
    }

    /// The process as a straggler on `stream`, or `None` if the change cannot concern it.
    fn straggler(&self, presence: &Presence, stream: &Stream, now: Time) -> Option<Straggler> {
        let Self { before, after, .. } = self;
        let node = before.node(presence.node).filter(|node| node.revoked_at.is_none())?;
        let record = before.stream(stream.id).and_then(|old| old.publishers.get(&node.id));
        let could_publish = || record.is_some_and(|publisher| publisher.current.is_some());
        let runs = &presence.report.publishing;
        // A process that has reported no run yet may be just about to begin one.
        let may_seal =
            presence.may_be_publishing() && (runs.is_empty() || runs.iter().any(|run| run.stream == stream.id));
        // One that is behind may not have taken the last lease that it was sent.
        let end_of = if presence.confirmed < before.revision() { Stream::leases_end } else { Stream::lease_end };
        let lease_end = end_of(before.stream(stream.id).unwrap_or(stream), presence.leased_at);
        let is_broker = stream.settings.broker.is_some() && stream.relay == Some(node.id);
        let relays = presence.report.links.is_some()
            && (is_broker || after.routing(stream.id).is_some_and(|routing| routing.is_on_a_route(node.id)));
        let matters = (may_seal && could_publish()) || relays;
        (matters && lease_end > now).then(|| Straggler {
            node: node.name.clone(),
            stream: stream.name.clone(),
            lease_end,
            is_connected: presence.is_connected,
        })
    }

    /// A relay that is not connected, as a straggler on `stream`, if it carries that and a member has lost a right.
    fn absent_relay(&self, relay: &Node, stream: &Stream, now: Time) -> Option<Straggler> {
        self.before.routing(stream.id).filter(|routing| routing.is_on_a_route(relay.id))?;
        let old = self.before.stream(stream.id)?;
        let has_lost_publisher = stream.publishers.changes_since(&old.publishers).any(|(_, was, is)| {
            was.is_some_and(|was| was.current.is_some()) && is.is_none_or(|is| is.current.is_none())
        });
        (has_lost_publisher || stream.is_narrower_than(old)).then_some(())?;
        let (node, stream) = (relay.name.clone(), stream.name.clone());
        Some(Straggler { node, stream, lease_end: old.leases_end(now), is_connected: false })
    }

    /// The publishers that have not confirmed a change which took something from a reader, and are not stragglers.
    fn unaware(
        &self,
        stream: &Stream,
        confirmed: &BTreeSet<NodeId>,
        stragglers: &[Straggler],
        now: Time,
    ) -> Option<Unaware> {
        // A mesh has no idle publishers, since each run needs the authority in order to begin.
        let old = self
            .before
            .stream(stream.id)
            .filter(|old| stream.settings.mesh.is_none() && stream.is_narrower_than(old))?;
        let is_named =
            |name| stragglers.binary_search_by_key(&(name, &stream.name), |one| (&one.node, &one.stream)).is_ok();
        let could_seal = |id: &&NodeId| {
            [old, stream].iter().all(|one| one.publishers.get(*id).is_some_and(|own| own.current.is_some()))
        };
        let publishers = self.publishers_of(stream);
        let members = publishers.iter().filter(could_seal).filter_map(|id| self.after.member(*id));
        // `admin` may publish on every stream, and seldom does.
        let members =
            members.filter(|member| !member.is_admin || self.after.all_runs_of(stream.id, member.id).next().is_some());
        // A node in memory starts with the newest policy, and one that is cut off with a run is a straggler.
        let members = members.filter(|member| self.after.node(member.id).is_none_or(|node| node.reusable.is_none()));
        let unaware = members.filter(|member| !confirmed.contains(&member.id) && !is_named(member.name));
        let publishers: BTreeSet<NodeName> = unaware.map(|member| member.name.clone()).collect();
        (!publishers.is_empty()).then(|| Unaware {
            stream: stream.name.clone(),
            publishers,
            lease_end: old.leases_end(now),
        })
    }
}

/// Whether something that holds the stream's log is running.
fn has_running_log(state: &State, stream: &Stream) -> bool {
    let (network, origins) = (state.network(), state.routing(stream.id).map(Routing::origins).unwrap_or_default());
    let is_up = |relay| network.relays.get(relay).is_some_and(|relay| relay.is_up);
    let has_broker = state.serving_broker(stream, state.domain()).is_some_and(|service| service.is_ok());
    has_broker || stream.is_in_jetstream() || origins.iter().any(is_up)
}
