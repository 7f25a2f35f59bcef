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
use sealbus_proto::mesh::{LinkId, MeshMachine, SendStep};
use sealbus_proto::wire::data::MAX_FRAME_BYTES;
use sealbus_proto::wire::mesh::{Contact, MAX_GREETING_BYTES};
use sealbus_proto::wire::snapshot::Snapshot;
use tokio::net::TcpStream;

use super::node::MeshNode;

/// The size up to which small frames are gathered into one write.
const WRITE_BYTES: usize = 128 << 10;

/// Connects to a peer, and runs the link until it ends.
pub(super) async fn dial<M: MeshMachine>(node: Arc<MeshNode<M>>, link: LinkId, contact: Contact) {
    let connected = socket::within(HANDSHAKE_TIMEOUT, async {
        let stream = socket::connect(std::slice::from_ref(&contact.address)).await?;
        let (snapshot, certificate) = current_certificate(&node)?;
        credentials(&node, &snapshot, &certificate).connect(stream, contact.id).await
    });
    let connected = connected.await;
    run(node, link, connected).await
}

/// Makes the server's handshake. Returns the connection, and the peer that it authenticated.
pub(super) async fn accept<M: MeshMachine>(
    node: Arc<MeshNode<M>>,
    stream: TcpStream,
) -> io::Result<(tls::Stream, NodeId)> {
    let (snapshot, certificate) = current_certificate(&node)?;
    let acceptor = credentials(&node, &snapshot, &certificate).acceptor()?;
    socket::within(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await
}

/// Moves frames both ways until the link fails, and then tells the machine.
pub(super) async fn run<M: MeshMachine>(node: Arc<MeshNode<M>>, link: LinkId, stream: io::Result<tls::Stream>) {
    let error = match stream.map(data::split) {
        Ok((reader, writer)) => tokio::select! {
            Err(error) = receive(&node, link, reader) => error,
            Err(error) = send(&node, link, writer) => error,
        },
        Err(error) => error,
    };
    tracing::debug!("a link to a peer ended: {error}");
    node.change(|machine, _| machine.base().handle_closed(link));
}

async fn receive<M: MeshMachine>(node: &MeshNode<M>, link: LinkId, mut reader: data::Reader) -> io::Result<Infallible> {
    let mut limit = MAX_GREETING_BYTES;
    loop {
        let frame = reader.read(std::mem::replace(&mut limit, MAX_FRAME_BYTES)).await?;
        node.change(|machine, now| machine.handle_frame(link, frame, now));
        // A frame can cost pairings, so a busy link must not keep its thread.
        tokio::task::yield_now().await;
    }
}

async fn send<M: MeshMachine>(node: &MeshNode<M>, link: LinkId, mut writer: data::Writer) -> io::Result<Infallible> {
    loop {
        let polled = node.polled.notified();
        while writer.unsent() < WRITE_BYTES
            && let Some(frame) = next_frame(node, link)?
        {
            writer.queue(&[&frame]);
        }
        if writer.unsent() == 0 { polled.await } else { writer.flush().await? }
    }
}

fn next_frame<M: MeshMachine>(node: &MeshNode<M>, link: LinkId) -> io::Result<Option<Bytes>> {
    match node.with(|machine, now| machine.base().poll_send(link, now)) {
        SendStep::Frame(frame) => Ok(Some(frame)),
        SendStep::Nothing => Ok(None),
        SendStep::Close => Err(io::Error::other("this end closed it")),
    }
}

/// The peer's certificate, with the snapshot that has the roots. Fails until the authority has issued one.
fn current_certificate<M: MeshMachine>(node: &MeshNode<M>) -> io::Result<(Arc<Snapshot>, Certificate)> {
    let certificate = node.with(|machine, _| machine.base().certificate().cloned());
    Ok((node.handle.agent.snapshot(), certificate.ok_or(io::ErrorKind::NotConnected)?))
}

fn credentials<'a, M>(node: &'a MeshNode<M>, snapshot: &'a Snapshot, certificate: &'a Certificate) -> Credentials<'a> {
    Credentials { key: &node.link_key, certificate, config: &snapshot.config, clock: node.handle.agent.clock() }
}
