//! The command line, with the arguments in the same groups as the commands.
//!
//! The doc comment of a command, a flag or a value here is its text in `--help` and in the manual pages. The doc comment
//! of a type is not shown, as long as it is one paragraph.

mod common;
mod data;
mod examples;
mod identity;
mod input;
mod network;
mod ops;
mod policy;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use sealbus_crypto::Digest;
use sealbus_model::Domain;
pub(crate) use sealbus_program::flags::Addresses;
use sealbus_program::flags::GlobalFlags;

use crate::values;

pub(crate) use common::{DEFAULT_LISTEN, Discard, Json, Monitoring};
pub(crate) use data::bench::Bench;
pub(crate) use data::events::{OutputFormat, Publish, Subscribe};
pub(crate) use data::gateway::{C37118, GatewayCommand, MeshPort, Mqtt, User};
pub(crate) use identity::{
    AttestCommand, ChildLimits, Invite, InviteKind, Limit, MemberCommand, MemberSet, PadCommand, RootAlgorithm,
    RootCommand, Verify,
};
pub(crate) use input::Input;
pub(crate) use network::{Attach, Broker, Drain, LinkCommand, LinkEnds, Serve, StoreCommand};
pub(crate) use ops::{AuditCommand, AuditSource, Backup, Doctor, Period, Restore};
pub(crate) use policy::grants::{Action, Apply, Grant, GrantLimits, Preview, Revoke};
pub(crate) use policy::modules::{ModuleCommand, ModuleFiles};
pub(crate) use policy::streams::{CarrierDangers, CarrierFlags, Erase, Mode, Overflow, Stream, StreamCommand};

const AFTER_HELP: &str = "\
Getting started:
  sealbus init acme
  sealbus serve &
  sealbus stream add weather
  sealbus pub weather readings.csv
  sealbus sub weather --from start

With SEALBUS_INVITE=FILE, a member's command joins with that reusable invite, and uses no home.

Exit codes: 0 done; 2 wrong usage or bad input; 3 denied or revoked; 4 unreachable; 5 finished, but with a gap or an \
event that could not be opened; 1 anything else.";

/// The whole command line, with its examples.
pub(crate) fn command() -> clap::Command {
    examples::add(Arguments::command(), "")
}

pub(crate) fn parse() -> Arguments {
    // Only help shows the examples, so they are added only if it may have been asked for.
    let parsed = Arguments::try_parse().or_else(|error| match error.kind() {
        ErrorKind::DisplayVersion => Err(error),
        _ => Arguments::from_arg_matches(&command().get_matches()),
    });
    parsed.unwrap_or_else(|error| error.exit())
}

/// Parses the command line of a request to this server, whose own environment has no say in it.
pub(crate) fn parse_request(words: Vec<OsString>) -> Option<Command> {
    let matches = Arguments::command().mut_args(|flag| flag.env(None)).try_get_matches_from(words).ok()?;
    Command::from_arg_matches(&matches).ok()
}

/// Publish/subscribe between organisations, over infrastructure that cannot read or forge the data.
#[derive(Parser)]
#[command(name = "sealbus", version, after_help = AFTER_HELP, max_term_width = 110)]
pub(crate) struct Arguments {
    #[command(flatten)]
    pub(crate) global: GlobalFlags,
    #[command(subcommand)]
    pub(crate) command: Command,
}

/// A command, with its arguments.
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
    /// Write a secret file with which a member, a relay, a broker or another authority joins
    Invite(Invite),
    /// Show a member, or change its roles and attributes
    #[command(subcommand)]
    Member(MemberCommand),
    /// Join a domain with an invite
    Join {
        /// The invite, or - for standard input
        file: PathBuf,
    },
    /// Tell this node where its authority has moved to
    Locate {
        /// The authority's new address. It is kept only if the authority proves that it is there
        #[arg(value_name = "HOST:PORT", value_parser = values::advertised_address)]
        address: String,
        /// In an authority's or an operator's home: the peer or the parent that has moved
        #[arg(long, value_name = "DOMAIN")]
        of: Option<String>,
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
    /// Hand a relay's attachments, links and logs to another, so that it can be retired
    Drain(Drain),
    /// Change what a child authority may do
    Limit(Limit),
    /// Add a stream, change one or remove one
    #[command(subcommand)]
    Stream(StreamCommand),
    /// Let a member or role publish or subscribe
    Grant(Grant),
    /// End a member, one of its nodes, a peering, someone's grants on a stream, or one grant
    Revoke(Revoke),
    /// Let a foreign member that was revoked here hold its roles' and its domain's grants again
    Readmit {
        /// The member, as NAME@DOMAIN
        member: String,
        #[command(flatten)]
        json: Json,
    },
    /// Give every view of a stream a new key, and a mesh a new master secret
    Rotate {
        /// The stream
        stream: String,
        #[command(flatten)]
        json: Json,
    },
    /// Delete all events of some partitions wherever they are stored, and refuse any more
    Erase(Erase),
    /// Print the domain's streams and grants, as TOML
    Export,
    /// Make the streams and grants what a file says, in one change. Grants that it lacks are revoked
    Apply(Apply),
    /// Add, list or ban security modules
    #[command(subcommand)]
    Module(ModuleCommand),
    /// Have a member or a relay replace its own private keys
    Rekey {
        /// A member or relay, or '*' for all
        name: String,
        /// Only this home of the member, by the id that `sealbus member show` lists
        #[arg(long, value_name = "ID")]
        node: Option<String>,
        /// Accept keys from an old copy of the node's home. That locks out its present home, and ends its pins
        #[arg(long)]
        admit_copy: bool,
        #[command(flatten)]
        json: Json,
    },
    /// Replace the key, the module or the pad of a node's link to the authority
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
    /// Show this node's standing, and in an authority's or an operator's home what each process really uses
    Status {
        /// In an operator's home: show this node, and not the domain
        #[arg(long, conflicts_with = "clear_alarms")]
        node: bool,
        /// Forget the domain's alarms, after showing them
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
    /// Bring an authority back from a backup, into an empty home or one that has lost its database
    Restore(Restore),
    /// After a restore or a rollback: show who would have access again, and with --confirm end the recovery
    Recover {
        /// End the recovery, with new keys. Everyone whom `recover` lists then has access
        #[arg(long)]
        confirm: bool,
        #[command(flatten)]
        discard: Discard,
        #[command(flatten)]
        json: Json,
    },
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
