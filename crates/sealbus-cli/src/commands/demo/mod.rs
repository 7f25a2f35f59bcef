//! `demo`: runs two domains in a temporary folder. Every cell that it prints is what a subscriber really received, or
//! what is really on the relay's disk.

mod console;
mod system;
mod tour;

use std::time::Duration;

use sealbus_program::StopSignal;

use super::shared::monitoring::ConsolePort;
use crate::failure::{Exit, Failure};

const TIME_LIMIT: Duration = Duration::from_secs(28);

pub(super) async fn run(address: Option<String>) -> Result<(), Failure> {
    let (mut stop, folder) = (StopSignal::listen()?, tempfile::Builder::new().prefix("sealbus-demo-").tempdir()?);
    let port = ConsolePort::bind(address).await?;
    let whole = async {
        let played = tokio::time::timeout(TIME_LIMIT, tour::play(folder.path())).await;
        let system = played
            .map_err(|_| Failure::new(Exit::Other, "the demo took too long; this machine may be overloaded"))??;
        match port {
            Some(port) => console::run(system, port).await,
            None => Ok(()),
        }
    };
    tokio::select! {
        () = stop.requested() => Ok(()),
        outcome = whole => outcome,
    }
}
