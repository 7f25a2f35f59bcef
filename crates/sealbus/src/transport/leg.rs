//! Reaching one stream by one path, and trying again.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sealbus_carrier::Memory;
use sealbus_model::{NodeId, NodeName, StreamId, Time};
use sealbus_net::Backoff;
use sealbus_node::Agent;
use sealbus_proto::wire::data::{Intent, RelayError, Request, Signal};
use sealbus_proto::wire::snapshot::{Expiry, Path};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::carrier::CarrierTransport;
use super::relay::RelayTransport;
use super::{Connection, Transport};
use crate::Error;
use crate::error::Purpose;
use crate::mesh::Port;

/// How long the first connection is tried for, so that a wrong address or a stopped relay is reported and not waited
/// on.
pub(crate) const FIRST_CONNECTION_LIMIT: Duration = Duration::from_secs(3);
/// How long a call that needs the path waits for it to come back. Reconnecting itself never stops.
pub(crate) const OUTAGE_LIMIT: Duration = Duration::from_secs(30);

/// One member's use of one stream.
#[derive(Clone)]
pub(crate) struct Target {
    pub(crate) agent: Agent,
    pub(crate) stream: StreamId,
    pub(crate) purpose: Purpose,
    pub(crate) port: Port,
    pub(crate) carried: Arc<Memory>,
    /// Wakes those who wait for a leg to connect or fail.
    pub(crate) changed: Arc<Notify>,
}

pub(crate) struct Leg {
    pub(crate) target: Target,
    pub(crate) path: Path,
    transport: Box<dyn Transport>,
    /// The relays beyond the one that is dialled, the furthest first.
    upstream: Vec<(NodeId, NodeName)>,
    /// Whether its failures are worth a warning.
    matters: bool,
    health: Mutex<Health>,
}

#[derive(Default)]
struct Health {
    /// Since when the path has been out of use, and the latest reason.
    outage: Option<(Instant, Error)>,
    backoff: Backoff,
    has_connected: bool,
    has_warned: bool,
}

impl Target {
    pub(crate) fn new(agent: Agent, stream: StreamId, purpose: Purpose, port: Port) -> Self {
        Self {
            carried: Memory::new(agent.clock().clone()).into(),
            agent,
            stream,
            purpose,
            port,
            changed: Arc::default(),
        }
    }

    pub(crate) fn is_mesh(&self) -> bool {
        self.agent.snapshot().stream(self.stream).is_some_and(|access| access.stream.mesh.is_some())
    }

    pub(crate) fn leg(&self, path: Path, upstream: Vec<(NodeId, NodeName)>, matters: bool) -> Arc<Leg> {
        let agent = self.agent.clone();
        let transport: Box<dyn Transport> = match path {
            Path::Relay { .. } => Box::new(RelayTransport(agent)),
            Path::Carrier { .. } => {
                Box::new(CarrierTransport { agent, stream: self.stream, memory: self.carried.clone() })
            }
        };
        Arc::new(Leg { target: self.clone(), transport, path, upstream, matters, health: Mutex::default() })
    }

    /// When the attestation of the stream's broker ended, if it has as far as this member knows.
    pub(crate) fn attestation_ended(&self) -> Option<Time> {
        let until = self.agent.snapshot().stream(self.stream)?.broker.as_ref()?.as_ref().ok()?.until;
        (until <= self.agent.clock().now()).then_some(until)
    }

    pub(crate) fn has_no_relay(&self) -> Error {
        let Purpose { member, stream, .. } = &self.purpose;
        if let Some(Err(unserved)) = self.agent.snapshot().stream(self.stream).and_then(|access| access.broker.as_ref())
        {
            return Error::Unreachable(format!("{stream} is not being served: {unserved}"));
        }
        Error::Unreachable(format!(
            "{stream} has no relay for {member}: one must join and run, with a port where {member} attaches"
        ))
    }
}

/// Why none of these legs works, and since when. `None` if one does, or has yet to be tried. One relay's word that a
/// right has ended counts only if the others say so too.
pub(crate) fn outage<'a>(legs: impl Iterator<Item = &'a Arc<Leg>>) -> Option<(Instant, Error)> {
    let all: Vec<(Instant, Error)> = legs.map(|leg| leg.health.lock().outage.clone()).collect::<Option<_>>()?;
    let since = all.iter().map(|(since, _)| *since).max()?;
    all.into_iter()
        .min_by_key(|(_, reason)| !matches!(reason, Error::Unreachable(_)))
        .map(|(_, reason)| (since, reason))
}

impl Leg {
    pub(crate) fn is_up(&self) -> bool {
        let health = self.health.lock();
        health.has_connected && health.outage.is_none()
    }

    pub(crate) fn has_connected(&self) -> bool {
        self.health.lock().has_connected
    }

    pub(crate) fn is_out(&self) -> bool {
        self.health.lock().outage.is_some()
    }

    /// Tries for as long as a first connection is tried for.
    pub(crate) async fn open_soon(&self, intent: Intent) -> Result<Connection, Error> {
        let (deadline, mut backoff) = (Instant::now() + FIRST_CONNECTION_LIMIT, Backoff::default());
        loop {
            match self.open(intent.clone()).await {
                Err(Error::Unreachable(_)) if Instant::now() < deadline => {
                    tokio::time::sleep_until(deadline.min(Instant::now() + backoff.next_pause())).await
                }
                outcome => return outcome,
            }
        }
    }

    /// One attempt.
    pub(crate) async fn open(&self, intent: Intent) -> Result<Connection, Error> {
        let Target { agent, stream, purpose, .. } = &self.target;
        let snapshot = agent.snapshot();
        snapshot.stream(*stream).ok_or_else(|| purpose.lapsed(Expiry::Revoked))?;
        let (member, expires_at) = (&purpose.member, snapshot.config.certificate.expires_at);
        if expires_at <= agent.clock().now() {
            return Err(Error::Unreachable(format!(
                "{member}'s certificate expired at {expires_at}, and only the authority can renew it"
            )));
        }
        match self.transport.open(&self.path, Request::Stream { stream: *stream, intent }).await {
            Ok(Connection { answer: Signal::Refused(refusal), .. }) => Err(self.refused(refusal).await),
            Ok(connection) => Ok(connection),
            Err(error) => Err(self.failed(error)),
        }
    }

    /// Only the first connection counts by itself. After an outage, merely being accepted proves nothing: a relay with
    /// a full disk would be retried for ever and never reported.
    pub(crate) fn note_connection(&self) {
        if !std::mem::replace(&mut self.health.lock().has_connected, true) {
            self.note_progress();
            self.target.changed.notify_waiters();
        }
    }

    /// Call this when a connection has done something useful.
    pub(crate) fn note_progress(&self) {
        let mut health = self.health.lock();
        if health.outage.take().is_some() {
            health.backoff.reset();
            if std::mem::take(&mut health.has_warned) {
                tracing::info!("reconnected to {}", self.describe());
            }
        }
    }

    /// Returns how long to pause before the next attempt.
    pub(crate) fn note_failure(&self, reason: Error) -> Duration {
        let mut health = self.health.lock();
        let since = health.outage.take().map_or_else(Instant::now, |(since, _)| since);
        // A first connection that fails, and a revocation, are about to be reported properly.
        let is_news = health.has_connected || since.elapsed() > 2 * FIRST_CONNECTION_LIMIT;
        if self.matters
            && is_news
            && matches!(reason, Error::Unreachable(_))
            && !std::mem::replace(&mut health.has_warned, true)
        {
            tracing::warn!("{reason}; reconnecting");
        }
        health.outage = Some((since, reason));
        self.target.changed.notify_waiters();
        health.backoff.next_pause()
    }

    pub(crate) fn failed(&self, cause: impl std::fmt::Display) -> Error {
        let lapsed = |at| format!("its attestation lapsed at {at}, and only the authority can renew it");
        let cause = self.target.attestation_ended().map_or_else(|| cause.to_string(), lapsed);
        Error::Unreachable(format!("cannot use {}: {cause}", self.describe()))
    }

    /// A relay's word on rights counts only if the authority cannot be asked, and the relay has heard from it later.
    pub(crate) async fn refused(&self, refusal: RelayError) -> Error {
        let Target { agent, stream, purpose, .. } = &self.target;
        let policy = match refusal {
            RelayError::Denied { policy } => policy,
            RelayError::Broken { at } => return self.broken(at),
            _ => return self.failed(refusal),
        };
        let is_current = agent.refresh().await.is_ok();
        match agent.snapshot().stream(*stream).filter(|access| access.allows(purpose.action)) {
            Some(access) if is_current || access.stream.policy > policy => self.failed(refusal),
            _ => purpose.lapsed(Expiry::Revoked),
        }
    }

    fn broken(&self, at: NodeId) -> Error {
        let home = self.target.agent.identity().name.domain();
        let relays: Vec<(NodeId, &NodeName)> =
            self.upstream.iter().map(|(id, name)| (*id, name)).chain([(self.path.relay(), self.path.name())]).collect();
        match relays.windows(2).find(|pair| pair[1].0 == at) {
            Some([(_, from), (_, to)]) => {
                self.failed(format!("{} gets nothing from {}", to.seen_from(home), from.seen_from(home)))
            }
            _ => self.failed(RelayError::Broken { at }),
        }
    }

    fn describe(&self) -> String {
        let is_broker = self.target.agent.snapshot().stream(self.target.stream).is_some_and(|one| one.broker.is_some());
        let kind = match self.path {
            Path::Carrier { .. } => "carrier",
            Path::Relay { .. } if is_broker => "broker",
            Path::Relay { .. } => "relay",
        };
        format!("the {kind} {}", self.transport.describe(&self.path))
    }
}
