//! The arguments of `serve`, `broker`, `store`, `link` and `attach`.

use std::time::Duration;

use clap::{Args, Subcommand};
use sealbus_broker::BrokerFlags;
use sealbus_model::{Bandwidth, parse_duration};
use sealbus_program::flags::Addresses;

use super::common::{Discard, Json, Monitoring};
use crate::values;

/// The arguments of `serve`.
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
    /// Send the database's password across a network without TLS
    #[arg(long, requires = "store")]
    pub(crate) danger_plaintext: bool,
    /// How long certificates last. They renew at half-life [default: 7d, or twice the longest lease]
    #[arg(long, value_name = "TIME", value_parser = values::at_least::<4>)]
    pub(crate) certificate_lifetime: Option<Duration>,
    /// Serve a web page that shows the system, and print its link
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    pub(crate) console: Option<String>,
    #[command(flatten)]
    pub(crate) monitoring: Monitoring,
}

/// The arguments of `broker`.
#[derive(Args)]
pub(crate) struct Broker {
    #[command(flatten)]
    pub(crate) broker: BrokerFlags,
    #[command(flatten)]
    pub(crate) monitoring: Monitoring,
}

/// A subcommand of `store`. Its URL is parsed later, because clap's own errors would repeat it with its password.
#[derive(Subcommand)]
pub(crate) enum StoreCommand {
    /// Move the domain from its SQLite file to an empty PostgreSQL database, or say where that database now is
    Move {
        /// postgres://USER@HOST[:PORT]/DATABASE[?sslrootcert=FILE]. A password is taken from PGPASSWORD, and remembered
        url: String,
        /// Send the password across a network without TLS
        #[arg(long)]
        danger_plaintext: bool,
    },
    /// Stop telling nodes of a further server that is gone for good
    Forget {
        /// As `sealbus status` shows it
        address: String,
    },
}

/// A subcommand of `link`.
#[derive(Subcommand)]
pub(crate) enum LinkCommand {
    /// Declare a link between two relays, or change those of its figures that are given
    Add {
        #[command(flatten)]
        ends: LinkEnds,
        /// One way [default: 1ms]
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        latency: Option<Duration>,
        /// In each direction, such as 10Mbit or 2MB/s; 0 for no limit [default: 0]
        #[arg(long, value_name = "RATE")]
        bandwidth: Option<Bandwidth>,
    },
    /// Remove a link. Routes that used it are planned again
    Remove(LinkEnds),
    /// List links, and whether they are up
    List(Json),
}

/// The two relays that a link joins.
#[derive(Args)]
pub(crate) struct LinkEnds {
    /// A relay, or RELAY@DOMAIN
    #[arg(value_name = "RELAY")]
    pub(crate) one: String,
    /// Another
    #[arg(value_name = "RELAY")]
    pub(crate) other: String,
}

/// The arguments of `attach`.
#[derive(Args)]
pub(crate) struct Attach {
    /// A member, or a peer, a child or the parent
    pub(crate) name: String,
    /// A relay of this domain. May be repeated
    #[arg(long, value_name = "RELAY", required_unless_present = "anywhere")]
    pub(crate) at: Vec<String>,
    /// Any relay
    #[arg(long, conflicts_with = "at")]
    pub(crate) anywhere: bool,
}

/// The arguments of `drain`.
#[derive(Args)]
pub(crate) struct Drain {
    /// The relay to retire. It must run until its logs have moved
    pub(crate) relay: String,
    /// The relay that takes over [default: another that runs]
    #[arg(long, value_name = "RELAY")]
    pub(crate) to: Option<String>,
}
