//! Gateways, through which devices and programs use Sealbus as they are. This crate is internal.
//!
//! A gateway is an ordinary member. It publishes and subscribes through the public client API, so it can do nothing
//! that its grants do not allow.

pub mod c37118;
pub mod mqtt;
mod throttle;

use std::path::PathBuf;
use std::time::Duration;

use sealbus::Error;
use sealbus_node::HomeError;

/// How long a gateway that is stopping waits for what it took to be acknowledged.
const DRAIN_LIMIT: Duration = Duration::from_secs(3);
/// A client that takes no bytes for this long is closed.
const WRITE_LIMIT: Duration = Duration::from_secs(60);
/// A gateway waits for its clients only while all of them are behind, and for one that has stopped only this long.
const STALL_LIMIT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum GatewayError {
    #[error(transparent)]
    Client(#[from] Error),
    #[error(transparent)]
    Home(#[from] HomeError),
    #[error("cannot use {}: {cause}", path.display())]
    BadFile { path: PathBuf, cause: String },
    #[error("an MQTT gateway named {0} is already running for this stream in this home")]
    NameInUse(String),
    #[error("stopped before all that it had taken was acknowledged")]
    NotDrained,
}

/// Tries again for as long as the only trouble is an outage, which a gateway must outlast.
async fn patiently<T, F: Future<Output = Result<T, Error>>>(attempt: impl Fn() -> F) -> Result<T, Error> {
    loop {
        match attempt().await {
            Err(Error::Unreachable(cause)) => tracing::warn!("{cause}; still trying"),
            outcome => return outcome,
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// Whether a publisher can go on with other events.
fn concerns_one_event(error: &Error) -> bool {
    matches!(error, Error::OutsideGrant { .. } | Error::Invalid(_))
}
