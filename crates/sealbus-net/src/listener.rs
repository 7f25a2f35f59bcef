//! Accepting connections, within bounds.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpStream, lookup_host};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;

use crate::socket;

/// Connections that have not authenticated. More wait in the kernel's queue, where they cost this process nothing.
const MAX_HANDSHAKES: usize = 512;
/// Past this many, a new connection is closed at once.
const MAX_CONNECTIONS: usize = 16_384;

/// One of the places for a handshake in progress. Drop it once the peer has authenticated.
pub type HandshakePermit = OwnedSemaphorePermit;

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
}

impl Listener {
    pub async fn bind(address: &str) -> Result<Self, ListenError> {
        Self::bind_one_of(&Self::resolve(address).await?).await
    }

    pub async fn resolve(address: &str) -> Result<Vec<SocketAddr>, ListenError> {
        let found = lookup_host(address).await;
        found.map(Iterator::collect).map_err(|source| ListenError { address: address.to_owned(), source })
    }

    pub async fn bind_one_of(addresses: &[SocketAddr]) -> Result<Self, ListenError> {
        raise_open_file_limit();
        let bound =
            TcpListener::bind(addresses).await.and_then(|socket| Ok(Self { address: socket.local_addr()?, socket }));
        bound.map_err(|source| ListenError {
            address: addresses.last().map(ToString::to_string).unwrap_or_default(),
            source,
        })
    }

    /// Serves each connection in a task of its own. Dropping this future ends them all.
    pub async fn run<F>(self, serve: impl Fn(TcpStream, HandshakePermit) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (handshakes, mut connections) = (Arc::new(Semaphore::new(MAX_HANDSHAKES)), JoinSet::new());
        while let Ok(permit) = handshakes.clone().acquire_owned().await {
            let accepted = self.socket.accept().await;
            while connections.try_join_next().is_some() {}
            match accepted {
                Ok((stream, _)) if connections.len() < MAX_CONNECTIONS => {
                    if let Ok(stream) = socket::tune(stream) {
                        connections.spawn(serve(stream, permit));
                    }
                }
                Ok((_, peer)) => tracing::debug!("turned {peer} away: {MAX_CONNECTIONS} connections are open"),
                Err(error) => {
                    // Most likely out of file descriptors, which only time cures.
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(500)).await;
                }
            }
        }
    }
}

/// The usual soft limit of 1,024 is there for programs that use `select`, and would cap a server at as many nodes.
pub fn raise_open_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::debug!("cannot raise the limit on open files: {error}");
    }
}
