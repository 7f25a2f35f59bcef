//! The socket on which a server takes requests.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use sealbus_net::OwnedTask;
use sealbus_net::sys::LocalListener;
use tokio::sync::Notify;

use super::limits::SOCKET;
use super::turns::Requests;
use crate::store::{STORE_KEY, StoreLocation};

/// The pause after a failure to accept, such as a lack of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The socket in a server's home, and the requests that it has taken. Dropping it stops them.
pub(in crate::authority) struct RequestListener {
    shared: Arc<Shared>,
    _task: OwnedTask,
}

struct Shared {
    requests: Arc<Requests>,
    socket: LocalListener,
    /// Notified at each connection.
    connected: Notify,
}

impl RequestListener {
    /// Listens in the authority's home, whose server's lock the caller holds.
    pub(in crate::authority) fn bind(requests: Arc<Requests>) -> io::Result<Self> {
        let socket = LocalListener::bind(requests.authority.home.path(), SOCKET)?;
        let shared = Arc::new(Shared { requests, socket, connected: Notify::new() });
        let own = shared.clone();
        let task = OwnedTask::spawn(async move { _ = tokio::join!(own.accept_all(), own.follow_store()) });
        Ok(Self { shared, _task: task })
    }
}

impl Drop for RequestListener {
    fn drop(&mut self) {
        self.shared.socket.unlink();
    }
}

impl Shared {
    async fn accept_all(&self) -> Infallible {
        let mut running = FuturesUnordered::new();
        loop {
            let accepted = tokio::select! {
                accepted = self.socket.accept() => accepted,
                Some(()) = running.next() => continue,
            };
            let Ok(stream) = accepted else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            self.connected.notify_one();
            let Some(turn) = self.requests.take_own_turn().filter(|_| !self.has_store_moved()) else { continue };
            running.push(async move {
                // An error is the client's to report. One that only nudges ends this way too.
                let _ = turn.serve(stream, None).await;
            });
        }
    }

    /// Whether `store move` has given the home another URL or password since this server started. Commands use that.
    fn has_store_moved(&self) -> bool {
        let named = || self.requests.authority.home.read::<StoreLocation>(STORE_KEY).ok().flatten();
        self.requests.authority.store_url().is_some_and(|used| named().is_some_and(|named| named.url != *used))
    }

    /// Catches up with the store after each connection. Those that come meanwhile share the next look.
    async fn follow_store(&self) -> Infallible {
        loop {
            self.connected.notified().await;
            // The event loop meets the same error, and logs it.
            let _ = self.requests.authority.state().await;
        }
    }
}
