//! The arguments for carriers and for a shared store.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use crate::values;

// URLs are parsed later, because the parser's own errors would repeat one with its password.
#[derive(Args)]
pub(crate) struct Carrying {
    /// Use this in place of relays: nats://HOST[,HOST...] or mqtt://HOST; with TLS, tls:// or mqtts://
    #[arg(long, value_name = "URL")]
    pub(crate) via: Option<String>,
    /// A NATS .creds file, or TOML with any of user, password, token, and the files nats_creds, ca, certificate and key.
    /// The stream's members are given them
    #[arg(long, value_name = "FILE")]
    pub(crate) via_credentials: Option<PathBuf>,
    /// How many servers JetStream keeps the stream on [default: 1]
    #[arg(long, value_name = "N")]
    pub(crate) replicas: Option<u8>,
    /// The carrier's limit on one message [default: what it states, or 1MiB]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub(crate) via_limit: Option<u64>,
}

#[derive(Subcommand)]
pub(crate) enum StoreCommand {
    /// Move the domain from its SQLite file to an empty PostgreSQL database, or say where that database now is
    Move {
        /// postgres://USER@HOST[:PORT]/DATABASE[?sslrootcert=FILE]. A password is taken from PGPASSWORD, and remembered
        url: String,
    },
    /// Stop telling nodes of a further server that is gone for good
    Forget {
        /// As `sealbus status` shows it
        address: String,
    },
}
