//! The arguments of `stream`.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{Arg, Args, Subcommand, ValueEnum};
use sealbus_authority::MeshOptions;
use sealbus_crypto::stack::StackRequest;
use sealbus_model::mesh::Attribute;
use sealbus_model::{Bandwidth, Rate, TrafficShape, parse_duration};
use sealbus_proto::wire::mesh;

use crate::args::common::{Discard, Json};
use crate::values;

/// A subcommand of `stream`.
#[derive(Subcommand)]
pub(crate) enum StreamCommand {
    /// Add a stream
    Add(Stream),
    /// Change a stream while it runs. Settings that are left out stay as they are
    #[command(mut_args = without_default)]
    Set {
        #[command(flatten)]
        discard: Discard,
        #[command(flatten)]
        stream: Stream,
    },
    /// Print the least that a stream's carrier must allow its members, for the server's configuration
    Permissions {
        /// The stream's name
        name: String,
        #[command(flatten)]
        json: Json,
    },
    /// Remove a stream, with its grants and its logs
    Remove {
        /// The stream's name
        name: String,
        #[command(flatten)]
        discard: Discard,
    },
}

/// The arguments that `stream add` and `stream set` share.
#[derive(Args)]
pub(crate) struct Stream {
    /// The stream's name
    pub(crate) name: String,
    /// How events are delivered [default: relay]
    #[arg(long, value_enum)]
    pub(crate) mode: Option<Mode>,
    /// Make keys follow up to three fields or $topic.N, for many tenants, last values and erasure [default: none]
    #[arg(long, value_name = "A[,B[,C]]|none", value_parser = values::partition_by)]
    pub(crate) partition_by: Option<values::PartitionBy>,
    /// Ticks per second, by event time. Subscribers can then ask for less
    #[arg(long, value_name = "HZ")]
    pub(crate) rate: Option<Rate>,
    /// What relays hold each publisher to, and what a subscription reserves on links; 0 for no limit [default: 0]
    #[arg(long, value_name = "RATE")]
    pub(crate) bandwidth: Option<Bandwidth>,
    /// Modules from `sealbus module list`, in order, as in pad:to=256,aes-256-gcm,ml-dsa-65 [default:
    /// pad,aes-256-gcm,ed25519]
    #[arg(long, value_name = "M,M...")]
    pub(crate) stack: Option<StackRequest>,
    /// Give every view a new key this often; 0 for never [default: 0]
    #[arg(long, value_name = "TIME|0", value_parser = parse_duration)]
    pub(crate) rotate_every: Option<Duration>,
    /// How long members and relays go on without the authority [default: 24h]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub(crate) lease: Option<Duration>,
    /// How long the relay keeps events; 0 for no log [default: 24h]
    #[arg(long, value_name = "TIME|0", value_parser = parse_duration)]
    pub(crate) retain: Option<Duration>,
    /// The most that a relay keeps, even if that cuts --retain short; 0 for no limit [default: 0]
    #[arg(long, value_name = "SIZE|0", value_parser = values::size)]
    pub(crate) retain_size: Option<u64>,
    /// How many relays each keep the whole log, and repair it from each other [default: 1]
    #[arg(long, value_name = "N")]
    pub(crate) copies: Option<u8>,
    /// With --retain 0 or in a mesh, what a subscriber that falls behind causes [default: gap]
    #[arg(long, value_enum)]
    pub(crate) overflow: Option<Overflow>,
    /// The relay for publishers that attach at none; the log moves with it [default: a separate relay, or else the
    /// built-in one]
    #[arg(long, value_name = "NAME")]
    pub(crate) relay: Option<String>,
    /// Let other domains' publishers learn the filters and pseudonym keys of the views that they apply
    #[arg(long, value_name = "no", num_args = 0..=1, require_equals = true, default_missing_value = "yes")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub(crate) trust_foreign_publishers: Option<bool>,
    #[command(flatten, next_help_heading = "On NATS or an MQTT broker")]
    pub(crate) carrier_flags: CarrierFlags,
    #[command(flatten, next_help_heading = "In broker mode")]
    pub(crate) broker_flags: BrokerFlags,
    #[command(flatten, next_help_heading = "In mesh mode")]
    pub(crate) mesh_flags: MeshFlags,
}

/// The arguments of `erase`.
#[derive(Args)]
pub(crate) struct Erase {
    /// A partitioned stream
    pub(crate) stream: String,
    /// The partitions, by = or IN on its leading partition fields
    #[arg(long = "where", value_name = "FILTER", allow_hyphen_values = true)]
    pub(crate) filter: String,
    #[command(flatten)]
    pub(crate) discard: Discard,
    #[command(flatten)]
    pub(crate) json: Json,
}

/// A value of `--mode`.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Mode {
    /// Publishers seal a copy for each view, and subscribers filter
    Relay,
    /// An attested broker applies grants and filters
    Broker,
    /// Subscribers forward to each other, and a key opens only the events that match it
    Mesh,
}

/// A value of `--overflow`.
#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Overflow {
    /// It is told what it missed
    Gap,
    /// Publishers wait for it
    Block,
}

/// The flags for a stream on NATS or MQTT. The URL is parsed later, because clap's own errors would repeat it with its
/// password.
#[derive(Args)]
pub(crate) struct CarrierFlags {
    /// Use this in place of relays: nats://HOST[,HOST...] or mqtt://HOST; with TLS, tls:// or mqtts://
    #[arg(long, value_name = "URL")]
    pub(crate) via: Option<String>,
    /// What the stream's members log in with: a NATS .creds file or nkey seed, or TOML with any of user, password,
    /// token, and the files nats_creds, nkey, ca, certificate and key
    #[arg(long, value_name = "FILE")]
    pub(crate) via_credentials: Option<PathBuf>,
    /// What the authority sets the carrier up with, in the same form. No member is given it
    #[arg(long, value_name = "FILE")]
    pub(crate) via_setup_credentials: Option<PathBuf>,
    /// The JetStream domain that keeps the log; '' for that of the server [default: '']
    #[arg(long, value_name = "NAME")]
    pub(crate) via_domain: Option<String>,
    /// How many servers JetStream keeps the stream on [default: 1]
    #[arg(long, value_name = "N")]
    pub(crate) replicas: Option<u8>,
    /// The carrier's limit on one message [default: what it states, or 1MiB]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub(crate) via_limit: Option<u64>,
    /// The most messages a second that one connection sends to an MQTT broker; 0 for no limit [default: 0]
    #[arg(long, value_name = "N")]
    pub(crate) via_rate: Option<u32>,
    /// The most that one connection sends to an MQTT broker, as in 500kB/s; 0 for no limit [default: 0]
    #[arg(long, value_name = "RATE")]
    pub(crate) via_bandwidth: Option<Bandwidth>,
    #[command(flatten)]
    pub(crate) dangers: CarrierDangers,
}

/// The flags that accept unsafe credentials for a carrier.
#[derive(Args, Clone, Copy)]
pub(crate) struct CarrierDangers {
    /// Send the carrier's password or token across a network without TLS
    #[arg(long)]
    pub(crate) danger_plaintext: bool,
    /// Give members credentials with which any of them can delete the stream's log
    #[arg(long)]
    pub(crate) danger_share_setup: bool,
}

/// The flags for a stream in broker mode.
#[derive(Args)]
pub(crate) struct BrokerFlags {
    /// The broker that keeps its log [default: the first that it accepts]
    #[arg(long, value_name = "NAME")]
    pub(crate) broker: Option<String>,
    /// Hide matches from the host, by sending each subscriber cells at a constant rate, as in 1KiB@20Hz [default: off]
    #[arg(long, value_name = "SIZE@RATE|off", value_parser = shape)]
    pub(crate) shape: Option<ShapeOrOff>,
    /// Let an event into another domain only as its publisher's --share says
    #[arg(long, value_name = "no", num_args = 0..=1, require_equals = true, default_missing_value = "yes")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub(crate) share_per_event: Option<bool>,
    /// Accept a broker with no attestation, whose machine can read everything
    #[arg(long, value_name = "no", num_args = 0..=1, require_equals = true, default_missing_value = "yes")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub(crate) trust_broker: Option<bool>,
    /// Accept a simulated broker, whose host can read everything
    #[arg(long, value_name = "no", num_args = 0..=1, require_equals = true, default_missing_value = "yes")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub(crate) danger_simulated: Option<bool>,
}

/// A value of `--shape`, which is `None` for `off`.
#[derive(Clone, Copy)]
pub(crate) struct ShapeOrOff(pub(crate) Option<TrafficShape>);

fn shape(text: &str) -> Result<ShapeOrOff, sealbus_model::TrafficShapeError> {
    (!["off", "0"].contains(&text)).then(|| text.parse()).transpose().map(ShapeOrOff)
}

/// The flags for a stream in mesh mode.
#[derive(Args)]
pub(crate) struct MeshFlags {
    /// What grants can test and peers route on: location (a string), code=prefix:4, host=suffix:8, temp=-20..44/4 (a
    /// number from -20 to below 44, in cells 4 wide) or bed=int:0..500/1 (a whole number). May be repeated
    #[arg(long, value_name = "SPEC")]
    index: Vec<Attribute>,
    /// How long a set of keys lasts. Without the authority, the mesh runs for one to two of these [default: 10m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    epoch: Option<Duration>,
    /// How peers choose what to send on [default: flooding]
    #[arg(long, value_enum)]
    routing: Option<Strategy>,
    /// How many levels of each attribute peers route on, and so can learn; 1 to 8 [default: 4]
    #[arg(long, value_name = "N")]
    routing_depth: Option<u8>,
    /// Make a new capsule after this many events of a cell. 1 hides which events share a cell, and is very slow; 0 for
    /// no limit [default: 0]
    #[arg(long, value_name = "N")]
    events_per_capsule: Option<u64>,
}

/// A value of `--routing`.
#[derive(Clone, Copy, ValueEnum)]
enum Strategy {
    /// A peer sends all its children what matches its own credential, which they thus learn
    Flooding,
    /// A peer sends each child only what it needs, and learns one part of that child's range
    MultiCredential,
}

impl MeshFlags {
    pub(crate) fn into_options(self, mode: Option<Mode>) -> MeshOptions {
        MeshOptions {
            is_mesh: mode.map(|mode| mode == Mode::Mesh),
            index: Some(self.index).filter(|index| !index.is_empty()),
            depth: self.routing_depth,
            epoch: self.epoch,
            strategy: self.routing.map(|strategy| match strategy {
                Strategy::Flooding => mesh::Strategy::Flooding,
                Strategy::MultiCredential => mesh::Strategy::MultiCredential,
            }),
            events_per_capsule: self.events_per_capsule,
        }
    }
}

/// Takes the default out of a flag's help. The defaults are those of `stream add`, and in `stream set` an absent flag
/// changes nothing.
fn without_default(flag: Arg) -> Arg {
    let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
    match help.split_once(" [default:") {
        Some((meaning, _)) => flag.help(meaning.to_owned()),
        None => flag,
    }
}
