//! The loop of a running authority: it takes in what nodes send, writes it to the store, and tells them of changes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use sealbus_authority::{Admissions, Dispatch, KeyOrder, Observation, SessionId, State};
use sealbus_crypto::SystemEntropy;
use sealbus_model::{NodeId, Time};
use sealbus_net::{blocking, steady_time, system_time};
use sealbus_proto::wire::management::{FromAuthority, MAX_REPORTED, ToAuthority, Traffic};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::cutoff_scans::CutoffScans;
use super::evidence;
use super::handle::Authority;
use super::link::LinkEvent;
use super::link_queue::LinkSender;
use super::logging::log_changes;
use super::policy_posts::PolicyPosts;
use super::presence_queue::PresenceQueue;
use super::traffic::TrafficLog;
use super::uplink::Uplinks;
use crate::store::{Roster, StoreError};

/// How often the store is checked for changes of which nobody has told the server. Behind a pooler nobody does,
/// so it leaves time for a revocation to take effect within a second.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The least time between two attempts at a deadline that the first did not meet.
const DEADLINE_RETRY: Duration = Duration::from_secs(1);
const UPKEEP_INTERVAL: Duration = Duration::from_secs(60);
/// The least time between two rounds of asking nodes for their traffic.
const TRAFFIC_INTERVAL: Duration = Duration::from_secs(2);
/// The time between those rounds for each link, where that comes to more.
const TRAFFIC_INTERVAL_PER_LINK: Duration = Duration::from_millis(3);
/// Events that may wait for the loop. Past this, links wait to send theirs.
pub(super) const EVENT_QUEUE: usize = 256;

type Inbox = mpsc::Receiver<(SessionId, LinkEvent)>;

/// The driver of the authority's session state machine, for the links of one server.
pub(super) struct EventLoop {
    authority: Arc<Authority>,
    dispatch: Dispatch,
    admissions: Arc<Mutex<Admissions>>,
    /// When joins were last counted.
    counted_at: Instant,
    uplinks: Uplinks,
    cutoff_scans: CutoffScans,
    policy_posts: PolicyPosts,
    /// The other servers. `None` unless the store is shared.
    roster: Option<Roster>,
    /// The state of the last step. `None` before the first.
    state: Option<Arc<State>>,
    links: BTreeMap<SessionId, LinkSender>,
    /// Where nodes' traffic is added up. `None` if neither the console nor metrics are served.
    traffic: Option<Arc<TrafficLog>>,
    traffic_requested_at: Time,
    /// The one permit to generate mesh keys. Requests take it in turn, which leaves a core for everything else.
    key_generation: Arc<Semaphore>,
    /// The tasks that generate mesh keys.
    orders: JoinSet<()>,
    /// What nodes have reported, kept until it is written to the store.
    observations: Vec<Observation>,
    presence: PresenceQueue,
    /// When the other servers are next to be looked at.
    exchange_at: Instant,
    /// The last deadline that was attempted, and when.
    attempted: (Time, Time),
    last_upkeep_at: Time,
    /// When the newest alarm in the log was raised.
    alarms_logged_through: Time,
}

impl EventLoop {
    pub(super) fn new(
        authority: Arc<Authority>,
        admissions: Arc<Mutex<Admissions>>,
        traffic: Option<Arc<TrafficLog>>,
    ) -> Self {
        let (dispatch, links, observations, presence) = Default::default();
        Self {
            uplinks: Uplinks::new(authority.clone()),
            cutoff_scans: CutoffScans::default(),
            policy_posts: PolicyPosts::default(),
            roster: authority.shared.clone().map(Roster::new),
            state: None,
            key_generation: Semaphore::new(1).into(),
            orders: JoinSet::new(),
            authority,
            dispatch,
            admissions,
            counted_at: Instant::now(),
            links,
            traffic,
            traffic_requested_at: Time::MIN,
            observations,
            presence,
            exchange_at: Instant::now(),
            attempted: (Time::MIN, Time::MIN),
            last_upkeep_at: Time::MIN,
            alarms_logged_through: system_time(),
        }
    }

    pub(super) async fn run(mut self, mut inbox: Inbox) {
        let (mut events, mut last_error) = (Vec::new(), None);
        loop {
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
            self.wait(&mut inbox, &mut events).await;
        }
    }

    /// Waits for a message, a change, a notification or a deadline.
    async fn wait(&mut self, inbox: &mut Inbox, events: &mut Vec<(SessionId, LinkEvent)>) {
        let (mut latest, now) = (self.authority.latest.subscribe(), system_time());
        let times = self.dispatch.poll_at().into_iter().chain(self.state.as_ref().map(|state| self.deadline(state)));
        let pause = times.map(|at| at.since(now)).fold(POLL_INTERVAL, Duration::min);
        let wake_at = self.presence.due_at.into_iter().fold(Instant::now() + pause, Instant::min);
        let is_new = |latest: &Arc<State>| self.state.as_ref().is_some_and(|known| !Arc::ptr_eq(known, latest));
        let notified = OptionFuture::from(self.authority.shared.as_ref().map(|shared| shared.notified()));
        tokio::select! {
            1.. = inbox.recv_many(events, EVENT_QUEUE) => {}
            () = async { _ = latest.wait_for(is_new).await } => {}
            Some(()) = notified => self.exchange_at = Instant::now(),
            Some(_) = self.orders.join_next() => {}
            () = tokio::time::sleep_until(wake_at) => {}
        }
    }

    /// When something next falls due in the domain.
    fn deadline(&self, state: &State) -> Time {
        match (state.next_deadline(), self.attempted) {
            (due, (attempted, at)) if due == attempted => at + DEADLINE_RETRY,
            (due, _) => due,
        }
    }

    fn handle(&mut self, session: SessionId, event: LinkEvent) {
        match event {
            LinkEvent::Opened(signer, generation, sender) => {
                self.links.insert(session, sender);
                self.dispatch.open(session, signer, generation, system_time());
            }
            LinkEvent::Message(message) => match *message {
                ToAuthority::Traffic(reports) => {
                    self.dispatch.node_of(session).into_iter().for_each(|node| self.count(node, &reports));
                }
                message => self.dispatch.handle(session, message),
            },
            LinkEvent::Closed => {
                self.links.remove(&session);
                self.dispatch.close(session);
            }
        }
    }

    /// Adds a node's traffic to the log, for the streams in which it has a part.
    fn count(&self, node: NodeId, reports: &[Traffic]) {
        let (Some(log), Some(state)) = (&self.traffic, &self.state) else { return };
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
            self.links.values().for_each(|link| link.0.push(&FromAuthority::ReportTraffic));
        }
    }

    /// Writes what is pending, catches up with the store, and sends nodes what is due to them.
    ///
    /// An error in writing is returned last, so a store that can only be read, as on a full disk, still renews leases.
    async fn step(&mut self) -> Result<(), StoreError> {
        let exchanged = self.exchange_presence().await;
        // If the store cannot be read, the links are closed, so that nodes look for a server that can answer them.
        let state = self.authority.state().await.inspect_err(|_| self.links.clear())?;
        let written = exchanged.and(self.write(state).await);
        let state = self.authority.latest.borrow().clone();
        // Sessions go by revisions, whose numbers are now used again.
        if self.authority.has_gone_back.swap(false, Relaxed) {
            self.links.clear();
        }
        if self.authority.has_caught_up.swap(false, Relaxed) {
            self.presence.note_foreign_change();
        }
        let before = self.state.replace(state.clone());
        if !before.as_ref().is_some_and(|before| Arc::ptr_eq(before, &state)) {
            self.log_alarms(&state);
            before.inspect(|before| log_changes(before, &state));
            self.uplinks.update(&state);
            self.cutoff_scans.update(&self.authority, &state);
            self.policy_posts.update(&self.authority, &state);
        }
        self.request_traffic(&state, system_time());
        let outbox = self.dispatch.poll(&state, system_time());
        for (session, message) in outbox.messages {
            self.links.get(&session).inspect(|link| link.0.push(&message));
            if matches!(message, FromAuthority::Switch) {
                self.links.remove(&session);
            }
        }
        outbox.orders.into_iter().for_each(|(session, order)| self.fill(session, order));
        for (session, presence, change) in outbox.presence {
            self.authority.own_presence.get().inspect(|own| own.put(session, &presence));
            self.presence.push(session, presence, change);
        }
        self.presence.flush(&*self.authority.store).await.and(written)
    }

    /// Tells the other servers of this one's sessions, and learns of theirs.
    async fn exchange_presence(&mut self) -> Result<(), StoreError> {
        let Some(roster) = &mut self.roster else { return Ok(()) };
        self.dispatch.take_shared_presence().into_iter().for_each(|notes| roster.set_notes(notes));
        if !roster.has_news() && Instant::now() < self.exchange_at {
            return Ok(());
        }
        let update = roster.exchange().await?;
        self.exchange_at = Instant::now() + POLL_INTERVAL / 2;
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
        let Some(queue) = self.links.get(&session).map(|link| link.0.clone()) else { return };
        let key_generation = self.key_generation.clone();
        self.orders.spawn(async move {
            let _turn = key_generation.acquire().await;
            if !queue.is_closed() {
                queue.push(&FromAuthority::Mesh(blocking(move || order.fill(&mut SystemEntropy)).await));
            }
        });
    }

    /// Commits nodes' observations, and runs upkeep when it is due.
    async fn write(&mut self, state: Arc<State>) -> Result<(), StoreError> {
        let (due, deadline) = (state.next_deadline(), self.deadline(&state));
        if self.observations.is_empty() {
            self.dispatch.handle_clocks(&state, system_time(), steady_time());
            let mut all = self.dispatch.take_observations(&state, system_time());
            if all.iter().any(|one| matches!(one, Observation::Evidence { .. })) {
                all = blocking(move || {
                    all.into_iter().map(|one| evidence::verify_observation(one, &state, system_time())).collect()
                })
                .await;
            }
            // Counts go with another commit if they can, so that no join waits for the disk.
            if !all.is_empty() || self.counted_at.elapsed() >= POLL_INTERVAL {
                self.counted_at = Instant::now();
                all.extend(self.admissions.lock().take_observations());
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
        if now.distance(self.last_upkeep_at) >= UPKEEP_INTERVAL {
            self.authority.change_infallible(|draft| draft.upkeep()).await?;
            self.last_upkeep_at = now;
            self.authority.prune_presence().await?;
        } else if now >= deadline {
            self.attempted = (due, now);
            self.authority.change_infallible(|draft| draft.meet_deadlines()).await?;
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
}
