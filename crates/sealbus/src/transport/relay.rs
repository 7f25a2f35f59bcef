//! A TLS connection to a Sealbus relay or broker.

use std::io;

use async_trait::async_trait;
use bytes::Bytes;
use sealbus_net::data;
use sealbus_node::Agent;
use sealbus_proto::wire::data::{RelayFrame, Request};
use sealbus_proto::wire::snapshot::Path;

use super::channel::{Channel, Inbound, Outbound, Transport};

/// The transport that dials relays and brokers with the member's certificate.
pub(crate) struct RelayTransport(pub(crate) Agent);

#[async_trait]
impl Transport for RelayTransport {
    async fn open(&self, path: &Path, request: Request) -> io::Result<Channel> {
        let (answer, reader, writer) = self.0.dial(path, &request).await?;
        Ok(Channel { answer, outbound: Box::new(writer), inbound: Box::new(reader) })
    }

    fn address(&self, path: &Path) -> String {
        self.0.relay_addresses(path).join(", ")
    }
}

#[async_trait]
impl Outbound for data::Writer {
    async fn send(&mut self, batches: &[Bytes]) -> io::Result<()> {
        batches.iter().for_each(|batch| self.queue_shared(&[], batch));
        self.flush().await
    }
}

#[async_trait]
impl Inbound for data::Reader {
    async fn receive(&mut self) -> io::Result<RelayFrame> {
        data::receive(self).await
    }
}
