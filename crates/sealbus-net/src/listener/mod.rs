//! Accepting connections, within bounds.

mod handshakes;
mod pending;
#[cfg(test)]
mod tests;

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

pub use handshakes::HandshakePermit;
use handshakes::HandshakeTasks;
use pending::PendingConnections;
use sealbus_proto::relay::Handshakes;
use tokio::net::{TcpListener, TcpStream, lookup_host};
use tokio::task::JoinSet;

use crate::socket::{self, HANDSHAKE_TIMEOUT};

/// The most connections that have sent something but not authenticated, at a server.
const SERVER_HANDSHAKES: usize = 512;
/// The same limit in an application that is a peer of a mesh.
const PEER_HANDSHAKES: usize = 64;
/// For each handshake slot, how many connections may have sent nothing yet, and how many more may wait for a slot.
const SILENT_PER_HANDSHAKE: usize = 4;
/// What a handshake's usual time is divided by when the slots are all taken.
const GRACE_DIVISOR: u32 = 6;
/// The most open connections. Past that, a new one is closed at once.
const MAX_CONNECTIONS: usize = 16_384;
/// The descriptors that connections may not take.
const RESERVED_FILES: usize = 1024;

/// A failure to resolve or bind a listening address.
#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address}: {source}")]
pub struct ListenError {
    address: String,
    source: io::Error,
}

/// A TCP listener that bounds its pending connections, its handshakes and its open connections.
#[derive(Debug)]
pub struct Listener {
    socket: TcpListener,
    /// The bound address, with the port that the system chose.
    pub address: SocketAddr,
    handshakes: usize,
    /// How long a connection has to send its first byte. With `None` it is served without one.
    first_byte_timeout: Option<Duration>,
}

impl Listener {
    /// Wraps a bound socket with the lower limits that suit a library, whose descriptors are the application's.
    pub fn from_socket(socket: TcpListener) -> io::Result<Self> {
        Ok(Self {
            address: socket.local_addr()?,
            socket,
            handshakes: PEER_HANDSHAKES,
            first_byte_timeout: Some(HANDSHAKE_TIMEOUT),
        })
    }

    /// Binds a server's `host:port`.
    pub async fn bind(address: &str) -> Result<Self, ListenError> {
        Self::bind_one_of(&Self::resolve(address).await?).await
    }

    /// Looks up the addresses of a `host:port`.
    pub async fn resolve(address: &str) -> Result<Vec<SocketAddr>, ListenError> {
        let found = lookup_host(address).await;
        found.map(Iterator::collect).map_err(|source| ListenError { address: address.to_owned(), source })
    }

    /// Binds the first of `addresses` that works, with a server's limits. Also raises the limit on open files.
    pub async fn bind_one_of(addresses: &[SocketAddr]) -> Result<Self, ListenError> {
        crate::sys::raise_open_file_limit();
        let bound = TcpListener::bind(addresses).await.and_then(Self::from_socket);
        bound.map(|bound| Self { handshakes: SERVER_HANDSHAKES, ..bound }).map_err(|source| ListenError {
            address: addresses.last().map(ToString::to_string).unwrap_or_default(),
            source,
        })
    }

    /// Sets how long a connection has to send its first byte. Use `None` where the server speaks first.
    pub fn with_first_byte_timeout(self, first_byte_timeout: Option<Duration>) -> Self {
        Self { first_byte_timeout, ..self }
    }

    /// Serves each connection in a task of its own. Dropping this future ends them all.
    pub async fn run<F>(self, serve: impl Fn(TcpStream, HandshakePermit) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (mut pending, mut connections) = (PendingConnections::new(self.first_byte_timeout), JoinSet::new());
        let max_pending = self.handshakes * SILENT_PER_HANDSHAKE;
        let grace = self.first_byte_timeout.unwrap_or(HANDSHAKE_TIMEOUT) / GRACE_DIVISOR;
        let mut handshakes = HandshakeTasks::new(Handshakes::new(self.handshakes, max_pending, grace));
        loop {
            let waiting = handshakes.machine.waiting();
            tokio::select! {
                biased;
                Some(ended) = connections.join_next() => drop(ended),
                (number, stream, permit) = handshakes.next() => {
                    handshakes.track(number, connections.spawn(serve(stream, permit)));
                }
                Some(stream) = pending.next_readable() => {
                    let (Ok(peer), Ok(stream)) = (stream.peer_addr(), socket::tune(stream)) else { continue };
                    handshakes.machine.handle_connection(peer.ip().into(), stream);
                }
                accepted = self.socket.accept() => match (accepted, room_beside(connections.len() + waiting)) {
                    (Ok((_, peer)), 0) => tracing::debug!("turned {peer} away: too many connections are open"),
                    (Ok((stream, _)), room) => pending.push(stream, room.min(max_pending)).await,
                    (Err(error), _) => {
                        // Most likely out of file descriptors, which only time cures.
                        tracing::warn!("cannot accept a connection: {error}");
                        tokio::time::sleep(Duration::from_millis(500)).await;
                    }
                }
            }
        }
    }
}

/// How many connections fit beside the `open` ones, leaving the descriptors that logs and the node's own links need.
fn room_beside(open: usize) -> usize {
    let files = crate::sys::open_file_limit();
    MAX_CONNECTIONS.min(files - RESERVED_FILES.min(files / 4)).saturating_sub(open)
}
