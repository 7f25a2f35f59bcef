//! A gateway's own errors, and how it treats those of the client library.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use sealbus::Error;
use sealbus_node::HomeError;

/// The reason why a gateway could not start, or stopped.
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
    #[error("cannot receive datagrams at {address}: {cause}")]
    DataPort { address: SocketAddr, cause: io::Error },
    #[error("stopped before all that it had taken was acknowledged")]
    NotDrained,
}

/// Repeats `attempt` once a second for as long as it fails only for an outage, which a gateway must outlast.
pub(crate) async fn retry_while_unreachable<T, F: Future<Output = Result<T, Error>>>(
    attempt: impl Fn() -> F,
) -> Result<T, Error> {
    loop {
        match attempt().await {
            Err(Error::Unreachable(cause)) => tracing::warn!("{cause}; still trying"),
            outcome => return outcome,
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// Whether the error refuses only one event, so that the publisher can go on with others.
pub(crate) fn concerns_one_event(error: &Error) -> bool {
    matches!(error, Error::OutsideGrant { .. } | Error::Invalid(_) | Error::SpoolFull(_))
}
