//! The authority's end of its management links: who is sent which snapshot, and when.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::Digest;
use sealbus_model::{NodeId, StreamId, Time};
use serde::{Deserialize, Serialize};

use super::directory::Registry;
use super::issuing::Order;
use super::keepers::Holders;
use super::records::Node;
use super::state::State;
use super::upkeep::Observation;
use sealbus_proto::wire::management::{
    FromAuthority, LinkReport, MAX_RECOVERY_COPIES, MAX_REPORTED, Report, RunReport, RunStage, SubscriptionReport,
    ToAuthority,
};
use sealbus_proto::wire::partner::{RelayHealth, Reservation, Statement, StreamReport};
use sealbus_proto::wire::routing::Need;
use sealbus_proto::wire::snapshot::Snapshot;
use sealbus_proto::wire::stored::Stored;

/// How long publishers are kept from a new key while subscribers and relays take it up.
const HEAD_START: Duration = Duration::from_millis(200);
/// Observations held for one link between two polls.
const MAX_OBSERVATIONS: usize = 4 * MAX_REPORTED;

/// How long after the authority starts a node that has not connected counts as away. It is more than a node's back-off.
const STARTING_GRACE: Duration = Duration::from_secs(5);
/// A relay that reconnects sooner than this, as after a switch of its pad, was never away.
const RECONNECTING_GRACE: Duration = Duration::from_millis(500);

pub type SessionId = u64;

/// What is known of one process. It is stored, so that commands can see whether a change has taken effect.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Presence {
    pub node: NodeId,
    pub is_connected: bool,
    /// When it was last sent a snapshot. Its leases count from here.
    pub leased_at: Time,
    pub report: Report,
}

impl Stored for Presence {
    const KIND: [u8; 4] = *b"pres";
}

impl Presence {
    /// Whether it may be sealing events, or about to.
    pub fn may_be_publishing(&self) -> bool {
        let has_run = self.report.publishing.iter().any(|run| !run.stage.is_finished());
        has_run || (self.is_connected && self.report.subscribing.is_empty())
    }

    /// Without the figures that change all the time. `None` if no other server needs any of it.
    fn in_outline(&self) -> Option<Self> {
        let Report { links, subscribing, peers, .. } = &self.report;
        let reserving = subscribing.iter().filter(|one| one.need != Need::default());
        let bare = |one: &SubscriptionReport| SubscriptionReport {
            stack: None,
            key: None,
            paths: Vec::new(),
            foreign_messages: 0,
            ..*one
        };
        let standing = |link: &LinkReport| LinkReport { round_trip: None, bytes_sent: 0, ..*link };
        let report = Report {
            subscribing: reserving.map(bare).collect(),
            links: links.as_ref().map(|links| links.iter().map(standing).collect()),
            peers: peers.clone(),
            ..Report::default()
        };
        (report != Report::default()).then_some(Self { leased_at: Time::MIN, report, ..*self })
    }
}

#[derive(Default)]
pub struct Outbox {
    pub messages: Vec<(SessionId, FromAuthority)>,
    /// To fill, and to answer with.
    pub orders: Vec<(SessionId, Order)>,
    /// To store. `None` deletes.
    pub presence: Vec<(SessionId, Option<Presence>)>,
}

#[derive(Debug, Default)]
pub struct Dispatch {
    sessions: BTreeMap<SessionId, Session>,
    /// Since when some publisher has been kept from a change.
    holding_back_since: Option<Time>,
    started_at: Option<Time>,
    /// When each relay last had a session.
    relays_seen_at: BTreeMap<NodeId, Time>,
    /// The reservations that were last observed, and the revision then.
    reserved: (BTreeSet<Reservation>, u64),
    /// The nodes that have reported since the authority started.
    met: BTreeSet<NodeId>,
    registry: Registry,
    keepers: Holders,
    /// The processes that are connected to the authority's other servers.
    elsewhere: BTreeMap<SessionId, Presence>,
    /// Another server judges which relays are away and what is reserved, so that they do not contradict each other.
    is_following: bool,
}

#[derive(Debug)]
struct Session {
    presence: Presence,
    /// Of the pad that keys it. `None` once it has been told to switch, after which it is neither heard nor told more.
    generation: Option<u32>,
    fetch: Option<(Digest, u64)>,
    /// `None` until it has been asked for its keepsakes, and then how many more it may hand in.
    recovery_copies_allowed: Option<usize>,
    is_presence_stored: bool,
    request: Option<u64>,
    sent: Option<Arc<Snapshot>>,
    /// The last revision at which `sent` was found still to be what the node should hold.
    checked: u64,
    confirmed: u64,
    observations: Vec<Observation>,
}

impl Dispatch {
    pub fn open(&mut self, id: SessionId, node: NodeId, generation: u32, now: Time) {
        let presence = Presence { node, is_connected: true, leased_at: now, report: Report::default() };
        let session = Session {
            presence,
            generation: Some(generation),
            fetch: None,
            recovery_copies_allowed: None,
            is_presence_stored: false,
            request: None,
            sent: None,
            checked: 0,
            confirmed: 0,
            observations: Vec::new(),
        };
        self.sessions.insert(id, session);
    }

    pub fn node_of(&self, id: SessionId) -> Option<NodeId> {
        self.sessions.get(&id).map(|session| session.presence.node)
    }

    pub fn close(&mut self, id: SessionId) {
        if let Some(session) = self.sessions.get_mut(&id) {
            (session.presence.is_connected, session.is_presence_stored) = (false, false);
            session.observe_runs(&[]);
            self.registry.close(id, session.presence.node);
            self.keepers.close(id);
        }
    }

    pub fn handle(&mut self, id: SessionId, message: ToAuthority) {
        let Some(session) = self.sessions.get_mut(&id).filter(|session| session.generation.is_some()) else { return };
        let node = session.presence.node;
        match message {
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
                session.report_cutoff(stream, Statement::Ends { publisher, closed_policy, ends });
            }
            ToAuthority::Fetch { hash, offset } => session.fetch = Some((hash, offset)),
            ToAuthority::ModuleKey { stream, name, key } => {
                session.report_cutoff(stream, Statement::ModuleKey { name, key })
            }
            ToAuthority::Alarm { module, misbehaviour } => {
                session.observe(Observation::Alarm { node, module, misbehaviour })
            }
            ToAuthority::Mesh(question) => self.registry.ask(id, node, question),
            ToAuthority::RecoveryCopy(sealed) if session.recovery_copies_allowed > Some(0) => {
                session.recovery_copies_allowed = session.recovery_copies_allowed.map(|count| count - 1);
                session.observe(Observation::RecoveryCopy(sealed));
            }
            // Traffic is the driver's to add up, since it is never stored.
            ToAuthority::RecoveryCopy(_) | ToAuthority::Traffic(_) => {}
            ToAuthority::Report(mut report) => {
                self.registry.note(id, node, &mut report.peers);
                report.publishing.truncate(MAX_REPORTED);
                report.subscribing.truncate(MAX_REPORTED);
                report.links.iter_mut().for_each(|links| links.truncate(MAX_REPORTED));
                self.met.insert(node);
                session.observe_runs(&report.publishing);
                session.confirmed = report.revision;
                (session.presence.report, session.is_presence_stored) = (report, false);
            }
        }
    }

    /// What other servers need to know of the processes here: relays, reservations and peers of meshes.
    pub fn notes(&self) -> Vec<(SessionId, Presence)> {
        let connected = self.sessions.iter().filter(|(_, session)| session.presence.is_connected);
        connected.filter_map(|(id, session)| Some((*id, session.presence.in_outline()?))).collect()
    }

    /// Takes the `notes` of all the other servers.
    pub fn set_elsewhere(&mut self, mut elsewhere: BTreeMap<SessionId, Presence>) {
        for (id, gone) in self.elsewhere.iter().filter(|(id, _)| !elsewhere.contains_key(id)) {
            self.registry.close(*id, gone.node);
        }
        for (id, presence) in &mut elsewhere {
            self.met.insert(presence.node);
            self.registry.note(*id, presence.node, &mut presence.report.peers);
        }
        self.elsewhere = elsewhere;
    }

    /// A server that takes the lead gives nodes time to come over, as if it had just started.
    pub fn set_leading(&mut self, is_leading: bool) {
        if std::mem::replace(&mut self.is_following, !is_leading) && is_leading {
            (self.started_at, self.relays_seen_at) = Default::default();
        }
    }

    /// To be applied and committed before the next `poll`, so that an answer to a refresh reflects what came before it.
    pub fn take_observations(&mut self, state: &State, now: Time) -> Vec<Observation> {
        let is_starting = now.distance(*self.started_at.get_or_insert(now)) < STARTING_GRACE;
        let mut all: Vec<Observation> =
            self.sessions.values_mut().flat_map(|session| std::mem::take(&mut session.observations)).collect();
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

    fn connected(&self) -> impl Iterator<Item = &Presence> {
        let here = self.sessions.values().map(|session| &session.presence).filter(|presence| presence.is_connected);
        self.elsewhere.values().chain(here)
    }

    fn observe_relays(&mut self, state: &State, is_starting: bool, now: Time) -> Vec<Observation> {
        // `status` in a relay's home is a process too, but not one that says which links are down.
        let running = self.connected().filter_map(|presence| Some((presence.node, presence.report.links.as_ref()?)));
        let down =
            |links: &Vec<LinkReport>| links.iter().filter(|link| link.is_down).map(|link| link.neighbour).collect();
        let mut running: BTreeMap<NodeId, BTreeSet<NodeId>> =
            running.map(|(relay, links)| (relay, down(links))).collect();
        self.relays_seen_at.extend(running.keys().map(|relay| (*relay, now)));
        let news = |node: &Node| {
            let may_return =
                self.relays_seen_at.get(&node.id).map_or(is_starting, |at| now.distance(*at) < RECONNECTING_GRACE);
            let health = match running.remove(&node.id) {
                Some(unreachable) => RelayHealth { is_away: false, unreachable },
                None if may_return => return None,
                None => RelayHealth { is_away: true, unreachable: BTreeSet::new() },
            };
            (health != node.health).then_some(Observation::Health { relay: node.id, health })
        };
        state.relays().filter_map(news).collect()
    }

    fn observe_reservations(&mut self, state: &State, is_starting: bool) -> Option<Observation> {
        let each = self.connected().flat_map(|presence| {
            presence.report.subscribing.iter().map(|one| Reservation {
                member: presence.node,
                stream: one.stream,
                need: one.need,
            })
        });
        let mut in_use: BTreeSet<Reservation> = each.filter(|one| one.need != Need::default()).collect();
        let stored = state.reservations_in_use();
        // Those who held capacity before a restart keep it while they reconnect.
        in_use.extend(stored.iter().filter(|one| is_starting && !self.met.contains(&one.member)));
        in_use.retain(|one| state.may_reserve(one));
        let news = (in_use, state.revision);
        (news.0 != stored && news != self.reserved).then(|| {
            self.reserved = news;
            Observation::Reservations(self.reserved.0.clone())
        })
    }

    /// `state` must have been read after the last `handle`, so that no answer is older than its question.
    pub fn poll(&mut self, state: &State, now: Time) -> Outbox {
        let mut outbox = Outbox::default();
        for (id, session) in &mut self.sessions {
            outbox.messages.extend(session.poll_link(state).map(|message| (*id, message)));
        }
        if state.is_recovering() {
            self.sessions.retain(|_, session| session.is_needed());
            return outbox;
        }
        // Before the snapshots, so that a new key is kept by the time that it is used.
        let linked = self.sessions.iter().filter(|(_, one)| one.presence.is_connected && one.generation.is_some());
        self.keepers.poll(state, linked.map(|(id, session)| (*id, &session.presence)), now, &mut outbox);
        self.registry.poll(state, self.started_at.unwrap_or(now), now, &mut outbox);
        let mut readers_lag = false;
        for (id, session) in self.sessions.iter_mut().filter(|(_, session)| !session.is_publishing()) {
            outbox.messages.extend(session.poll(state, now).map(|message| (*id, message)));
            readers_lag |= session.presence.is_connected && !session.has_confirmed();
        }
        let is_news =
            self.sessions.values().any(|session| session.is_publishing() && session.checked < state.urgent_revision);
        let hold_back =
            is_news && readers_lag && now.distance(*self.holding_back_since.get_or_insert(now)) < HEAD_START;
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
}

impl Session {
    fn is_needed(&self) -> bool {
        self.presence.is_connected || !self.observations.is_empty()
    }

    fn is_publishing(&self) -> bool {
        !self.presence.report.publishing.is_empty()
    }

    fn has_confirmed(&self) -> bool {
        self.sent.as_ref().is_none_or(|sent| self.confirmed >= sent.revision)
    }

    /// What is due that is not a snapshot.
    fn poll_link(&mut self, state: &State) -> Option<FromAuthority> {
        let node = state.node(self.presence.node)?;
        if !node.link.admits(self.generation?) {
            self.generation = None;
            return Some(FromAuthority::Switch);
        }
        if state.backups.holds_key() && self.recovery_copies_allowed.is_none() {
            self.recovery_copies_allowed = Some(MAX_RECOVERY_COPIES);
            return Some(FromAuthority::Recall);
        }
        let (hash, offset) = self.fetch.take().filter(|_| node.revoked_at.is_none())?;
        Some(state.module_piece(hash, offset))
    }

    fn poll(&mut self, state: &State, now: Time) -> Option<FromAuthority> {
        self.generation?;
        // A partner or a broker needs the lists of runs for others, who cannot ask for them here.
        let due = |sent: &Arc<Snapshot>| {
            if sent.config.federation.is_some() || sent.config.provisioning.is_some() {
                state.revision
            } else {
                state.urgent_revision
            }
        };
        let is_behind = self.sent.as_ref().is_some_and(|sent| self.checked < due(sent));
        if !self.presence.is_connected || (self.request.is_none() && !is_behind) {
            return None;
        }
        let snapshot = Arc::new(state.snapshot(self.presence.node, now)?);
        self.checked = state.revision;
        // Commands wait only for those who seal or relay.
        self.is_presence_stored &= !self.presence.may_be_publishing();
        let answers = self.request.take();
        if answers.is_none() && self.sent.as_ref().is_some_and(|sent| sent.config == snapshot.config) {
            return None;
        }
        (self.sent, self.presence.leased_at, self.is_presence_stored) = (Some(snapshot.clone()), now, false);
        Some(FromAuthority::Snapshot { snapshot, answers })
    }

    /// A process that has gone is remembered only if it may still be publishing on its lease.
    fn poll_presence(&mut self) -> Option<Option<Presence>> {
        if self.has_confirmed() {
            self.presence.report.revision = self.checked;
        }
        let is_worth_keeping = self.presence.is_connected || self.presence.may_be_publishing();
        (!std::mem::replace(&mut self.is_presence_stored, true))
            .then(|| is_worth_keeping.then(|| self.presence.clone()))
    }

    fn observe_runs(&mut self, now_running: &[RunReport]) {
        let before = self.presence.report.publishing.clone();
        let changed = now_running.iter().filter(|run| !before.contains(run)).map(|run| (run, true));
        let gone =
            before.iter().filter(|run| !now_running.iter().any(|other| other.run == run.run)).map(|run| (run, false));
        for (report, is_connected) in changed.chain(gone).filter(|(run, _)| run.stage != RunStage::Starting) {
            self.report_cutoff(report.stream, Statement::Run { report: report.clone(), is_connected });
        }
    }

    fn report_cutoff(&mut self, stream: StreamId, statement: Statement) {
        self.observe(Observation::StreamReport(StreamReport { witness: self.presence.node, stream, statement }));
    }

    fn observe(&mut self, observation: Observation) {
        if self.observations.len() < MAX_OBSERVATIONS {
            self.observations.push(observation);
        }
    }
}
