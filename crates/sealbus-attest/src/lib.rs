//! Verifiers of attestation evidence, and a simulated platform whose evidence goes through one of them.
//!
//! A verifier says what evidence proves. Whether that is good enough is the authority's decision. Nothing here touches
//! a socket, a file or a clock. This crate is internal.

mod intel;
mod simulated;
mod snp;

use sealbus_model::Time;
use sealbus_proto::wire::attest::{Evidence, MAX_EVIDENCE_BYTES, Measurement, Proof};
pub use simulated::{SimulatedEnclave, Simulator};
pub use snp::certificates_in_table;

/// Why evidence proves nothing.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Rejected {
    #[error("{0}")]
    Malformed(String),
    #[error("it runs in debug mode, so its host can read its memory")]
    Debug,
    #[error("its collateral is expired or not yet valid: {0}")]
    OutOfDate(String),
    #[error("it is forged, altered, or not under the vendor's root: {0}")]
    NotAuthentic(String),
    #[error("it is genuine but unsafe: {0}")]
    Unsafe(String),
}

/// Checks evidence under its vendor's root, or with a `simulator` under that one's test root and no other.
pub fn verify(evidence: &Evidence, simulator: Option<&Simulator>, now: Time) -> Result<Proof, Rejected> {
    if evidence.collateral.iter().chain([&evidence.report]).map(|part| part.len()).sum::<usize>() > MAX_EVIDENCE_BYTES {
        return Err(Rejected::Malformed("the evidence and its collateral are larger than 1 MiB".into()));
    }
    match simulator {
        None if evidence.report.len() == snp::REPORT_BYTES => snp::verify(evidence, now),
        _ => intel::verify(evidence, simulator.map(Simulator::root), now),
    }
}

/// What a report says that it measured. Nothing is verified.
pub fn claimed_measurement(report: &[u8]) -> Result<Measurement, Rejected> {
    if report.len() == snp::REPORT_BYTES {
        snp::claimed_measurement(report)
    } else {
        intel::claimed_measurement(report)
    }
}

fn unix_seconds(time: Time) -> u64 {
    time.since(Time::from_unix_nanos(0)).as_secs()
}

fn from_unix_seconds(seconds: u64) -> Time {
    Time::from_unix_nanos(0) + std::time::Duration::from_secs(seconds)
}
