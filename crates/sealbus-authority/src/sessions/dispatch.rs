//! Who is sent which snapshot, and when.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sealbus_model::{NodeId, Time};
use sealbus_proto::wire::management::{LinkReport, MAX_REPORTED, ToAuthority};
use sealbus_proto::wire::partner::{RelayHealth, ReportContent, Reservation};
use sealbus_proto::wire::routing::RouteRequirements;
use sealbus_proto::wire::snapshot::{PolicyHead, REMEMBERED_RUNS};

use super::clock::ClockWatch;
use super::holders::CopyHolders;
use super::mesh_directory::PeerRegistry;
use super::observation::Observation;
use super::outbox::DispatchOutput;
use super::presence::{Presence, SessionId};
use super::session::ManagementSession;
use crate::identity::tables::Node;
use crate::recovery::is_news;
use crate::routing::{may_reserve, reservations_in_use};
use crate::state::State;

/// How long publishers are kept from a new key while subscribers and relays take it up.
const HEAD_START: Duration = Duration::from_millis(200);
/// How long after the authority starts a node that has not connected counts as away. It is more than a node's back-off.
const STARTING_GRACE: Duration = Duration::from_secs(5);
/// How long a relay may take to reconnect, as after a switch of its pad, without counting as away.
const RECONNECTING_GRACE: Duration = Duration::from_millis(500);

/// The state machine behind all of one server's management links.
///
/// A driver passes it messages with `handle`, commits what `take_observations` gives, and then sends what `poll` gives.
#[derive(Debug, Default)]
pub struct Dispatch {
    sessions: BTreeMap<SessionId, ManagementSession>,
    /// Since when some publisher has been kept from a change.
    holding_back_since: Option<Time>,
    started_at: Option<Time>,
    /// When each relay last had a session.
    relays_seen_at: BTreeMap<NodeId, Time>,
    /// The reservations that were last observed, and the revision then.
    reserved: (BTreeSet<Reservation>, u64),
    /// The nodes that have reported since the authority started.
    reported_nodes: BTreeSet<NodeId>,
    registry: PeerRegistry,
    copy_holders: CopyHolders,
    /// The authority's head at the last look, and whether it was in recovery.
    last_seen: (Option<PolicyHead>, bool),
    clock: ClockWatch,
    /// The processes that are connected to the authority's other servers.
    remote: BTreeMap<SessionId, Presence>,
    /// Whether another server judges which relays are away and what is reserved, so that the two do not contradict each
    /// other.
    is_following: bool,
}

impl Dispatch {
    /// Begins a session with a node that has authenticated under this generation of its pad.
    pub fn open(&mut self, id: SessionId, node: NodeId, generation: u32, now: Time) {
        self.sessions.insert(id, ManagementSession::new(node, generation, now));
    }

    pub fn node_of(&self, id: SessionId) -> Option<NodeId> {
        self.sessions.get(&id).map(|session| session.presence.node)
    }

    /// Takes a reading of the system clock and of a monotonic one. Call this before each `take_observations`.
    pub fn handle_clocks(&mut self, state: &State, system: Time, steady: Time) {
        self.clock.compare(state, system, steady);
    }

    /// Notes that a session's connection has ended.
    pub fn close(&mut self, id: SessionId) {
        if let Some(session) = self.sessions.get_mut(&id) {
            (session.presence.is_connected, session.is_presence_stored) = (false, false);
            session.observe_runs(&[]);
            self.registry.close(id, session.presence.node);
            self.copy_holders.close(id);
        }
    }

    /// Takes in a message from a session's process.
    pub fn handle(&mut self, id: SessionId, message: ToAuthority) {
        let Some(session) = self.sessions.get_mut(&id).filter(|session| session.generation.is_some()) else { return };
        let node = session.presence.node;
        match message {
            ToAuthority::Head(head) => (session.head, session.is_head_checked) = (Some(head), false),
            ToAuthority::Refresh { request } => session.request = Some(request),
            ToAuthority::FederationUpdate(federation_update) => {
                session.observations.retain(|one| !matches!(one, Observation::Partner { .. }));
                session.observe(Observation::Partner { link: node, federation_update: Some(federation_update) });
            }
            ToAuthority::Challenge { token } => session.observe(Observation::Challenge { broker: node, token }),
            ToAuthority::Attest { claim, evidence } => {
                // Verifying is slow, so only the last counts.
                session.observations.retain(|one| !matches!(one, Observation::Evidence { .. }));
                session.observe(Observation::Evidence { broker: node, claim, evidence });
            }
            ToAuthority::Listening { address } => session.observe(Observation::Listening { relay: node, address }),
            ToAuthority::Ends { stream, publisher, closed_policy, ends } => {
                session.observe_statement(stream, ReportContent::Ends { publisher, closed_policy, ends });
            }
            ToAuthority::Runs { stream, mut runs } => {
                runs.truncate(REMEMBERED_RUNS);
                session.observe_statement(stream, ReportContent::Runs(runs));
            }
            ToAuthority::Fetch { hash, offset } => session.fetch = Some((hash, offset)),
            ToAuthority::ModuleKey { stream, name, key, made_from } => {
                session.observe_statement(stream, ReportContent::ModuleKey { name, key, made_from })
            }
            ToAuthority::KeyChange(change) => {
                session.observations.retain(|one| !matches!(one, Observation::KeyChange { .. }));
                session.observe(Observation::KeyChange { node, change });
            }
            ToAuthority::KeysInUse(keys) => session.observe(Observation::KeysInUse { node, keys }),
            ToAuthority::Alarm { module, misbehaviour } => {
                session.observe(Observation::Alarm { node, module, misbehaviour })
            }
            ToAuthority::Mesh(question) => self.registry.ask(id, node, question),
            ToAuthority::RecoveryCopy(sealed) if session.recovery_copies_allowed > Some(0) => {
                session.recovery_copies_allowed = session.recovery_copies_allowed.map(|count| count - 1);
                session.observe(Observation::RecoveryCopy { node, sealed });
            }
            // Traffic is the driver's to add up, since it is never stored.
            ToAuthority::RecoveryCopy(_) | ToAuthority::Traffic(_) => {}
            ToAuthority::Confirm { revision } => (session.confirmed, session.is_presence_stored) = (revision, false),
            ToAuthority::Report(mut report) => {
                self.registry.note(id, node, &mut report.peers);
                report.publishing.truncate(MAX_REPORTED);
                report.subscribing.truncate(MAX_REPORTED);
                report.links.iter_mut().for_each(|links| links.truncate(MAX_REPORTED));
                report.storage.iter_mut().for_each(|storage| storage.logs.truncate(4 * MAX_REPORTED));
                self.reported_nodes.insert(node);
                session.observe_runs(&report.publishing);
                session.confirmed = report.revision;
                (session.presence.report, session.is_presence_stored) = (report, false);
            }
        }
    }

    /// What other servers need to know of the processes here: relays, reservations and peers of meshes.
    pub fn shared_presence(&self) -> Vec<(SessionId, Presence)> {
        let connected = self.sessions.iter().filter(|(_, session)| session.presence.is_connected);
        connected.filter_map(|(id, session)| Some((*id, session.presence.for_other_servers()?))).collect()
    }

    /// Takes the `shared_presence` of all the other servers.
    pub fn set_remote_presence(&mut self, mut remote: BTreeMap<SessionId, Presence>) {
        for (id, gone) in self.remote.iter().filter(|(id, _)| !remote.contains_key(id)) {
            self.registry.close(*id, gone.node);
        }
        for (id, presence) in &mut remote {
            self.reported_nodes.insert(presence.node);
            self.registry.note(*id, presence.node, &mut presence.report.peers);
        }
        self.remote = remote;
    }

    /// Sets whether this server is the one that judges relays and reservations. One that takes the lead gives nodes
    /// time to come over, as if it had just started.
    pub fn set_leading(&mut self, is_leading: bool) {
        if std::mem::replace(&mut self.is_following, !is_leading) && is_leading {
            (self.started_at, self.relays_seen_at) = Default::default();
        }
    }

    /// What nodes have told the authority since the last call. Apply and commit it before the next `poll`, so that an
    /// answer to a refresh reflects what came before it.
    pub fn take_observations(&mut self, state: &State, now: Time) -> Vec<Observation> {
        let is_starting = now.distance(*self.started_at.get_or_insert(now)) < STARTING_GRACE;
        let mut all = self.observe_heads(state);
        all.extend(self.clock.take_jump().map(|is_forward| Observation::ClockJumped { is_forward }));
        all.extend(self.sessions.values_mut().flat_map(|session| std::mem::take(&mut session.observations)));
        for ManagementSession { presence, storage, .. } in self.sessions.values_mut().filter(|_| !state.is_recovering())
        {
            let keeps_logs = presence.is_connected && state.relay_name(presence.node).is_some();
            let report = presence.report.storage.iter().filter(|_| keeps_logs);
            all.extend(report.flat_map(|report| storage.observe(state, presence.node, report, now)));
        }
        let asking =
            self.sessions.values().filter(|session| session.request.is_some()).map(|session| session.presence.node);
        all.extend(
            asking
                .filter(|node| state.node(*node).is_some_and(|node| node.kind.is_partner()))
                .map(|link| Observation::Partner { link, federation_update: None }),
        );
        if !self.is_following {
            all.extend(self.observe_relays(state, is_starting, now));
            all.extend(self.observe_reservations(state, is_starting));
        }
        all
    }

    /// What is due to be sent and stored. Publishers get a change after subscribers and relays have taken it up, or a
    /// short time has passed.
    ///
    /// `state` must have been read after the last `handle`, so that no answer is older than its question.
    pub fn poll(&mut self, state: &State, now: Time) -> DispatchOutput {
        let mut outbox = DispatchOutput::default();
        for (id, session) in &mut self.sessions {
            outbox.messages.extend(session.poll_link(state).map(|message| (*id, message)));
        }
        if state.is_recovering() {
            for (id, session) in &mut self.sessions {
                outbox.messages.extend(session.poll_in_recovery(state, now).map(|message| (*id, message)));
            }
            self.sessions.retain(|_, session| session.is_needed());
            return outbox;
        }
        // Recovery copies go before the snapshots, so that a new key is in one by the time that it is used.
        let linked = self
            .sessions
            .iter()
            .filter(|(_, one)| one.presence.is_connected && one.generation.is_some() && one.is_checked());
        self.copy_holders.poll(state, linked.map(|(id, session)| (*id, &session.presence)), now, &mut outbox);
        self.registry.poll(state, self.started_at.unwrap_or(now), now, &mut outbox);
        let mut readers_lag = false;
        for (id, session) in self.sessions.iter_mut().filter(|(_, session)| !session.is_publishing()) {
            outbox.messages.extend(session.poll(state, now).map(|message| (*id, message)));
            readers_lag |= session.presence.is_connected && !session.has_confirmed();
        }
        let has_change =
            self.sessions.values().any(|session| session.is_publishing() && session.checked < state.urgent_revision());
        let hold_back =
            has_change && readers_lag && now.distance(*self.holding_back_since.get_or_insert(now)) < HEAD_START;
        // Storing presence can wait too, so that a slow disk does not stretch the head start.
        if hold_back {
            return outbox;
        }
        self.holding_back_since = None;
        for (id, session) in self.sessions.iter_mut().filter(|(_, session)| session.is_publishing()) {
            outbox.messages.extend(session.poll(state, now).map(|message| (*id, message)));
        }
        outbox.presence =
            self.sessions.iter_mut().filter_map(|(id, session)| Some((*id, session.poll_presence()?))).collect();
        self.sessions.retain(|_, session| session.is_needed());
        outbox
    }

    /// The processes that are connected to any of the authority's servers.
    fn connected(&self) -> impl Iterator<Item = &Presence> {
        let here = self.sessions.values().map(|session| &session.presence).filter(|presence| presence.is_connected);
        self.remote.values().chain(here)
    }

    /// An observation for each head that the history may lack. If the store has been rolled back under this server, or
    /// a recovery has begun, the heads that processes already hold are looked at again.
    fn observe_heads(&mut self, state: &State) -> Vec<Observation> {
        let (last_head, was_recovering) =
            std::mem::replace(&mut self.last_seen, (state.head().clone(), state.is_recovering()));
        let is_rolled_back = last_head != *state.head() && !state.is_recovering() && is_news(state, &last_head);
        let is_all_due = is_rolled_back || (state.is_recovering() && !was_recovering);
        let mut all = Vec::new();
        for session in self.sessions.values_mut().filter(|session| is_all_due || !session.is_head_checked) {
            session.is_head_checked = true;
            session.recovery_copies_allowed.take_if(|_| !state.is_recovering());
            let head = session.head.iter().filter(|head| is_news(state, head));
            all.extend(head.map(|head| Observation::Head { node: session.presence.node, head: head.clone() }));
        }
        all
    }

    /// An observation for each relay whose health differs from what is stored.
    fn observe_relays(&mut self, state: &State, is_starting: bool, now: Time) -> Vec<Observation> {
        // `status` in a relay's home is a process too, but not one that says which links are down.
        let running = self.connected().filter_map(|presence| Some((presence.node, presence.report.links.as_ref()?)));
        let down =
            |links: &Vec<LinkReport>| links.iter().filter(|link| link.is_down).map(|link| link.neighbour).collect();
        let mut running: BTreeMap<NodeId, BTreeSet<NodeId>> =
            running.map(|(relay, links)| (relay, down(links))).collect();
        self.relays_seen_at.extend(running.keys().map(|relay| (*relay, now)));
        let changed = |node: &Node| {
            let may_return =
                self.relays_seen_at.get(&node.id).map_or(is_starting, |at| now.distance(*at) < RECONNECTING_GRACE);
            let health = match running.remove(&node.id) {
                Some(unreachable) => RelayHealth { is_away: false, unreachable },
                None if may_return => return None,
                None => RelayHealth { is_away: true, unreachable: BTreeSet::new() },
            };
            (health != node.health).then_some(Observation::Health { relay: node.id, health })
        };
        state.relays().filter_map(changed).collect()
    }

    /// The reservations in use, if they differ from those that are stored and have not been observed at this revision.
    fn observe_reservations(&mut self, state: &State, is_starting: bool) -> Option<Observation> {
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
        in_use.extend(stored.iter().filter(|one| is_starting && !self.reported_nodes.contains(&one.member)));
        in_use.retain(|one| may_reserve(state, one));
        let changed = (in_use, state.revision());
        (changed.0 != stored && changed != self.reserved).then(|| {
            self.reserved = changed;
            Observation::Reservations(self.reserved.0.clone())
        })
    }
}
