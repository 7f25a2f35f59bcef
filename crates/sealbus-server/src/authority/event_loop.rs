//! The loop of a running authority: it takes in what nodes send, writes it to the store, and sends them snapshots.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sealbus_authority::{Dispatch, KeyOrder, Observation, Presence, SessionId, State};
use sealbus_crypto::SystemEntropy;
use sealbus_model::{NodeId, Time};
use sealbus_net::{blocking, steady_time, system_time};
use sealbus_proto::wire::management::{FromAuthority, MAX_REPORTED, ToAuthority, Traffic};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;

use super::cutoff_scans::CutoffScans;
use super::evidence;
use super::handle::Authority;
use super::link::LinkEvent;
use super::logging::log_changes;
use super::policy_posts::PolicyPosts;
use super::presence::{may_be_cut_off, newest_leases};
use super::traffic::TrafficLog;
use super::uplink::Uplinks;
use crate::store::{Roster, StoreError};

/// How often the database is checked for changes that commands and other servers have made.
const POLL_INTERVAL: Duration = Duration::from_millis(25);
const UPKEEP_INTERVAL: Duration = Duration::from_secs(60);
/// The least time between two rounds of asking nodes for their traffic.
const TRAFFIC_INTERVAL: Duration = Duration::from_secs(2);
/// The time between those rounds for each link, where that comes to more.
const TRAFFIC_INTERVAL_PER_LINK: Duration = Duration::from_millis(3);
/// Events that may wait for the loop. Past this, links wait to send theirs.
pub(super) const EVENT_QUEUE: usize = 1024;

/// The driver of the authority's session state machine, for the links of one server.
pub(super) struct EventLoop {
    authority: Arc<Authority>,
    dispatch: Dispatch,
    uplinks: Uplinks,
    cutoff_scans: CutoffScans,
    policy_posts: PolicyPosts,
    /// The other servers. `None` unless the store is shared.
    roster: Option<Roster>,
    /// The state at the last revision whose changes were logged. `None` before the first step.
    logged: Option<Arc<State>>,
    links: BTreeMap<SessionId, mpsc::Sender<FromAuthority>>,
    /// Where nodes' traffic is added up. `None` if neither the console nor metrics are served.
    traffic: Option<Arc<TrafficLog>>,
    traffic_requested_at: Time,
    /// The one permit to generate mesh keys. Requests take it in turn, which leaves a core for everything else.
    key_generation: Arc<Semaphore>,
    /// The tasks that generate mesh keys.
    orders: JoinSet<()>,
    /// What nodes have reported, kept until it is written to the store.
    observations: Vec<Observation>,
    /// Changes to sessions' presence, kept until they are written. `None` deletes a session's.
    presence: BTreeMap<SessionId, Option<Presence>>,
    /// A revision, and when upkeep is next needed as of that revision.
    deadline: (u64, Time),
    last_upkeep_at: Time,
    /// When the newest alarm in the log was raised.
    alarms_logged_through: Time,
}

impl EventLoop {
    pub(super) fn new(authority: Arc<Authority>, traffic: Option<Arc<TrafficLog>>) -> Self {
        let (dispatch, links, observations, presence) = Default::default();
        Self {
            uplinks: Uplinks::new(authority.clone()),
            cutoff_scans: CutoffScans::default(),
            policy_posts: PolicyPosts::default(),
            roster: authority.shared.clone().map(Roster::new),
            logged: None,
            key_generation: Semaphore::new(1).into(),
            orders: JoinSet::new(),
            authority,
            dispatch,
            links,
            traffic,
            traffic_requested_at: Time::MIN,
            observations,
            presence,
            deadline: (0, Time::MAX),
            last_upkeep_at: Time::MIN,
            alarms_logged_through: system_time(),
        }
    }

    pub(super) async fn run(mut self, mut inbox: mpsc::Receiver<(SessionId, LinkEvent)>) {
        let (mut events, mut last_error) = (Vec::new(), None);
        loop {
            let _ = tokio::time::timeout(POLL_INTERVAL, inbox.recv_many(&mut events, EVENT_QUEUE)).await;
            events.drain(..).for_each(|(session, event)| self.handle(session, event));
            let error = self.step().await.err().map(|error| error.to_string());
            match (&error, std::mem::replace(&mut last_error, error.clone())) {
                (Some(error), earlier) if earlier.as_ref() != Some(error) => tracing::error!("{error}"),
                (None, Some(_)) => tracing::info!("the database works again"),
                _ => {}
            }
            if error.is_some() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }

    fn handle(&mut self, session: SessionId, event: LinkEvent) {
        match event {
            LinkEvent::Opened(greeting, sender) => {
                self.links.insert(session, sender);
                self.dispatch.open(session, greeting.node, greeting.generation, system_time());
            }
            LinkEvent::Message(ToAuthority::Traffic(reports)) => {
                self.dispatch.node_of(session).into_iter().for_each(|node| self.count(node, &reports));
            }
            LinkEvent::Message(message) => self.dispatch.handle(session, message),
            LinkEvent::Closed => {
                self.links.remove(&session);
                self.dispatch.close(session);
            }
        }
    }

    /// Adds a node's traffic to the log, for the streams in which it has a part.
    fn count(&self, node: NodeId, reports: &[Traffic]) {
        let (Some(log), Some(state)) = (&self.traffic, &self.logged) else { return };
        reports
            .iter()
            .take(MAX_REPORTED)
            .filter(|one| state.has_part_in(node, one.stream))
            .for_each(|one| log.add(one));
    }

    /// Ends a round of counting traffic, if one is due, and asks every node for its next figures.
    fn request_traffic(&mut self, state: &State, now: Time) {
        let interval = TRAFFIC_INTERVAL.max(TRAFFIC_INTERVAL_PER_LINK * self.links.len() as u32);
        if let Some(log) = self.traffic.as_ref().filter(|_| now.distance(self.traffic_requested_at) >= interval) {
            self.traffic_requested_at = now;
            log.end_round(state.streams().map(|stream| stream.id), now);
            self.links.values().for_each(|link| _ = link.try_send(FromAuthority::ReportTraffic));
        }
    }

    /// Writes what is pending, catches up with the store, and sends nodes what is due to them.
    ///
    /// An error in writing is returned last, so a store that can only be read, as on a full disk, still renews leases.
    async fn step(&mut self) -> Result<(), StoreError> {
        let written = self.exchange_presence().await.and(self.write().await);
        // If the store cannot be read, the links are closed, so that nodes look for a server that can answer them.
        let state = self.authority.state().await.inspect_err(|_| self.links.clear())?;
        // Sessions go by revisions, whose numbers are now used again.
        let has_gone_back = self.authority.has_gone_back.swap(false, Relaxed);
        if has_gone_back {
            self.links.clear();
        }
        if self.deadline.0 != state.revision() || has_gone_back {
            self.deadline = (state.revision(), state.next_deadline());
            self.log_alarms(&state);
            self.logged.replace(state.clone()).inspect(|before| log_changes(before, &state));
            self.uplinks.update(&state);
            self.cutoff_scans.update(&self.authority, &state);
            self.policy_posts.update(&self.authority, &state);
        }
        self.request_traffic(&state, system_time());
        let outbox = self.dispatch.poll(&state, system_time());
        for (session, message) in outbox.messages {
            // Dropping the sender closes the link, once what is queued has gone out.
            let is_last = matches!(message, FromAuthority::Switch);
            if self.links.get(&session).is_some_and(|link| link.try_send(message).is_err()) || is_last {
                self.links.remove(&session);
            }
        }
        outbox.orders.into_iter().for_each(|(session, order)| self.fill(session, order));
        self.presence.extend(outbox.presence);
        if !self.presence.is_empty() {
            self.authority.store.put_presence(self.presence.clone().into_iter().collect()).await?;
            self.presence.clear();
        }
        written
    }

    /// Tells the other servers of this one's sessions, and learns of theirs.
    async fn exchange_presence(&mut self) -> Result<(), StoreError> {
        let Some(roster) = &mut self.roster else { return Ok(()) };
        let update = roster.exchange(self.dispatch.shared_presence()).await?;
        self.dispatch.set_leading(update.is_leading);
        update.elsewhere.into_iter().for_each(|elsewhere| self.dispatch.set_remote_presence(elsewhere));
        if update.has_lost_one && update.is_leading {
            tracing::warn!("another of the authority's servers has stopped");
            self.authority.end_disconnected_runs().await?;
        }
        Ok(())
    }

    /// Generates the mesh keys that a session has asked for, off the loop, and sends them if it is still open.
    fn fill(&mut self, session: SessionId, order: KeyOrder) {
        while self.orders.try_join_next().is_some() {}
        let (Some(link), key_generation) =
            (self.links.get(&session).map(mpsc::Sender::downgrade), self.key_generation.clone())
        else {
            return;
        };
        self.orders.spawn(async move {
            let turn = key_generation.acquire().await;
            if link.strong_count() > 0 {
                let answer = FromAuthority::Mesh(blocking(move || order.fill(&mut SystemEntropy)).await);
                if let Some(link) = link.upgrade() {
                    drop(turn);
                    let _ = link.send(answer).await;
                }
            }
        });
    }

    /// Commits nodes' observations, and runs upkeep when it is due.
    async fn write(&mut self) -> Result<(), StoreError> {
        if self.observations.is_empty() {
            let state = self.authority.state().await?;
            self.dispatch.handle_clocks(&state, system_time(), steady_time());
            let mut all = self.dispatch.take_observations(&state, system_time());
            if all.iter().any(|one| matches!(one, Observation::Evidence { .. })) {
                all = blocking(move || {
                    all.into_iter().map(|one| evidence::verify_observation(one, &state, system_time())).collect()
                })
                .await;
            }
            self.observations = all;
        }
        if !self.observations.is_empty() {
            self.authority
                .change_infallible(|draft| self.observations.iter().for_each(|one| draft.observe(one)))
                .await?;
            self.observations.clear();
        }
        let now = system_time();
        if now >= self.deadline.1 || now.distance(self.last_upkeep_at) >= UPKEEP_INTERVAL {
            self.authority.change_infallible(|draft| draft.upkeep()).await?;
            self.last_upkeep_at = now;
            self.prune_presence().await?;
        }
        Ok(())
    }

    fn log_alarms(&mut self, state: &State) {
        let logged = self.alarms_logged_through;
        for (node, alarm) in state.alarms().filter(|(_, alarm)| alarm.first_at > logged) {
            let (node, kind) = (node.name.local(), alarm.cause.kind());
            tracing::warn!(event = "alarm", node, kind, "alarm at {node}: {}", alarm.cause);
            self.alarms_logged_through = self.alarms_logged_through.max(alarm.first_at);
        }
    }

    /// Deletes the presence of disconnected processes that can no longer be publishing.
    async fn prune_presence(&self) -> Result<(), StoreError> {
        let (sessions, all): (Vec<_>, Vec<_>) = self.authority.store.presence().await?.into_iter().unzip();
        let (state, leases) = (self.authority.state().await?, newest_leases(&all));
        let departed = sessions
            .into_iter()
            .zip(&all)
            .filter(|(_, one)| !one.is_connected && !may_be_cut_off(one, &leases, &state));
        self.authority.store.put_presence(departed.map(|(session, _)| (session, None)).collect()).await
    }
}

impl Authority {
    /// Marks every run as out of touch, except those whose publishers are connected to a live server.
    pub(super) async fn end_disconnected_runs(&self) -> Result<(), StoreError> {
        let connected = self.store.presence().await?.into_iter().filter(|(_, one)| one.is_connected);
        let runs: BTreeSet<_> = connected.flat_map(|(_, one)| one.report.publishing).map(|run| run.run).collect();
        self.change_infallible(|draft| draft.end_disconnected_runs(&runs)).await.map(drop)
    }
}
