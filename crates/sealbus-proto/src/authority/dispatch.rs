//! The authority's end of its management links: who is sent which snapshot, and when.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::Digest;
use sealbus_model::{NodeId, Time};
use serde::{Deserialize, Serialize};

use super::state::State;
use super::upkeep::Observation;
use crate::wire::management::{FromAuthority, MAX_REPORTED, Report, RunReport, RunStage, ToAuthority};
use crate::wire::snapshot::Snapshot;
use crate::wire::stored::Stored;

/// How long publishers are kept from a new key while subscribers and relays take it up.
const HEAD_START: Duration = Duration::from_millis(200);
/// Observations held for one link between two polls.
const MAX_OBSERVATIONS: usize = 4 * MAX_REPORTED;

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
}

#[derive(Debug, Default)]
pub struct Outbox {
    pub messages: Vec<(SessionId, FromAuthority)>,
    /// To store. `None` deletes.
    pub presence: Vec<(SessionId, Option<Presence>)>,
}

#[derive(Debug, Default)]
pub struct Dispatch {
    sessions: BTreeMap<SessionId, Session>,
    /// Since when some publisher has been kept from a change.
    holding_back_since: Option<Time>,
}

#[derive(Debug)]
struct Session {
    presence: Presence,
    /// Of the pad that keys it. `None` once it has been told to switch, after which it is neither heard nor told more.
    generation: Option<u32>,
    fetch: Option<(Digest, u64)>,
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
            is_presence_stored: false,
            request: None,
            sent: None,
            checked: 0,
            confirmed: 0,
            observations: Vec::new(),
        };
        self.sessions.insert(id, session);
    }

    pub fn close(&mut self, id: SessionId) {
        if let Some(session) = self.sessions.get_mut(&id) {
            (session.presence.is_connected, session.is_presence_stored) = (false, false);
            session.observe_runs(&[]);
        }
    }

    pub fn handle(&mut self, id: SessionId, message: ToAuthority) {
        let Some(session) = self.sessions.get_mut(&id).filter(|session| session.generation.is_some()) else { return };
        let node = session.presence.node;
        match message {
            ToAuthority::Refresh { request } => session.request = Some(request),
            ToAuthority::Listening { address } => session.observe(Observation::Listening { relay: node, address }),
            ToAuthority::Ends { stream, publisher, closed_policy, ends } => {
                session.observe(Observation::Ends { relay: node, stream, publisher, closed_policy, ends });
            }
            ToAuthority::Fetch { hash, offset } => session.fetch = Some((hash, offset)),
            ToAuthority::ModuleKey { stream, name, key } => {
                session.observe(Observation::ModuleKey { publisher: node, stream, name, key })
            }
            ToAuthority::Alarm { module, misbehaviour } => {
                session.observe(Observation::Alarm { node, module, misbehaviour })
            }
            ToAuthority::Report(mut report) => {
                report.publishing.truncate(MAX_REPORTED);
                report.subscribing.truncate(MAX_REPORTED);
                session.observe_runs(&report.publishing);
                session.confirmed = report.revision;
                (session.presence.report, session.is_presence_stored) = (report, false);
            }
        }
    }

    /// To be applied and committed before the next `poll`, so that an answer to a refresh reflects what came before it.
    pub fn take_observations(&mut self) -> Vec<Observation> {
        self.sessions.values_mut().flat_map(|session| std::mem::take(&mut session.observations)).collect()
    }

    /// `state` must have been read after the last `handle`, so that no answer is older than its question.
    pub fn poll(&mut self, state: &State, now: Time) -> Outbox {
        let mut outbox = Outbox::default();
        for (id, session) in &mut self.sessions {
            outbox.messages.extend(session.poll_link(state).map(|message| (*id, message)));
        }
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
        self.sessions.retain(|_, session| session.presence.is_connected || !session.observations.is_empty());
        outbox
    }
}

impl Session {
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
        let (hash, offset) = self.fetch.take().filter(|_| node.revoked_at.is_none())?;
        Some(state.module_piece(hash, offset))
    }

    fn poll(&mut self, state: &State, now: Time) -> Option<FromAuthority> {
        self.generation?;
        let is_behind = self.sent.is_some() && self.checked < state.urgent_revision;
        if !self.presence.is_connected || (self.request.is_none() && !is_behind) {
            return None;
        }
        let snapshot = Arc::new(state.snapshot(self.presence.node, now)?);
        (self.checked, self.is_presence_stored) = (state.revision, false);
        let answers = self.request.take();
        if answers.is_none() && self.sent.as_ref().is_some_and(|sent| sent.holdings == snapshot.holdings) {
            return None;
        }
        (self.sent, self.presence.leased_at) = (Some(snapshot.clone()), now);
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
        let (publisher, before) = (self.presence.node, self.presence.report.publishing.clone());
        let changed = now_running.iter().filter(|run| !before.contains(run)).map(|run| (run, true));
        let gone =
            before.iter().filter(|run| !now_running.iter().any(|other| other.run == run.run)).map(|run| (run, false));
        for (report, is_connected) in changed.chain(gone).filter(|(run, _)| run.stage != RunStage::Starting) {
            self.observe(Observation::Run { publisher, report: report.clone(), is_connected });
        }
    }

    fn observe(&mut self, observation: Observation) {
        if self.observations.len() < MAX_OBSERVATIONS {
            self.observations.push(observation);
        }
    }
}
