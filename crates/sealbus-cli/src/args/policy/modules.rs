//! The arguments of `module`.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use crate::args::common::Json;

/// A subcommand of `module`.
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

/// The arguments that name a module's code and its policy.
#[derive(Args)]
pub(crate) struct ModuleFiles {
    /// The module's code, or its policy. The other has the same name, ending in .toml or .wasm
    pub(crate) file: PathBuf,
    /// The policy, if it has another name
    #[arg(long, value_name = "FILE")]
    pub(crate) policy: Option<PathBuf>,
}
