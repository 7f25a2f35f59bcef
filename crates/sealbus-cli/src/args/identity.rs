//! The arguments of `invite`, `member`, `limit`, `pad`, `root` and `attest`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};
use sealbus_broker::PlatformFlag;
use sealbus_crypto::stack::ModuleRequest;
use sealbus_model::{Time, parse_duration};
use sealbus_proto::wire::attest::{Measurement, PatchLevel};

use super::common::Json;
use crate::values::{self, CountLimit};

/// The arguments of `invite`.
#[derive(Args)]
pub(crate) struct Invite {
    /// The new node's name. For a peer, its domain's
    #[arg(required_unless_present = "from")]
    pub(crate) name: Option<String>,
    /// Invite many: a name on each line, followed by any roles of its own. A column headed attr.KEY is an attribute
    #[arg(long, value_name = "FILE", conflicts_with = "name")]
    pub(crate) from: Option<PathBuf>,
    /// The file to write, which must not exist. With --from, a folder for NAME.invite
    #[arg(long, value_name = "FILE")]
    pub(crate) out: PathBuf,
    /// What the node is
    #[arg(long, value_enum, default_value_t = InviteKind::Member)]
    pub(crate) kind: InviteKind,
    /// A role for the member, or one of the only roles that a child authority may give. May be repeated
    #[arg(long = "role", value_name = "ROLE")]
    pub(crate) roles: Vec<String>,
    /// An attribute of the member, for $member.KEY in grants. May be repeated
    #[arg(long = "attr", value_name = "KEY=VALUE", value_parser = values::attribute)]
    pub(crate) attributes: Vec<(String, String)>,
    /// Let the member give policy commands from its own home
    #[arg(long)]
    pub(crate) operator: bool,
    /// Invite one more node of a member that exists. It has that member's grants and history
    #[arg(long, conflicts_with = "from")]
    pub(crate) node: bool,
    /// Let any number of processes join with it, each as a node in memory, through SEALBUS_INVITE
    #[arg(long, conflicts_with_all = ["from", "pad"])]
    pub(crate) reusable: bool,
    /// How many nodes of a reusable invite may be connected at once
    #[arg(long, value_name = "N", default_value_t = 1000, requires = "reusable")]
    pub(crate) max_nodes: u32,
    /// A relay at which the member attaches, or at which the other authority's links may end. May be repeated [default:
    /// any]
    #[arg(long, value_name = "RELAY")]
    pub(crate) at: Vec<String>,
    /// How long the invite can be used [default: 7d, or until it is revoked if it is reusable]
    #[arg(long, value_name = "TIME", value_parser = values::at_least::<1>)]
    pub(crate) expires: Option<Duration>,
    /// The size of the link's pad. Each change of its key or module takes 256 bytes
    #[arg(long, value_name = "SIZE", default_value = "16KiB", value_parser = values::size)]
    pub(crate) pad: u64,
    #[command(flatten, next_help_heading = "Limits on a child authority")]
    pub(crate) limits: ChildLimits,
}

/// A value of `--kind`.
#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum InviteKind {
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

/// A subcommand of `member`.
#[derive(Subcommand)]
pub(crate) enum MemberCommand {
    /// Change a member's roles or attributes, or whether it is an operator. Its streams follow at once
    Set(MemberSet),
    /// List a member's nodes, roles and attributes, and all that it can read or publish
    Show {
        /// The member
        name: String,
        #[command(flatten)]
        json: Json,
    },
}

/// The arguments of `member set`.
#[derive(Args)]
#[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
pub(crate) struct MemberSet {
    /// The member
    pub(crate) name: String,
    /// A role that it is to have. It loses those that are not named. May be repeated
    #[arg(long = "role", value_name = "ROLE", group = "change")]
    pub(crate) roles: Vec<String>,
    /// Take all its roles away
    #[arg(long, conflicts_with = "roles", group = "change")]
    pub(crate) no_roles: bool,
    /// An attribute to set, or with KEY= to remove. It keeps the others. May be repeated
    #[arg(long = "attr", value_name = "KEY=VALUE", value_parser = values::attribute, group = "change")]
    pub(crate) attributes: Vec<(String, String)>,
    /// Whether it may give policy commands from its own home
    #[arg(long, value_name = "yes|no", group = "change")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    pub(crate) operator: Option<bool>,
    #[command(flatten)]
    pub(crate) json: Json,
}

/// The arguments of `limit`.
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

/// The flags that limit a child authority, in `invite` and `limit`.
#[derive(Args)]
pub(crate) struct ChildLimits {
    /// How many members, relays and authorities it may enrol [default: any]
    #[arg(long, value_name = "N|any", value_parser = values::count_limit)]
    pub(crate) max_members: Option<CountLimit>,
    /// How many streams it may have [default: any]
    #[arg(long, value_name = "N|any", value_parser = values::count_limit)]
    pub(crate) max_streams: Option<CountLimit>,
    /// Whether it may peer with other domains [default: yes]
    #[arg(long, value_name = "yes|no", value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    pub(crate) peers: Option<bool>,
}

/// A subcommand of `pad`.
#[derive(Subcommand)]
pub(crate) enum PadCommand {
    /// Move a node's link to the next key in its pad
    Rekey {
        #[command(flatten)]
        switch: LinkSwitch,
    },
    /// Move a node's link to the next key, and to another encryption module
    Remodule {
        #[command(flatten)]
        switch: LinkSwitch,
        /// One that `sealbus module list` shows
        module: ModuleRequest,
    },
    /// Give a node a new pad, from a key exchange over its link. This shuts out older copies of its home
    Refill {
        #[command(flatten)]
        switch: LinkSwitch,
    },
}

/// The arguments that the subcommands of `pad` share.
#[derive(Args)]
pub(crate) struct LinkSwitch {
    /// A member or relay, or '*' for all
    pub(crate) name: String,
    /// Only this home of the member, by the id that `sealbus member show` lists
    #[arg(long, value_name = "ID")]
    pub(crate) node: Option<String>,
    /// Raise an alarm if the switch takes longer than this
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = values::at_least::<1>)]
    pub(crate) deadline: Duration,
    #[command(flatten)]
    pub(crate) json: Json,
}

/// A subcommand of `root`.
#[derive(Subcommand)]
pub(crate) enum RootCommand {
    /// Replace the root key, and every certificate under it
    Rotate {
        /// The new root's signature algorithm [default: the present one]
        #[arg(long, value_enum)]
        algorithm: Option<RootAlgorithm>,
        /// How long the old root's certificates still work, for nodes that are cut off from the authority
        #[arg(long, value_name = "TIME", default_value = "0", value_parser = parse_duration)]
        overlap: Duration,
        #[command(flatten)]
        json: Json,
    },
}

/// A value of `--algorithm`.
#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum RootAlgorithm {
    Ed25519,
    /// Post-quantum
    #[value(name = "ml-dsa-65")]
    MlDsa65,
}

/// A subcommand of `attest`.
#[derive(Subcommand)]
pub(crate) enum AttestCommand {
    /// Print what this program would prove itself to be, in this home's domain
    Measure {
        /// Any but simulated must be what this runs on
        #[arg(long, value_enum, default_value_t = PlatformFlag::Simulated)]
        platform: PlatformFlag,
        /// Measure another program, such as sealbus-broker. Only for the simulated platform
        #[arg(long, value_name = "FILE")]
        program: Option<PathBuf>,
        #[command(flatten)]
        json: Json,
    },
    /// Let brokers with this measurement pass, or change the terms on which they do
    Allow {
        /// As `sealbus attest measure` prints it
        #[arg(value_parser = values::measurement)]
        measurement: Measurement,
        /// The lowest patch level, as `sealbus attest verify` prints it. SEV-SNP needs one
        #[arg(long, value_name = "LEVEL", value_parser = values::patch_level)]
        min_patch: Option<PatchLevel>,
        /// A concern about the platform that does not rule it out, such as INTEL-SA-00615. May be repeated
        #[arg(long, value_name = "CONCERN", value_delimiter = ',')]
        accept: Vec<String>,
        /// When it ends: a time, or a duration from now
        #[arg(long, value_name = "TIME", value_parser = values::future_time)]
        until: Option<Time>,
    },
    /// Take a measurement off the list. Brokers that have it lose their keys at once
    Deny {
        /// As `sealbus attest list` prints it
        #[arg(value_parser = values::measurement)]
        measurement: Measurement,
    },
    /// List the allowed measurements, and the brokers
    List(Json),
    /// Set how often brokers attest. Without the authority they last for one to two periods [at first: 30m]
    Period {
        /// From 2s to 7d
        #[arg(value_name = "TIME", value_parser = parse_duration)]
        period: Duration,
    },
    /// Print what a piece of evidence proves, or why it is refused
    Verify(Verify),
}

/// The arguments of `attest verify`.
#[derive(Args)]
pub(crate) struct Verify {
    /// An SGX or TDX quote, or an SEV-SNP report
    pub(crate) evidence: PathBuf,
    /// For Intel, the collateral as JSON. For AMD, the VCEK and the revocation list
    pub(crate) collateral: Vec<PathBuf>,
    /// Judge it as of this time [default: now]
    #[arg(long, value_name = "UNIX_SECONDS")]
    pub(crate) at: Option<u32>,
    /// Refuse it unless it has this measurement
    #[arg(long, value_parser = values::measurement)]
    pub(crate) measurement: Option<Measurement>,
    #[command(flatten)]
    pub(crate) json: Json,
}
