//! The connections that have sent nothing yet. Each costs a descriptor and a small task.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::task::{AbortHandle, JoinSet};

use crate::socket;

/// The accepted connections whose first byte has not arrived.
pub(super) struct PendingConnections {
    first_byte_timeout: Option<Duration>,
    waits: JoinSet<Option<TcpStream>>,
    oldest_first: VecDeque<AbortHandle>,
}

impl PendingConnections {
    pub(super) fn new(first_byte_timeout: Option<Duration>) -> Self {
        Self { first_byte_timeout, waits: JoinSet::new(), oldest_first: VecDeque::new() }
    }

    /// Adds a connection, and closes the oldest ones beyond `limit`.
    pub(super) async fn push(&mut self, stream: TcpStream, limit: usize) {
        // Yielding lets connections that have become readable be served before more are let in.
        tokio::task::yield_now().await;
        self.oldest_first.retain(|wait| !wait.is_finished());
        let first_byte_timeout = self.first_byte_timeout;
        self.oldest_first.push_back(self.waits.spawn(async move {
            if let Some(first_byte_timeout) = first_byte_timeout {
                socket::within(first_byte_timeout, stream.peek(&mut [0])).await.ok()?;
            }
            Some(stream)
        }));
        self.oldest_first.drain(..self.oldest_first.len().saturating_sub(limit)).for_each(|wait| wait.abort());
    }

    /// Waits for a connection that has sent something, or returns `None` if none is pending. Safe to cancel.
    pub(super) async fn next_readable(&mut self) -> Option<TcpStream> {
        loop {
            if let Ok(Some(stream)) = self.waits.join_next().await? {
                return Some(stream);
            }
        }
    }
}
