//! `serve`, `relay` and `broker`.

use std::sync::Arc;

use sealbus_authority::Draft;
use sealbus_crypto::SystemEntropy;
use sealbus_net::system_time;
use sealbus_node::Home;
use sealbus_program::StopSignal;
use sealbus_relay::Relay;
use sealbus_server::authority::{Authority, RequestHandler, ServeOptions, Server, TrafficLog};
use sealbus_server::metrics::MetricsSource;

use super::store;
use crate::args::{self, Addresses, Monitoring, Serve};
use crate::commands::shared::discards::{DiscardGuard, Uptime};
use crate::commands::shared::monitoring::{ConsolePort, MetricsPort};
use crate::failure::Failure;
use crate::report::or_dash;

/// Runs the authority's server, in which `handler` runs the policy commands that are given in its home.
pub(crate) async fn serve(home: &Home, serve: Serve, handler: RequestHandler) -> Result<(), Failure> {
    let mut stop = StopSignal::listen()?;
    let Serve {
        addresses: Addresses { listen, advertise },
        no_relay,
        discard,
        store,
        certificate_lifetime,
        console,
        monitoring,
        danger_plaintext,
    } = serve;
    let (metrics, console) = (MetricsPort::bind(&monitoring).await?, ConsolePort::bind(console).await?);
    if let Some(url) = store {
        store::move_domain(home, &url, danger_plaintext).await?;
    }
    let log = Arc::new(TrafficLog::default());
    let traffic = (console.is_some() || monitoring.metrics.is_some()).then(|| log.clone());
    let start = async {
        let authority = Authority::open(home).await?;
        if no_relay {
            check_relay_can_go(&authority, discard).await?;
        }
        let options = ServeOptions { listen, advertise, no_relay, certificate_lifetime, traffic };
        Ok::<_, Failure>(Server::start(authority, options).await?)
    };
    // After a restore, starting takes as long as the operator has said.
    let server = tokio::select! {
        () = stop.requested() => return Ok(()),
        started = start => started?,
    };
    let _uptime = Uptime::begin(home)?;
    server.take_requests(handler);
    let own_relay = server.relay().map(|relay| MetricsSource::Relay(relay.monitor()));
    let _metrics = metrics.serve(
        [MetricsSource::Authority(server.authority.clone(), log.clone())].into_iter().chain(own_relay).collect(),
    );
    let console = console.map(|port| port.serve(server.authority.clone(), log));
    console.iter().for_each(|(link, _)| say!("console: {link}"));
    if !server.streams_on_first_server.is_empty() {
        say!(
            "warning: these streams are on the first server's own relay, and stop with it: {}",
            or_dash(&server.streams_on_first_server)
        );
        say!("help: put them on separate relays, or on a carrier");
    }
    if server.authority.state().await?.is_recovering() {
        say!("warning: the authority is in recovery, and hands out no key; see `sealbus recover`");
    }
    let what = if server.relay().is_some() { "the authority and relay" } else { "the authority" };
    say!("ready: {what} of {}, listening on {}", server.domain, server.address);
    let outcome = until_stopped(stop, server.failure()).await;
    server.finish_requests().await;
    outcome
}

/// Refuses `--no-relay` if it would put stored events out of reach, unless `--discard` was given. A further server has
/// no built-in relay, so it turns none off.
async fn check_relay_can_go(authority: &Authority, discard: args::Discard) -> Result<(), Failure> {
    let (home, state) = (authority.home(), authority.state().await?);
    let settings = state.settings();
    let is_first_running = authority.running_servers().await?.iter().any(|address| address == settings.address());
    if !settings.has_relay || is_first_running || !Authority::relay_home(home).path().exists() {
        return Ok(());
    }
    let (guard, mut entropy) = (DiscardGuard::new(home, discard)?, SystemEntropy);
    let mut draft = Draft::new(&state, system_time(), &mut entropy);
    let turn_off = |draft: &mut Draft<'_>| {
        draft.serve(settings.listen.clone(), settings.advertise.clone(), false, None);
        Ok::<_, Failure>(())
    };
    guard.check(&mut draft, turn_off).map_err(|failure| {
        failure.help("or leave out --no-relay, and move each stream with `sealbus stream set STREAM --relay RELAY`")
    })?;
    guard.announce(&state, draft.state());
    Ok(())
}

pub(crate) async fn relay(
    home: Home,
    Addresses { listen, advertise }: Addresses,
    no_listen: bool,
    monitoring: &Monitoring,
) -> Result<(), Failure> {
    let (stop, metrics) = (StopSignal::listen()?, MetricsPort::bind(monitoring).await?);
    let (relay, port) = if no_listen {
        (Relay::start_without_port(home).await?, "with no port".into())
    } else {
        let (relay, address) = Relay::start(home, sealbus_relay::Addresses { listen, advertise }).await?;
        (relay, format!("listening on {address}"))
    };
    let _metrics = metrics.serve(vec![MetricsSource::Relay(relay.monitor())]);
    say!("ready: the relay {} of {}, {port}", relay.name().local(), relay.name().domain());
    until_stopped(stop, relay.failure()).await
}

pub(crate) async fn broker(home: Home, flags: args::Broker) -> Result<(), Failure> {
    let (stop, metrics) = (StopSignal::listen()?, MetricsPort::bind(&flags.monitoring).await?);
    let serve_metrics = Box::new(|monitor| metrics.serve(vec![MetricsSource::Relay(monitor)]));
    Ok(sealbus_broker::run(home, flags.broker, stop, serve_metrics).await?)
}

/// Waits for a signal or a failure. All that a server has promised is already on disk, so stopping is only a matter of
/// dropping it.
async fn until_stopped(mut stop: StopSignal, failure: impl Future<Output = impl Into<Failure>>) -> Result<(), Failure> {
    tokio::select! {
        () = stop.requested() => Ok(()),
        error = failure => Err(error.into()),
    }
}
