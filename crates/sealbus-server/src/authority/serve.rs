//! A running server of the authority: one port for management links and, if it has one, its relay.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::BoxFuture;
use sealbus_authority::Settings;
use sealbus_model::Domain;
use sealbus_net::files::Lock;
use sealbus_net::{HandshakePermit, Listener, OwnedTask, socket, tls};
use sealbus_node::Home;
use sealbus_relay::{ADDRESSES_FILE, Addresses, Relay, Service, ServiceError};
use tokio::net::TcpStream;
use tokio::sync::mpsc;

use super::event_loop::{EVENT_QUEUE, EventLoop};
use super::handle::{Authority, take_lock};
use super::joins::JoinQueue;
use super::link::{self, LinkContext};
use super::link_modules::LinkModules;
use super::requests::{RequestHandler, RequestListener, Requests};
use super::traffic::TrafficLog;
use crate::ServerError;
use crate::store::{HEARTBEAT_TIMEOUT, LiveServer, PostgresStore};

/// The settings of an authority's server. An address or a lifetime that is `None` stays as it was last time.
#[derive(Clone, Default)]
pub struct ServeOptions {
    pub listen: Option<String>,
    pub advertise: Option<String>,
    /// Whether to run without the built-in relay.
    pub no_relay: bool,
    pub certificate_lifetime: Option<Duration>,
    /// Where to add up what members publish and are delivered. They are then asked every few seconds.
    pub traffic: Option<Arc<TrafficLog>>,
}

/// A running server of the authority. It serves until it is dropped.
pub struct Server {
    pub authority: Arc<Authority>,
    pub domain: Domain,
    pub address: SocketAddr,
    /// The streams that depend on the first server, because they are on its relay. Empty in the first server itself.
    pub streams_on_first_server: Vec<String>,
    relay: Option<Relay>,
    requests: Arc<Requests>,
    /// `None` in a further server that shares its home with another, or if the home cannot hold a socket.
    _socket: Option<RequestListener>,
    _tasks: Vec<OwnedTask>,
    _lock: Option<Lock>,
}

impl Server {
    /// Listens, and starts the event loop and the built-in relay.
    pub fn start(authority: Authority, options: ServeOptions) -> BoxFuture<'static, Result<Self, ServerError>> {
        Box::pin(async move {
            let (home, authority) = (&authority.home.clone(), Arc::new(authority));
            let (lock, settings) = (take_lock(home).await?, authority.state().await?.settings().clone());
            // Only on a shared store can a second server run in one home. It then leaves the home's files alone.
            if lock.is_none() && (authority.shared.is_none() || options.listen.is_none()) {
                return Err(ServiceError::AlreadyRunning(home.path().to_owned()).into());
            }
            let is_first = lock.is_some() && authority.is_first(&options, &settings).await?;
            let earlier = match (is_first, &lock) {
                (true, _) => Addresses { listen: Some(settings.listen), advertise: settings.advertise },
                (false, Some(_)) => home.read(ADDRESSES_FILE)?.unwrap_or_default(),
                (false, None) => Addresses::default(),
            };
            let (listener, listen) = bind(options.listen.or(earlier.listen).ok_or(ServerError::NoAddress)?).await?;
            let (address, advertise) = (listener.address, options.advertise.or(earlier.advertise));
            let (public, has_relay) = (advertise.clone().unwrap_or(listen.clone()), is_first && !options.no_relay);
            if is_first {
                authority
                    .change_infallible(|draft| {
                        draft.serve(listen.clone(), advertise.clone(), has_relay, options.certificate_lifetime)
                    })
                    .await?;
                [home.clone(), Authority::relay_home(home)]
                    .iter()
                    .try_for_each(|local_home| set_authority_address(local_home, address))?;
            } else {
                authority.change(|draft| draft.add_server(&public)).await??;
                lock.iter().try_for_each(|_| {
                    home.write(
                        ADDRESSES_FILE,
                        &Addresses { listen: Some(listen.clone()), advertise: advertise.clone() },
                    )
                })?;
            }
            let mut tasks = Vec::from_iter(authority.register_server(public, is_first).await?);
            let streams_on_first_server =
                if is_first { Vec::new() } else { authority.streams_on_built_in_relay().await? };

            // This comes before the event loop first reads the store, so that no commit falls between the two.
            let (requests, admissions) = (Arc::new(Requests::new(authority.clone())), Arc::default());
            let _socket = lock.as_ref().and_then(|_| listen_for_requests(home, &requests));
            let ((events, inbox), service) = (mpsc::channel(EVENT_QUEUE), Arc::new(OnceLock::new()));
            let (joins, modules) = (JoinQueue::start(authority.clone()), LinkModules::new());
            let port = SharedPort {
                context: LinkContext {
                    authority: authority.clone(),
                    modules,
                    joins,
                    admissions: Arc::clone(&admissions),
                    requests: requests.clone(),
                    events,
                }
                .into(),
                relay: service.clone(),
            };
            tasks.push(OwnedTask::spawn(listener.run(move |stream, permit| port.clone().serve(stream, permit))));
            tasks.push(OwnedTask::spawn(EventLoop::new(authority.clone(), admissions, options.traffic).run(inbox)));
            let relay = if has_relay { Some(Relay::built_in(Authority::relay_home(home)).await?) } else { None };
            relay.iter().for_each(|relay| _ = service.set(relay.service()));
            Ok(Self {
                authority,
                domain: settings.domain,
                address,
                streams_on_first_server,
                relay,
                requests,
                _socket,
                _tasks: tasks,
                _lock: lock,
            })
        })
    }

    /// Runs the requests that come from operators, and through the socket in the home, with `handler`, from now on.
    pub fn take_requests(&self, handler: RequestHandler) {
        self.requests.open(handler);
    }

    /// Takes no more requests, and gives those that are running a few seconds to finish.
    pub async fn finish_requests(&self) {
        self.requests.close().await;
    }

    /// The built-in relay, or `None` if this server runs none.
    pub fn relay(&self) -> Option<&Relay> {
        self.relay.as_ref()
    }

    /// Waits until the server cannot go on, and returns why.
    pub async fn failure(&self) -> ServerError {
        match &self.relay {
            Some(relay) => relay.failure().await.into(),
            None => std::future::pending().await,
        }
    }
}

impl Authority {
    /// Whether this is the home that the domain was made in. A copy of that home is told apart by seeing that the
    /// original's server is alive.
    async fn is_first(&self, options: &ServeOptions, settings: &Settings) -> Result<bool, ServerError> {
        let Some(shared) = &self.shared else { return Ok(true) };
        if !Self::relay_home(&self.home).path().exists() || self.home.path().join(ADDRESSES_FILE).exists() {
            return Ok(false);
        }
        let own = options.advertise.as_ref().or(options.listen.as_ref()).map_or(settings.address(), String::as_str);
        let rival = async || {
            let is_rival = |entry: &LiveServer| entry.is_first && entry.address != own;
            shared.servers().await.map(|all| all.into_iter().find(is_rival))
        };
        // The rival may be this home's own server, just stopped at another address. So wait until its entry either
        // changes or expires.
        let seen = rival().await?;
        while seen.is_some() && rival().await? == seen {
            tokio::time::sleep(HEARTBEAT_TIMEOUT / 32).await;
        }
        Ok(rival().await?.is_none())
    }

    /// Records that this server has started, and marks the sessions of one that has gone as disconnected. On a shared
    /// store, it returns the task that sends heartbeats.
    async fn register_server(&self, address: String, is_first: bool) -> Result<Option<OwnedTask>, ServerError> {
        if let Some(shared) = &self.shared {
            shared.send_heartbeat(&address, is_first).await?;
        }
        self.begin_own_presence().await?;
        let heartbeats = |shared: Arc<PostgresStore>| async move {
            loop {
                tokio::time::sleep(HEARTBEAT_TIMEOUT / 4).await;
                // The event loop meets the same error, and logs it.
                let _ = shared.send_heartbeat(&address, is_first).await;
            }
        };
        Ok(self.shared.clone().map(heartbeats).map(OwnedTask::spawn))
    }

    async fn streams_on_built_in_relay(&self) -> Result<Vec<String>, ServerError> {
        let state = self.state().await?;
        let built_in = state.relays().find(|relay| relay.is_built_in_relay()).map(|relay| relay.id);
        let on_it = state.streams().filter(|stream| built_in.is_some() && stream.relay == built_in);
        Ok(on_it.map(|stream| stream.name.local().to_owned()).collect())
    }
}

/// Listens in the home. Some file systems hold no sockets, and commands there can still open the database.
fn listen_for_requests(home: &Home, requests: &Arc<Requests>) -> Option<RequestListener> {
    let home = home.path().display();
    let warn = |error: &_| tracing::warn!("cannot make a socket in {home}: {error}; commands there will be slower");
    RequestListener::bind(requests.clone()).inspect_err(warn).ok()
}

/// Listens, and returns the address to remember. A port that the system chose is part of it, since nodes must find the
/// same one next time.
async fn bind(wanted: String) -> Result<(Listener, String), ServerError> {
    let listener = Listener::bind(&wanted).await?;
    let is_chosen = socket::split_address(&wanted).is_some_and(|(_, port)| port == 0);
    let listen = if is_chosen { listener.address.to_string() } else { wanted };
    Ok((listener, listen))
}

/// Points a node in the authority's own home straight at `address`, whatever is advertised to others.
fn set_authority_address(local_home: &Home, mut address: SocketAddr) -> Result<(), ServerError> {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    let _lock = local_home.lock("identity")?;
    let mut identity = local_home.identity()?;
    if identity.authority != [address.to_string()] {
        identity.authority = vec![address.to_string()];
        local_home.save_identity(&identity, &local_home.pad()?)?;
    }
    Ok(())
}

/// The one port of the authority and its built-in relay. A connection's first byte says which it is for.
#[derive(Clone)]
struct SharedPort {
    context: Arc<LinkContext>,
    /// Empty until the built-in relay has started, and always if there is none.
    relay: Arc<OnceLock<Arc<Service>>>,
}

impl SharedPort {
    async fn serve(self, stream: TcpStream, permit: HandshakePermit) {
        let mut first = [0];
        match (stream.peek(&mut first).await, first, self.relay.get()) {
            (Ok(1), [tls::FIRST_BYTE], Some(relay)) => Box::pin(relay.clone().serve(stream, permit)).await,
            (Ok(1), [tls::FIRST_BYTE], None) | (Ok(0) | Err(_), ..) => {}
            _ => link::serve(&self.context, stream, permit).await,
        }
    }
}
