//! `serve`, `relay` and `broker`.

use sealbus_net::Home;
use sealbus_proto::wire::attest::Platform;
use sealbus_server::ServerError;
use sealbus_server::authority::{ServeOptions, Server};
use sealbus_server::broker::{Broker, Producer};
use sealbus_server::relay::{self, Relay};

use super::store;
use crate::args::{self, Addresses, Serve};
use crate::failure::Failure;
use crate::report::or_dash;
use crate::stop::Stop;

pub(super) async fn serve(home: &Home, serve: Serve) -> Result<(), Failure> {
    let stop = Stop::listen()?;
    let Serve { addresses: Addresses { listen, advertise }, no_relay, store, certificate_lifetime } = serve;
    if let Some(url) = store {
        store::adopt(home, &url).await?;
    }
    let server = Server::start(home, ServeOptions { listen, advertise, no_relay, certificate_lifetime }).await?;
    if !server.streams_at_first.is_empty() {
        say!(
            "warning: these streams are on the first server's own relay, and stop with it: {}",
            or_dash(&server.streams_at_first)
        );
        say!("help: put them on separate relays, or on a carrier");
    }
    if !server.streams_left_behind.is_empty() {
        let streams = or_dash(&server.streams_left_behind);
        say!("warning: these streams were on the built-in relay, whose logs are now out of reach: {streams}");
        say!("help: they go on at a separate relay once one runs; or leave out --no-relay");
    }
    let what = if server.has_relay() { "the authority and relay" } else { "the authority" };
    say!("ready: {what} of {}, listening on {}", server.domain, server.address);
    until_stopped(stop, server.failure()).await
}

pub(super) async fn relay(
    home: Home,
    Addresses { listen, advertise }: Addresses,
    no_listen: bool,
) -> Result<(), Failure> {
    let stop = Stop::listen()?;
    let (relay, port) = if no_listen {
        (Relay::start_without_port(home).await?, "with no port".into())
    } else {
        let (relay, address) = Relay::start(home, relay::Addresses { listen, advertise }).await?;
        (relay, format!("listening on {address}"))
    };
    say!("ready: the relay {} of {}, {port}", relay.name().local(), relay.name().domain());
    until_stopped(stop, relay.failure()).await
}

pub(super) async fn broker(home: Home, flags: args::Broker) -> Result<(), Failure> {
    let (stop, platform, Addresses { listen, advertise }) = (Stop::listen()?, flags.platform.into(), flags.addresses);
    let producer = Producer::new(platform, flags.collateral);
    let (broker, address) = Broker::start(home, relay::Addresses { listen, advertise }, producer).await?;
    if platform == Platform::Simulated {
        say!("warning: this broker is simulated, so whoever runs this machine can read all that it serves");
    }
    let name = broker.name();
    say!("ready: the broker {} of {}, on the platform {platform}, listening on {address}", name.local(), name.domain());
    until_stopped(stop, broker.failure()).await
}

/// All that a server has promised is already on disk, so stopping is only a matter of dropping it.
async fn until_stopped(mut stop: Stop, failure: impl Future<Output = ServerError>) -> Result<(), Failure> {
    tokio::select! {
        () = stop.requested() => Ok(()),
        error = failure => Err(error.into()),
    }
}
