//! Who is sent what, and when.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use sealbus_model::{NodeId, SignerId, Time};
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::management::{FromAuthority, MAX_REPORTED, ToAuthority};
use sealbus_proto::wire::partner::ReportContent;
use sealbus_proto::wire::snapshot::{PolicyHead, REMEMBERED_RUNS};

use super::audience::audience;
use super::clock::ClockWatch;
use super::holders::CopyHolders;
use super::mesh_directory::PeerRegistry;
use super::network_watch::NetworkWatch;
use super::observation::Observation;
use super::outbox::{DispatchOutput, PresenceChange};
use super::presence::{Presence, SessionId};
use super::session::ManagementSession;
use crate::audit::has_new_narrowings;
use crate::recovery::is_news;
use crate::state::State;

/// How long publishers are kept from a new key while subscribers and relays take it up.
const HEAD_START: Duration = Duration::from_millis(200);
/// The most subscribers that are told of a change in one round, so that their deltas are not all in memory at once.
const MAX_TOLD_AT_ONCE: usize = 128;
/// The most logs of one relay that are watched.
const MAX_REPORTED_LOGS: usize = 65_536;
/// How often every session is looked at, for states that they keep in memory.
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);

/// The state machine behind all of one server's management links.
///
/// A driver passes it messages with `handle`, commits what `take_observations` gives, and then sends what `poll` gives.
/// It does so again when a message comes or the domain changes, and at the latest by `poll_at`. Each round looks only
/// at the sessions that have something to do.
#[derive(Debug, Default)]
pub struct Dispatch {
    sessions: BTreeMap<SessionId, Box<ManagementSession>>,
    by_node: BTreeMap<NodeId, Vec<SessionId>>,
    /// The sessions of relays, brokers and other authorities.
    servers: BTreeSet<SessionId>,
    /// The sessions that have opened, sent something or closed since the last `take_observations`.
    heard: BTreeSet<SessionId>,
    /// The sessions at which the next `poll` looks.
    due: BTreeSet<SessionId>,
    /// The sessions of subscribers that a change may concern, until a round has room for them.
    backlog: BTreeSet<SessionId>,
    /// Where the next round goes on in it, so that further changes starve none.
    backlog_cursor: SessionId,
    /// The sessions of subscribers and relays that have yet to confirm what they were sent.
    lagging: BTreeSet<SessionId>,
    /// The state at the last call, which sessions share.
    state: Option<Arc<State>>,
    /// Since when some publisher has been kept from a change.
    holding_back_since: Option<Time>,
    /// Whether there is a narrowing whose head no node outside the authority's home has been sent.
    has_unheard_narrowing: bool,
    swept_at: Option<Time>,
    network: NetworkWatch,
    registry: PeerRegistry,
    copy_holders: CopyHolders,
    /// The authority's head at the last look, and whether it was in recovery.
    last_seen: (Option<PolicyHead>, bool),
    clock: ClockWatch,
}

impl Dispatch {
    /// Begins a session with a node that has authenticated under this generation of its pad.
    pub fn open(&mut self, id: SessionId, signer: SignerId, generation: u32, now: Time) {
        let node = signer.node;
        self.sessions.insert(id, ManagementSession::new(signer, generation, now).into());
        self.by_node.entry(node).or_insert_with(|| Vec::with_capacity(1)).push(id);
        self.note_input(id);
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
            session.presence.is_connected = false;
            session.note_presence(PresenceChange::Reported);
            session.observe_runs(&[]);
            self.registry.close(id, session.presence.node);
            self.network.note(id, &session.presence);
            self.note_input(id);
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
                runs.iter_mut().for_each(|run| run.publisher = session.presence.signer_id());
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
            ToAuthority::RecoveryCopy(_) | ToAuthority::Traffic(_) | ToAuthority::Request => {}
            ToAuthority::Confirm { revision } => session.confirm(revision),
            ToAuthority::Report(mut report) => {
                self.registry.note(id, node, &mut report.peers);
                report.publishing.truncate(MAX_REPORTED);
                report.publishing.iter_mut().for_each(|run| run.instance = session.presence.instance);
                report.subscribing.truncate(MAX_REPORTED);
                report.subscribing.shrink_to_fit();
                report.links.iter_mut().for_each(|links| links.truncate(MAX_REPORTED));
                report.storage.iter_mut().for_each(|storage| storage.logs.truncate(MAX_REPORTED_LOGS));
                session.observe_runs(&report.publishing);
                session.confirm(report.revision);
                session.presence.report = report.into();
                session.note_presence(PresenceChange::Reported);
                self.network.note(id, &session.presence);
            }
        }
        self.note_input(id);
    }

    /// What other servers need to know of the processes here: relays, reservations and peers of meshes. `None` if that
    /// has not changed since the last call.
    pub fn take_shared_presence(&mut self) -> Option<Vec<(SessionId, Presence)>> {
        self.network.take_shared()
    }

    /// Takes the shared presence of all the other servers.
    pub fn set_remote_presence(&mut self, mut remote: BTreeMap<SessionId, Presence>) {
        for (id, gone) in self.network.remote.iter().filter(|(id, _)| !remote.contains_key(id)) {
            self.registry.close(*id, gone.node);
        }
        for (id, presence) in &mut remote {
            self.registry.note(*id, presence.node, &mut Arc::make_mut(&mut presence.report).peers);
        }
        self.network.set_remote(remote);
    }

    /// Sets whether this server is the one that judges relays and reservations.
    pub fn set_leading(&mut self, is_leading: bool) {
        self.network.set_leading(is_leading);
    }

    /// What nodes have told the authority since the last call. Apply and commit it before the next `poll`, so that an
    /// answer to a refresh reflects what came before it.
    pub fn take_observations(&mut self, state: &State, now: Time) -> Vec<Observation> {
        let (state, heard) = (self.follow(state), std::mem::take(&mut self.heard));
        let mut all = self.observe_heads(&state, &heard);
        all.extend(self.clock.take_jump().map(|is_forward| Observation::ClockJumped { is_forward }));
        let mut asking = Vec::new();
        for id in heard {
            let Some(session) = self.sessions.get_mut(&id) else { continue };
            let (link, kind) = (session.presence.node, state.node(session.presence.node).map(|node| node.kind));
            all.append(&mut session.observations);
            let is_partner_asking = session.request.is_some() && kind.is_some_and(NodeKind::is_partner);
            asking.extend(is_partner_asking.then_some(Observation::Partner { link, federation_update: None }));
            self.due.insert(id);
        }
        for id in self.servers.iter().filter(|_| !state.is_recovering()) {
            let Some(ManagementSession { presence, storage, .. }) = self.sessions.get_mut(id).map(Box::as_mut) else {
                continue;
            };
            if presence.is_connected && state.relay_name(presence.node).is_some() {
                all.extend(storage.observe(&state, presence.node, &presence.report, now));
            }
        }
        all.extend(asking.into_iter().chain(self.network.observe(&state, now)));
        all
    }

    /// What is due to be sent and stored. Publishers get a change after subscribers and relays have taken it up, or a
    /// short time has passed.
    ///
    /// `state` must have been read after the last `handle`, so that no answer is older than its question.
    pub fn poll(&mut self, state: &State, now: Time) -> DispatchOutput {
        let (state, mut outbox) = (self.follow(state), DispatchOutput::default());
        if now.distance(*self.swept_at.get_or_insert(now)) >= SWEEP_INTERVAL {
            self.swept_at = Some(now);
            self.sessions.values_mut().for_each(|session| session.forget_old_base(&state, now));
        }
        for _ in 0..MAX_TOLD_AT_ONCE {
            let Some(&id) = self.backlog.range(self.backlog_cursor..).next().or(self.backlog.first()) else { break };
            self.backlog.remove(&id);
            self.due.insert(id);
            self.backlog_cursor = id.wrapping_add(1);
        }
        let (due, mut updates, mut publishers) = (std::mem::take(&mut self.due), Vec::new(), Vec::new());
        for &id in &due {
            let Some(session) = self.sessions.get_mut(&id) else { continue };
            outbox.messages.extend(std::iter::from_fn(|| session.poll_link(&state)).map(|message| (id, message)));
            let is_linked = session.presence.is_connected && session.generation.is_some() && session.is_checked();
            self.copy_holders.note(&state, id, Some(&session.presence).filter(|_| is_linked));
            if state.node(session.presence.node).is_some_and(|node| node.kind != NodeKind::Member) {
                self.servers.insert(id);
            }
            if state.is_recovering() {
                updates.extend(session.poll_in_recovery(&state, now).map(|message| (id, message)));
            } else if session.is_publishing() {
                publishers.push((id, session.is_stale));
            } else {
                updates.extend(session.poll(&state, now).map(|message| (id, message)));
            }
            let is_lagging = is_linked && !session.is_publishing() && !session.has_confirmed();
            _ = if is_lagging { self.lagging.insert(id) } else { self.lagging.remove(&id) };
        }
        self.poll_publishers(&state, &publishers, now, &mut updates);
        if !state.is_recovering() {
            self.spread_narrowing(&state, now, &mut updates);
            // Recovery copies go first, so that a new key is in one by the time that it is used.
            let addressed = updates.iter().map(|(id, _)| *id).chain(self.due.iter().copied()).collect();
            outbox.messages.extend(self.copy_holders.poll(&state, &addressed, now));
            self.registry.poll(&state, self.network.started_at().unwrap_or(now), now, &mut outbox);
        }
        outbox.messages.append(&mut updates);
        for id in due {
            let Some(session) = self.sessions.get_mut(&id) else { continue };
            outbox.presence.extend(session.poll_presence().map(|(presence, change)| (id, presence, change)));
            (!session.is_needed()).then(|| self.forget(id));
        }
        outbox
    }

    /// When the next round is due, even if nothing comes before. `None` if none is.
    pub fn poll_at(&self) -> Option<Time> {
        let state = self.state.as_ref().filter(|state| !state.is_recovering());
        let is_relay =
            |one: &Presence| one.is_connected && state.is_some_and(|state| state.relay_name(one.node).is_some());
        let servers = self.servers.iter().filter_map(|id| self.sessions.get(id));
        let reviews = servers.filter(|one| is_relay(&one.presence)).map(|one| one.storage.wake_at);
        let backlog = self.backlog.first().map(|_| Time::MIN);
        reviews
            .chain([backlog, self.network.wake_at, self.holding_back_since.map(|since| since + HEAD_START)])
            .flatten()
            .min()
    }

    /// Whether some process is being kept from a change until a later round.
    pub fn is_holding_back(&self) -> bool {
        self.holding_back_since.is_some() || !self.backlog.is_empty()
    }

    /// Polls the publishers that are due, each of which comes with whether a change concerns it. While they are held
    /// back, they stay due.
    fn poll_publishers(
        &mut self,
        state: &Arc<State>,
        publishers: &[(SessionId, bool)],
        now: Time,
        updates: &mut Vec<(SessionId, FromAuthority)>,
    ) {
        let must_wait =
            publishers.iter().any(|(_, is_stale)| *is_stale) && !(self.lagging.is_empty() && self.backlog.is_empty());
        if must_wait && now.distance(*self.holding_back_since.get_or_insert(now)) < HEAD_START {
            return self.due.extend(publishers.iter().map(|(id, _)| *id));
        }
        self.holding_back_since = None;
        for (id, _) in publishers {
            updates
                .extend(self.sessions.get_mut(id).and_then(|one| one.poll(state, now)).map(|message| (*id, message)));
        }
    }

    /// Sees that some lasting process is sent the head of a narrowing, even one that concerns none of them. Otherwise a
    /// rollback could undo it unnoticed.
    fn spread_narrowing(&mut self, state: &Arc<State>, now: Time, updates: &mut Vec<(SessionId, FromAuthority)>) {
        self.has_unheard_narrowing &= !updates.iter().any(|(id, _)| self.copy_holders.is_candidate(*id));
        if !self.is_holding_back() && std::mem::take(&mut self.has_unheard_narrowing) {
            let Some(id) = self.copy_holders.first_candidate() else { return };
            let Some(session) = self.sessions.get_mut(&id) else { return };
            session.is_owed = true;
            updates.extend(session.poll(state, now).map(|message| (id, message)));
        }
    }

    fn note_input(&mut self, id: SessionId) {
        self.heard.insert(id);
        self.due.insert(id);
    }

    /// Moves on to this state, and makes the sessions due that its changes may concern.
    fn follow(&mut self, state: &State) -> Arc<State> {
        let is_same = |known: &&Arc<State>| known.revision() == state.revision() && known.head() == state.head();
        if let Some(known) = self.state.as_ref().filter(is_same) {
            return known.clone();
        }
        let state = Arc::new(state.clone());
        let Some(before) = self.state.replace(state.clone()) else { return state };
        self.has_unheard_narrowing |= has_new_narrowings(&before, &state);
        let is_urgent = before.urgent_revision() != state.urgent_revision() || before.revision() >= state.revision();
        let members: Vec<SessionId> = match is_urgent.then(|| audience(&before, &state, self.by_node.keys())) {
            None => Vec::new(),
            Some(Some(nodes)) => nodes.iter().filter_map(|node| self.by_node.get(node)).flatten().copied().collect(),
            Some(None) => self.sessions.keys().copied().collect(),
        };
        // A partner or a broker needs the lists of runs for others, who cannot ask for them here.
        let is_relay =
            |id| self.node_of(id).and_then(|node| state.node(node)).is_some_and(|one| one.kind == NodeKind::Relay);
        let servers: Vec<SessionId> = self.servers.iter().copied().filter(|id| is_urgent || !is_relay(*id)).collect();
        for id in members.into_iter().chain(servers) {
            let Some(session) = self.sessions.get_mut(&id) else { continue };
            session.is_stale = true;
            let can_wait = !session.is_publishing() && !self.servers.contains(&id);
            if can_wait {
                self.backlog.insert(id)
            } else {
                self.due.insert(id)
            };
        }
        state
    }

    fn forget(&mut self, id: SessionId) {
        let Some(node) = self.sessions.remove(&id).map(|session| session.presence.node) else { return };
        let own = self.by_node.entry(node).or_default();
        own.retain(|other| *other != id);
        own.is_empty().then(|| self.by_node.remove(&node));
        self.servers.remove(&id);
    }

    /// An observation for each head that the history may lack. If the store has been rolled back under this server, or
    /// a recovery has begun, the heads that processes already hold are looked at again.
    fn observe_heads(&mut self, state: &State, heard: &BTreeSet<SessionId>) -> Vec<Observation> {
        let (last_head, was_recovering) =
            std::mem::replace(&mut self.last_seen, (state.head().clone(), state.is_recovering()));
        let is_rolled_back = last_head != *state.head() && !state.is_recovering() && is_news(state, &last_head);
        let is_all_due = is_rolled_back || (state.is_recovering() && !was_recovering);
        let ids: Vec<SessionId> =
            if is_all_due { self.sessions.keys().copied().collect() } else { heard.iter().copied().collect() };
        let mut all = Vec::new();
        for id in ids {
            let Some(session) = self.sessions.get_mut(&id).filter(|one| is_all_due || !one.is_head_checked) else {
                continue;
            };
            session.is_head_checked = true;
            session.recovery_copies_allowed.take_if(|_| !state.is_recovering());
            let head = session.head.iter().filter(|head| is_news(state, head));
            all.extend(head.map(|head| Observation::Head { node: session.presence.node, head: head.clone() }));
        }
        all
    }
}
