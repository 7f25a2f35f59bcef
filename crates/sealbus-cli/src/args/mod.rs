//! The command line.

mod bench;
mod broker;
mod examples;
mod gateway;
mod input;
mod mesh;
mod network;
mod operations;
mod scale;
mod upkeep;

use std::path::PathBuf;
use std::time::Duration;

pub(crate) use bench::Bench;
pub(crate) use broker::{AttestCommand, Broker, Verify};
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
pub(crate) use gateway::{C37118, GatewayCommand, MeshPort, Mqtt, User};
pub(crate) use input::Input;
pub(crate) use network::{Attach, ChildLimits, Ends, Limit, LinkCommand};
pub(crate) use operations::{Apply, AuditCommand, AuditSource, Backup, Doctor, LogFormat, Monitoring, Period, Restore};
pub(crate) use scale::{Carrying, StoreCommand};
use sealbus::StartAt;
use sealbus_crypto::Digest;
use sealbus_crypto::stack::StackRequest;
use sealbus_model::{Bandwidth, Domain, Filter, Rate, Time, parse_duration};
pub(crate) use upkeep::{ModuleCommand, ModuleFiles, PadCommand, RootAlgorithm, RootCommand};

use crate::values;

const AFTER_HELP: &str = "\
Getting started:
  sealbus init acme
  sealbus serve &
  sealbus stream add weather
  sealbus pub weather readings.csv
  sealbus sub weather --from start

Exit codes: 0 done; 2 wrong usage or bad input; 3 denied or revoked; 4 unreachable; 5 finished, but with a gap or an \
event that could not be opened; 1 anything else.";

pub(crate) fn command() -> clap::Command {
    examples::add(Arguments::command(), "")
}

pub(crate) fn parse() -> Arguments {
    Arguments::from_arg_matches(&command().get_matches()).unwrap_or_else(|error| error.exit())
}

/// Publish/subscribe between organisations, over infrastructure that cannot read or forge the data.
#[derive(Parser)]
#[command(name = "sealbus", version, after_help = AFTER_HELP, max_term_width = 110)]
pub(crate) struct Arguments {
    /// This node's folder [default: ~/.sealbus]
    #[arg(long, global = true, env = "SEALBUS_HOME", value_name = "DIR", display_order = 100)]
    pub(crate) home: Option<PathBuf>,
    /// Log connections as they fail and end
    #[arg(short, long, global = true, display_order = 101)]
    pub(crate) verbose: bool,
    /// How logs are written, on standard error
    #[arg(long, global = true, env = "SEALBUS_LOG_FORMAT", value_enum, default_value_t = LogFormat::Text)]
    #[arg(value_name = "text|json", hide_possible_values = true, display_order = 102)]
    pub(crate) log_format: LogFormat,
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run a whole working system in a temporary folder
    Demo {
        /// Keep it running afterwards, with its console open
        #[arg(long, value_name = "ADDR", num_args = 0..=1, default_missing_value = "127.0.0.1:0", value_parser = values::address)]
        console: Option<String>,
    },
    /// Make a domain, with this home as its authority
    Init {
        /// The organisation's name, such as acme
        domain: Domain,
        #[command(flatten)]
        addresses: Addresses,
        /// Trust this approval key, from `sealbus module keygen`, for modules [default: make one in the home]
        #[arg(long, value_name = "FINGERPRINT", value_parser = values::fingerprint)]
        approver: Option<Digest>,
    },
    /// Run the authority, with a relay of its own unless told otherwise
    Serve(Serve),
    /// Move the domain to PostgreSQL, where several servers can share it
    #[command(subcommand)]
    Store(StoreCommand),
    /// Write a secret, single-use file with which a member, a relay, a broker or another authority joins
    Invite(Invite),
    /// Join a domain with an invite
    Join {
        /// The invite, or - for standard input
        file: PathBuf,
    },
    /// Run a relay, in a home that joined as one
    Relay {
        #[command(flatten)]
        addresses: Addresses,
        /// Open no port. It dials its neighbours, and no member can attach to it
        #[arg(long, conflicts_with_all = ["listen", "advertise"])]
        no_listen: bool,
        #[command(flatten)]
        monitoring: Monitoring,
    },
    /// Run a broker, in a home that joined as one
    Broker(Broker),
    /// Say which code brokers may run, or check evidence
    #[command(subcommand)]
    Attest(AttestCommand),
    /// Declare, remove or list links between relays
    #[command(subcommand)]
    Link(LinkCommand),
    /// Change the relays at which a member attaches, or at which another domain's links may end
    Attach(Attach),
    /// Change what a child authority may do
    Limit(Limit),
    /// Add a stream, or change one
    #[command(subcommand)]
    Stream(StreamCommand),
    /// Let a member or role publish or subscribe
    Grant(Grant),
    /// End a member, a peering, someone's grants on a stream, or one grant
    Revoke(Revoke),
    /// Give every view of a stream a new key, and a mesh a new master secret
    Rotate {
        /// The stream
        stream: String,
        #[command(flatten)]
        json: Json,
    },
    /// Print the domain's streams and grants, as TOML
    Export,
    /// Make the streams and grants what a file says, in one change. Grants that it lacks are revoked
    Apply(Apply),
    /// Add, list or ban security modules
    #[command(subcommand)]
    Module(ModuleCommand),
    /// Replace the key or the module of a node's link to the authority
    #[command(subcommand)]
    Pad(PadCommand),
    /// Replace the domain's root key
    #[command(subcommand)]
    Root(RootCommand),
    /// Show what someone would get of a file's events, as `sub` prints it
    Preview(Preview),
    /// List grants
    Grants {
        /// Only those on this stream
        stream: Option<String>,
        #[command(flatten)]
        json: Json,
    },
    /// List members and relays
    Members(Json),
    /// List peers, children and the parent, with their fingerprints
    Peers(Json),
    /// List streams
    Streams(Json),
    /// Publish a file, or standard input
    Pub(Publish),
    /// Print a stream's events
    Sub(Subscribe),
    /// Let MQTT clients or IEEE C37.118 equipment use a stream as they are
    #[command(subcommand)]
    Gateway(GatewayCommand),
    /// Show this node's standing, and in an authority's home what each process really uses
    Status {
        /// In an authority's home: forget the alarms, after showing them
        #[arg(long)]
        clear_alarms: bool,
        #[command(flatten)]
        json: Json,
    },
    /// Explain why nothing arrives, and what to do about it
    Doctor(Doctor),
    /// Read, export or verify the record of every change
    #[command(subcommand)]
    Audit(AuditCommand),
    /// Write an encrypted copy of the authority, whether or not it is running
    Backup(Backup),
    /// Bring an authority back from a backup, into an empty home
    Restore(Restore),
    /// Measure a stream's latency and throughput, from this member through the deployment and back
    Bench(Bench),
    /// Show what a relay sees of a stream
    Inspect {
        /// The stream
        stream: String,
        /// How many of the newest batches to show
        #[arg(long, default_value_t = 20, value_name = "N")]
        count: usize,
        #[command(flatten)]
        json: Json,
    },
    /// Print a script that completes these commands in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write a manual page for each command
    Man {
        /// The folder, which is made if it does not exist
        folder: PathBuf,
    },
}

#[derive(Args)]
pub(crate) struct Json {
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct Addresses {
    /// Where to listen. It is remembered [default: 127.0.0.1:7420, or 127.0.0.1:7421 for a relay or a broker]
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    pub(crate) listen: Option<String>,
    /// The address that other nodes are told to dial. It is remembered [default: the one listened on]
    #[arg(long, value_name = "ADDR", value_parser = values::advertised_address)]
    pub(crate) advertise: Option<String>,
}

#[derive(Args)]
pub(crate) struct Serve {
    #[command(flatten)]
    pub(crate) addresses: Addresses,
    /// Leave streams to separate relays
    #[arg(long)]
    pub(crate) no_relay: bool,
    /// Keep the domain in this PostgreSQL database, after moving it there as `sealbus store move` does. It is remembered
    #[arg(long, value_name = "URL")]
    pub(crate) store: Option<String>,
    /// How long certificates last. They renew at half-life [default: 7d, or twice the longest lease]
    #[arg(long, value_name = "TIME", value_parser = values::at_least::<4>)]
    pub(crate) certificate_lifetime: Option<Duration>,
    /// Serve a web page that shows the system, and print its link
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    pub(crate) console: Option<String>,
    #[command(flatten)]
    pub(crate) monitoring: Monitoring,
}

#[derive(Args)]
pub(crate) struct Invite {
    /// The new node's name. For a peer, its domain's
    #[arg(required_unless_present = "from")]
    pub(crate) name: Option<String>,
    /// Invite many: a name on each line, followed by any roles of its own
    #[arg(long, value_name = "FILE", conflicts_with = "name")]
    pub(crate) from: Option<PathBuf>,
    /// The file to write, which must not exist. With --from, a folder for NAME.invite
    #[arg(long, value_name = "FILE")]
    pub(crate) out: PathBuf,
    /// What the node is
    #[arg(long, value_enum, default_value_t = Kind::Member)]
    pub(crate) kind: Kind,
    /// A role for the member, or one of the only roles that a child authority may give. May be repeated
    #[arg(long = "role", value_name = "ROLE")]
    pub(crate) roles: Vec<String>,
    /// A relay at which the member attaches, or at which the other authority's links may end. May be repeated [default:
    /// any]
    #[arg(long, value_name = "RELAY")]
    pub(crate) at: Vec<String>,
    /// How long the invite can be used
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = values::at_least::<1>)]
    pub(crate) expires: Duration,
    /// The size of the link's pad. Each change of its key or module takes 256 bytes
    #[arg(long, value_name = "SIZE", default_value = "16KiB", value_parser = values::size)]
    pub(crate) pad: u64,
    #[command(flatten, next_help_heading = "Limits on a child authority")]
    pub(crate) limits: ChildLimits,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Kind {
    /// A device, a program or a person
    Member,
    /// It stores and forwards what it cannot read
    Relay,
    /// It matches events to filters, inside an enclave
    Broker,
    /// A child of this authority, with members and streams of its own
    Authority,
    /// The authority of another organisation
    Peer,
}

#[derive(Subcommand)]
pub(crate) enum StreamCommand {
    /// Add a stream
    Add(Stream),
    /// Change a stream while it runs. Settings that are left out stay as they are
    Set(Stream),
}

#[derive(Args)]
pub(crate) struct Stream {
    /// The stream's name
    pub(crate) name: String,
    /// How events are delivered [default: relay]
    #[arg(long, value_enum)]
    pub(crate) mode: Option<Mode>,
    /// Ticks per second, by event time. Subscribers can then ask for less
    #[arg(long, value_name = "HZ")]
    pub(crate) rate: Option<Rate>,
    /// What relays hold each publisher to, and what a subscription reserves on links; 0 for no limit [default: 0]
    #[arg(long, value_name = "RATE")]
    pub(crate) bandwidth: Option<Bandwidth>,
    /// Modules from `sealbus module list`, in order, as in pad:to=256,aes-256-gcm,ml-dsa-65 [default:
    /// aes-256-gcm,ed25519]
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
    /// How much the relay keeps [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub(crate) retain_size: Option<u64>,
    /// With --retain 0 or in a mesh, what a subscriber that falls behind causes [default: gap]
    #[arg(long, value_enum)]
    pub(crate) overflow: Option<Overflow>,
    /// The relay for publishers that attach at none [default: a separate relay, or else the built-in one]
    #[arg(long, value_name = "NAME")]
    pub(crate) relay: Option<String>,
    #[command(flatten, next_help_heading = "On NATS or an MQTT broker")]
    pub(crate) carrying: Carrying,
    #[command(flatten, next_help_heading = "In broker mode")]
    pub(crate) brokering: broker::Brokering,
    #[command(flatten, next_help_heading = "In mesh mode")]
    pub(crate) meshing: mesh::Meshing,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Mode {
    /// Publishers seal a copy for each view, and subscribers filter
    Relay,
    /// An attested broker applies grants and filters
    Broker,
    /// Subscribers forward to each other, and a key opens only the events that match it
    Mesh,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Overflow {
    /// It is told what it missed
    Gap,
    /// Publishers wait for it
    Block,
}

#[derive(Args)]
pub(crate) struct Grant {
    /// A member or role:NAME, with @DOMAIN if foreign; or a peer or child, which can then grant within these limits
    pub(crate) who: String,
    /// What they may do
    #[arg(value_enum)]
    pub(crate) action: Action,
    /// The stream
    pub(crate) stream: String,
    #[command(flatten)]
    pub(crate) limits: Limits,
    /// Only events whose topic matches, as in plant/+/boiler/#
    #[arg(long, value_name = "FILTER", value_parser = values::topic_filter)]
    pub(crate) topic: Option<Filter>,
    /// Only for the member with these keys, as `sealbus status` shows in its home. Its own authority then cannot read
    #[arg(long, value_name = "FINGERPRINT", value_parser = values::fingerprint)]
    pub(crate) pin: Option<Digest>,
    #[command(flatten)]
    pub(crate) json: Json,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Action {
    Publish,
    Subscribe,
}

#[derive(Args)]
pub(crate) struct Limits {
    /// Only events that match this SQL expression
    #[arg(long = "where", value_name = "FILTER", allow_hyphen_values = true)]
    pub(crate) filter: Option<String>,
    /// Only these fields. $topic and $time are hidden too, unless named
    #[arg(long, value_name = "A,B.C")]
    pub(crate) fields: Option<String>,
    /// Only the ticks that this lower rate selects
    #[arg(long, value_name = "HZ")]
    pub(crate) rate: Option<Rate>,
    /// Show this field as a keyed hash, which is stable within this grant only. May be repeated
    #[arg(long = "pseudonym", value_name = "FIELD")]
    pub(crate) pseudonyms: Vec<String>,
    /// When the grant ends: a time, or a duration from now
    #[arg(long, value_name = "TIME", value_parser = values::future_time)]
    pub(crate) until: Option<Time>,
    /// Include retained events, as far back as the view exists
    #[arg(long)]
    pub(crate) history: bool,
    /// Replace their other grants for this action on this stream, and not add to them
    #[arg(long)]
    pub(crate) replace: bool,
}

#[derive(Args)]
pub(crate) struct Revoke {
    /// A member, a relay, a peer, a child or role:NAME. Without a stream, any but a role is removed from the domain
    #[arg(required_unless_present = "grant")]
    pub(crate) who: Option<String>,
    /// End only their grants on this stream
    pub(crate) stream: Option<String>,
    /// End one grant, by the id that `sealbus grants` shows
    #[arg(long, value_name = "ID", conflicts_with = "who")]
    pub(crate) grant: Option<u64>,
    #[command(flatten)]
    pub(crate) json: Json,
}

#[derive(Args)]
pub(crate) struct Preview {
    /// A member, or role:NAME
    pub(crate) who: String,
    /// The stream
    pub(crate) stream: String,
    /// The events, or - for standard input
    pub(crate) file: PathBuf,
    #[command(flatten, next_help_heading = "A grant to try, on top of those they have")]
    pub(crate) limits: Limits,
    /// What `grant` calls --topic: only events whose topic matches, as in plant/+/boiler/#
    #[arg(long, value_name = "FILTER", value_parser = values::topic_filter)]
    pub(crate) grant_topic: Option<Filter>,
    #[command(flatten, next_help_heading = "Reading the file")]
    pub(crate) input: Input,
}

#[derive(Args)]
pub(crate) struct Publish {
    /// The stream
    pub(crate) stream: String,
    /// The events [default: standard input]
    pub(crate) file: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) input: Input,
    /// Pace the events by their times, or by the stream's rate if they have none
    #[arg(long)]
    pub(crate) realtime: bool,
    /// Go on after the file's last acknowledged event
    #[arg(long, requires = "file")]
    pub(crate) resume: bool,
    #[command(flatten)]
    pub(crate) json: Json,
    #[command(flatten, next_help_heading = "On a stream in mesh mode")]
    pub(crate) port: mesh::PeerPort,
}

#[derive(Args)]
pub(crate) struct Subscribe {
    /// The stream
    pub(crate) stream: String,
    /// Only events that match this SQL expression
    #[arg(long = "where", value_name = "FILTER", allow_hyphen_values = true)]
    pub(crate) filter: Option<String>,
    /// Only events whose topic matches, as in plant/+/boiler/#
    #[arg(long, value_name = "FILTER", value_parser = values::topic_filter)]
    pub(crate) topic: Option<Filter>,
    /// Only the ticks that this lower rate selects. Relays drop the rest
    #[arg(long, value_name = "HZ")]
    pub(crate) rate: Option<Rate>,
    /// Read by this many paths that share no relay, and take the first good copy [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=8))]
    pub(crate) paths: Option<u8>,
    /// Take only paths whose links declare no more than this in sum
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub(crate) max_latency: Option<Duration>,
    /// Remember the position under this name, and resume from it
    #[arg(long, value_name = "NAME")]
    pub(crate) durable: Option<String>,
    /// Where to begin, by when events were published. TIME may be a duration ago, such as 15m
    #[arg(long, value_name = "start|now|TIME", default_value = "now", value_parser = values::start)]
    pub(crate) from: StartAt,
    /// Stop at the end of the log
    #[arg(long)]
    pub(crate) no_follow: bool,
    /// Stop after this many events
    #[arg(long, value_name = "N")]
    pub(crate) count: Option<u64>,
    /// Stop after this long without an event
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub(crate) idle: Option<Duration>,
    /// How to print events
    #[arg(long, value_enum, default_value_t = OutputFormat::Jsonl)]
    pub(crate) format: OutputFormat,
    /// Add each event's publisher, sequence number, time and topic
    #[arg(long)]
    pub(crate) meta: bool,
    #[command(flatten, next_help_heading = "On a stream in mesh mode")]
    pub(crate) port: mesh::PeerPort,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum OutputFormat {
    /// One JSON object on each line; an opaque event as {"$base64": ...}
    Jsonl,
    /// The first event's fields are the columns
    Csv,
    /// Opaque events as they are, one on each line
    Lines,
    /// IEEE C37.118 data frames, after their configuration
    C37118,
}
