//! The commands that shape the network, and a child authority's limits.

use std::time::Duration;

use clap::{Args, Subcommand};
use sealbus_model::{Bandwidth, parse_duration};

use super::Json;
use crate::values::{self, Most};

#[derive(Subcommand)]
pub(crate) enum LinkCommand {
    /// Declare a link between two relays, or change those of its figures that are given
    Add {
        #[command(flatten)]
        ends: Ends,
        /// One way [default: 1ms]
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        latency: Option<Duration>,
        /// In each direction, such as 10Mbit or 2MB/s; 0 for no limit [default: 0]
        #[arg(long, value_name = "RATE")]
        bandwidth: Option<Bandwidth>,
    },
    /// Remove a link. Routes that used it are planned again
    Remove(Ends),
    /// List links, and whether they are up
    List(Json),
}

#[derive(Args)]
pub(crate) struct Ends {
    /// A relay, or RELAY@DOMAIN
    #[arg(value_name = "RELAY")]
    pub(crate) one: String,
    /// Another
    #[arg(value_name = "RELAY")]
    pub(crate) other: String,
}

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

#[derive(Args)]
pub(crate) struct Limit {
    /// The child authority
    pub(crate) child: String,
    /// The only roles that it may give. May be repeated
    #[arg(long = "role", value_name = "ROLE")]
    pub(crate) roles: Vec<String>,
    /// Let it give any role
    #[arg(long, conflicts_with = "roles")]
    pub(crate) any_role: bool,
    #[command(flatten)]
    pub(crate) limits: ChildLimits,
}

#[derive(Args)]
pub(crate) struct ChildLimits {
    /// How many members, relays and authorities it may enrol [default: any]
    #[arg(long, value_name = "N|any", value_parser = values::most)]
    pub(crate) max_members: Option<Most>,
    /// How many streams it may have [default: any]
    #[arg(long, value_name = "N|any", value_parser = values::most)]
    pub(crate) max_streams: Option<Most>,
    /// Whether it may peer with other domains [default: yes]
    #[arg(long, value_name = "yes|no", value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    pub(crate) peers: Option<bool>,
}
