//! A connection to NATS or to an MQTT broker, made to look like one to a relay.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use sealbus_carrier::{CarrierSession, Memory, Reader, Sender};
use sealbus_model::StreamId;
use sealbus_node::Agent;
use sealbus_proto::wire::carrier::MAX_MESSAGE_BYTES;
use sealbus_proto::wire::data::{Down, Intent, Request, Signal};
use sealbus_proto::wire::snapshot::Path;
use tokio::sync::watch;

use super::{Connection, Inbound, Outbound, Transport};

pub(crate) struct CarrierTransport {
    pub(crate) agent: Agent,
    pub(crate) stream: StreamId,
    pub(crate) memory: Arc<Memory>,
}

#[async_trait]
impl Transport for CarrierTransport {
    async fn open(&self, path: &Path, request: Request) -> io::Result<Connection> {
        let via = self.agent.snapshot().stream(self.stream).and_then(|access| access.via.clone());
        let (Some(via), Path::Carrier { view, asks, .. }, Request::Stream { intent, .. }) = (via, path, request) else {
            return Err(io::Error::other("the stream has left it"));
        };
        let carrier_session = CarrierSession::new(self.stream, via, self.memory.clone());
        let (answer, outbound, inbound): (_, Box<dyn Outbound>, Box<dyn Inbound>) = match intent {
            Intent::Publish => {
                let (taken, acknowledgements) = watch::channel(0);
                (
                    Signal::Publishing,
                    Box::new(Sending(carrier_session.publish().await?, taken)),
                    Box::new(acknowledgements),
                )
            }
            Intent::Subscribe(start) => {
                let (answer, reader) = carrier_session.subscribe(*view, *asks, &start).await?;
                (answer, Box::new(Mute), Box::new(reader))
            }
            Intent::ShowRun(run) => (
                Signal::ShowingRun,
                Box::new(Mute),
                Box::new(carrier_session.last_batch(self.agent.identity().id, run).await?),
            ),
            Intent::Match => return Err(io::ErrorKind::Unsupported.into()),
        };
        Ok(Connection { answer, outbound, inbound })
    }

    fn describe(&self, _: &Path) -> String {
        let snapshot = self.agent.snapshot();
        snapshot
            .stream(self.stream)
            .and_then(|access| access.via.as_ref())
            .map_or_else(String::new, |via| via.carrier.url.to_string())
    }
}

struct Sending(Sender, watch::Sender<u64>);

#[async_trait]
impl Outbound for Sending {
    async fn send(&mut self, batches: &[Bytes]) -> io::Result<()> {
        self.0.send(batches).await?.into_iter().for_each(|last| _ = self.1.send_replace(last));
        Ok(())
    }

    /// Each send waits for the carrier's answer, so this bounds what one round trip moves.
    fn appetite(&self) -> usize {
        MAX_MESSAGE_BYTES as usize
    }
}

/// A dead connection shows in the next send, at the latest that of a heartbeat.
#[async_trait]
impl Inbound for watch::Receiver<u64> {
    async fn receive(&mut self) -> io::Result<Down> {
        self.changed().await.map_err(io::Error::other)?;
        Ok(Down::Signal(Signal::Acknowledged { batch: *self.borrow_and_update() }))
    }
}

#[async_trait]
impl Inbound for Reader {
    async fn receive(&mut self) -> io::Result<Down> {
        Reader::receive(self).await
    }
}

#[async_trait]
impl Inbound for Option<Bytes> {
    async fn receive(&mut self) -> io::Result<Down> {
        Ok(self.take().map_or(Down::Signal(Signal::CaughtUp), |batch| Down::Batch { resume: 0, end: 0, batch }))
    }
}

struct Mute;

#[async_trait]
impl Outbound for Mute {
    async fn send(&mut self, _: &[Bytes]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
