//! Accepting connections, within bounds.

mod handshakes;
mod lobby;
#[cfg(test)]
mod tests;

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

pub use handshakes::HandshakePermit;
use handshakes::Handshakes;
use lobby::PendingConnections;
use tokio::net::{TcpListener, TcpStream, lookup_host};
use tokio::task::JoinSet;

use crate::socket::{self, HANDSHAKE_TIMEOUT};

/// Connections that have spoken but not authenticated, at a server and in an application that is a peer of a mesh.
const SERVER_HANDSHAKES: usize = 512;
const PEER_HANDSHAKES: usize = 64;
/// For each of those, so many connections that have sent nothing.
const SILENT_PER_HANDSHAKE: usize = 4;
/// When places are short, a handshake has this fraction of its usual time.
const HURRY: u32 = 6;
/// Past this many, a new connection is closed at once.
const MAX_CONNECTIONS: usize = 16_384;
const KEPT_FILES: usize = 1024;

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address}: {source}")]
pub struct ListenError {
    address: String,
    source: io::Error,
}

#[derive(Debug)]
pub struct Listener {
    socket: TcpListener,
    pub address: SocketAddr,
    handshakes: usize,
    /// For a connection's first byte. `None` serves it without one.
    patience: Option<Duration>,
}

impl Listener {
    /// For a process whose descriptors are an application's.
    pub fn around(socket: TcpListener) -> io::Result<Self> {
        Ok(Self {
            address: socket.local_addr()?,
            socket,
            handshakes: PEER_HANDSHAKES,
            patience: Some(HANDSHAKE_TIMEOUT),
        })
    }

    pub async fn bind(address: &str) -> Result<Self, ListenError> {
        Self::bind_one_of(&Self::resolve(address).await?).await
    }

    pub async fn resolve(address: &str) -> Result<Vec<SocketAddr>, ListenError> {
        let found = lookup_host(address).await;
        found.map(Iterator::collect).map_err(|source| ListenError { address: address.to_owned(), source })
    }

    pub async fn bind_one_of(addresses: &[SocketAddr]) -> Result<Self, ListenError> {
        crate::sys::raise_open_file_limit();
        let bound = TcpListener::bind(addresses).await.and_then(Self::around);
        bound.map(|bound| Self { handshakes: SERVER_HANDSHAKES, ..bound }).map_err(|source| ListenError {
            address: addresses.last().map(ToString::to_string).unwrap_or_default(),
            source,
        })
    }

    pub fn with_patience(self, patience: Option<Duration>) -> Self {
        Self { patience, ..self }
    }

    /// Serves each connection in a task of its own. Dropping this future ends them all.
    pub async fn run<F>(self, serve: impl Fn(TcpStream, HandshakePermit) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (mut lobby, mut connections) = (PendingConnections::new(self.patience), JoinSet::new());
        let mut handshakes = Handshakes::new(self.handshakes, self.patience.unwrap_or(HANDSHAKE_TIMEOUT) / HURRY);
        loop {
            tokio::select! {
                biased;
                Some(ended) = connections.join_next() => drop(ended),
                Some(stream) = lobby.next_to_speak() => {
                    let Ok(stream) = socket::tune(stream) else { continue };
                    handshakes.begin(|permit| connections.spawn(serve(stream, permit))).await;
                }
                accepted = self.socket.accept() => match (accepted, most_connections().saturating_sub(connections.len())) {
                    (Ok((_, peer)), 0) => tracing::debug!("turned {peer} away: too many connections are open"),
                    (Ok((stream, _)), room) => lobby.admit(stream, room.min(self.handshakes * SILENT_PER_HANDSHAKE)).await,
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

/// Connections must not take the descriptors that logs and the node's own links need.
fn most_connections() -> usize {
    let files = crate::sys::open_file_limit();
    MAX_CONNECTIONS.min(files - KEPT_FILES.min(files / 4))
}
