//! The socket on which a server takes requests.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use sealbus_net::OwnedTask;
use sealbus_net::sys::LocalListener;
use tokio::sync::{Notify, Semaphore};

use super::limits::SOCKET;
use super::requester::{self, RequestHandler};
use crate::authority::handle::Authority;
use crate::store::{STORE_KEY, StoreLocation};

/// How many requests run at once. A further client is turned away before it has sent its own.
pub(super) const MAX_RUNNING: u32 = 64;
/// How long a server that is stopping waits for running requests. A command waits for up to two seconds for nodes.
const FINISH_LIMIT: Duration = Duration::from_secs(3);
/// The pause after a failure to accept, such as a lack of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The socket in a server's home, and the requests that it has taken. Dropping it stops them.
pub(in crate::authority) struct RequestListener {
    shared: Arc<Shared>,
    _task: OwnedTask,
}

struct Shared {
    authority: Arc<Authority>,
    socket: LocalListener,
    /// `None` while no request is taken, as when the server is starting or stopping.
    handler: Mutex<Option<RequestHandler>>,
    room: Semaphore,
    /// Notified at each connection.
    connected: Notify,
}

impl RequestListener {
    /// Listens in the authority's home, whose server's lock the caller holds. It takes no request until [`Self::open`].
    pub(in crate::authority) fn bind(authority: Arc<Authority>) -> io::Result<Self> {
        let socket = LocalListener::bind(authority.home.path(), SOCKET)?;
        let (handler, room) = (Mutex::new(None), Semaphore::new(MAX_RUNNING as usize));
        let shared = Arc::new(Shared { authority, socket, handler, room, connected: Notify::new() });
        let own = shared.clone();
        let task = OwnedTask::spawn(async move { _ = tokio::join!(own.accept_all(), own.follow_store()) });
        Ok(Self { shared, _task: task })
    }

    /// Begins to take requests.
    pub(in crate::authority) fn open(&self, handler: RequestHandler) {
        *self.shared.handler.lock() = Some(handler);
    }

    /// Takes no more requests, and waits a short time for those that are running.
    pub(in crate::authority) async fn close(&self) {
        *self.shared.handler.lock() = None;
        let _ = tokio::time::timeout(FINISH_LIMIT, self.shared.room.acquire_many(MAX_RUNNING)).await;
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
            let (Some(handler), Ok(room)) = (*self.handler.lock(), self.room.try_acquire()) else { continue };
            if self.has_store_moved() {
                continue;
            }
            running.push(async move {
                // An error is the client's to report. One that only nudges ends this way too.
                let _ = requester::serve(stream, self.authority.clone(), handler).await;
                drop(room);
            });
        }
    }

    /// Whether `store move` has given the home another URL or password since this server started. Commands use that.
    fn has_store_moved(&self) -> bool {
        let named = || self.authority.home.read::<StoreLocation>(STORE_KEY).ok().flatten();
        self.authority.store_url().is_some_and(|used| named().is_some_and(|named| named.url != *used))
    }

    /// Catches up with the store after each connection. Those that come meanwhile share the next look.
    async fn follow_store(&self) -> Infallible {
        loop {
            self.connected.notified().await;
            // The event loop meets the same error, and logs it.
            let _ = self.authority.state().await;
        }
    }
}
