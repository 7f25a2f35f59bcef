//! The messages that wait to be sent on one management link.
//!
//! A channel would do, but an empty one takes a kilobyte, and most links are idle.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use sealbus_authority::codec;
use sealbus_proto::wire::management::{FromAuthority, MAX_MESSAGE_BYTES};
use tokio::sync::Notify;
use zeroize::Zeroizing;

/// A node that falls this far behind is disconnected, and starts afresh.
const MAX_WAITING: usize = 64;
const MAX_WAITING_BYTES: usize = 2 * MAX_MESSAGE_BYTES;

/// One link's queue. Messages wait encoded, which takes a fraction of the memory.
#[derive(Default)]
pub(super) struct LinkQueue {
    state: Mutex<QueueState>,
    changed: Notify,
}

#[derive(Default)]
struct QueueState {
    waiting: VecDeque<Zeroizing<Vec<u8>>>,
    is_closed: bool,
}

/// The event loop's hold on a queue. Dropping it closes the link, once what is queued has gone out.
pub(super) struct LinkSender(pub(super) Arc<LinkQueue>);

impl LinkQueue {
    /// Adds a message, unless the queue is closed. One that does not fit closes it. The largest does not count, since a
    /// snapshot may be larger than the limit.
    pub(super) fn push(&self, message: &FromAuthority) {
        let (encoded, mut state) = (codec::encode_message(message), self.state.lock());
        let sizes = || state.waiting.iter().chain([&encoded]).map(|one| one.len());
        let bytes = sizes().sum::<usize>() - sizes().max().unwrap_or(0);
        state.is_closed |= state.waiting.len() >= MAX_WAITING || bytes > MAX_WAITING_BYTES;
        if !state.is_closed {
            state.waiting.push_back(encoded);
        }
        self.changed.notify_one();
    }

    /// Waits for the next message. `None` once the queue is closed and empty.
    pub(super) async fn pop(&self) -> Option<Zeroizing<Vec<u8>>> {
        loop {
            {
                let mut state = self.state.lock();
                if state.is_closed || !state.waiting.is_empty() {
                    return state.waiting.pop_front();
                }
            }
            self.changed.notified().await;
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.state.lock().is_closed
    }
}

impl Drop for LinkSender {
    fn drop(&mut self) {
        self.0.state.lock().is_closed = true;
        self.0.changed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn count(queue: &LinkQueue) -> usize {
        futures_util::StreamExt::count(futures_util::stream::unfold((), |()| async { Some((queue.pop().await?, ())) }))
            .await
    }

    #[tokio::test]
    async fn a_queue_ends_after_what_it_took_once_it_is_dropped_or_overflows() {
        let queue = Arc::new(LinkQueue::default());
        let sender = LinkSender(queue.clone());
        let send = async move {
            tokio::task::yield_now().await;
            sender.0.push(&FromAuthority::Switch);
        };
        assert_eq!(tokio::join!(count(&queue), send).0, 1);

        let queue = LinkQueue::default();
        (0..MAX_WAITING + 2).for_each(|_| queue.push(&FromAuthority::Switch));
        assert_eq!(count(&queue).await, MAX_WAITING);
    }
}
