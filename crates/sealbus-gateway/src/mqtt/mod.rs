//! An MQTT 3.1.1 and 5 server whose topics are those of one stream. docs/mqtt.md is its manual.

mod connection;
mod door;
mod downlink;
mod hub;
mod message;
mod uplink;
mod users;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use door::Door;
pub use door::DoorFiles;
use downlink::Downlink;
use hub::{Coverage, Hub};
use parking_lot::{Mutex, MutexGuard};
use rmqtt_codec::v5::DisconnectReasonCode as Reason;
use sealbus::{Client, Error, Publisher, StartAt, SubscribeOptions};
use sealbus_crypto::{Digest, Entropy, SystemEntropy};
use sealbus_model::{StreamName, View};
use sealbus_net::files::Lock;
use sealbus_net::{Listener, OwnedTask, blocking, system_time};
use sealbus_node::Home;
use tokio::sync::{Notify, Semaphore, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};
pub use users::{NewUser, save_user};

use crate::throttle::Throttle;
use crate::{DRAIN_LIMIT, GatewayError};

const TICK: Duration = Duration::from_millis(250);
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
/// How often a gateway that has only one of its two grants asks for the other.
const GRANT_RETRY_INTERVAL: Duration = Duration::from_secs(5);

pub struct Settings {
    pub home: Home,
    pub stream: StreamName,
    /// Tells this gateway's sessions from those of others on the stream in this home.
    pub name: String,
    pub files: DoorFiles,
    pub paths: Option<u8>,
}

/// A gateway that has caught up with its stream, and has yet to take a client.
pub struct Gateway {
    shared: Arc<Shared>,
    publisher: Option<Publisher>,
    downlink: Downlink,
    files: DoorFiles,
    stamp: Vec<Option<Digest>>,
    _lock: Lock,
    _grant_follower: OwnedTask,
}

struct Shared {
    client: Client,
    name: StreamName,
    /// Its name as this member writes it.
    stream: String,
    /// Taken before `hub`, where both are.
    door: Mutex<Door>,
    hub: Mutex<Hub>,
    has_uplink_room: Notify,
    /// Keeps a flood of wrong passwords from taking every core.
    hashing: Arc<Semaphore>,
    warnings: Throttle,
}

impl Gateway {
    /// The member needs a grant to publish, one to subscribe, or both.
    pub async fn start(client: Client, settings: Settings) -> Result<Self, GatewayError> {
        let Settings { home, stream, name, files, paths } = settings;
        let (stamp, door) = (files.stamp(), Door { users: files.load_users()?, tls: files.load_tls()? });
        let file = state_file(&stream, &name);
        let _lock = home.try_lock(&file)?.ok_or_else(|| GatewayError::NameInUse(name.clone()))?;
        let first_id = u64::from_be_bytes(*SystemEntropy.id().first_chunk().expect("an id has 16 bytes"));
        let mut hub = Hub::new(stream.local().into(), first_id, system_time());
        if let Some(saved) = home.read(&file)? {
            hub.restore(saved, door.users.as_deref(), system_time());
        }

        let seen_name = stream.seen_from(home.identity()?.name.domain());
        let publisher = client.publisher(&seen_name).await;
        // That has fetched the present grants. A gateway that they no longer let start must not keep its messages.
        if hub.set_coverage(coverage(&client, &stream), system_time()) {
            hub.save(false).iter().try_for_each(|saved| home.write(&file, saved))?;
        }
        let publisher = match publisher {
            Err(Error::MayNotPublish { .. }) => None,
            outcome => Some(outcome?),
        };
        hub.may_publish = publisher.is_some();
        let lease = home.lease()?;
        let facts = lease.as_ref().and_then(|lease| lease.snapshot.stream_named(&stream)).map(|access| &access.stream);
        hub.allowed = allowed(&client, &stream);
        let mut options = paths.into_iter().fold(SubscribeOptions::default(), SubscribeOptions::paths);
        if facts.is_some_and(|facts| facts.mesh.is_none() && !facts.retention.time.is_zero()) {
            // The first time, the log gives the retained messages.
            options = options.durable(format!("mqtt-{name}")).start_at(StartAt::Beginning);
        }

        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let shared = Arc::new(Shared {
            client,
            name: stream,
            stream: seen_name,
            door: door.into(),
            hub: hub.into(),
            has_uplink_room: Notify::new(),
            hashing: Semaphore::new(cores.div_ceil(2)).into(),
            warnings: Throttle::default(),
        });
        let _grant_follower = OwnedTask::spawn(follow_grants(shared.clone()));
        let downlink = match Downlink::start(shared.clone(), options, (home, file), publisher.is_none()).await {
            Ok(downlink) => downlink,
            Err(error) => {
                // Or its readers would be told that it fell silent.
                if let Some(publisher) = publisher {
                    let _ = publisher.finish().await;
                }
                return Err(error);
            }
        };
        Ok(Self { shared, publisher, downlink, files, stamp, _lock, _grant_follower })
    }

    /// Whether a gateway of this name has run in the home before.
    pub fn is_known(home: &Home, stream: &StreamName, name: &str) -> bool {
        home.path().join(state_file(stream, name)).exists()
    }

    /// Whether clients may publish, and whether they may subscribe.
    pub fn abilities(&self) -> (bool, bool) {
        let hub = self.shared.hub.lock();
        (hub.may_publish, hub.may_subscribe)
    }

    /// Until `stop`, or until the member loses a grant. Returns how many messages clients missed.
    pub async fn run(self, listener: Listener, stop: impl Future<Output = ()>) -> Result<u64, GatewayError> {
        let Self { shared, publisher, mut downlink, files, stamp, _lock, _grant_follower } = self;
        let serving = shared.clone();
        let _listener = OwnedTask::spawn(
            listener
                .with_patience(Some(connection::HANDSHAKE_LIMIT))
                .run(move |stream, permit| connection::serve(stream, permit, serving.clone())),
        );
        let _reloader = OwnedTask::spawn(follow_files(files, stamp, shared.clone()));
        let (mut uplink, mut pump, (halt, halted)) = (JoinSet::new(), JoinSet::new(), oneshot::channel::<()>());
        uplink.spawn(uplink::run(publisher, shared.clone()));
        pump.spawn(async move {
            let outcome = downlink.run(halted).await;
            (downlink, outcome)
        });
        let ticking = async {
            loop {
                shared.hub.lock().handle_tick(system_time());
                tokio::time::sleep(TICK).await;
            }
        };
        let (mut published, mut pumped) = (None, None);
        tokio::select! {
            () = stop => {}
            () = ticking => {}
            ended = uplink.join_next() => published = ended,
            ended = pump.join_next() => pumped = ended,
        }

        let is_revoked = matches!(published, Some(Ok(Err(Error::Revoked(_)))))
            || matches!(pumped, Some(Ok((_, Err(GatewayError::Client(Error::Revoked(_)))))));
        shared
            .hub
            .lock()
            .shut_down(if is_revoked { Reason::NotAuthorized } else { Reason::ServerShuttingDown }, system_time());
        drop(halt);
        let deadline = Instant::now() + DRAIN_LIMIT;
        if published.is_none() {
            published = timeout_at(deadline, uplink.join_next()).await.ok().flatten();
        }
        if pumped.is_none() {
            pumped = pump.join_next().await;
        }
        let published = published.map(|ended| ended.expect("the uplink does not panic"));
        let (mut downlink, pumped) = pumped.expect("it was spawned").expect("the downlink does not panic");
        downlink.save(matches!(published, Some(Ok(())))).await?;
        while shared.hub.lock().has_links() && Instant::now() < deadline {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        pumped?;
        published.ok_or(GatewayError::NotDrained)??;
        Ok(shared.hub.lock().dropped)
    }
}

fn state_file(stream: &StreamName, name: &str) -> String {
    format!("gateways/{stream}-{name}.mqtt")
}

impl Shared {
    /// Locks the hub, once it has taken up the member's present grant to subscribe.
    fn covered_hub(&self) -> MutexGuard<'_, Hub> {
        let mut hub = self.hub.lock();
        hub.set_coverage(coverage(&self.client, &self.name), system_time());
        hub
    }
}

/// A grant that expires ends the subscription at once. Only the next snapshot says what other grants still cover.
fn coverage(client: &Client, stream: &StreamName) -> Option<Coverage> {
    Coverage::of(client.internal_agent().snapshot().stream_named(stream)?.read.as_ref()?)
}

fn allowed(client: &Client, stream: &StreamName) -> Option<View> {
    Some(client.internal_agent().snapshot().stream_named(stream)?.publish.as_ref()?.allowed.clone())
}

/// So that a narrower grant takes effect at once, and a will which could never be published is refused when its client
/// connects.
async fn follow_grants(shared: Arc<Shared>) {
    let mut snapshots = shared.client.internal_agent().watch();
    loop {
        shared.covered_hub().allowed = allowed(&shared.client, &shared.name);
        if snapshots.changed().await.is_err() {
            return;
        }
    }
}

/// A file that cannot be used leaves the last good one in force.
async fn follow_files(files: DoorFiles, mut stamp: Vec<Option<Digest>>, shared: Arc<Shared>) {
    let mut last_seen = stamp.clone();
    loop {
        tokio::time::sleep(RELOAD_INTERVAL).await;
        let reading = files.clone();
        let newest = blocking(move || reading.stamp()).await;
        // An editor may be halfway through writing, and half a users file would end the other half's sessions.
        if std::mem::replace(&mut last_seen, newest.clone()) != newest || newest == stamp {
            continue;
        }
        stamp = newest;
        let reading = files.clone();
        let (users, tls) = blocking(move || (reading.load_users(), reading.load_tls())).await;
        let mut door = shared.door.lock();
        let users = users.map(|users| {
            users.iter().for_each(|users| shared.hub.lock().set_users(users, system_time()));
            door.users = users;
        });
        match users.and(tls.map(|tls| door.tls = tls)) {
            Ok(()) => tracing::info!("has read its changed files"),
            Err(error) => tracing::warn!("{error}; going on with what it last held"),
        }
    }
}
