//! The running relay. A broker is a relay too, with a matching state machine that reads each of its logs.
//!
//! This crate is internal. It logs names, addresses and causes, and never keys or event content.

// Without `full`, some helpers have no caller.
#![cfg_attr(not(feature = "full"), allow(dead_code))]

#[cfg(feature = "full")]
mod bridge;
mod broker_context;
mod broker_session;
mod broker_transit;
mod carried;
mod connection;
#[cfg(feature = "full")]
mod copying;
mod error;
mod link;
mod machine;
#[cfg(feature = "full")]
mod mirror;
mod monitor;
mod neighbours;
mod requests;
mod service;
mod shaper;
mod snapshots;
mod storage;
#[cfg(feature = "full")]
mod transit;
mod trust;
mod turns;

use std::hash::RandomState;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use sealbus_model::NodeName;
use sealbus_net::files::Lock;
use sealbus_net::{Listener, OwnedTask, blocking};
use sealbus_node::{Agent, Attachment, Home};
use sealbus_proto::wire::attest::Platform;
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

pub use error::ServiceError;
pub use monitor::{LogStats, Monitor};
pub use service::Service;

const DEFAULT_LISTEN: &str = "127.0.0.1:7421";
pub const ADDRESSES_FILE: &str = "addresses";

/// Where a server listens, and what it tells others to dial. Both are saved in its home, so that a server which is
/// restarted without flags is where members expect it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Addresses {
    pub listen: Option<String>,
    pub advertise: Option<String>,
}

impl Stored for Addresses {
    const KIND: [u8; 4] = *b"addr";
}

/// A running relay. It serves until it is dropped.
pub struct Relay {
    service: Arc<Service>,
    _listener: Option<OwnedTask>,
    _schedule: OwnedTask,
    attachment: Option<Attachment>,
    _lock: Lock,
}

impl Relay {
    /// Starts a relay that listens. Returns once the authority, if it can be reached, knows the address.
    pub fn start(home: Home, given: Addresses) -> BoxFuture<'static, Result<(Self, SocketAddr), ServiceError>> {
        Box::pin(async move { Self::listen(open_home(home, None).await?, given).await })
    }

    pub async fn listen((agent, lock): (Agent, Lock), given: Addresses) -> Result<(Self, SocketAddr), ServiceError> {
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

    /// Starts a relay with no port. It dials its neighbours and passes streams on between them, and no member can
    /// attach to it.
    pub fn start_without_port(home: Home) -> BoxFuture<'static, Result<Self, ServiceError>> {
        Box::pin(async move {
            let (agent, lock) = open_home(home, None).await?;
            let relay = Self::attach(agent, lock, None).await;
            relay.announce().await;
            Ok(relay)
        })
    }

    async fn announce(&self) {
        if let Err(error) = self.service.agent.refresh().await {
            tracing::warn!("{error}; going on until the lease ends");
        }
    }

    /// Starts the relay inside an authority's server, which hands it its connections.
    pub async fn built_in(home: Home) -> Result<Self, ServiceError> {
        let (agent, lock) = open_home(home, None).await?;
        Ok(Self::attach(agent, lock, None).await)
    }

    pub fn name(&self) -> &NodeName {
        &self.service.agent.identity().name
    }

    /// Waits until the relay cannot go on, and returns why.
    pub async fn failure(&self) -> ServiceError {
        let (mut snapshots, mut failures) = (self.service.agent.watch(), self.service.failures.subscribe());
        tokio::select! {
            Ok(_) = snapshots.wait_for(|newest| newest.as_ref().is_some_and(|newest| newest.config.revoked)) => {
                ServiceError::Revoked(self.name().clone())
            }
            Ok(failure) = failures.wait_for(Option::is_some) => {
                let (stream, cause) = failure.clone().unwrap_or_default();
                ServiceError::Sync { stream, cause }
            }
        }
    }

    /// A handle for reading its metrics.
    pub fn monitor(&self) -> Monitor {
        Monitor(self.service())
    }

    pub fn service(&self) -> Arc<Service> {
        self.service.clone()
    }

    async fn attach(agent: Agent, _lock: Lock, address: Option<String>) -> Self {
        let (streams, unusable, applied, reported, brokers, links, acceptor, trust, failures) = Default::default();
        let service = Arc::new_cyclic(|this| Service {
            this: this.clone(),
            agent: agent.clone(),
            address,
            streams,
            unusable,
            applied,
            reported,
            timer: Arc::default(),
            brokers,
            links,
            acceptor,
            trust,
            failures,
            scheduler: Arc::default(),
            labels: RandomState::new(),
        });
        let _schedule = OwnedTask::spawn(Service::follow_schedule(Arc::downgrade(&service), service.timer.clone()));
        let participant = service.clone();
        Self {
            attachment: Some(blocking(move || agent.attach(participant)).await),
            service,
            _listener: None,
            _schedule,
            _lock,
        }
    }
}

impl Drop for Relay {
    /// Stops the tasks of links and streams. Those of links hold the service, and would keep it alive.
    fn drop(&mut self) {
        self.attachment = None;
        self.service.links.lock().clear();
        self.service.brokers.lock().clear();
        self.service.streams.lock().clear();
    }
}

/// Locks the home, and starts its agent. `platform` is a broker's, and `None` for a relay.
pub async fn open_home(home: Home, platform: Option<Platform>) -> Result<(Agent, Lock), ServiceError> {
    let (identity, wanted) = (home.identity()?, if platform.is_some() { NodeKind::Broker } else { NodeKind::Relay });
    if identity.kind != wanted {
        return Err(ServiceError::OtherKind { name: identity.name, joined: identity.kind, wanted });
    }
    let lock = home.try_lock("relay")?.ok_or_else(|| ServiceError::AlreadyRunning(home.path().to_owned()))?;
    let agent = match platform {
        Some(platform) => Agent::start_broker(home, platform).await?,
        None => Agent::start(home).await?,
    };
    if agent.snapshot().config.revoked { Err(ServiceError::Revoked(identity.name)) } else { Ok((agent, lock)) }
}
