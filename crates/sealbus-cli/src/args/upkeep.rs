//! The commands that replace modules, link keys and roots.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};
use sealbus_crypto::stack::ModuleRequest;
use sealbus_model::parse_duration;

use super::Json;
use crate::values;

#[derive(Subcommand)]
pub(crate) enum ModuleCommand {
    /// Test a WebAssembly module, and add it to the domain
    Add {
        #[command(flatten)]
        files: ModuleFiles,
        /// The domain's approval key [default: FILE's .approval file, or else approval.key in the home]
        #[arg(long, value_name = "FILE")]
        key: Option<PathBuf>,
        #[command(flatten)]
        json: Json,
    },
    /// List modules, with the kind, origin, hash and standing of each
    List(Json),
    /// Stop a module from being used, even to open retained events
    Ban {
        /// A name, for all its versions, or the first 8 or more digits of a hash
        module: String,
    },
    /// Lift a ban
    Unban {
        /// A name, for all its versions, or the first 8 or more digits of a hash
        module: String,
    },
    /// Test a module, and write its approval beside it. This needs no home
    Approve {
        #[command(flatten)]
        files: ModuleFiles,
        /// The domain's approval key
        #[arg(long, value_name = "FILE")]
        key: PathBuf,
    },
    /// Make an approval key, and print its fingerprint. This needs no home
    Keygen {
        /// The file to write. It must not exist
        file: PathBuf,
    },
    /// Replace the domain's approval key
    Rekey {
        /// The new key, from `sealbus module keygen`
        new: PathBuf,
        /// The present key [default: approval.key in the home]
        #[arg(long, value_name = "FILE")]
        key: Option<PathBuf>,
    },
}

#[derive(Args)]
pub(crate) struct ModuleFiles {
    /// The module's code, or its policy. The other has the same name, ending in .toml or .wasm
    pub(crate) file: PathBuf,
    /// The policy, if it has another name
    #[arg(long, value_name = "FILE")]
    pub(crate) policy: Option<PathBuf>,
}

#[derive(Subcommand)]
pub(crate) enum PadCommand {
    /// Move a node's link to the next key in its pad
    Rekey {
        #[command(flatten)]
        switch: Switch,
    },
    /// Move a node's link to the next key, and to another encryption module
    Remodule {
        #[command(flatten)]
        switch: Switch,
        /// One that `sealbus module list` shows
        module: ModuleRequest,
    },
}

#[derive(Args)]
pub(crate) struct Switch {
    /// A member or relay, or '*' for all
    pub(crate) name: String,
    /// Raise an alarm if the switch takes longer than this
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = values::at_least::<1>)]
    pub(crate) deadline: Duration,
    #[command(flatten)]
    pub(crate) json: Json,
}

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

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum RootAlgorithm {
    Ed25519,
    /// Post-quantum
    #[value(name = "ml-dsa-65")]
    MlDsa65,
}
