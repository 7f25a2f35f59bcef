//! The connections that have sent nothing yet. Each costs a descriptor and a small task.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::task::{AbortHandle, JoinSet};

use crate::socket;

pub(super) struct PendingConnections {
    patience: Option<Duration>,
    waits: JoinSet<Option<TcpStream>>,
    oldest_first: VecDeque<AbortHandle>,
}

impl PendingConnections {
    pub(super) fn new(patience: Option<Duration>) -> Self {
        Self { patience, waits: JoinSet::new(), oldest_first: VecDeque::new() }
    }

    /// Closes the oldest, if it would hold more than `most`.
    pub(super) async fn admit(&mut self, stream: TcpStream, most: usize) {
        // So that those who have spoken are known, and are served before more are let in.
        tokio::task::yield_now().await;
        self.oldest_first.retain(|wait| !wait.is_finished());
        let patience = self.patience;
        self.oldest_first.push_back(self.waits.spawn(async move {
            if let Some(patience) = patience {
                socket::within(patience, stream.peek(&mut [0])).await.ok()?;
            }
            Some(stream)
        }));
        self.oldest_first.drain(..self.oldest_first.len().saturating_sub(most)).for_each(|wait| wait.abort());
    }

    /// `None` if it is empty. Safe to cancel.
    pub(super) async fn next_to_speak(&mut self) -> Option<TcpStream> {
        loop {
            if let Ok(Some(stream)) = self.waits.join_next().await? {
                return Some(stream);
            }
        }
    }
}
