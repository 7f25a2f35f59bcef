//! One connection to one NATS server.

use std::future::pending;
use std::io;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_nats::{Client, ConnectErrorKind, ConnectOptions, Event, ServerError};
use rustls::ClientConfig;
use sealbus_net::{OwnedTask, socket};

use crate::context::StreamContext;
use crate::health::{ANSWER_TIMEOUT, Health, REFUSED, failure};
use crate::tls;

/// The most messages that wait to be taken from one subscription. The library drops any more.
pub(super) const SUBSCRIPTION_MESSAGES: usize = 2048;
/// The time between pings. The library gives up on a server that has left three unanswered.
const PING_INTERVAL: Duration = Duration::from_secs(3);
/// The most that may arrive without a message being taken. The library buffers a message of any length that a server
/// announces, whereas a real one has at most 64 MiB.
const MAX_UNTAKEN_BYTES: u64 = 80 << 20;
const WATCH_INTERVAL: Duration = Duration::from_millis(100);
/// How long a login may take before it is also tried with TLS first.
const GREETING_WAIT: Duration = Duration::from_millis(750);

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
pub(super) async fn connect(context: &StreamContext, health: &Health) -> io::Result<Connection> {
    let tls = tls::for_carrier(&context.via).await?;
    let attempt = |server| {
        let (greeted, tls_first) = (
            connect_to(server, context, tls.clone(), false, health),
            connect_to(server, context, tls.clone(), true, health),
        );
        // A server with `handshake_first` says nothing until TLS has begun, and any other refuses that order.
        let after_silence = async {
            tokio::time::sleep(GREETING_WAIT).await;
            match tls_first.await {
                Err(error) if !error.to_string().contains("certificate") && error.to_string() != REFUSED => {
                    pending().await
                }
                outcome => outcome,
            }
        };
        let has_tls = tls.is_some();
        async move {
            tokio::select! {
                outcome = greeted => outcome,
                outcome = after_silence, if has_tls => outcome,
            }
        }
    };
    let servers: Vec<String> = context.via.carrier.servers().cloned().collect();
    let (client, is_used) = socket::first_of(&servers, attempt).await?;
    is_used.get_or_init(|| ());
    Ok(Connection::watched(client, health.clone()))
}

/// Connects to one server. Its events reach `health` only once the returned cell is set, since an attempt that another
/// overtook must not fail the one that is used.
async fn connect_to(
    server: &str,
    context: &StreamContext,
    tls: Option<Arc<ClientConfig>>,
    is_tls_first: bool,
    health: &Health,
) -> io::Result<(Client, Arc<OnceLock<()>>)> {
    let credentials = &context.via.credentials;
    let mut options = ConnectOptions::new()
        .require_tls(tls.is_some())
        .connection_timeout(ANSWER_TIMEOUT)
        .request_timeout(Some(ANSWER_TIMEOUT))
        .ping_interval(PING_INTERVAL)
        .subscription_capacity(SUBSCRIPTION_MESSAGES)
        .custom_inbox_prefix(context.inbox_prefix())
        .ignore_discovered_servers()
        // The library cannot be told never to reconnect, and zero would mean without end.
        .max_reconnects(1);
    if let Some(tls) = tls {
        options = options.tls_client_config(ClientConfig::clone(&tls));
    }
    if is_tls_first {
        options = options.tls_first();
    }
    if let Some(creds) = &credentials.nats_creds {
        options = options.credentials(creds).map_err(|_| failure("the .creds file is not valid"))?;
    }
    if let Some(user) = credentials.user.clone() {
        options = options.user_and_password(user, credentials.password.clone().unwrap_or_default());
    }
    let options = credentials.token.iter().cloned().fold(options, ConnectOptions::token);
    let options = credentials.nkey.iter().cloned().fold(options, ConnectOptions::nkey);
    let (is_used, health) = (Arc::new(OnceLock::new()), health.clone());
    let reports = is_used.clone();
    let options = options.event_callback(move |event| {
        reports.get().and_then(|()| describe_failure(event)).into_iter().for_each(|cause| health.fail(cause));
        std::future::ready(())
    });
    let client = options.connect(format!("nats://{server}")).await.map_err(|error| match error.kind() {
        ConnectErrorKind::AuthorizationViolation | ConnectErrorKind::Authentication => failure(REFUSED),
        _ if error.to_string().contains("require_tls(true)") => failure("it does not offer TLS"),
        _ => failure(error),
    })?;
    Ok((client, is_used))
}

/// The message for an event that ends the connection's use. `None` for any other event.
fn describe_failure(event: Event) -> Option<String> {
    match event {
        Event::Disconnected | Event::Closed => Some(LOST.into()),
        Event::ServerError(ServerError::AuthorizationViolation) => Some(REFUSED.into()),
        Event::ServerError(error) => Some(format!("it said: {error}")),
        _ => None,
    }
}

pub(super) const LOST: &str = "the connection was lost";
