//! The arguments of `doctor`, `audit`, `backup` and `restore`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use sealbus_model::{Filter, Time};

use super::common::Json;
use crate::values;

/// The arguments of `doctor`.
#[derive(Args)]
pub(crate) struct Doctor {
    /// Also look at what arrives on this stream [default: only this node, and its leases]
    pub(crate) stream: Option<String>,
    /// The filter that you subscribe with
    #[arg(long = "where", value_name = "FILTER", allow_hyphen_values = true, requires = "stream")]
    pub(crate) filter: Option<String>,
    /// The topics that you subscribe to
    #[arg(long, value_name = "FILTER", value_parser = values::topic_filter, requires = "stream")]
    pub(crate) topic: Option<Filter>,
    #[command(flatten)]
    pub(crate) json: Json,
}

/// A subcommand of `audit`.
#[derive(Subcommand)]
pub(crate) enum AuditCommand {
    /// List entries, oldest first, each with who made it
    Log {
        /// Only those about this stream
        #[arg(long)]
        stream: Option<String>,
        /// Only those about this node, role:NAME or domain
        #[arg(long, value_name = "NAME")]
        who: Option<String>,
        /// Only those that this operator or node made
        #[arg(long, value_name = "NAME")]
        by: Option<String>,
        #[command(flatten)]
        period: Period,
        #[command(flatten)]
        source: AuditSource,
    },
    /// Say who could read a stream, or one field of it: now, on one day, or between two times
    Who {
        /// The stream
        stream: String,
        /// As --fields names it
        #[arg(long, value_name = "A.B")]
        field: Option<String>,
        #[command(flatten)]
        period: Period,
        #[command(flatten)]
        source: AuditSource,
    },
    /// Check that no entry has been changed or removed
    Verify(AuditSource),
    /// Print the signed head, to keep elsewhere and verify against later
    Head,
    /// Print the signed head, and then every entry, as JSON Lines
    Export,
}

/// The flags that say which audit log to read, and what to check it against.
#[derive(Args)]
pub(crate) struct AuditSource {
    /// Read what `sealbus audit export` printed. This needs no home
    #[arg(long, value_name = "FILE")]
    pub(crate) file: Option<PathBuf>,
    /// An earlier head, or export, of which the log must be a continuation. May be repeated
    #[arg(long = "head", value_name = "FILE")]
    pub(crate) heads: Vec<PathBuf>,
    #[command(flatten)]
    pub(crate) json: Json,
}

/// The flags that choose a span of time.
#[derive(Args)]
pub(crate) struct Period {
    /// One day, in UTC. For another zone, give its midnight, as in 2026-03-01T00:00+01:00
    #[arg(long, value_name = "DATE", conflicts_with_all = ["from", "to"])]
    pub(crate) on: Option<Time>,
    /// A time, or a duration ago
    #[arg(long, value_name = "TIME", value_parser = values::past_time)]
    pub(crate) from: Option<Time>,
    /// A time, or a duration ago
    #[arg(long, value_name = "TIME", value_parser = values::past_time)]
    pub(crate) to: Option<Time>,
}

/// The arguments of `backup`.
#[derive(Args)]
pub(crate) struct Backup {
    /// The file to write, which must not exist
    pub(crate) file: PathBuf,
    /// Make the key that opens this backup and later ones, and write it here. The first backup needs this
    #[arg(long, value_name = "FILE")]
    pub(crate) new_key: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) json: Json,
}

/// The arguments of `restore`.
#[derive(Args)]
pub(crate) struct Restore {
    /// The backup
    pub(crate) file: PathBuf,
    /// What `backup --new-key` wrote
    #[arg(long, value_name = "FILE")]
    pub(crate) key: PathBuf,
    #[command(flatten)]
    pub(crate) json: Json,
}
