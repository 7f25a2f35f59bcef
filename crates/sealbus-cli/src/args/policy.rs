//! The arguments for streams and grants.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};
use sealbus_crypto::Digest;
use sealbus_crypto::stack::StackRequest;
use sealbus_model::{Bandwidth, Filter, Rate, Time, parse_duration};

use super::{Carrying, Input, Json, broker, mesh};
use crate::values;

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
