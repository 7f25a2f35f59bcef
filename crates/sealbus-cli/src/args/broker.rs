//! The arguments for brokers and their attestation.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{Args, Subcommand, ValueEnum};
use sealbus_model::{Shape, Time, parse_duration};
use sealbus_proto::wire::attest::{self, Measurement, PatchLevel};

use super::{Addresses, Json, Monitoring};
use crate::values;

#[derive(Args)]
pub(crate) struct Broker {
    #[command(flatten)]
    pub(crate) addresses: Addresses,
    /// What it runs on
    #[arg(long, value_enum)]
    pub(crate) platform: Platform,
    /// The vendor's certificates and lists for this machine. Each is read again for every attestation. May be repeated
    #[arg(long, value_name = "FILE")]
    pub(crate) collateral: Vec<PathBuf>,
    #[command(flatten)]
    pub(crate) monitoring: Monitoring,
}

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

#[derive(Subcommand)]
pub(crate) enum AttestCommand {
    /// Print what this program would prove itself to be, in this home's domain
    Measure {
        /// Any but simulated must be what this runs on
        #[arg(long, value_enum, default_value_t = Platform::Simulated)]
        platform: Platform,
        #[command(flatten)]
        json: Json,
    },
    /// Let brokers with this measurement pass, or change the terms on which they do
    Allow {
        /// As `sealbus attest measure` prints it
        measurement: Measurement,
        /// The lowest patch level, as `sealbus attest verify` prints it. SEV-SNP needs one
        #[arg(long, value_name = "LEVEL")]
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
    #[arg(long)]
    pub(crate) measurement: Option<Measurement>,
    #[command(flatten)]
    pub(crate) json: Json,
}

#[derive(Args)]
pub(crate) struct Brokering {
    /// The broker that keeps its log [default: the first that it accepts]
    #[arg(long, value_name = "NAME")]
    pub(crate) broker: Option<String>,
    /// Hide matches from the host, by sending each subscriber cells at a constant rate, as in 1KiB@20Hz [default: off]
    #[arg(long, value_name = "SIZE@RATE|off", value_parser = shape)]
    pub(crate) shape: Option<Shaping>,
    /// Let an event into another domain only as its publisher's --share says
    #[arg(long, value_name = "no", num_args = 0..=1, require_equals = true, default_missing_value = "yes")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub(crate) share_per_event: Option<bool>,
    /// Accept a broker with no attestation, whose machine can read everything
    #[arg(long, value_name = "no", num_args = 0..=1, require_equals = true, default_missing_value = "yes")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub(crate) trust_broker: Option<bool>,
    /// Accept a simulated broker, whose host can read everything
    #[arg(long, value_name = "no", num_args = 0..=1, require_equals = true, default_missing_value = "yes")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub(crate) danger_simulated: Option<bool>,
}

#[derive(Clone, Copy)]
pub(crate) struct Shaping(pub(crate) Option<Shape>);

fn shape(text: &str) -> Result<Shaping, sealbus_model::ShapeError> {
    (!["off", "0"].contains(&text)).then(|| text.parse()).transpose().map(Shaping)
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
