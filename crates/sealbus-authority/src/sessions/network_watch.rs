//! What the processes at all of the authority's servers show of relays and reservations.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sealbus_model::{NodeId, Time};
use sealbus_proto::wire::management::LinkReport;
use sealbus_proto::wire::partner::{RelayHealth, Reservation};
use sealbus_proto::wire::routing::RouteRequirements;

use super::observation::Observation;
use super::presence::{Presence, SessionId};
use crate::routing::{may_reserve, reservations_in_use};
use crate::state::State;

/// How long after the authority starts a node that has not connected counts as away. It is more than a node's back-off.
const STARTING_GRACE: Duration = Duration::from_secs(5);
/// How long a relay may take to reconnect, as after a switch of its pad, without counting as away.
const RECONNECTING_GRACE: Duration = Duration::from_millis(500);

/// The judge of which relays are away and what is reserved.
#[derive(Debug, Default)]
pub(super) struct NetworkWatch {
    /// The processes here that have something to show, as [`Presence::for_other_servers`] has them.
    own: BTreeMap<SessionId, Presence>,
    /// Those at the other servers.
    pub(super) remote: BTreeMap<SessionId, Presence>,
    /// Whether `own` has changed since the other servers were told of it.
    is_unshared: bool,
    /// Whether another server judges, so that the two do not contradict each other.
    is_following: bool,
    started_at: Option<Time>,
    /// The nodes that have reported while the authority was starting. `None` once it has started.
    reported_nodes: Option<BTreeSet<NodeId>>,
    /// Each relay that has had a session, with when it lost the last. That is `None` while it has one.
    relays_left_at: BTreeMap<NodeId, Option<Time>>,
    /// The revision of the last look. `None` if a process has changed since.
    looked_at: Option<u64>,
    /// When a grace ends, if one is running.
    pub(super) wake_at: Option<Time>,
    /// The reservations that were last observed, and the revision then.
    reserved: (BTreeSet<Reservation>, u64),
}

impl NetworkWatch {
    pub(super) fn started_at(&self) -> Option<Time> {
        self.started_at
    }

    /// Takes a session's presence, whenever it has reported or has ended.
    pub(super) fn note(&mut self, id: SessionId, presence: &Presence) {
        let shared = presence.for_other_servers().filter(|_| presence.is_connected);
        let is_first = presence.is_connected && self.note_reported(presence.node);
        if shared.as_ref() != self.own.get(&id) {
            self.own.remove(&id);
            self.own.extend(shared.map(|shared| (id, shared)));
            (self.is_unshared, self.looked_at) = (true, None);
        }
        self.looked_at.take_if(|_| is_first);
    }

    /// What the other servers need to know of the processes here, if that has changed since the last call.
    pub(super) fn take_shared(&mut self) -> Option<Vec<(SessionId, Presence)>> {
        std::mem::take(&mut self.is_unshared).then(|| self.own.clone().into_iter().collect())
    }

    pub(super) fn set_remote(&mut self, remote: BTreeMap<SessionId, Presence>) {
        remote.values().for_each(|presence| _ = self.note_reported(presence.node));
        (self.remote, self.looked_at) = (remote, None);
    }

    /// A server that takes the lead gives nodes time to come over, as if it had just started.
    pub(super) fn set_leading(&mut self, is_leading: bool) {
        if std::mem::replace(&mut self.is_following, !is_leading) && is_leading {
            (self.started_at, self.relays_left_at, self.looked_at) = Default::default();
        }
    }

    /// The observations that are due. It looks only if a process or the domain has changed, or a grace has ended.
    pub(super) fn observe(&mut self, state: &State, now: Time) -> Vec<Observation> {
        let started_at = *self.started_at.get_or_insert(now);
        let is_due = self.wake_at.is_some_and(|at| now >= at || now + STARTING_GRACE < at);
        if self.looked_at.replace(state.revision()) == Some(state.revision()) && !is_due {
            return Vec::new();
        }
        let is_starting = now.distance(started_at) < STARTING_GRACE;
        self.reported_nodes = is_starting.then(|| self.reported_nodes.take().unwrap_or_default());
        self.wake_at = is_starting.then(|| started_at + STARTING_GRACE);
        if self.is_following {
            return Vec::new();
        }
        let mut all = self.observe_relays(state, is_starting, now);
        all.extend(self.observe_reservations(state));
        all
    }

    /// Returns whether this is news, which it can be only while the authority is starting.
    fn note_reported(&mut self, node: NodeId) -> bool {
        if self.started_at.is_none() {
            self.reported_nodes.get_or_insert_default();
        }
        self.reported_nodes.as_mut().is_some_and(|nodes| nodes.insert(node))
    }

    fn connected(&self) -> impl Iterator<Item = &Presence> {
        self.remote.values().chain(self.own.values())
    }

    /// An observation for each relay whose health differs from what is stored.
    fn observe_relays(&mut self, state: &State, is_starting: bool, now: Time) -> Vec<Observation> {
        // `status` in a relay's home is a process too, but not one that says which links are down.
        let running = self.connected().filter_map(|presence| Some((presence.node, presence.report.links.as_ref()?)));
        let down =
            |links: &Vec<LinkReport>| links.iter().filter(|link| link.is_down).map(|link| link.neighbour).collect();
        let mut running: BTreeMap<NodeId, BTreeSet<NodeId>> =
            running.map(|(relay, links)| (relay, down(links))).collect();
        self.relays_left_at.values_mut().for_each(|left_at| _ = left_at.get_or_insert(now));
        self.relays_left_at.extend(running.keys().map(|relay| (*relay, None)));
        let mut all = Vec::new();
        for node in state.relays() {
            let health = match (running.remove(&node.id), self.relays_left_at.get(&node.id)) {
                (Some(unreachable), _) => RelayHealth { is_away: false, unreachable },
                (None, None) if is_starting => continue,
                (None, Some(&Some(left_at))) if now.distance(left_at) < RECONNECTING_GRACE => {
                    self.wake_at = self.wake_at.into_iter().chain([left_at + RECONNECTING_GRACE]).min();
                    continue;
                }
                (None, _) => RelayHealth { is_away: true, unreachable: BTreeSet::new() },
            };
            all.extend((health != node.health).then_some(Observation::Health { relay: node.id, health }));
        }
        all
    }

    /// The reservations in use, if they differ from those that are stored and have not been observed at this revision.
    fn observe_reservations(&mut self, state: &State) -> Option<Observation> {
        let each = self.connected().flat_map(|presence| {
            presence.report.subscribing.iter().map(|one| Reservation {
                member: presence.node,
                stream: one.stream,
                need: one.need,
            })
        });
        let mut in_use: BTreeSet<Reservation> = each.filter(|one| one.need != RouteRequirements::default()).collect();
        let stored = reservations_in_use(state);
        // Those who held capacity before a restart keep it while they reconnect.
        let is_awaited =
            |one: &&Reservation| self.reported_nodes.as_ref().is_some_and(|nodes| !nodes.contains(&one.member));
        in_use.extend(stored.iter().filter(is_awaited));
        in_use.retain(|one| may_reserve(state, one));
        let changed = (in_use, state.revision());
        (changed.0 != stored && changed != self.reserved).then(|| {
            self.reserved = changed;
            Observation::Reservations(self.reserved.0.clone())
        })
    }
}
