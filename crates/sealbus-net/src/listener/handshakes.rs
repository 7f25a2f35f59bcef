//! The limit on handshakes in progress. At the limit the oldest is aborted, unless the server is only busy.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout_at};

/// The number of successes within the grace period that shows a mass reconnection. Aborting handshakes then would only
/// waste them.
const BUSY_SUCCESSES: usize = 32;

/// A slot for one handshake. Drop it once the peer has authenticated.
pub type HandshakePermit = Arc<OwnedSemaphorePermit>;

/// A listener's handshakes in progress.
pub(super) struct Handshakes {
    slots: Arc<Semaphore>,
    /// How long a handshake may run before it can be aborted for a newer one.
    grace: Duration,
    oldest_first: VecDeque<Handshake>,
    /// When the latest successful handshakes were noticed.
    successes: VecDeque<Instant>,
}

/// One connection that holds a slot.
struct Handshake {
    began: Instant,
    slot: Weak<OwnedSemaphorePermit>,
    task: AbortHandle,
}

impl Handshakes {
    pub(super) fn new(slots: usize, grace: Duration) -> Self {
        let (oldest_first, successes) = Default::default();
        Self { slots: Arc::new(Semaphore::new(slots)), grace, oldest_first, successes }
    }

    /// Waits for a slot, and gives it to the task that `spawn` makes.
    pub(super) async fn begin(&mut self, spawn: impl FnOnce(HandshakePermit) -> AbortHandle) {
        let permit = loop {
            self.forget_ended();
            let busy_at = self.successes.front().copied().filter(|_| self.successes.len() == BUSY_SUCCESSES);
            let since = self.oldest_first.front().map_or_else(Instant::now, |oldest| oldest.began);
            let due = since.max(busy_at.unwrap_or(since)) + self.grace;
            if let Ok(Ok(permit)) = timeout_at(due, self.slots.clone().acquire_owned()).await {
                break Arc::new(permit);
            }
            if let Some(oldest) = self.oldest_first.pop_front().filter(|oldest| oldest.slot.strong_count() > 0) {
                oldest.task.abort();
                let Ok(permit) = self.slots.clone().acquire_owned().await else { continue };
                break Arc::new(permit);
            }
        };
        self.oldest_first.push_back(Handshake {
            began: Instant::now(),
            slot: Arc::downgrade(&permit),
            task: spawn(permit),
        });
    }

    /// Drops the handshakes that have released their slots. One whose task still runs counts as a success.
    fn forget_ended(&mut self) {
        self.oldest_first.retain(|handshake| {
            let has_left = handshake.slot.strong_count() == 0;
            self.successes.extend((has_left && !handshake.task.is_finished()).then(Instant::now));
            !has_left
        });
        self.successes.drain(..self.successes.len().saturating_sub(BUSY_SUCCESSES));
    }
}
