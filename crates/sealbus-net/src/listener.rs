//! Accepting connections, within bounds.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpStream, lookup_host};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::{AbortHandle, JoinSet};

use crate::socket::{self, HANDSHAKE_TIMEOUT};

/// Connections that have sent nothing. Past this many, the oldest is closed.
const MAX_SILENT: usize = 2048;
/// Connections that have spoken but not authenticated. More wait, most of them in the kernel's queue.
const MAX_HANDSHAKES: usize = 512;
const STALL: Duration = Duration::from_millis(800);
const KEPT_FILES: usize = 1024;
/// Past this many, a new connection is closed at once.
const MAX_CONNECTIONS: usize = 16_384;

/// One of the places for a handshake in progress. Drop it once the peer has authenticated.
pub type HandshakePermit = Arc<OwnedSemaphorePermit>;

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
    /// For a connection's first byte.
    patience: Duration,
}

impl Listener {
    pub fn around(socket: TcpListener) -> io::Result<Self> {
        Ok(Self { address: socket.local_addr()?, socket, patience: HANDSHAKE_TIMEOUT })
    }

    pub async fn bind(address: &str) -> Result<Self, ListenError> {
        Self::bind_one_of(&Self::resolve(address).await?).await
    }

    pub async fn resolve(address: &str) -> Result<Vec<SocketAddr>, ListenError> {
        let found = lookup_host(address).await;
        found.map(Iterator::collect).map_err(|source| ListenError { address: address.to_owned(), source })
    }

    pub async fn bind_one_of(addresses: &[SocketAddr]) -> Result<Self, ListenError> {
        raise_open_file_limit();
        TcpListener::bind(addresses).await.and_then(Self::around).map_err(|source| ListenError {
            address: addresses.last().map(ToString::to_string).unwrap_or_default(),
            source,
        })
    }

    /// For a protocol whose clients may say nothing for longer than a handshake takes.
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Serves each connection in a task of its own, from its first byte. Dropping this future ends them all.
    pub async fn run<F>(self, serve: impl Fn(TcpStream, HandshakePermit) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (mut lobby, mut handshakes, mut connections) = (Lobby::default(), Handshakes::new(), JoinSet::new());
        loop {
            tokio::select! {
                biased;
                Some(ended) = connections.join_next() => drop(ended),
                Some(spoken) = lobby.waits.join_next() => {
                    let Ok(Ok(stream)) = spoken else { continue };
                    let permit = handshakes.take_place().await;
                    let place = Arc::downgrade(&permit);
                    handshakes.begun.push((place, connections.spawn(serve(stream, permit))));
                }
                accepted = self.socket.accept() => match (accepted, most_connections().checked_sub(connections.len() + 1)) {
                    (Ok((stream, _)), Some(room)) => lobby.admit(stream, room.min(MAX_SILENT - 1), self.patience).await,
                    (Ok((_, peer)), None) => tracing::debug!("turned {peer} away: too many connections are open"),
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

/// The connections that have sent nothing yet.
#[derive(Default)]
struct Lobby {
    waits: JoinSet<io::Result<TcpStream>>,
    oldest_first: VecDeque<AbortHandle>,
}

impl Lobby {
    /// Keeps only so many `others`.
    async fn admit(&mut self, stream: TcpStream, others: usize, patience: Duration) {
        // So that those who have spoken are known, and are served before more are let in.
        tokio::task::yield_now().await;
        self.oldest_first.retain(|wait| !wait.is_finished());
        self.oldest_first.drain(..self.oldest_first.len().saturating_sub(others)).for_each(|wait| wait.abort());
        self.oldest_first.push_back(self.waits.spawn(async move {
            socket::within(patience, stream.peek(&mut [0])).await?;
            socket::tune(stream)
        }));
    }
}

struct Handshakes {
    places: Arc<Semaphore>,
    begun: Vec<(Weak<OwnedSemaphorePermit>, AbortHandle)>,
}

impl Handshakes {
    fn new() -> Self {
        Self { places: Arc::new(Semaphore::new(MAX_HANDSHAKES)), begun: Vec::new() }
    }

    /// In a mass reconnection places keep coming free, and none is cut short. If none does, their holders are stalling.
    async fn take_place(&mut self) -> HandshakePermit {
        loop {
            if let Ok(Ok(permit)) = tokio::time::timeout(STALL, self.places.clone().acquire_owned()).await {
                self.begun.retain(|(place, _)| place.strong_count() > 0);
                return permit.into();
            }
            let stalled = self.begun.drain(..).filter(|(place, _)| place.strong_count() > 0);
            tracing::debug!("closed {} stalled handshakes", stalled.map(|(_, task)| task.abort()).count());
        }
    }
}

/// Connections must not take the descriptors that logs and the node's own links need.
fn most_connections() -> usize {
    let files = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
    MAX_CONNECTIONS.min(files - KEPT_FILES.min(files / 4))
}

/// The usual soft limit of 1,024 is there for programs that use `select`, and would cap a server at as many nodes.
pub fn raise_open_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::debug!("cannot raise the limit on open files: {error}");
    }
}
