//! Stopping cleanly on SIGINT or SIGTERM.

use std::io;
use std::time::Duration;

use sealbus_net::sys::StopSignals;
use tokio::sync::watch;

use crate::say;

/// A command that has not stopped this long after a signal is stuck, most likely on a full pipe or a dead relay.
const GRACE: Duration = Duration::from_secs(5);

/// A listener for the signal to stop. After a second signal, or `GRACE` after the first, it ends the process.
#[derive(Clone)]
pub struct StopSignal(watch::Receiver<bool>);

impl StopSignal {
    pub fn listen() -> io::Result<Self> {
        let mut signals = StopSignals::listen()?;
        let (sender, receiver) = watch::channel(false);
        tokio::spawn(async move {
            signals.next().await;
            sender.send_replace(true);
            let _ = tokio::time::timeout(GRACE, signals.next()).await;
            say!("error: stopped before it could finish cleanly");
            std::process::exit(1);
        });
        Ok(Self(receiver))
    }

    /// Waits for the first signal. After that it returns at once.
    pub async fn requested(&mut self) {
        let _ = self.0.wait_for(|requested| *requested).await;
    }
}
