//! The `--metrics` and `--console` ports of the commands that serve.

use std::sync::Arc;

use sealbus_net::{Listener, OwnedTask};
use sealbus_server::authority::{Authority, TrafficLog};
use sealbus_server::console::{self, ConsoleOptions};
use sealbus_server::metrics::{self, MetricsSource};

use crate::args::Monitoring;
use crate::failure::Failure;
use crate::remedies::unable_to_listen;

/// The port that `--metrics` asks for, if any.
///
/// Both kinds of port are bound before their server starts, so that one which is taken changes nothing.
pub(crate) struct MetricsPort(Option<Listener>);

/// The port that `--console` asks for.
pub(crate) struct ConsolePort {
    listener: Listener,
    /// As the user wrote it.
    address: String,
}

impl MetricsPort {
    pub(crate) async fn bind(flags: &Monitoring) -> Result<Self, Failure> {
        let Some(address) = &flags.metrics else { return Ok(Self(None)) };
        Ok(Self(Some(bind("--metrics", address).await?)))
    }

    /// Serves until the task is dropped. Returns `None` if no port was asked for.
    pub(crate) fn serve(self, sources: Vec<MetricsSource>) -> Option<OwnedTask> {
        let listener = self.0?;
        say!("metrics: http://{}/metrics", listener.address);
        Some(metrics::serve(listener, sources))
    }
}

impl ConsolePort {
    /// Returns `None` if there is no address.
    pub(crate) async fn bind(address: Option<String>) -> Result<Option<Self>, Failure> {
        let Some(address) = address else { return Ok(None) };
        Ok(Some(Self { listener: bind("--console", &address).await?, address }))
    }

    /// Serves until the task is dropped. Returns the console's link, which holds its token.
    pub(crate) fn serve(self, authority: Arc<Authority>, traffic: Arc<TrafficLog>) -> (String, OwnedTask) {
        let Self { listener, address } = self;
        if !listener.address.ip().to_canonical().is_loopback() {
            let port = listener.address.port();
            say!(
                "warning: the console has no TLS, so its token and the domain's policy cross the network in the clear"
            );
            say!("help: keep it on 127.0.0.1, and reach it with: ssh -L {port}:127.0.0.1:{port} HOST");
        }
        let token_help = "open the link, with its token, that `sealbus serve` printed";
        console::serve(listener, ConsoleOptions { authority, traffic, address, token_help })
    }
}

async fn bind(flag: &str, address: &str) -> Result<Listener, Failure> {
    Listener::bind(address).await.map_err(|error| unable_to_listen(error, flag))
}
