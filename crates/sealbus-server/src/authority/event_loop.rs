//! The loop that joins one server's links to the database.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use sealbus_authority::{Attestation, Dispatch, Observation, Order, Presence, SessionId, State};
use sealbus_crypto::SystemEntropy;
use sealbus_model::{NodeId, Time};
use sealbus_net::{blocking, system_time};
use sealbus_proto::wire::management::{FromAuthority, MAX_REPORTED, ToAuthority, Traffic};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;

use super::cutoff_scans::CutoffScans;
use super::evidence;
use super::handle::Authority;
use super::link::LinkEvent;
use super::presence::{may_be_cut_off, newest_leases};
use super::traffic::TrafficLog;
use super::uplink::Uplinks;
use crate::store::{Roster, StoreError};

/// How often the database is checked for changes that commands and other servers have made.
const POLL_INTERVAL: Duration = Duration::from_millis(25);
const UPKEEP_INTERVAL: Duration = Duration::from_secs(60);
/// Between two rounds of asking for traffic: at least the first, and the second for each link.
const TRAFFIC_INTERVAL: Duration = Duration::from_secs(2);
const TRAFFIC_INTERVAL_PER_LINK: Duration = Duration::from_millis(3);
pub(super) const EVENT_QUEUE: usize = 1024;

pub(super) struct EventLoop {
    authority: Arc<Authority>,
    dispatch: Dispatch,
    uplinks: Uplinks,
    cutoff_scans: CutoffScans,
    roster: Option<Roster>,
    /// The domain as it was last logged.
    logged: Option<Arc<State>>,
    links: BTreeMap<SessionId, mpsc::Sender<FromAuthority>>,
    /// If anything shows it.
    traffic: Option<Arc<TrafficLog>>,
    traffic_requested_at: Time,
    /// One order is filled at a time, in the order of their coming, which leaves a core for all else.
    key_generation: Arc<Semaphore>,
    orders: JoinSet<()>,
    /// Both are kept until they are written.
    observations: Vec<Observation>,
    presence: BTreeMap<SessionId, Option<Presence>>,
    /// The revision for which it was worked out, and when upkeep is next needed.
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

    fn count(&self, node: NodeId, reports: &[Traffic]) {
        let (Some(log), Some(state)) = (&self.traffic, &self.logged) else { return };
        reports
            .iter()
            .take(MAX_REPORTED)
            .filter(|one| state.has_part_in(node, one.stream))
            .for_each(|one| log.add(one));
    }

    fn request_traffic(&mut self, state: &State, now: Time) {
        let interval = TRAFFIC_INTERVAL.max(TRAFFIC_INTERVAL_PER_LINK * self.links.len() as u32);
        if let Some(log) = self.traffic.as_ref().filter(|_| now.distance(self.traffic_requested_at) >= interval) {
            self.traffic_requested_at = now;
            log.end_round(state.streams().map(|stream| stream.id), now);
            self.links.values().for_each(|link| _ = link.try_send(FromAuthority::Tally));
        }
    }

    /// A database that can be read but not written, as on a full disk, still renews leases.
    async fn step(&mut self) -> Result<(), StoreError> {
        let written = self.exchange_presence().await.and(self.write().await);
        // Nodes then look for a server that can answer them.
        let state = self.authority.state().await.inspect_err(|_| self.links.clear())?;
        if self.deadline.0 != state.revision() {
            self.deadline = (state.revision(), state.next_deadline());
            self.log_alarms(&state);
            self.logged.replace(state.clone()).inspect(|before| log_changes(before, &state));
            self.uplinks.update(&state);
            self.cutoff_scans.update(&self.authority, &state);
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

    async fn exchange_presence(&mut self) -> Result<(), StoreError> {
        let Some(roster) = &mut self.roster else { return Ok(()) };
        let update = roster.exchange(self.dispatch.notes()).await?;
        self.dispatch.set_leading(update.is_leading);
        update.elsewhere.into_iter().for_each(|elsewhere| self.dispatch.set_elsewhere(elsewhere));
        if update.has_lost_one && update.is_leading {
            tracing::warn!("another of the authority's servers has stopped");
            self.authority.lose_touch_with_runs().await?;
        }
        Ok(())
    }

    fn fill(&mut self, session: SessionId, order: Order) {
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

    async fn write(&mut self) -> Result<(), StoreError> {
        if self.observations.is_empty() {
            let state = self.authority.state().await?;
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
            let (node, kind) = (node.name.local(), alarm.trouble.kind());
            tracing::warn!(event = "alarm", node, kind, "alarm at {node}: {}", alarm.trouble);
            self.alarms_logged_through = self.alarms_logged_through.max(alarm.first_at);
        }
    }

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
    /// With every run but those whose publishers are connected to a server that is alive.
    pub(super) async fn lose_touch_with_runs(&self) -> Result<(), StoreError> {
        let connected = self.store.presence().await?.into_iter().filter(|(_, one)| one.is_connected);
        let runs: BTreeSet<_> = connected.flat_map(|(_, one)| one.report.publishing).map(|run| run.run).collect();
        self.change_infallible(|draft| draft.lose_touch_with_runs(&runs)).await.map(drop)
    }
}

fn log_changes(before: &State, after: &State) {
    for relay in after
        .relays()
        .filter(|relay| before.node(relay.id).is_some_and(|old| old.health.is_away != relay.health.is_away))
    {
        let (node, state) = (relay.name.local(), if relay.health.is_away { "away" } else { "back" });
        tracing::info!(event = "relay", node, state, "the relay {node} is {state}");
    }
    for (broker, known) in after.brokers().filter_map(|node| Some((node, after.attestation(node.id)?))) {
        log_attestation(broker.name.local(), before.attestation(broker.id), known);
    }

    for partner in after.all_partners() {
        let (old, relation, domain) = (before.partner_on(partner.link), partner.relation, &partner.domain);
        if let Some(fingerprint) = partner.fingerprint.filter(|_| old.is_none_or(|old| old.fingerprint.is_none())) {
            tracing::info!("{domain} is now a {relation} of this domain; fingerprint {fingerprint:.32}");
        }
        if partner.ended_at.is_some() && old.is_some_and(|old| old.ended_at.is_none()) {
            tracing::info!("{domain} is no longer a {relation} of this domain");
        }
    }
}

fn log_attestation(broker: &str, before: Option<&Attestation>, after: &Attestation) {
    let summary = |known: &Attestation| (known.failure.clone(), known.standing.is_some());
    if before.map(summary) == Some(summary(after)) {
        return;
    }
    match (&after.failure, after.standing.as_ref().and(after.platform)) {
        (Some(reason), Some(_)) => tracing::warn!(
            event = "attestation",
            node = broker,
            state = "failed",
            "the broker {broker} failed to attest: {reason}"
        ),
        (Some(reason), None) => tracing::warn!(
            event = "attestation",
            node = broker,
            state = "lapsed",
            "the broker {broker} is not attested: {reason}"
        ),
        (None, Some(on)) => tracing::info!(
            event = "attestation",
            node = broker,
            state = "passed",
            "the broker {broker} is attested, on the platform {}",
            on.marking()
        ),
        (None, None) => {}
    }
}
