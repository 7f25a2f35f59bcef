//! Accepting a connection, and handing its request to the code that serves it.

use std::sync::Arc;

use sealbus_model::NodeId;
use sealbus_net::HandshakePermit;
use sealbus_net::data::{self, Reader, Writer};
use sealbus_net::socket::{HANDSHAKE_TIMEOUT, within};
use sealbus_proto::relay::TURN_BYTES;
use sealbus_proto::wire;
use sealbus_proto::wire::data::{Intent, MAX_REQUEST_BYTES, RelayError, Request};
use tokio::net::TcpStream;

use super::connection::{Connection, ConnectionError};
use super::service::Service;
use super::trust::while_trusted;
use super::turns::Share;

impl Service {
    /// Accepts TLS on a new connection, and serves its request for as long as its root is trusted.
    pub async fn serve(self: Arc<Self>, stream: TcpStream, permit: HandshakePermit) {
        let trust = self.trust.subscribe();
        let at_handshake = trust.borrow().clone();
        let Some(acceptor) = self.acceptor.lock().clone() else { return };
        let Ok(address) = stream.peer_addr() else { return };
        let handshake = self.scheduler.greet(address.ip(), acceptor.accept(stream));
        let (stream, peer) = match within(HANDSHAKE_TIMEOUT, handshake).await {
            Ok(accepted) => accepted,
            Err(error) => return tracing::debug!("a handshake failed: {error}"),
        };
        let (reader, writer) = data::split(stream);
        if trust.borrow().still_trusts(&at_handshake, peer) {
            while_trusted(trust, peer, self.answer(peer, reader, writer, Some(permit))).await;
        }
    }

    /// Reads one request, and serves it.
    pub(super) async fn answer(
        self: &Arc<Self>,
        peer: NodeId,
        mut reader: Reader,
        writer: Writer,
        permit: Option<HandshakePermit>,
    ) {
        let Ok(frame) = within(HANDSHAKE_TIMEOUT, reader.read(MAX_REQUEST_BYTES)).await else { return };
        drop(permit);
        let (request, link) = match (wire::decode(&frame), self.link(peer)) {
            (Ok(Request::Link), Some(link)) => return drop(link.run_control(reader, writer, false).await),
            (Ok(Request::Callback { token }), Some(link)) => return link.take_callback(token, reader, writer),
            (Ok(Request::Stream { stream, intent }), link) => (Ok((peer, stream, intent)), link),
            (Ok(Request::OnBehalf { member, stream, intent }), Some(link)) => {
                (self.check_proxy([peer, member], stream).map(|()| (member, stream, intent)), Some(link))
            }
            (Ok(_), None) => return tracing::debug!("{peer} is not a neighbour"),
            (Err(_), link) => (Err(RelayError::Malformed), link),
        };
        let member = request.as_ref().map_or(peer, |(member, ..)| *member);
        let (share, clock) = (Share { scheduler: self.scheduler.clone(), node: peer }, self.agent.clock().clone());
        // The handshake is now known to be this node's, and a node may have many addresses.
        share.run(TURN_BYTES, async {}).await;
        let mut connection = Connection { peer: member, link, share, label: None, clock, reader, writer };
        if let Ok((_, _, Intent::Subscribe(start))) = &request {
            connection.label = start.label.filter(|_| connection.link.is_some());
        }
        let ended = match request.map(|(_, id, intent)| (id, self.stream(id), intent)) {
            Ok((id, None, intent)) => self.fetch_for_member(&mut connection, id, intent).await,
            Ok((id, _, Intent::Match)) => self.serve_matches(&mut connection, peer, id).await,
            Ok((_, Some(stream), Intent::Publish)) => connection.ingest(&stream).await,
            Ok((_, Some(stream), Intent::Subscribe(start))) if start.upstream.is_empty() => {
                connection.deliver(stream, start).await
            }
            #[cfg(feature = "full")]
            Ok((id, Some(stream), Intent::Subscribe(start))) => match self.bridged(id, &start.upstream) {
                Some(source) => self.serve_bridged(&mut connection, &stream, source, start).await,
                None => self.forward(&mut connection, &stream, start).await,
            },
            #[cfg(feature = "full")]
            Ok((_, Some(stream), Intent::Copy)) => {
                let served;
                (served, connection) =
                    sealbus_net::in_background(async move { (connection.serve_copies(&stream).await, connection) })
                        .await;
                served
            }
            #[cfg(not(feature = "full"))]
            Ok((_, Some(_), Intent::Subscribe(_) | Intent::Copy)) => Err(RelayError::NoRoute.into()),
            Ok((_, Some(stream), Intent::ShowRun(run))) => connection.show_run(&stream, run).await,
            Err(refusal) => Err(refusal.into()),
        };
        if let Err(ended) = &ended {
            tracing::debug!("the connection of {peer} ended: {ended}");
        }
        if let Err(ConnectionError::Refused(refusal)) = ended {
            let _ = within(HANDSHAKE_TIMEOUT, connection.refuse(refusal)).await;
        }
    }
}
