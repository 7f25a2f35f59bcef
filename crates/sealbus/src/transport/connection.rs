//! Reaching one stream by one path.

use std::sync::Arc;

use async_trait::async_trait;
use sealbus_model::{NodeId, NodeName, RunId};
use sealbus_proto::publish::{PublisherKeys, events_proved};
use sealbus_proto::wire::data::{Intent, RelayError, RelayFrame, Request, Signal};
use sealbus_proto::wire::snapshot::{Expiry, Path};
use tokio::time::Instant;

use super::carrier::CarrierTransport;
use super::channel::{Channel, Transport};
use super::relay::RelayTransport;
use super::supervisor::{Session, Supervisor};
use crate::error::{Cause, Detail, Error};
use crate::features;
use crate::handle::StreamHandle;

/// The maker of one publisher's or one subscription's connections. They share what it keeps for a carrier.
pub(crate) struct Connector {
    handle: StreamHandle,
    carrier: Arc<CarrierTransport>,
}

/// A connection to a stream along one path. It outlives failures: each attempt opens a new [`Channel`].
pub(crate) struct Connection {
    handle: StreamHandle,
    pub(crate) path: Path,
    transport: Arc<dyn Transport>,
    /// The relays beyond the one that is dialled, the furthest first.
    upstream: Vec<(NodeId, NodeName)>,
    pub(crate) supervisor: Supervisor,
}

/// The attempts to open one channel, until they have failed for the connect timeout.
struct Opening<'a> {
    connection: &'a Connection,
    intent: Intent,
    /// `None` until an attempt has failed.
    deadline: Option<Instant>,
    channel: Option<Channel>,
}

#[async_trait]
impl Session for Opening<'_> {
    async fn attempt(&mut self) -> Result<(), Error> {
        self.connection.open(self.intent.clone()).await.map(|channel| self.channel = Some(channel))
    }

    async fn handle_failure(&mut self, reason: &Error) -> bool {
        let (now, timeout) = (Instant::now(), self.connection.handle.options.connect_timeout);
        matches!(reason, Error::Unreachable(_)) && now < *self.deadline.get_or_insert(now + timeout)
    }
}

impl Connector {
    pub(crate) fn new(handle: &StreamHandle) -> Self {
        Self { handle: handle.clone(), carrier: Arc::new(CarrierTransport::new(handle.agent.clone(), handle.stream)) }
    }

    /// A connection along `path`, not yet open.
    pub(crate) fn connection(&self, path: Path) -> Arc<Connection> {
        self.routed_connection(path, Vec::new(), true)
    }

    /// A connection for a route that goes on through the `upstream` relays. With `warns`, its failures are logged.
    pub(crate) fn routed_connection(
        &self,
        path: Path,
        upstream: Vec<(NodeId, NodeName)>,
        warns: bool,
    ) -> Arc<Connection> {
        let handle = self.handle.clone();
        let transport: Arc<dyn Transport> = match path {
            Path::Relay { .. } => Arc::new(RelayTransport(handle.agent.clone())),
            Path::Carrier { .. } => self.carrier.clone(),
        };
        Arc::new(Connection { supervisor: Supervisor::new(&handle, warns), handle, transport, path, upstream })
    }

    /// How many messages from the carrier were dropped because no member of the stream sent them.
    pub(crate) fn foreign_messages(&self) -> u64 {
        self.carrier.foreign_messages()
    }
}

/// The start and the reason of an outage of all these connections. `None` if one works, or has yet to be tried.
///
/// One relay's claim that a right has ended counts only if the others say so too.
pub(crate) fn outage<'a>(connections: impl Iterator<Item = &'a Arc<Connection>>) -> Option<(Instant, Error)> {
    let all: Vec<(Instant, Error)> =
        connections.map(|connection| connection.supervisor.outage()).collect::<Option<_>>()?;
    let since = all.iter().map(|(since, _)| *since).max()?;
    all.into_iter()
        .min_by_key(|(_, reason)| !matches!(reason, Error::Unreachable(_)))
        .map(|(_, reason)| (since, reason))
}

impl Connection {
    /// Opens a channel, and keeps trying until the connect timeout.
    pub(crate) async fn open_with_retries(&self, intent: Intent) -> Result<Channel, Error> {
        let mut opening = Opening { connection: self, intent, deadline: None, channel: None };
        self.supervisor.run(&mut opening).await?;
        Ok(opening.channel.expect("the last attempt succeeded"))
    }

    /// Makes one attempt to open a channel.
    pub(crate) async fn open(&self, intent: Intent) -> Result<Channel, Error> {
        let StreamHandle { agent, stream, usage, .. } = &self.handle;
        let snapshot = agent.snapshot();
        let access = snapshot.stream(*stream).ok_or_else(|| usage.expired(Expiry::Revoked))?;
        // A running stream can be moved to a carrier of the other protocol.
        if let Some(feature) = features::of_carrier(access).filter(|feature| feature.is_disabled()) {
            return Err(usage.needs(feature));
        }
        let (member, expires_at) = (&usage.member, snapshot.config.certificate.expires_at);
        if expires_at <= agent.clock().now() {
            return Err(usage.unreachable(format!(
                "{member}'s certificate expired at {expires_at}, and only the authority can renew it"
            )));
        }
        match self.transport.open(&self.path, Request::Stream { stream: *stream, intent }).await {
            Ok(Channel { answer: Signal::Refused(refusal), .. }) => Err(self.refused(refusal).await),
            Ok(channel) => Ok(channel),
            Err(error) => Err(self.failed(error)),
        }
    }

    /// Asks for the last batches of one of this member's runs, and returns how many events they prove.
    pub(crate) async fn events_proved(&self, run: RunId) -> Result<Option<u64>, Error> {
        let snapshot = self.handle.agent.snapshot();
        let keys = &PublisherKeys::new(&self.handle.agent.keys(), &snapshot, self.handle.stream);
        let (mut channel, mut proved) = (self.open_with_retries(Intent::ShowRun(run)).await?, None);
        // A relay shows the last marks and the last events, of what it received and of what it copied.
        for _ in 0..4 {
            let frame = channel.inbound.receive().await.map_err(|error| self.failed(error))?;
            let RelayFrame::Batch { batch, .. } = frame else { break };
            proved = proved.max(events_proved(batch, run, keys, &snapshot.modules(None)));
        }
        Ok(proved)
    }

    pub(crate) fn record_connection(&self) {
        self.supervisor.record_connection(|| self.describe());
    }

    pub(crate) fn record_progress(&self) {
        self.supervisor.record_progress(|| self.describe());
    }

    /// The error for a failure of this connection.
    pub(crate) fn failed(&self, cause: impl Into<Cause>) -> Error {
        let cause: Cause = cause.into();
        let expired = |at| format!("its attestation lapsed at {at}, and only the authority can renew it");
        let reason = match self.handle.attestation_ended() {
            _ if self.handle.agent.has_lost_keys() => sealbus_node::KEYS_LOST.into(),
            Some(at) => expired(at),
            None => cause.to_string(),
        };
        let detail = Detail::from(format!("cannot use {}: {reason}", self.describe()));
        self.handle.usage.unreachable(detail.with_address(self.transport.address(&self.path)).with_cause(cause))
    }

    /// The error for a relay's refusal. Its claim that a right has ended counts only if the authority cannot be asked,
    /// and the relay has heard from the authority later than this member.
    pub(crate) async fn refused(&self, refusal: RelayError) -> Error {
        let StreamHandle { agent, stream, usage, .. } = &self.handle;
        let policy = match refusal {
            RelayError::Denied { policy } => policy,
            RelayError::Broken { at } => return self.broken(at),
            _ => return self.failed(refusal),
        };
        let is_current = agent.refresh().await.is_ok();
        match agent.snapshot().stream(*stream).filter(|access| access.allows(usage.action)) {
            Some(access) if is_current || access.stream.policy > policy => self.failed(refusal),
            _ => usage.expired(Expiry::Revoked),
        }
    }

    /// The error for a route that is broken at the relay `at`.
    fn broken(&self, at: NodeId) -> Error {
        let home = self.handle.agent.identity().name.domain();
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
        let is_broker = self.handle.agent.snapshot().stream(self.handle.stream).is_some_and(|one| one.broker.is_some());
        let address = self.transport.address(&self.path);
        match self.path {
            Path::Carrier { .. } => format!("the carrier {address}"),
            Path::Relay { .. } => {
                let name = self.path.name().seen_from(self.handle.agent.identity().name.domain());
                format!("the {} {name} at {address}", if is_broker { "broker" } else { "relay" })
            }
        }
    }
}
