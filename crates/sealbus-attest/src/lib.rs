//! Verifiers of attestation evidence, and a simulated platform whose evidence goes through one of them.
//!
//! A verifier says what evidence proves. Whether that is good enough is the authority's decision. Nothing here touches
//! a socket, a file or a clock. This crate is internal.

mod error;
mod intel;
mod simulated;
mod snp;
mod unix_time;

pub use error::Rejected;
use sealbus_model::Time;
use sealbus_proto::wire::attest::{Evidence, MAX_EVIDENCE_BYTES, Measurement, VerifiedEvidence};
pub use simulated::{SimulatedEnclave, Simulator};
pub use snp::certificates_in_table;

/// Checks evidence under its vendor's root or, if `simulator` is given, under that simulator's test root alone.
pub fn verify(evidence: &Evidence, simulator: Option<&Simulator>, now: Time) -> Result<VerifiedEvidence, Rejected> {
    if evidence.collateral.iter().chain([&evidence.report]).map(|part| part.len()).sum::<usize>() > MAX_EVIDENCE_BYTES {
        return Err(Rejected::Malformed("the evidence and its collateral are larger than 1 MiB".into()));
    }
    match simulator {
        None if evidence.report.len() == snp::REPORT_BYTES => snp::verify(evidence, now),
        _ => intel::verify(evidence, simulator.map(Simulator::root), now),
    }
}

/// The measurement that a report states. Nothing is verified.
pub fn claimed_measurement(report: &[u8]) -> Result<Measurement, Rejected> {
    if report.len() == snp::REPORT_BYTES {
        snp::claimed_measurement(report)
    } else {
        intel::claimed_measurement(report)
    }
}
