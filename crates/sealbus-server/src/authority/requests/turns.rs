//! How many requests a server runs at once, wherever they come from.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sealbus_model::SignerId;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::requester::{self, RequestHandler};
use crate::authority::handle::Authority;

/// How many requests run at once. A further client is turned away before it has sent its own.
pub(super) const MAX_RUNNING: u32 = 64;
/// How many of those may be operators', so that they cannot shut out the authority's own home.
const MAX_FROM_OPERATORS: usize = 48;
/// How long a server that is stopping waits for running requests. A command waits for up to two seconds for nodes.
const FINISH_LIMIT: Duration = Duration::from_secs(3);

/// A server's handler of requests, and its room for them.
pub(in crate::authority) struct Requests {
    pub(super) authority: Arc<Authority>,
    /// `None` while no request is taken, as when the server is starting or stopping.
    handler: Mutex<Option<RequestHandler>>,
    room: Semaphore,
}

/// The right to run one request.
pub(in crate::authority) struct Turn<'a> {
    authority: Arc<Authority>,
    handler: RequestHandler,
    _room: SemaphorePermit<'a>,
}

impl Requests {
    /// It gives no turn until [`Self::open`].
    pub(in crate::authority) fn new(authority: Arc<Authority>) -> Self {
        Self { authority, handler: Mutex::new(None), room: Semaphore::new(MAX_RUNNING as usize) }
    }

    pub(in crate::authority) fn open(&self, handler: RequestHandler) {
        *self.handler.lock() = Some(handler);
    }

    /// Takes no more requests, and waits a short time for those that are running.
    pub(in crate::authority) async fn close(&self) {
        *self.handler.lock() = None;
        let _ = tokio::time::timeout(FINISH_LIMIT, self.room.acquire_many(MAX_RUNNING)).await;
    }

    /// A turn for an operator.
    pub(in crate::authority) fn take_turn(&self) -> Option<Turn<'_>> {
        self.take_own_turn().filter(|_| MAX_RUNNING as usize - self.room.available_permits() <= MAX_FROM_OPERATORS)
    }

    /// A turn for a command in the authority's home.
    pub(super) fn take_own_turn(&self) -> Option<Turn<'_>> {
        Some(Turn {
            authority: self.authority.clone(),
            handler: (*self.handler.lock())?,
            _room: self.room.try_acquire().ok()?,
        })
    }
}

impl Turn<'_> {
    /// Runs the request on `stream`. `operator` is `None` for one from the authority's own home.
    pub(in crate::authority) async fn serve(
        self,
        stream: impl AsyncRead + AsyncWrite,
        operator: Option<SignerId>,
    ) -> io::Result<()> {
        requester::serve(stream, operator, self.authority.clone(), self.handler).await
    }
}
