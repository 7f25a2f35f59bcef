//! The arguments for running an authority, and for inviting to it.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};

use super::{ChildLimits, Discard, Monitoring};
use crate::values;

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
    #[command(flatten)]
    pub(crate) discard: Discard,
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
