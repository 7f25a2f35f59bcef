//! The places for handshakes in progress. When they are short, the oldest holder makes way, unless the server is only busy.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout_at};

/// So many successes within `least_time` mean a mass reconnection. Cutting handshakes short then would only waste them.
const BUSY_SUCCESSES: usize = 32;

/// One of the places. Drop it once the peer has authenticated.
pub type HandshakePermit = Arc<OwnedSemaphorePermit>;

pub(super) struct Handshakes {
    places: Arc<Semaphore>,
    least_time: Duration,
    oldest_first: VecDeque<Holder>,
    /// When the latest were seen.
    successes: VecDeque<Instant>,
}

struct Holder {
    began: Instant,
    place: Weak<OwnedSemaphorePermit>,
    task: AbortHandle,
}

impl Handshakes {
    pub(super) fn new(places: usize, least_time: Duration) -> Self {
        let (oldest_first, successes) = Default::default();
        Self { places: Arc::new(Semaphore::new(places)), least_time, oldest_first, successes }
    }

    /// Waits for a place, and gives it to the task that `spawn` makes.
    pub(super) async fn begin(&mut self, spawn: impl FnOnce(HandshakePermit) -> AbortHandle) {
        let permit = loop {
            self.forget_ended();
            let busy_at = self.successes.front().copied().filter(|_| self.successes.len() == BUSY_SUCCESSES);
            let since = self.oldest_first.front().map_or_else(Instant::now, |oldest| oldest.began);
            let due = since.max(busy_at.unwrap_or(since)) + self.least_time;
            if let Ok(Ok(permit)) = timeout_at(due, self.places.clone().acquire_owned()).await {
                break Arc::new(permit);
            }
            if let Some(oldest) = self.oldest_first.pop_front().filter(|oldest| oldest.place.strong_count() > 0) {
                oldest.task.abort();
                let Ok(permit) = self.places.clone().acquire_owned().await else { continue };
                break Arc::new(permit);
            }
        };
        self.oldest_first.push_back(Holder {
            began: Instant::now(),
            place: Arc::downgrade(&permit),
            task: spawn(permit),
        });
    }

    /// A task that has given up its place and goes on has succeeded.
    fn forget_ended(&mut self) {
        self.oldest_first.retain(|holder| {
            let has_left = holder.place.strong_count() == 0;
            self.successes.extend((has_left && !holder.task.is_finished()).then(Instant::now));
            !has_left
        });
        self.successes.drain(..self.successes.len().saturating_sub(BUSY_SUCCESSES));
    }
}
