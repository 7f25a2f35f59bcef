//! Reaching one stream: choosing among its paths, and trying again.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sealbus_model::StreamId;
use sealbus_net::{Agent, Backoff};
use sealbus_proto::wire::data::{Intent, Refusal, Request, Signal};
use sealbus_proto::wire::snapshot::Lapse;
use tokio::time::Instant;

use super::{Connection, Transport};
use crate::Error;
use crate::error::Purpose;

/// How long the first connection is tried for.
const FIRST_CONNECTION_LIMIT: Duration = Duration::from_secs(3);
/// How long a call that needs the path waits for it to come back. Reconnecting itself never stops.
pub(crate) const OUTAGE_LIMIT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct Route {
    pub(crate) agent: Agent,
    pub(crate) stream: StreamId,
    pub(crate) purpose: Purpose,
    transport: Arc<dyn Transport>,
    health: Arc<Mutex<Health>>,
}

#[derive(Default)]
struct Health {
    /// Since when the stream has been out of reach, and the latest reason.
    outage: Option<(Instant, Error)>,
    backoff: Backoff,
    path: String,
}

impl Route {
    pub(crate) fn new(agent: Agent, transport: Arc<dyn Transport>, stream: StreamId, purpose: Purpose) -> Self {
        Self { agent, stream, purpose, transport, health: Arc::default() }
    }

    /// Gives up soon, so that a wrong address or a stopped relay is reported and not waited on.
    pub(crate) async fn open_first(&self, intent: Intent) -> Result<Connection, Error> {
        let (deadline, mut backoff) = (Instant::now() + FIRST_CONNECTION_LIMIT, Backoff::default());
        loop {
            match self.open(intent).await {
                Err(Error::Unreachable(_)) if Instant::now() < deadline => {
                    tokio::time::sleep_until(deadline.min(Instant::now() + backoff.next_pause())).await;
                }
                outcome => return outcome,
            }
        }
    }

    /// Replaces a connection that failed for `reason`, however long that takes.
    pub(crate) async fn reopen(&self, intent: Intent, mut reason: Error) -> Connection {
        loop {
            let pause = {
                let mut health = self.health.lock();
                // A revocation is about to be reported properly, and is not worth retrying aloud.
                if health.outage.is_none() && matches!(reason, Error::Unreachable(_)) {
                    tracing::warn!("{reason}; reconnecting");
                }
                let since = health.outage.take().map_or_else(Instant::now, |(since, _)| since);
                health.outage = Some((since, reason));
                health.backoff.next_pause()
            };
            tokio::time::sleep(pause).await;
            match self.open(intent).await {
                Ok(connection) => return connection,
                Err(error) => reason = error,
            }
        }
    }

    /// Call this when a connection has done something useful. Merely being accepted does not end an outage, or a
    /// relay with a full disk would be retried for ever and never reported.
    pub(crate) fn note_progress(&self) {
        let mut health = self.health.lock();
        if health.outage.take().is_some() {
            health.backoff.reset();
            tracing::info!("reconnected to {}", health.path);
        }
    }

    /// Fails if the stream has been out of reach for `limit` or longer.
    pub(crate) fn check(&self, limit: Duration) -> Result<(), Error> {
        match &self.health.lock().outage {
            Some((since, reason)) if since.elapsed() >= limit => Err(reason.clone()),
            _ => Ok(()),
        }
    }

    pub(crate) fn failed(&self, cause: impl std::fmt::Display) -> Error {
        Error::Unreachable(format!("cannot use {}: {cause}", self.health.lock().path))
    }

    /// A relay's word on rights counts only if the authority cannot be asked, and the relay has heard from it later.
    pub(crate) async fn refused(&self, refusal: Refusal) -> Error {
        let Refusal::Denied { policy } = refusal else { return self.failed(refusal) };
        let is_current = self.agent.refresh().await.is_ok();
        match self.agent.snapshot().stream(self.stream).filter(|access| access.allows(self.purpose.action)) {
            Some(access) if is_current || access.stream.policy > policy => self.failed(refusal),
            _ => self.purpose.lapsed(Lapse::Revoked),
        }
    }

    async fn open(&self, intent: Intent) -> Result<Connection, Error> {
        let snapshot = self.agent.snapshot();
        let access = snapshot.stream(self.stream).ok_or_else(|| self.purpose.lapsed(Lapse::Revoked))?;
        let (member, expires_at) = (&self.purpose.member, snapshot.holdings.certificate.expires_at);
        if expires_at <= self.agent.clock().now() {
            return Err(Error::Unreachable(format!(
                "{member}'s certificate expired at {expires_at}, and only the authority can renew it"
            )));
        }
        let mut failure =
            Error::Unreachable(format!("{} has no relay: one must join the domain and run", self.purpose.stream));
        for path in &access.paths {
            self.health.lock().path = self.transport.describe(path);
            failure = match self.transport.open(path, Request { stream: self.stream, intent }).await {
                Ok(Connection { answer: Signal::Refused(refusal), .. }) => self.refused(refusal).await,
                Ok(connection) => return Ok(connection),
                Err(error) => self.failed(error),
            };
        }
        Err(failure)
    }
}
