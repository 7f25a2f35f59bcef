//! Dialling a relay as a node.

use std::io;

use futures_core::future::BoxFuture;
use sealbus_net::Backoff;
use sealbus_net::data::{Reader, Writer, request, split};
use sealbus_net::socket::{self, HANDSHAKE_TIMEOUT};
use sealbus_net::tls::Credentials;
use sealbus_proto::wire::data::{Request, Signal};
use sealbus_proto::wire::snapshot::Path;

use crate::Agent;

impl Agent {
    /// The addresses at which a relay may be found.
    pub fn relay_addresses(&self, path: &Path) -> Vec<String> {
        match path {
            Path::Relay { address: Some(address), .. } => address.split(',').map(String::from).collect(),
            Path::Relay { address: None, .. } => self.authority_addresses(),
            Path::Carrier { .. } => Vec::new(),
        }
    }

    /// Connects to a relay and makes one request. The signal is the relay's answer, which may be a refusal. A
    /// handshake that is pushed out is tried again.
    pub async fn dial(&self, path: &Path, opening: &Request) -> io::Result<(Signal, Reader, Writer)> {
        let attempt = || async {
            let (reader, writer) = self.connect(path).await?;
            request(reader, writer, opening).await
        };
        let mut backoff = Backoff::default();
        loop {
            match attempt().await {
                Err(error) if backoff.retries_handshake(&error).await => {}
                outcome => return outcome,
            }
        }
    }

    /// Opens a data link along `path`, with this node's certificate.
    pub fn connect<'a>(&'a self, path: &'a Path) -> BoxFuture<'a, io::Result<(Reader, Writer)>> {
        Box::pin(async move {
            let (addresses, snapshot) = (self.relay_addresses(path), self.snapshot());
            let keys = self.keys();
            let credentials = Credentials::of_node(&keys, &snapshot.config, self.clock());
            let greet = |stream| socket::within(HANDSHAKE_TIMEOUT, credentials.connect(stream, path.certified()));
            let mut greeted = greet(socket::connect(&addresses).await?).await;
            // Something else may listen where the authority once was.
            for first in 1..addresses.len() {
                if greeted.is_err()
                    && let Ok(stream) = socket::connect(&addresses[first..]).await
                {
                    greeted = greet(stream).await.or(greeted);
                }
            }
            greeted.map(split)
        })
    }
}
