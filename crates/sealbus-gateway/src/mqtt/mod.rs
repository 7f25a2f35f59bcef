//! An MQTT 3.1.1 and 5 server whose topics are those of one stream. docs/mqtt.md is its manual.

mod access;
mod connection;
mod context;
mod downlink;
mod hub;
mod message;
mod uplink;
mod users;
mod websocket;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use access::AccessControl;
pub use access::AccessFiles;
use context::{GatewayContext, coverage, publish_grant};
use downlink::Downlink;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hub::Hub;
use rmqtt_codec::v5::DisconnectReasonCode as DisconnectReason;
use sealbus::{Client, Error, Publisher, StartAt, SubscribeOptions};
use sealbus_crypto::{Digest, Entropy, SystemEntropy};
use sealbus_model::StreamName;
use sealbus_net::files::Lock;
use sealbus_net::{Listener, OwnedTask, blocking};
use sealbus_node::Home;
use tokio::sync::{Notify, Semaphore, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};
pub use users::{NewUser, save_user};

use crate::error::GatewayError;
use crate::throttle::Throttle;
use crate::timeouts::DRAIN_TIMEOUT;

const TICK: Duration = Duration::from_millis(250);
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
/// How long a gateway that is stopping lets its clients' exchanges end.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(2);

/// The configuration of an MQTT gateway.
pub struct MqttSettings {
    pub home: Home,
    pub stream: StreamName,
    /// The name that tells this gateway's saved sessions from those of other gateways on the stream in this home.
    pub name: String,
    pub files: AccessFiles,
    /// How many paths the subscription uses, or `None` for the default.
    pub paths: Option<u8>,
}

/// An MQTT gateway that has caught up with its stream, and has yet to accept a client.
pub struct Gateway {
    context: Arc<GatewayContext>,
    publisher: Option<Publisher>,
    downlink: Downlink,
    files: AccessFiles,
    file_hashes: Vec<Option<Digest>>,
    _lock: Lock,
    _grant_follower: OwnedTask,
}

impl Gateway {
    /// Restores saved state and catches up with the stream. The member needs a grant to publish, one to subscribe, or
    /// both.
    pub fn start(client: Client, settings: MqttSettings) -> BoxFuture<'static, Result<Self, GatewayError>> {
        Box::pin(async move {
            let MqttSettings { home, stream, name, files, paths } = settings;
            let (file_hashes, access) =
                (files.file_hashes(), AccessControl { users: files.load_users()?, tls: files.load_tls()? });
            let file = state_file(&stream, &name);
            let _lock = home.try_lock(&file)?.ok_or_else(|| GatewayError::NameInUse(name.clone()))?;
            let first_id = u64::from_be_bytes(*SystemEntropy.id().first_chunk().expect("an id has 16 bytes"));
            let clock = client.internal_agent().clock().clone();
            let mut hub = Hub::new(stream.local().into(), first_id, clock.now());
            if let Some(saved) = home.read(&file)? {
                hub.restore(saved, access.users.as_deref(), clock.now());
            }

            let seen_name = stream.seen_from(home.identity()?.name.domain());
            let publisher = client.publisher(&seen_name).await;
            // Asking for a publisher has fetched the present grants. Messages that they do not cover are dropped here,
            // even if the gateway then fails to start.
            if hub.set_coverage(coverage(&client, &stream), clock.now()) {
                hub.save(false).iter().try_for_each(|saved| home.write(&file, saved))?;
            }
            let publisher = match publisher {
                Err(Error::MayNotPublish { .. }) => None,
                outcome => Some(outcome?),
            };
            hub.may_publish = publisher.is_some();
            let snapshot = client.internal_agent().snapshot();
            let facts = snapshot.stream_named(&stream).map(|access| &access.stream);
            hub.publish_grant = publish_grant(&client, &stream);
            let mut options = paths.into_iter().fold(SubscribeOptions::default(), SubscribeOptions::paths);
            if facts.is_some_and(|facts| facts.mesh.is_none() && !facts.retention.time.is_zero()) {
                // On the first start, the stream's log supplies the retained messages.
                options = options.internal_resumable(format!("mqtt-{name}")).start_at(StartAt::Beginning);
            }

            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            let context = Arc::new(GatewayContext {
                client,
                name: stream,
                stream: seen_name,
                access: access.into(),
                hub: hub.into(),
                has_uplink_room: Notify::new(),
                hashing: Semaphore::new(cores.div_ceil(2)).into(),
                warnings: Throttle::default(),
            });
            let _grant_follower = OwnedTask::spawn(follow_grants(context.clone()));
            let downlink = match Downlink::start(context.clone(), options, (home, file), publisher.is_none()).await {
                Ok(downlink) => downlink,
                Err(error) => {
                    // End the run properly, or its subscribers would be told that the publisher fell silent.
                    if let Some(publisher) = publisher {
                        let _ = publisher.finish().await;
                    }
                    return Err(error);
                }
            };
            Ok(Self { context, publisher, downlink, files, file_hashes, _lock, _grant_follower })
        })
    }

    /// Whether a gateway of this name has run in the home before.
    pub fn is_known(home: &Home, stream: &StreamName, name: &str) -> bool {
        !home.is_in_memory() && home.path().join(state_file(stream, name)).exists()
    }

    /// Whether clients may publish, and whether they may subscribe.
    pub fn abilities(&self) -> (bool, bool) {
        let hub = self.context.hub.lock();
        (hub.may_publish, hub.may_subscribe)
    }

    /// Serves clients until `stop`, or until the member loses a grant. Returns how many messages clients missed.
    pub fn run(self, listener: Listener, stop: BoxFuture<'_, ()>) -> BoxFuture<'_, Result<u64, GatewayError>> {
        Box::pin(async move {
            let Self { context, publisher, mut downlink, files, file_hashes, _lock, _grant_follower } = self;
            let serving = context.clone();
            let _listener = OwnedTask::spawn(
                listener
                    .with_first_byte_timeout(Some(connection::HANDSHAKE_TIMEOUT))
                    .run(move |stream, permit| connection::serve(stream, permit, serving.clone())),
            );
            let _reloader = OwnedTask::spawn(follow_files(files, file_hashes, context.clone()));
            let (mut uplink, mut pump, (halt, halted)) = (JoinSet::new(), JoinSet::new(), oneshot::channel::<()>());
            uplink.spawn(uplink::run(publisher, context.clone()));
            pump.spawn(async move {
                let outcome = downlink.run(halted).await;
                (downlink, outcome)
            });
            let ticking = async {
                loop {
                    context.hub.lock().handle_tick(context.now());
                    tokio::time::sleep(TICK).await;
                }
            };
            let (mut published, mut pumped) = (None, None);
            tokio::select! {
                () = stop.then(|()| settle(&context)) => {}
                () = ticking => {}
                ended = uplink.join_next() => published = ended,
                ended = pump.join_next() => pumped = ended,
            }

            let is_revoked = matches!(published, Some(Ok(Err(Error::Revoked(_)))))
                || matches!(pumped, Some(Ok((_, Err(GatewayError::Client(Error::Revoked(_)))))));
            context.hub.lock().shut_down(
                if is_revoked { DisconnectReason::NotAuthorized } else { DisconnectReason::ServerShuttingDown },
                context.now(),
            );
            drop(halt);
            let deadline = Instant::now() + DRAIN_TIMEOUT;
            if published.is_none() {
                published = timeout_at(deadline, uplink.join_next()).await.ok().flatten();
            }
            if pumped.is_none() {
                pumped = pump.join_next().await;
            }
            let published = published.map(|ended| ended.expect("the uplink does not panic"));
            let (mut downlink, pumped) = pumped.expect("it was spawned").expect("the downlink does not panic");
            downlink.save(matches!(published, Some(Ok(())))).await?;
            while context.hub.lock().has_links() && Instant::now() < deadline {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            pumped?;
            published.ok_or(GatewayError::NotDrained)??;
            Ok(context.hub.lock().dropped)
        })
    }
}

async fn settle(context: &GatewayContext) {
    let deadline = Instant::now() + SETTLE_TIMEOUT;
    while !context.hub.lock().settle() && Instant::now() < deadline {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

fn state_file(stream: &StreamName, name: &str) -> String {
    format!("gateways/{stream}-{name}.mqtt")
}

/// Gives the hub each change of the member's grants. A narrower grant then takes effect at once, and a will that could
/// never be published is refused when its client connects.
async fn follow_grants(context: Arc<GatewayContext>) {
    let mut snapshots = context.client.internal_agent().watch();
    loop {
        context.hub_with_current_grants().publish_grant = publish_grant(&context.client, &context.name);
        if snapshots.changed().await.is_err() {
            return;
        }
    }
}

/// Reloads the users file and the TLS files when they change. A file that cannot be used leaves the last good one in
/// force.
async fn follow_files(files: AccessFiles, mut file_hashes: Vec<Option<Digest>>, context: Arc<GatewayContext>) {
    let mut last_seen = file_hashes.clone();
    loop {
        tokio::time::sleep(RELOAD_INTERVAL).await;
        let reading = files.clone();
        let newest = blocking(move || reading.file_hashes()).await;
        // Wait until the files are the same twice running. An editor may be halfway through writing, and half a users
        // file would end the other half's sessions.
        if std::mem::replace(&mut last_seen, newest.clone()) != newest || newest == file_hashes {
            continue;
        }
        file_hashes = newest;
        let reading = files.clone();
        let (users, tls) = blocking(move || (reading.load_users(), reading.load_tls())).await;
        let mut access = context.access.lock();
        let users = users.map(|users| {
            users.iter().for_each(|users| context.hub.lock().set_users(users, context.now()));
            access.users = users;
        });
        match users.and(tls.map(|tls| access.tls = tls)) {
            Ok(()) => tracing::info!("has read its changed files"),
            Err(error) => tracing::warn!("{error}; going on with what it last held"),
        }
    }
}
