//! `gateway mqtt`, `gateway c37118` and `gateway user`.

use std::io::{self, BufRead, Read, Write};
use std::net::SocketAddr;

use sealbus::{Client, ClientOptions, Error, Event, Publisher, SubscribeOptions};
use sealbus_gateway::GatewayError;
use sealbus_gateway::c37118::{Collector, CollectorStats, Devices, Server, ServerOptions};
use sealbus_gateway::mqtt::{AccessFiles, Gateway, MqttSettings, NewUser, save_user};
use sealbus_model::{StreamName, check_label};
use sealbus_net::{Listener, OwnedTask};
use sealbus_node::Home;
use sealbus_program::StopSignal;
use sealbus_server::metrics::MetricsSource;

use crate::args::{self, GatewayCommand};
use crate::commands::shared::monitoring::MetricsPort;
use crate::failure::{Exit, Failure};
use crate::report::counted;
use crate::values;

const DEFAULT_NAME: &str = "default";
const DEFAULT_SPOOL_BYTES: u64 = 1 << 30;
const MAX_NAME_BYTES: usize = 48;
const MAX_PASSWORD_BYTES: u64 = 1024;

pub(crate) async fn run(
    home: impl AsyncFnOnce() -> Result<Home, Failure>,
    command: GatewayCommand,
) -> Result<(), Failure> {
    match command {
        GatewayCommand::Mqtt(flags) => mqtt(home().await?, flags).await,
        GatewayCommand::C37118(mut flags) => match flags.listen.take() {
            Some(address) => serve_phasors(&home().await?, &address, flags).await,
            None => collect_phasors(&home().await?, flags).await,
        },
        GatewayCommand::User(flags) => user(&flags),
    }
}

/// Opens the gateway's client, and starts the task that serves its metrics if those were asked for.
async fn open(
    home: &Home,
    port: &args::MeshPort,
    monitoring: &args::Monitoring,
) -> Result<(Client, Option<OwnedTask>), Failure> {
    let metrics = MetricsPort::bind(monitoring).await?;
    let client = port
        .mesh_listen
        .iter()
        .fold(Client::internal_open(home.clone(), ClientOptions::default()).await?, Client::listen);
    let task = metrics.serve(vec![MetricsSource::Member(client.internal_agent().clone())]);
    Ok((port.mesh_advertise.iter().fold(client, Client::advertise), task))
}

async fn mqtt(home: Home, flags: args::Mqtt) -> Result<(), Failure> {
    let files = AccessFiles { users: flags.users, tls: flags.cert.zip(flags.key), client_ca: flags.client_ca };
    let addresses = Listener::resolve(&flags.listen).await?;
    if (files.users.is_none() || (files.tls.is_none() && !flags.danger_plaintext)) && !are_loopback(&addresses) {
        return Err(Failure::new(
            Exit::BadInput,
            format!("to listen on {}, it needs TLS and a users file", flags.listen),
        )
        .note("whoever can connect acts with this member's grants")
        .help("add --users, --cert and --key, after `sealbus gateway user`; or listen on 127.0.0.1")
        .help("on a network that you trust, --danger-plaintext takes the place of --cert and --key"));
    }
    let name = flags.name.clone().unwrap_or(DEFAULT_NAME.into());
    check_label("gateway", &name)?;
    if name.len() > MAX_NAME_BYTES {
        return Err(Failure::new(Exit::BadInput, format!("a gateway's name has at most {MAX_NAME_BYTES} characters")));
    }
    let (client, _metrics) = open(&home, &flags.port, &flags.monitoring).await?;
    let listener = Listener::bind_one_of(&addresses).await?;
    let stream = StreamName::parse_in(&flags.stream, home.identity()?.name.domain())?;
    let settings = |name| MqttSettings {
        home: home.clone(),
        stream: stream.clone(),
        name,
        files: files.clone(),
        paths: flags.paths,
    };
    // A gateway that was once named after its port keeps that name, whichever gateway starts first.
    let by_port = format!("port-{}", listener.address.port());
    let name = if flags.name.is_none() && Gateway::is_known(&home, &stream, &by_port) { by_port.clone() } else { name };
    let gateway = match Gateway::start(client.clone(), settings(name.clone())).await {
        Err(GatewayError::NameInUse(_)) if flags.name.is_none() && name != by_port => {
            let name = by_port;
            say!(
                "note: another gateway of {} runs in this home, so this one is as if with --name {name}",
                flags.stream
            );
            Gateway::start(client.clone(), settings(name)).await?
        }
        started => started?,
    };
    let (mut stop, (may_publish, may_subscribe)) = (StopSignal::listen()?, gateway.abilities());
    for (action, _) in [("publish", may_publish), ("subscribe", may_subscribe)].iter().filter(|(_, may)| !may) {
        say!("note: {} has no grant to {action}; until it gets one, clients that try to are refused", client.name());
    }
    if home.is_in_memory() {
        say!("note: this node is in memory, so its clients' sessions end with it");
    }
    let protocol = if files.tls.is_some() { "MQTT over TLS" } else { "MQTT" };
    say!("ready: {protocol} gateway for {}, listening on {}", flags.stream, listener.address);
    let dropped = gateway.run(listener, Box::pin(stop.requested())).await?;
    if dropped > 0 {
        say!("clients missed {} that they had no room for", counted(dropped, "message"));
    }
    Ok(())
}

async fn collect_phasors(home: &Home, flags: args::C37118) -> Result<(), Failure> {
    let mut devices = flags.connect;
    devices.iter_mut().for_each(|device| device.idcode = device.idcode.or(flags.idcode));
    if let Some(twice) = (1..devices.len()).find_map(|at| devices[..at].iter().find(|one| **one == devices[at])) {
        return Err(Failure::new(Exit::BadInput, format!("--connect names {twice} twice")));
    }
    if let Some(Err(error)) = flags.topic.as_ref().map(|topic| Event::opaque("")?.with_topic(topic)) {
        return Err(Failure::new(Exit::BadInput, error).at("--topic"));
    }
    let (count, devices) = (devices.len() as u64, Devices::bind(devices).await?);
    let (client, _metrics) = open(home, &flags.port, &flags.monitoring).await?;
    let (publisher, has_spool) = spooled_publisher(&client, &flags.stream, flags.spool).await?;
    let mut stop = StopSignal::listen()?;
    say!("ready: collecting from {} for {}", counted(count, "device"), flags.stream);
    let collector = Collector { publisher, has_spool, devices, wants_config3: flags.cfg3, topic: flags.topic };
    let (collected, outcome) = collector.run(Box::pin(stop.requested())).await;
    let CollectorStats { published, is_spooled, damaged_parts, damaged_bytes, refused, first_refusal } = collected;
    say!("published {} to {}", counted(published, "frame"), flags.stream);
    if is_spooled {
        say!("any others are in the spool, which the gateway delivers when it next runs");
    }
    if damaged_parts > 0 {
        say!("skipped {}, {} in all", counted(damaged_parts, "damaged part"), counted(damaged_bytes, "byte"));
    }
    outcome?;
    first_refusal
        .map_or(Ok(()), |error| Err(Failure::from(error).note(format!("it refused {}", counted(refused, "frame")))))
}

/// A publisher with the spool that was asked for, and whether it has one. The default spool is left out where there can
/// be none.
async fn spooled_publisher(client: &Client, stream: &str, asked: Option<u64>) -> Result<(Publisher, bool), Failure> {
    let bytes = Some(asked.unwrap_or(DEFAULT_SPOOL_BYTES)).filter(|bytes| *bytes > 0);
    match client.internal_with_spool(bytes)?.publisher(stream).await {
        Err(error @ (Error::Invalid(_) | Error::Storage(_))) if asked.is_none() => {
            let publisher = client.publisher(stream).await?;
            say!("warning: {error}; so frames that are read in an outage are lost if the gateway stops");
            Ok((publisher, false))
        }
        publisher => Ok((publisher?, bytes.is_some())),
    }
}

async fn serve_phasors(home: &Home, address: &str, flags: args::C37118) -> Result<(), Failure> {
    let options = values::filter(flags.filter.as_deref(), None)?
        .into_iter()
        .fold(SubscribeOptions::default(), SubscribeOptions::filter);
    let options = flags.rate.into_iter().fold(options, SubscribeOptions::rate);
    let options = flags.paths.into_iter().fold(options, SubscribeOptions::paths);
    let addresses = Listener::resolve(address).await?;
    if flags.allow.is_empty() && !are_loopback(&addresses) {
        return Err(Failure::new(
            Exit::BadInput,
            format!("to listen on {address}, it needs a list of allowed addresses"),
        )
        .note("C37.118 has no security, so whoever can connect reads the stream")
        .help("add --allow IP for each concentrator, or listen on 127.0.0.1"));
    }
    let (client, _metrics) = open(home, &flags.port, &flags.monitoring).await?;
    let listener = Listener::bind_one_of(&addresses).await?;
    let subscription = client.subscribe(&flags.stream, options).await?;
    let mut stop = StopSignal::listen()?;
    say!("ready: C37.118 gateway for {}, listening on {}", flags.stream, listener.address);
    let allowed = flags.allow.iter().map(|address| address.to_canonical()).collect();
    let server =
        Server { listener, subscription, serving: ServerOptions { idcode: flags.idcode, rate: flags.rate, allowed } };
    let losses = server.run(Box::pin(stop.requested())).await?;
    if losses > 0 {
        say!("frames were missing: see the {} above", counted(losses, "notice"));
    }
    Ok(())
}

fn are_loopback(addresses: &[SocketAddr]) -> bool {
    addresses.iter().all(|address| address.ip().to_canonical().is_loopback())
}

fn user(flags: &args::User) -> Result<(), Failure> {
    let mut line = String::new();
    if flags.password_stdin {
        io::stdin()
            .lock()
            .take(MAX_PASSWORD_BYTES + 2)
            .read_line(&mut line)
            .map_err(|error| Failure::new(Exit::BadInput, error))?;
    }
    let password = flags.password_stdin.then(|| line.trim_end_matches(['\r', '\n']));
    if password.is_some_and(|password| !(1..=MAX_PASSWORD_BYTES).contains(&(password.len() as u64))) {
        return Err(Failure::new(Exit::BadInput, "the password is one line of 1 to 1,024 bytes on standard input"));
    }
    values::filter(flags.filter.as_deref(), None)?;
    let args::User { name, publish, subscribe, filter, certificate, .. } = flags;
    let user = NewUser { name, password, has_certificate: *certificate, filter: filter.as_deref(), publish, subscribe };
    let Some(password) = save_user(&flags.users, &user)? else {
        say!("saved {} in {}", flags.name, flags.users.display());
        return Ok(());
    };
    say!("saved {} in {}; its password, which cannot be shown again, is:", flags.name, flags.users.display());
    Ok(writeln!(io::stdout(), "{password}")?)
}
