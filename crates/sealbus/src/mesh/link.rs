//! One TLS connection between two peers.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use sealbus_crypto::certificate::Certificate;
use sealbus_model::NodeId;
use sealbus_net::data;
use sealbus_net::socket::{self, HANDSHAKE_TIMEOUT};
use sealbus_net::tls::{self, Credentials};
use sealbus_proto::mesh::{LinkId, Machine, Sending};
use sealbus_proto::wire::data::MAX_FRAME_BYTES;
use sealbus_proto::wire::mesh::{Contact, MAX_GREETING_BYTES};
use sealbus_proto::wire::snapshot::Snapshot;
use tokio::net::TcpStream;

use super::Node;

/// Small frames are gathered into one write of up to this many bytes.
const WRITE_BYTES: usize = 128 << 10;

impl<M: Machine> Node<M> {
    pub(super) async fn dial(self: Arc<Self>, link: LinkId, contact: Contact) {
        let connected = socket::within(HANDSHAKE_TIMEOUT, async {
            let stream = socket::connect(std::slice::from_ref(&contact.address)).await?;
            let (snapshot, certificate) = self.papers()?;
            self.credentials(&snapshot, &certificate).connect(stream, contact.id).await
        });
        let connected = connected.await;
        self.run_link(link, connected).await
    }

    pub(super) async fn handshake(self: Arc<Self>, stream: TcpStream) -> io::Result<(tls::Stream, NodeId)> {
        let (snapshot, certificate) = self.papers()?;
        let acceptor = self.credentials(&snapshot, &certificate).acceptor()?;
        socket::within(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await
    }

    pub(super) async fn run_link(self: Arc<Self>, link: LinkId, stream: io::Result<tls::Stream>) {
        let error = match stream.map(data::split) {
            Ok((reader, writer)) => tokio::select! {
                Err(error) = self.receive(link, reader) => error,
                Err(error) = self.send(link, writer) => error,
            },
            Err(error) => error,
        };
        tracing::debug!("a link to a peer ended: {error}");
        self.change(|machine, _| machine.base().handle_closed(link));
    }

    async fn receive(&self, link: LinkId, mut reader: data::Reader) -> io::Result<Infallible> {
        let mut limit = MAX_GREETING_BYTES;
        loop {
            let frame = reader.read(std::mem::replace(&mut limit, MAX_FRAME_BYTES)).await?;
            self.change(|machine, now| machine.handle_frame(link, frame, now));
            // A frame can cost pairings, so a busy link must not keep its thread.
            tokio::task::yield_now().await;
        }
    }

    async fn send(&self, link: LinkId, mut writer: data::Writer) -> io::Result<Infallible> {
        loop {
            let polled = self.polled.notified();
            while writer.unsent() < WRITE_BYTES
                && let Some(frame) = self.next_frame(link)?
            {
                writer.queue(&[&frame]);
            }
            if writer.unsent() == 0 { polled.await } else { writer.flush().await? }
        }
    }

    fn next_frame(&self, link: LinkId) -> io::Result<Option<Bytes>> {
        match self.with(|machine, now| machine.base().poll_send(link, now)) {
            Sending::Frame(frame) => Ok(Some(frame)),
            Sending::Nothing => Ok(None),
            Sending::Close => Err(io::Error::other("this end closed it")),
        }
    }

    fn papers(&self) -> io::Result<(Arc<Snapshot>, Certificate)> {
        let certificate = self.with(|machine, _| machine.base().certificate().cloned());
        Ok((self.target.agent.snapshot(), certificate.ok_or(io::ErrorKind::NotConnected)?))
    }

    fn credentials<'a>(&'a self, snapshot: &'a Snapshot, certificate: &'a Certificate) -> Credentials<'a> {
        Credentials { key: &self.link_key, certificate, config: &snapshot.config, clock: self.target.agent.clock() }
    }
}
