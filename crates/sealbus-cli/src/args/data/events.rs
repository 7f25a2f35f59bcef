//! The arguments of `pub` and `sub`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use sealbus::{Client, StartAt};
use sealbus_model::{Filter, Rate, parse_duration};

use crate::args::common::Json;
use crate::args::input::Input;
use crate::values;

/// The arguments of `pub`.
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
    /// Keep up to this much on disk while events cannot be delivered, and first deliver what is there
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub(crate) spool: Option<u64>,
    #[command(flatten)]
    pub(crate) json: Json,
    #[command(flatten, next_help_heading = "On a stream in mesh mode")]
    pub(crate) port: PeerPort,
}

/// The arguments of `sub`.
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
    /// Where to begin, by when events were published. TIME may be a duration ago, such as 15m. `last` is the
    /// newest event of each partition
    #[arg(long, value_name = "start|now|last|TIME", default_value = "now", value_parser = values::start)]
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
    /// Add each event's publisher, sequence number, time, topic, unique id and run
    #[arg(long)]
    pub(crate) meta: bool,
    #[command(flatten, next_help_heading = "On a stream in mesh mode")]
    pub(crate) port: PeerPort,
}

/// A value of `--format`, for output.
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

/// The flags for the port that `pub` and `sub` open in a mesh.
#[derive(Args)]
pub(crate) struct PeerPort {
    /// Where to listen for other peers [default: 127.0.0.1:0, a free port that only this machine can reach]
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    listen: Option<String>,
    /// The address that they are told to dial; port 0 stands for the one listened on [default: the one listened on]
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    advertise: Option<String>,
}

impl PeerPort {
    pub(crate) fn apply_to(&self, client: Client) -> Client {
        self.advertise.iter().fold(self.listen.iter().fold(client, Client::listen), Client::advertise)
    }
}
