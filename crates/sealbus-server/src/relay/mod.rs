//! The running relay. A broker is one too, with a core that reads its logs.

mod brokering;
mod carried;
mod connection;
mod links;
mod monitor;
mod shaper;
mod transit;
mod trust;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use brokering::Desks;
use carried::{Carried, Failures, Upkeep};
use links::Link;
pub use monitor::{LogFigures, Monitor};
use parking_lot::Mutex;
use sealbus_model::{NodeId, NodeName, StreamId, Time};
use sealbus_net::files::Lock;
use sealbus_net::tls::{Acceptor, Credentials};
use sealbus_net::{Listener, OwnedTask, blocking};
use sealbus_node::{Agent, Attachment, Home, Participant};
use sealbus_proto::wire::attest::Platform;
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::management::{Report, ToAuthority};
use sealbus_proto::wire::snapshot::{RelayAssignment, Snapshot};
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use trust::{Trust, while_trusted};

use crate::ServerError;

const DEFAULT_LISTEN: &str = "127.0.0.1:7421";
pub(crate) const ADDRESSES_FILE: &str = "addresses";

/// Remembered, so that a server which is restarted without flags is where members expect it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Addresses {
    pub listen: Option<String>,
    pub advertise: Option<String>,
}

impl Stored for Addresses {
    const KIND: [u8; 4] = *b"addr";
}

/// It serves until it is dropped.
pub struct Relay {
    service: Arc<Service>,
    _listener: Option<OwnedTask>,
    attachment: Option<Attachment>,
    _lock: Lock,
}

impl Relay {
    /// Returns once the authority, if it can be reached, knows where this relay listens.
    pub async fn start(home: Home, given: Addresses) -> Result<(Self, SocketAddr), ServerError> {
        Self::listen(open_home(home, None).await?, given).await
    }

    pub(crate) async fn listen(
        (agent, lock): (Agent, Lock),
        given: Addresses,
    ) -> Result<(Self, SocketAddr), ServerError> {
        let home = agent.home();
        let saved: Addresses = home.read(ADDRESSES_FILE)?.unwrap_or_default();
        let listener =
            Listener::bind(given.listen.as_deref().or(saved.listen.as_deref()).unwrap_or(DEFAULT_LISTEN)).await?;
        let (address, advertise) = (listener.address, given.advertise.or(saved.advertise));
        home.write(ADDRESSES_FILE, &Addresses { listen: Some(address.to_string()), advertise: advertise.clone() })?;
        if advertise.is_none() && address.ip().is_unspecified() {
            tracing::warn!(
                "members on other machines cannot dial {address}; give this relay's own address with --advertise"
            );
        }
        let mut relay = Self::attach(agent.clone(), lock, Some(advertise.unwrap_or_else(|| address.to_string()))).await;
        let service = relay.service();
        relay._listener =
            Some(OwnedTask::spawn(listener.run(move |stream, permit| service.clone().serve(stream, permit))));
        relay.announce().await;
        Ok((relay, address))
    }

    /// A relay with no port. It dials its neighbours and passes streams on between them, and no member can attach to
    /// it.
    pub async fn start_without_port(home: Home) -> Result<Self, ServerError> {
        let (agent, lock) = open_home(home, None).await?;
        let relay = Self::attach(agent, lock, None).await;
        relay.announce().await;
        Ok(relay)
    }

    async fn announce(&self) {
        if let Err(error) = self.service.agent.refresh().await {
            tracing::warn!("{error}; going on until the lease ends");
        }
    }

    /// The relay inside `serve`, which is handed its connections.
    pub(crate) async fn built_in(home: Home) -> Result<Self, ServerError> {
        let (agent, lock) = open_home(home, None).await?;
        Ok(Self::attach(agent, lock, None).await)
    }

    pub fn name(&self) -> &NodeName {
        &self.service.agent.identity().name
    }

    /// Returns only if the relay cannot go on.
    pub async fn failure(&self) -> ServerError {
        let (mut snapshots, mut failures) = (self.service.agent.watch(), self.service.failures.subscribe());
        tokio::select! {
            Ok(_) = snapshots.wait_for(|newest| newest.as_ref().is_some_and(|newest| newest.config.revoked)) => {
                ServerError::Revoked(self.name().clone())
            }
            Ok(failure) = failures.wait_for(Option::is_some) => {
                let (stream, cause) = failure.clone().unwrap_or_default();
                ServerError::Sync { stream, cause }
            }
        }
    }

    pub(crate) fn service(&self) -> Arc<Service> {
        self.service.clone()
    }

    async fn attach(agent: Agent, _lock: Lock, address: Option<String>) -> Self {
        let (streams, desks, links, acceptor, trust, overlap, failures) = Default::default();
        let service = Arc::new_cyclic(|this| Service {
            this: this.clone(),
            agent: agent.clone(),
            address,
            streams,
            desks,
            links,
            acceptor,
            trust,
            overlap,
            failures,
        });
        let participant = service.clone();
        Self { attachment: Some(blocking(move || agent.attach(participant)).await), service, _listener: None, _lock }
    }
}

impl Drop for Relay {
    /// The tasks that tend links hold the service, and would keep it alive.
    fn drop(&mut self) {
        self.attachment = None;
        self.service.links.lock().clear();
        self.service.desks.lock().clear();
    }
}

/// A broker names its platform.
pub(crate) async fn open_home(home: Home, platform: Option<Platform>) -> Result<(Agent, Lock), ServerError> {
    let (identity, wanted) = (home.identity()?, if platform.is_some() { NodeKind::Broker } else { NodeKind::Relay });
    if identity.kind != wanted {
        return Err(ServerError::OtherKind { name: identity.name, joined: identity.kind, wanted });
    }
    let lock = home.try_lock("relay")?.ok_or_else(|| ServerError::AlreadyRunning(home.path().to_owned()))?;
    let agent = match platform {
        Some(platform) => Agent::start_broker(home, platform).await?,
        None => Agent::start(home).await?,
    };
    if agent.snapshot().config.revoked { Err(ServerError::Revoked(identity.name)) } else { Ok((agent, lock)) }
}

/// What connections share.
pub(crate) struct Service {
    this: Weak<Self>,
    agent: Agent,
    address: Option<String>,
    streams: Mutex<BTreeMap<StreamId, (Arc<Carried>, Upkeep)>>,
    desks: Desks,
    links: Mutex<BTreeMap<NodeId, (Arc<Link>, OwnedTask)>>,
    acceptor: Mutex<Option<Acceptor>>,
    /// What `acceptor` trusts. That changes first.
    trust: watch::Sender<Arc<Trust>>,
    /// Drops an old root when its time is up.
    overlap: Mutex<Option<OwnedTask>>,
    failures: Failures,
}

impl Service {
    fn stream(&self, id: StreamId) -> Option<Arc<Carried>> {
        self.streams.lock().get(&id).map(|(carried, _)| carried.clone())
    }

    fn carry(&self, assignment: &RelayAssignment, issued_at: Time) -> std::io::Result<Vec<ToAuthority>> {
        let id = assignment.stream.id;
        if let Some(carried) = self.stream(id) {
            return carried.update(assignment, issued_at);
        }
        let name = assignment.stream.name.seen_from(self.agent.identity().name.domain());
        let carried = Arc::new(Carried::open(self.agent.home().log_disk(id), name, assignment, issued_at)?);
        self.streams.lock().insert(id, (carried.clone(), carried.spawn_upkeep(self.agent.clock(), &self.failures)));
        tracing::info!(event = "carrying", stream = carried.name, "carrying {}", carried.name);
        carried.update(assignment, issued_at)
    }
}

impl Participant for Service {
    fn apply(&self, snapshot: &Snapshot, now: Time) -> Vec<ToAuthority> {
        let (identity, config, clock) = (self.agent.identity(), &snapshot.config, self.agent.clock());
        match Credentials::of_node(identity, config, clock).acceptor() {
            // A broker without a charter trusts nobody.
            _ if config.roots.certificates.is_empty() => *self.acceptor.lock() = None,
            Ok(acceptor) => *self.acceptor.lock() = Some(acceptor),
            Err(error) => tracing::error!("cannot use the certificate that the authority sent: {error}"),
        }
        let trusted = Arc::new(Trust::new(config, now));
        self.trust.send_if_modified(|trust| std::mem::replace(trust, trusted.clone()) != trusted);
        self.this.upgrade().inspect(|this| this.set_neighbours(&config.neighbours));
        let overlaps = config.foreign_roots.values().chain([&config.roots]).filter_map(|roots| roots.overlap_until);
        *self.overlap.lock() = overlaps.filter(|until| now < *until).min().map(|until| {
            let agent = self.agent.clone();
            OwnedTask::spawn(async move {
                tokio::time::sleep(until.since(now)).await;
                blocking(move || agent.reapply()).await;
            })
        });
        let is_carried = |id: &StreamId| config.carried.iter().any(|assignment| assignment.stream.id == *id);
        self.streams.lock().iter().filter(|(id, _)| !is_carried(id)).for_each(|(_, (carried, _))| carried.withdraw());

        let mut messages = vec![ToAuthority::Listening { address: self.address.clone() }];
        for assignment in &config.carried {
            match self.carry(assignment, snapshot.issued_at) {
                Ok(reports) => messages.extend(reports),
                Err(error) => tracing::error!("cannot use the log of {}: {error}", assignment.stream.name.local()),
            }
        }
        self.set_policies(snapshot, now);
        messages
    }

    fn describe(&self, report: &mut Report) {
        report.links = Some(self.link_reports());
    }
}
