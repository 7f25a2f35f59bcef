//! The one loop that makes a connection again after it has failed, and the record of its outages.

use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use sealbus_net::Backoff;
use tokio::time::Instant;

use crate::Error;
use crate::handle::StreamHandle;

/// How many of an outage's reasons are logged at once. Each later one waits for [`WARNING_INTERVAL`], so that a server
/// cannot flood the log and the reason that lasts is still told.
const WARNING_BURST: usize = 3;
const WARNING_INTERVAL: Duration = Duration::from_secs(5);

/// Work that needs a connection, and that can be taken up again on a new one.
#[async_trait]
pub(crate) trait Session: Send {
    /// Connects, and works until no more is needed or the connection fails.
    async fn attempt(&mut self) -> Result<(), Error>;

    /// Is told of each failure, once it is on record. Returns whether to try again.
    async fn handle_failure(&mut self, reason: &Error) -> bool;
}

/// The keeper of one connection.
pub(crate) struct Supervisor {
    handle: StreamHandle,
    /// Whether its failures are worth a warning.
    warns: bool,
    health: Mutex<Health>,
}

/// The record of a connection's successes and failures.
#[derive(Default)]
struct Health {
    /// The start of the present outage, and its latest reason. `None` if the path works, or has not been tried.
    outage: Option<(Instant, Error)>,
    backoff: Backoff,
    has_connected: bool,
    /// Whether it replaces a connection that had worked, so that its first failure is an outage like any other.
    is_replacement: bool,
    warnings: Warnings,
}

/// The last few reasons that were logged in the present outage, each with its time.
#[derive(Default)]
struct Warnings(Vec<(Instant, Error)>);

impl Warnings {
    /// Whether to log this reason now. If so, it is recorded.
    fn admit(&mut self, reason: &Error, now: Instant) -> bool {
        let is_full = self.0.len() == WARNING_BURST;
        let is_too_soon = is_full && self.0.last().is_some_and(|(at, _)| now < *at + WARNING_INTERVAL);
        if is_too_soon || self.0.iter().any(|(_, told)| told == reason) {
            return false;
        }
        self.0.drain(..usize::from(is_full));
        self.0.push((now, reason.clone()));
        true
    }
}

impl Supervisor {
    pub(crate) fn new(handle: &StreamHandle, warns: bool) -> Self {
        Self { handle: handle.clone(), warns, health: Mutex::default() }
    }

    /// Makes attempts, with growing pauses, until one succeeds or the session gives up.
    pub(crate) async fn run(&self, session: &mut dyn Session) -> Result<(), Error> {
        while let Err(reason) = session.attempt().await {
            let pause = self.record_failure(reason.clone());
            if !session.handle_failure(&reason).await {
                return Err(reason);
            }
            tokio::time::sleep(pause).await;
        }
        Ok(())
    }

    /// Says that this connection replaces one to the same place.
    pub(crate) fn take_over_from(&self, earlier: &Self) {
        let earlier = earlier.health.lock();
        self.health.lock().is_replacement = earlier.has_connected || earlier.is_replacement;
    }

    pub(crate) fn is_up(&self) -> bool {
        let health = self.health.lock();
        health.has_connected && health.outage.is_none()
    }

    pub(crate) fn is_down(&self) -> bool {
        self.health.lock().outage.is_some()
    }

    pub(crate) fn has_connected(&self) -> bool {
        self.health.lock().has_connected
    }

    /// The start and the latest reason of the present outage, if there is one.
    pub(crate) fn outage(&self) -> Option<(Instant, Error)> {
        self.health.lock().outage.clone()
    }

    /// Records that a channel was opened. Only the first counts as progress: after an outage, being accepted proves
    /// nothing, and a relay with a full disk would be retried for ever and never reported.
    pub(crate) fn record_connection(&self, describe: impl FnOnce() -> String) {
        if !std::mem::replace(&mut self.health.lock().has_connected, true) {
            self.record_progress(describe);
            self.handle.connections_changed.notify_waiters();
        }
    }

    /// Records that the channel has done something useful, which ends any outage. `describe` names its far end.
    pub(crate) fn record_progress(&self, describe: impl FnOnce() -> String) {
        let mut health = self.health.lock();
        if health.outage.take().is_some() {
            health.backoff.reset();
            if !std::mem::take(&mut health.warnings).0.is_empty() {
                tracing::info!("reconnected to {}", describe());
            }
        }
    }

    /// Records a failure, and returns how long to pause before the next attempt.
    fn record_failure(&self, reason: Error) -> Duration {
        let mut health = self.health.lock();
        let since = health.outage.take().map_or_else(Instant::now, |(since, _)| since);
        // A first connection that fails, and a revocation, are about to reach the caller as errors.
        let is_unreported =
            health.has_connected || health.is_replacement || since.elapsed() > 2 * self.handle.options.connect_timeout;
        let is_worth_telling = self.warns && is_unreported && matches!(reason, Error::Unreachable(_));
        if is_worth_telling && health.warnings.admit(&reason, Instant::now()) {
            tracing::warn!("{reason}; reconnecting");
        }
        health.outage = Some((since, reason));
        self.handle.connections_changed.notify_waiters();
        health.backoff.next_pause()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reason_that_lasts_is_told_once_however_many_came_before() {
        let (mut warnings, began_at) = (Warnings::default(), Instant::now());
        let mut is_told = |reason: &str, second| {
            warnings.admit(&Error::Unreachable(reason.to_owned().into()), began_at + Duration::from_secs(second))
        };
        let passing = ["closed", "refused", "closed", "reset", "timed out"];
        assert_eq!(passing.map(|reason| is_told(reason, 0)), [true, true, false, true, false]);
        assert_eq!([1, 4, 5, 6, 60].map(|second| is_told("lasting", second)), [false, false, true, false, false]);
    }
}
