//! The arguments of the gateways.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::{ArgGroup, Args, Subcommand};
use sealbus_gateway::c37118::Device;
use sealbus_model::{Rate, TopicFilter};

use crate::args::common::Monitoring;
use crate::values;

/// A subcommand of `gateway`.
#[derive(Subcommand)]
pub(crate) enum GatewayCommand {
    /// Be an MQTT 3.1, 3.1.1 and 5 server whose topics are those of a stream
    Mqtt(Mqtt),
    /// Publish what IEEE C37.118 devices send, or serve a stream to concentrators
    C37118(C37118),
    /// Add a device to an MQTT gateway's users file, or give it a new password
    User(User),
}

/// The arguments of `gateway mqtt`.
#[derive(Args)]
pub(crate) struct Mqtt {
    /// The stream
    pub(crate) stream: String,
    /// Where to listen, for MQTT and for MQTT over WebSocket. Beyond loopback it needs --users, --cert and --key
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:1883", value_parser = values::address)]
    pub(crate) listen: String,
    /// Who may connect, and each one's topics, as `sealbus gateway user` writes it. Changes apply while it runs
    #[arg(long, value_name = "FILE")]
    pub(crate) users: Option<PathBuf>,
    /// The TLS certificate chain, in PEM. Changes apply while it runs
    #[arg(long, value_name = "FILE", requires = "key")]
    pub(crate) cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "cert")]
    pub(crate) key: Option<PathBuf>,
    /// Accept clients' certificates under these, in PEM. A certificate's common name is the user's name
    #[arg(long, value_name = "FILE", requires_all = ["cert", "users"])]
    pub(crate) client_ca: Option<PathBuf>,
    /// Listen beyond loopback without TLS, so that passwords and messages cross the network in the clear
    #[arg(long, requires = "users", conflicts_with = "cert")]
    pub(crate) danger_plaintext: bool,
    /// Keeps its sessions apart from those of other gateways of this stream in this home [default: default]
    #[arg(long)]
    pub(crate) name: Option<String>,
    /// Read by this many paths that share no relay [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=8))]
    pub(crate) paths: Option<u8>,
    #[command(flatten)]
    pub(crate) monitoring: Monitoring,
    #[command(flatten, next_help_heading = "On a stream in mesh mode")]
    pub(crate) port: MeshPort,
}

/// The arguments of `gateway c37118`.
#[derive(Args)]
#[command(group(ArgGroup::new("direction").required(true).args(["connect", "listen"])))]
pub(crate) struct C37118 {
    /// The stream
    pub(crate) stream: String,
    /// A device to collect from, with commands over TCP unless it says udp://. ADDR is the UDP port or the multicast
    /// GROUP:PORT to which it is set to send. Without a PORT it is sent no commands. May be repeated
    #[arg(long, value_name = "[udp://]HOST[:PORT][/IDCODE][,data=ADDR]")]
    pub(crate) connect: Vec<Device>,
    /// Where to serve concentrators, over TCP
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    pub(crate) listen: Option<String>,
    /// With --connect, the IDCODE of devices that name none [default: 1]. With --listen, serve only this source
    #[arg(long, value_name = "N")]
    pub(crate) idcode: Option<u16>,
    /// Ask devices for CFG-3 rather than CFG-2
    #[arg(long, conflicts_with = "listen", help_heading = "With --connect")]
    pub(crate) cfg3: bool,
    /// Give each frame this topic
    #[arg(long, conflicts_with = "listen", help_heading = "With --connect")]
    pub(crate) topic: Option<String>,
    /// Keep up to this much on disk while frames cannot be delivered; 0 for nothing [default: 1GiB]
    #[arg(long, value_name = "SIZE|0", value_parser = values::size, conflicts_with = "listen", help_heading = "With --connect")]
    pub(crate) spool: Option<u64>,
    /// Take connections only from this address. Beyond loopback it is required. May be repeated
    #[arg(long, value_name = "IP", value_parser = one_address, conflicts_with = "connect", help_heading = "With --listen")]
    pub(crate) allow: Vec<IpAddr>,
    /// Only frames that match this SQL expression
    #[arg(long = "where", value_name = "FILTER", conflicts_with = "connect", help_heading = "With --listen")]
    pub(crate) filter: Option<String>,
    /// Only the ticks that this lower rate selects
    #[arg(long, value_name = "HZ", conflicts_with = "connect", help_heading = "With --listen")]
    pub(crate) rate: Option<Rate>,
    /// Read by this many paths that share no relay [default: 1]
    #[arg(long, value_name = "N", conflicts_with = "connect", help_heading = "With --listen")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=8))]
    pub(crate) paths: Option<u8>,
    #[command(flatten)]
    pub(crate) monitoring: Monitoring,
    #[command(flatten, next_help_heading = "On a stream in mesh mode")]
    pub(crate) port: MeshPort,
}

/// The arguments of `gateway user`.
#[derive(Args)]
pub(crate) struct User {
    /// The name that it connects with
    pub(crate) name: String,
    /// The users file, which is made if it does not exist
    #[arg(long, value_name = "FILE")]
    pub(crate) users: PathBuf,
    /// Topics on which it may publish. May be repeated
    #[arg(long, value_name = "FILTER")]
    pub(crate) publish: Vec<TopicFilter>,
    /// What its messages must also match, as an SQL expression
    #[arg(long = "where", value_name = "FILTER")]
    pub(crate) filter: Option<String>,
    /// Topics that it may read. May be repeated
    #[arg(long, value_name = "FILTER")]
    pub(crate) subscribe: Vec<TopicFilter>,
    /// It logs in with a certificate whose common name is NAME, and needs a password only with --password-stdin
    #[arg(long)]
    pub(crate) certificate: bool,
    /// Take the password that it already has from standard input [default: generate one, and print it]
    #[arg(long)]
    pub(crate) password_stdin: bool,
}

/// The flags for the ports that a gateway opens in a mesh. They have a prefix, since `--listen` is the gateway's own.
#[derive(Args)]
pub(crate) struct MeshPort {
    /// Where to listen for other peers. Use port 0, since each direction takes a port [default: 127.0.0.1:0]
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    pub(crate) mesh_listen: Option<String>,
    /// The address that they are told to dial; port 0 stands for the one listened on [default: the one listened on]
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    pub(crate) mesh_advertise: Option<String>,
}

fn one_address(text: &str) -> Result<IpAddr, &'static str> {
    let address = text.parse::<IpAddr>().ok().filter(|address| !address.is_unspecified());
    address.ok_or("it is the IP address of one concentrator, and not a range or a name; repeat --allow for each")
}
