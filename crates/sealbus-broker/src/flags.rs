//! A broker's flags. The doc comment of a flag or a value is its text in `--help`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use sealbus_program::flags::Addresses;
use sealbus_proto::wire::attest::Platform;

/// The flags of `sealbus-broker`, and of `sealbus broker`.
#[derive(Args)]
pub struct BrokerFlags {
    #[command(flatten)]
    pub(crate) addresses: Addresses,
    /// What it runs on
    #[arg(long, value_enum)]
    pub(crate) platform: PlatformFlag,
    /// The vendor's certificates and lists for this machine. Each is read again for every attestation. May be repeated
    #[arg(long, value_name = "FILE")]
    pub(crate) collateral: Vec<PathBuf>,
}

/// A value of `--platform`.
#[derive(Clone, Copy, ValueEnum)]
pub enum PlatformFlag {
    /// Intel SGX, under Gramine
    Sgx,
    /// An Intel TDX guest
    Tdx,
    /// An AMD SEV-SNP guest
    Snp,
    /// For tests. Its host can read everything
    Simulated,
    /// A machine of your own, with no attestation
    Trusted,
}

impl From<PlatformFlag> for Platform {
    fn from(platform: PlatformFlag) -> Self {
        match platform {
            PlatformFlag::Sgx => Self::Sgx,
            PlatformFlag::Tdx => Self::Tdx,
            PlatformFlag::Snp => Self::Snp,
            PlatformFlag::Simulated => Self::Simulated,
            PlatformFlag::Trusted => Self::Trusted,
        }
    }
}
