//! The arguments for streams.

use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{Arg, Args, Subcommand, ValueEnum};
use sealbus_crypto::stack::StackRequest;
use sealbus_model::{Bandwidth, Rate, parse_duration};

use super::{Carrying, Discard, broker, mesh};
use crate::values;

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
    /// How much the relay keeps [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub(crate) retain_size: Option<u64>,
    /// With --retain 0 or in a mesh, what a subscriber that falls behind causes [default: gap]
    #[arg(long, value_enum)]
    pub(crate) overflow: Option<Overflow>,
    /// The relay for publishers that attach at none [default: a separate relay, or else the built-in one]
    #[arg(long, value_name = "NAME")]
    pub(crate) relay: Option<String>,
    /// Let other domains' publishers learn the filters and pseudonym keys of the views that they apply
    #[arg(long, value_name = "no", num_args = 0..=1, require_equals = true, default_missing_value = "yes")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub(crate) trust_foreign_publishers: Option<bool>,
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

/// The defaults in the flags' help are those of `stream add`. In `stream set` an absent flag changes nothing.
fn without_default(flag: Arg) -> Arg {
    let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
    match help.split_once(" [default:") {
        Some((meaning, _)) => flag.help(meaning.to_owned()),
        None => flag,
    }
}
