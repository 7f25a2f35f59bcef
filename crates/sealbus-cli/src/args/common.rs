//! The arguments that commands of several groups have.

use clap::{Args, ValueEnum};
use sealbus_proto::wire::attest;

use crate::values;

/// Where an authority listens unless it is told otherwise.
pub(crate) const DEFAULT_LISTEN: &str = "127.0.0.1:7420";

/// The `--json` flag.
#[derive(Args)]
pub(crate) struct Json {
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
}

/// The `--discard` flag.
#[derive(Args, Clone, Copy, Default)]
pub(crate) struct Discard {
    /// Go ahead even if stored events are deleted, or can no longer be read
    #[arg(long)]
    pub(crate) discard: bool,
}

/// The flags that say where a server listens, and where others dial it.
#[derive(Args)]
pub(crate) struct Addresses {
    /// Where to listen. It is remembered [default: 127.0.0.1:7420, or 127.0.0.1:7421 for a relay or a broker]
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    pub(crate) listen: Option<String>,
    /// The address that other nodes are told to dial. It is remembered [default: the one listened on]
    #[arg(long, value_name = "ADDR", value_parser = values::advertised_address)]
    pub(crate) advertise: Option<String>,
}

/// The `--metrics` flag.
#[derive(Args)]
pub(crate) struct Monitoring {
    /// Serve /metrics for Prometheus, /healthz and /readyz, over HTTP and with no password
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    pub(crate) metrics: Option<String>,
}

/// A value of `--platform`.
#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Platform {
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

impl From<Platform> for attest::Platform {
    fn from(platform: Platform) -> Self {
        match platform {
            Platform::Sgx => Self::Sgx,
            Platform::Tdx => Self::Tdx,
            Platform::Snp => Self::Snp,
            Platform::Simulated => Self::Simulated,
            Platform::Trusted => Self::Trusted,
        }
    }
}
