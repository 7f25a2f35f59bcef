//! The one loop that makes a connection again after it has failed, and the record of its outages.

use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use sealbus_net::Backoff;
use tokio::time::Instant;

use super::warnings::Warnings;
use crate::Error;
use crate::handle::StreamHandle;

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
            if health.warnings.clear() {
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
