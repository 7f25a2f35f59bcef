//! Using the home's ledger of runs.

use std::time::Duration;

use sealbus_model::StreamId;
use sealbus_net::blocking;
use sealbus_net::files::Lock;
use sealbus_node::{Home, HomeError};
use sealbus_proto::publish::RunLedger;
use tokio::time::Instant;

use crate::Error;
use crate::handle::StreamHandle;

/// The pause between two attempts to take the ledger's lock.
const LOCK_PAUSE: Duration = Duration::from_millis(3);

/// The ledger of one stream, locked against the home's other runs.
///
/// A home that cannot be written still publishes. Its runs are then numbered by what relays and the authority know.
pub(super) struct LockedLedger {
    pub(super) runs: RunLedger,
    home: Home,
    stream: StreamId,
    /// `None` if the home cannot be written.
    lock: Option<Lock>,
}

impl LockedLedger {
    /// Waits for the lock, which another run holds only until its first batch is acknowledged.
    pub(super) async fn take(handle: &StreamHandle) -> Result<Self, Error> {
        let (home, stream) = (handle.agent.home().clone(), handle.stream);
        let deadline = Instant::now() + handle.options.outage_timeout + handle.options.connect_timeout;
        let lock = loop {
            match home.try_lock_ledger(stream) {
                Ok(None) if Instant::now() < deadline => tokio::time::sleep(LOCK_PAUSE).await,
                Ok(None) => {
                    let cause = "another process in this home is stuck in beginning a run; resume it or end it";
                    return Err(Error::InUse(handle.usage.detail(cause)));
                }
                locked => break locked.inspect_err(warn).ok().flatten(),
            }
        };
        Ok(Self { runs: home.ledger(stream).map_err(Error::from_home)?, home, stream, lock })
    }

    pub(super) async fn save(&self) {
        let (home, stream, runs) = (self.home.clone(), self.stream, self.runs.clone());
        if self.lock.is_some() {
            let _ = blocking(move || home.save_ledger(stream, &runs)).await.inspect_err(warn);
        }
    }
}

fn warn(error: &HomeError) {
    tracing::warn!("{error}; so subscribers may be told of a gap between this home's runs where there is none");
}
