//! A connection to NATS or to an MQTT broker, made to look like one to a relay.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use sealbus_carrier::{CarrierReader, CarrierSession, PolicyFeed, Sender, SessionState};
use sealbus_model::StreamId;
use sealbus_node::Agent;
use sealbus_proto::wire::data::{Intent, RelayFrame, Request, Signal};
use sealbus_proto::wire::snapshot::Path;
use tokio::sync::watch;

use super::channel::{Channel, Inbound, Outbound, Transport};

/// The transport that reaches one stream on its carrier.
pub(super) struct CarrierTransport {
    agent: Agent,
    stream: StreamId,
    state: Arc<SessionState>,
}

impl CarrierTransport {
    pub(super) fn new(agent: Agent, stream: StreamId) -> Self {
        Self { state: SessionState::new(agent.clock().clone()).into(), agent, stream }
    }

    pub(super) fn foreign_messages(&self) -> u64 {
        self.state.foreign_messages()
    }
}

#[async_trait]
impl Transport for CarrierTransport {
    async fn open(&self, path: &Path, request: Request) -> io::Result<Channel> {
        let via = self.agent.snapshot().stream(self.stream).and_then(|access| access.via.clone());
        let (Some(via), Path::Carrier { view, asks, .. }, Request::Stream { intent, .. }) = (via, path, request) else {
            return Err(io::Error::other("the stream has left it"));
        };
        let session = CarrierSession::new(self.stream, via, self.state.clone());
        let (answer, outbound, inbound): (_, Box<dyn Outbound>, Box<dyn Inbound>) = match intent {
            Intent::Publish => {
                let (taken, acknowledgements) = watch::channel(0);
                let (sender, policies) = session.publish(self.agent.identity().id).await?;
                (
                    Signal::Publishing,
                    Box::new(CarrierSender(sender, taken)),
                    Box::new(PublisherInbound { policies, acknowledgements }),
                )
            }
            Intent::Subscribe(start) => {
                let (answer, reader) = session.subscribe(*view, *asks, &start).await?;
                (answer, Box::new(ReadOnly), Box::new(reader))
            }
            Intent::ShowRun(run) => (
                Signal::ShowingRun,
                Box::new(ReadOnly),
                Box::new(session.last_batch(self.agent.identity().id, run).await?),
            ),
            Intent::Match | Intent::Copy => return Err(io::ErrorKind::Unsupported.into()),
        };
        Ok(Channel { answer, outbound, inbound })
    }

    fn address(&self, _: &Path) -> String {
        let snapshot = self.agent.snapshot();
        snapshot
            .stream(self.stream)
            .and_then(|access| access.via.as_ref())
            .map_or_else(String::new, |via| via.carrier.url.to_string())
    }
}

/// A publisher's sender, with the channel on which it passes the carrier's acknowledgements to the inbound side.
struct CarrierSender(Sender, watch::Sender<u64>);

#[async_trait]
impl Outbound for CarrierSender {
    async fn send(&mut self, batches: &[Bytes]) -> io::Result<()> {
        self.0.send(batches).await?.into_iter().for_each(|last| _ = self.1.send_replace(last));
        Ok(())
    }

    fn max_send_bytes(&self) -> usize {
        self.0.max_send_bytes()
    }
}

/// A publisher's policies and acknowledgements. A dead connection shows in the next send, at the latest that of a
/// heartbeat.
struct PublisherInbound {
    policies: PolicyFeed,
    acknowledgements: watch::Receiver<u64>,
}

#[async_trait]
impl Inbound for PublisherInbound {
    async fn receive(&mut self) -> io::Result<RelayFrame> {
        tokio::select! {
            biased;
            offer = self.policies.next() => Ok(RelayFrame::Policy(offer?.into())),
            changed = self.acknowledgements.changed() => {
                changed.map_err(io::Error::other)?;
                Ok(RelayFrame::Signal(Signal::Acknowledged { batch: *self.acknowledgements.borrow_and_update() }))
            }
        }
    }
}

#[async_trait]
impl Inbound for CarrierReader {
    async fn receive(&mut self) -> io::Result<RelayFrame> {
        CarrierReader::receive(self).await
    }
}

/// The answer to a request to show a run: its last batch, if there is one.
#[async_trait]
impl Inbound for Option<Bytes> {
    async fn receive(&mut self) -> io::Result<RelayFrame> {
        Ok(self.take().map_or(RelayFrame::Signal(Signal::CaughtUp), |batch| RelayFrame::Batch {
            resume: 0,
            end: 0,
            batch,
        }))
    }
}

/// The outbound side of a channel that only receives.
struct ReadOnly;

#[async_trait]
impl Outbound for ReadOnly {
    async fn send(&mut self, _: &[Bytes]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
