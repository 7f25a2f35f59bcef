//! The arguments of `grant`, `revoke`, `preview` and `apply`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use sealbus_crypto::Digest;
use sealbus_model::{Filter, Rate, Time};

use crate::args::common::{Discard, Json};
use crate::args::input::Input;
use crate::values;

/// The arguments of `grant`.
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
    pub(crate) limits: GrantLimits,
    /// Only events whose topic matches, as in plant/+/boiler/#. A level may be $member or $member.KEY
    #[arg(long, value_name = "FILTER", value_parser = values::topic_template)]
    pub(crate) topic: Option<Filter>,
    /// Only for the node with these keys, as `sealbus status` shows in its home. Its own authority then cannot read
    #[arg(long, value_name = "FINGERPRINT", value_parser = values::fingerprint)]
    pub(crate) pin: Option<Digest>,
    #[command(flatten)]
    pub(crate) json: Json,
}

/// What a grant lets its holder do.
#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Action {
    Publish,
    Subscribe,
}

/// The flags that limit a grant, in `grant` and `preview`.
#[derive(Args)]
pub(crate) struct GrantLimits {
    /// Only events that match this SQL expression. $member is the holder's name, and $member.KEY an attribute
    #[arg(long = "where", value_name = "FILTER", allow_hyphen_values = true)]
    pub(crate) filter: Option<String>,
    /// Only these fields, or * for all. $topic and $time are hidden too, unless named
    #[arg(long, value_name = "A,B.C")]
    pub(crate) fields: Option<String>,
    /// Only the ticks that this lower rate selects
    #[arg(long, value_name = "HZ")]
    pub(crate) rate: Option<Rate>,
    /// Show this field as a keyed hash, which is stable within this grant only. It needs --fields, and hides publishers'
    /// names unless that lists $publisher. May be repeated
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

/// The arguments of `revoke`.
#[derive(Args)]
pub(crate) struct Revoke {
    /// A member, a relay, a peer, a child or role:NAME. Without a stream, any but a role is removed from the domain
    #[arg(required_unless_present = "grant")]
    pub(crate) who: Option<String>,
    /// End only their grants on this stream
    pub(crate) stream: Option<String>,
    /// End only this node of the member, by the id that `sealbus member show` lists. It keeps its grants and history
    #[arg(long, value_name = "ID", requires = "who", conflicts_with_all = ["stream", "grant"])]
    pub(crate) node: Option<String>,
    /// End one grant, by the id that `sealbus grants` shows
    #[arg(long, value_name = "ID", conflicts_with = "who")]
    pub(crate) grant: Option<u64>,
    #[command(flatten)]
    pub(crate) discard: Discard,
    #[command(flatten)]
    pub(crate) json: Json,
}

/// The arguments of `preview`.
#[derive(Args)]
pub(crate) struct Preview {
    /// A member, or role:NAME
    pub(crate) who: String,
    /// The stream
    pub(crate) stream: String,
    /// The events, or - for standard input
    pub(crate) file: PathBuf,
    #[command(flatten, next_help_heading = "A grant to try, on top of those they have")]
    pub(crate) limits: GrantLimits,
    /// What `grant` calls --topic: only events whose topic matches, as in plant/+/boiler/#
    #[arg(long, value_name = "FILTER", value_parser = values::topic_template)]
    pub(crate) grant_topic: Option<Filter>,
    #[command(flatten, next_help_heading = "Reading the file")]
    pub(crate) input: Input,
}

/// The arguments of `apply`.
#[derive(Args)]
pub(crate) struct Apply {
    /// As `sealbus export` prints it, or - for standard input
    pub(crate) file: PathBuf,
    /// Show the difference, and change nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
    #[command(flatten)]
    pub(crate) discard: Discard,
    #[command(flatten)]
    pub(crate) json: Json,
}
