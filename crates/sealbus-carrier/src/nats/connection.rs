//! One connection to one NATS server.

use std::io;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use async_nats::{Client, ConnectErrorKind, ConnectOptions, Event, ServerError};
use sealbus_net::{OwnedTask, socket};
use sealbus_proto::wire::carrier::CarrierAccess;

use crate::health::{ANSWER_TIMEOUT, Health, failure};
use crate::tls;

/// The most messages that wait to be taken from one subscription. The library drops any more.
pub(super) const SUBSCRIPTION_MESSAGES: usize = 2048;
/// The time between pings. The library gives up on a server that has left three unanswered.
const PING_INTERVAL: Duration = Duration::from_secs(3);
/// The most that may arrive without a message being taken. The library buffers a message of any length that a server
/// announces, whereas a real one has at most 64 MiB.
const MAX_UNTAKEN_BYTES: u64 = 80 << 20;
const WATCH_INTERVAL: Duration = Duration::from_millis(100);

/// A NATS client, with a watchdog that bounds the memory which a server can make it use.
pub(super) struct Connection {
    client: Client,
    /// How many bytes had arrived when its user last took some, or asked for more.
    pub(super) taken: Arc<AtomicU64>,
    _watch: OwnedTask,
}

impl Connection {
    fn watched(client: Client, health: Health) -> Self {
        let (taken, watched) = (Arc::<AtomicU64>::default(), client.clone());
        let seen = taken.clone();
        let _watch = OwnedTask::spawn(async move {
            loop {
                tokio::time::sleep(WATCH_INTERVAL).await;
                let received = watched.statistics().in_bytes.load(Relaxed);
                if received.saturating_sub(seen.load(Relaxed)) > MAX_UNTAKEN_BYTES {
                    health.fail("it sent far more than any message can hold");
                    seen.store(received, Relaxed);
                    // Reconnecting drops the buffer, even while nobody is looking at the connection.
                    let _ = watched.force_reconnect().await;
                }
            }
        });
        Self { client, taken, _watch }
    }

    /// Tells the watchdog that all that has arrived so far is accounted for.
    pub(super) fn note_progress(&self) {
        self.taken.store(self.client.statistics().in_bytes.load(Relaxed), Relaxed);
    }
}

impl Deref for Connection {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

/// Connects to the first server that answers. `health` fails when the connection does, or when the server reports an
/// error on it.
pub(super) async fn connect(via: &CarrierAccess, health: &Health) -> io::Result<Connection> {
    let CarrierAccess { carrier, credentials, .. } = via;
    let tls = tls::for_carrier(via).await?;
    let attempt = |server: &str| {
        let (address, tls, health) = (format!("nats://{server}"), tls.clone(), health.clone());
        async move {
            let mut options = ConnectOptions::new()
                .require_tls(tls.is_some())
                .connection_timeout(ANSWER_TIMEOUT)
                .request_timeout(Some(ANSWER_TIMEOUT))
                .ping_interval(PING_INTERVAL)
                .subscription_capacity(SUBSCRIPTION_MESSAGES)
                .ignore_discovered_servers()
                // The library cannot be told never to reconnect, and zero would mean without end.
                .max_reconnects(1);
            if let Some(tls) = tls {
                options = options.tls_client_config(rustls::ClientConfig::clone(&tls));
            }
            if let Some(creds) = &credentials.nats_creds {
                options = options.credentials(creds).map_err(|_| failure("the .creds file is not valid"))?;
            }
            if let Some(user) = credentials.user.clone() {
                options = options.user_and_password(user, credentials.password.clone().unwrap_or_default());
            }
            let options = credentials.token.iter().cloned().fold(options, ConnectOptions::token);
            // An attempt that another overtook must not fail the one that is used.
            let is_used = Arc::new(std::sync::OnceLock::new());
            let reports = is_used.clone();
            let options = options.event_callback(move |event| {
                reports.get().and_then(|()| describe_failure(event)).into_iter().for_each(|cause| health.fail(cause));
                std::future::ready(())
            });
            let client = options.connect(address).await.map_err(|error| match error.kind() {
                ConnectErrorKind::AuthorizationViolation | ConnectErrorKind::Authentication => {
                    failure("it refused the credentials")
                }
                _ if error.to_string().contains("require_tls(true)") => failure("it does not offer TLS"),
                _ => failure(error),
            })?;
            Ok((client, is_used))
        }
    };
    let others = carrier.cluster.iter().filter(|server| !carrier.url.servers.contains(server));
    let servers: Vec<String> = carrier.url.servers.iter().chain(others).cloned().collect();
    let (client, is_used) = socket::first_of(&servers, attempt).await?;
    is_used.get_or_init(|| ());
    Ok(Connection::watched(client, health.clone()))
}

/// The message for an event that ends the connection's use. `None` for any other event.
fn describe_failure(event: Event) -> Option<String> {
    match event {
        Event::Disconnected | Event::Closed => Some(LOST.into()),
        Event::ServerError(ServerError::AuthorizationViolation) => Some("it refused the credentials".into()),
        Event::ServerError(error) => Some(format!("it said: {error}")),
        _ => None,
    }
}

pub(super) const LOST: &str = "the connection was lost";
