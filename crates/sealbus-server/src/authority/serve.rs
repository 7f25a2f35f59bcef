//! The running authority: one port for management links and, if it has one, its relay.

use std::collections::BTreeMap;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use sealbus_crypto::SystemEntropy;
use sealbus_model::{Domain, Time};
use sealbus_net::files::Lock;
use sealbus_net::socket::{self, HANDSHAKE_TIMEOUT};
use sealbus_net::{HandshakePermit, Home, Listener, OwnedTask, blocking, system_time, tls};
use sealbus_proto::authority::{Attestation, Dispatch, Observation, Order, Presence, SessionId, State};
use sealbus_proto::wire::management::FromAuthority;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;

use super::link::{self, Events, LinkEvent};
use super::switch::LinkModules;
use super::uplink::Uplinks;
use super::{Authority, StoreError, effect};
use crate::ServerError;
use crate::relay::{Relay, Service};

pub(super) const LOCK: &str = "serve";
/// How often the database is checked for changes that commands have made.
const POLL_INTERVAL: Duration = Duration::from_millis(25);
const UPKEEP_INTERVAL: Duration = Duration::from_secs(60);
const EVENT_QUEUE: usize = 1024;

/// What is left out stays as it was last time.
#[derive(Debug, Clone, Default)]
pub struct ServeOptions {
    pub listen: Option<String>,
    pub advertise: Option<String>,
    pub no_relay: bool,
    pub certificate_lifetime: Option<Duration>,
}

/// It serves until it is dropped.
pub struct Server {
    pub domain: Domain,
    pub address: SocketAddr,
    relay: Option<Relay>,
    _tasks: [OwnedTask; 2],
    _lock: Lock,
}

impl Server {
    pub async fn start(home: &Home, options: ServeOptions) -> Result<Self, ServerError> {
        let authority = Arc::new(Authority::open(home).await?);
        let _lock = take_lock(home).await?;
        let settings = authority.state().await?.settings().clone();
        let wanted = options.listen.unwrap_or(settings.listen);
        let listener = Listener::bind(&wanted).await?;
        let address = listener.address;
        // A port that the system chose must be the same one next time, since nodes remember it.
        let listen = if socket::split_address(&wanted).is_some_and(|(_, port)| port == 0) {
            address.to_string()
        } else {
            wanted
        };
        let advertise = options.advertise.or(settings.advertise);
        authority
            .always(|draft| {
                draft.serve(listen.clone(), advertise.clone(), !options.no_relay, options.certificate_lifetime);
                draft.lose_touch_with_runs();
            })
            .await?;
        let stale = authority.store.presence().await?.into_iter();
        authority
            .store
            .put_presence(stale.map(|(id, one)| (id, Some(Presence { is_connected: false, ..one }))).collect())
            .await?;
        for resident in [home.clone(), Authority::relay_home(home)] {
            point_at(&resident, address)?;
        }

        let (events, inbox) = mpsc::channel(EVENT_QUEUE);
        let service = Arc::new(OnceLock::new());
        let port =
            Port { authority: authority.clone(), modules: LinkModules::new().into(), events, relay: service.clone() };
        let _tasks = [
            OwnedTask::spawn(listener.run(move |stream, permit| port.clone().serve(stream, permit))),
            OwnedTask::spawn(Switchboard::new(authority).run(inbox)),
        ];
        let relay = if options.no_relay { None } else { Some(Relay::built_in(Authority::relay_home(home)).await?) };
        relay.iter().for_each(|relay| _ = service.set(relay.service()));
        Ok(Self { domain: settings.domain, address, relay, _tasks, _lock })
    }

    /// Returns only if the server cannot go on.
    pub async fn failure(&self) -> ServerError {
        match &self.relay {
            Some(relay) => relay.failure().await,
            None => std::future::pending().await,
        }
    }
}

/// Commands take the lock for an instant, to see whether a server has it.
async fn take_lock(home: &Home) -> Result<Lock, ServerError> {
    for _ in 0..20 {
        if let Some(lock) = home.try_lock(LOCK)? {
            return Ok(lock);
        }
        tokio::time::sleep(Duration::from_millis(13)).await;
    }
    Err(ServerError::AlreadyRunning(home.path().to_owned()))
}

/// The nodes in the authority's own home reach it directly, whatever it advertises to others.
fn point_at(resident: &Home, mut address: SocketAddr) -> Result<(), ServerError> {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    let _lock = resident.lock("identity")?;
    let mut identity = resident.identity()?;
    if identity.authority != [address.to_string()] {
        identity.authority = vec![address.to_string()];
        resident.save_identity(&identity, &resident.pad()?)?;
    }
    Ok(())
}

#[derive(Clone)]
struct Port {
    authority: Arc<Authority>,
    modules: Arc<LinkModules>,
    events: Events,
    relay: Arc<OnceLock<Arc<Service>>>,
}

impl Port {
    async fn serve(self, stream: TcpStream, permit: HandshakePermit) {
        let mut first = [0];
        match (socket::within(HANDSHAKE_TIMEOUT, stream.peek(&mut first)).await, first, self.relay.get()) {
            (Ok(1), [tls::FIRST_BYTE], Some(relay)) => relay.clone().serve(stream, permit).await,
            (Ok(1), [tls::FIRST_BYTE], None) | (Ok(0) | Err(_), ..) => {}
            _ => link::serve(&self.authority, &self.modules, self.events, stream, permit).await,
        }
    }
}

/// Joins the links to the database, through [`Dispatch`].
struct Switchboard {
    authority: Arc<Authority>,
    dispatch: Dispatch,
    uplinks: Uplinks,
    /// The domain as it was last logged.
    logged: Option<Arc<State>>,
    links: BTreeMap<SessionId, mpsc::Sender<FromAuthority>>,
    /// One order is filled at a time, in the order of their coming, which leaves a core for all else.
    key_server: Arc<Semaphore>,
    orders: JoinSet<()>,
    /// Kept until they are committed.
    observations: Vec<Observation>,
    /// The revision for which it was worked out, and when upkeep is next needed.
    deadline: (u64, Time),
    kept_up_at: Time,
    /// When the newest alarm in the log was raised.
    alarms_logged_through: Time,
}

impl Switchboard {
    fn new(authority: Arc<Authority>) -> Self {
        let (dispatch, links, observations) = Default::default();
        Self {
            uplinks: Uplinks::new(authority.clone()),
            logged: None,
            key_server: Semaphore::new(1).into(),
            orders: JoinSet::new(),
            authority,
            dispatch,
            links,
            observations,
            deadline: (0, Time::MAX),
            kept_up_at: Time::MIN,
            alarms_logged_through: system_time(),
        }
    }

    async fn run(mut self, mut inbox: mpsc::Receiver<(SessionId, LinkEvent)>) {
        let mut events = Vec::new();
        loop {
            let _ = tokio::time::timeout(POLL_INTERVAL, inbox.recv_many(&mut events, EVENT_QUEUE)).await;
            events.drain(..).for_each(|(session, event)| self.handle(session, event));
            if let Err(error) = self.step().await {
                tracing::error!("{error}");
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
            LinkEvent::Message(message) => self.dispatch.handle(session, message),
            LinkEvent::Closed => {
                self.links.remove(&session);
                self.dispatch.close(session);
            }
        }
    }

    /// A database that can be read but not written, as on a full disk, still renews leases.
    async fn step(&mut self) -> Result<(), StoreError> {
        let written = self.write().await;
        let state = self.authority.state().await?;
        if self.deadline.0 != state.revision() {
            self.deadline = (state.revision(), state.next_deadline());
            self.log_alarms(&state);
            self.logged.replace(state.clone()).inspect(|before| log_news(before, &state));
            self.uplinks.update(&state);
        }
        let outbox = self.dispatch.poll(&state, system_time());
        for (session, message) in outbox.messages {
            // Dropping the sender closes the link, once what is queued has gone out.
            let is_last = matches!(message, FromAuthority::Switch);
            if self.links.get(&session).is_some_and(|link| link.try_send(message).is_err()) || is_last {
                self.links.remove(&session);
            }
        }
        outbox.orders.into_iter().for_each(|(session, order)| self.fill(session, order));
        if !outbox.presence.is_empty() {
            self.authority.store.put_presence(outbox.presence).await?;
        }
        written
    }

    fn fill(&mut self, session: SessionId, order: Order) {
        while self.orders.try_join_next().is_some() {}
        let (Some(link), key_server) = (self.links.get(&session).map(mpsc::Sender::downgrade), self.key_server.clone())
        else {
            return;
        };
        self.orders.spawn(async move {
            let turn = key_server.acquire().await;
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
                    all.into_iter().map(|one| sealbus_attest::examine(one, &state, system_time())).collect()
                })
                .await;
            }
            self.observations = all;
        }
        if !self.observations.is_empty() {
            self.authority.always(|draft| self.observations.iter().for_each(|one| draft.observe(one))).await?;
            self.observations.clear();
        }
        let now = system_time();
        if now >= self.deadline.1 || now.distance(self.kept_up_at) >= UPKEEP_INTERVAL {
            self.authority.always(|draft| draft.upkeep()).await?;
            self.kept_up_at = now;
            self.forget_the_departed().await?;
        }
        Ok(())
    }

    fn log_alarms(&mut self, state: &State) {
        let logged = self.alarms_logged_through;
        for (node, alarm) in state.alarms().filter(|(_, alarm)| alarm.first_at > logged) {
            tracing::warn!("alarm at {}: {}", node.name.local(), alarm.trouble);
            self.alarms_logged_through = self.alarms_logged_through.max(alarm.first_at);
        }
    }

    async fn forget_the_departed(&self) -> Result<(), StoreError> {
        let (sessions, all): (Vec<_>, Vec<_>) = self.authority.store.presence().await?.into_iter().unzip();
        let state = self.authority.state().await?;
        let departed = sessions
            .into_iter()
            .zip(&all)
            .filter(|(_, one)| !one.is_connected && !effect::may_be_cut_off(one, &all, &state));
        self.authority.store.put_presence(departed.map(|(session, _)| (session, None)).collect()).await
    }
}

fn log_news(before: &State, after: &State) {
    for relay in after
        .relays()
        .filter(|relay| before.node(relay.id).is_some_and(|old| old.health.is_away != relay.health.is_away))
    {
        tracing::info!("the relay {} is {}", relay.name.local(), if relay.health.is_away { "away" } else { "back" });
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
        (Some(reason), Some(_)) => tracing::warn!("the broker {broker} failed to attest: {reason}"),
        (Some(reason), None) => tracing::warn!("the broker {broker} is not attested: {reason}"),
        (None, Some(on)) => tracing::info!("the broker {broker} is attested, on the platform {}", on.marking()),
        (None, None) => {}
    }
}
