//! Choosing the verifier for a piece of evidence.

use sealbus_model::Time;
use sealbus_proto::wire::attest::{Evidence, MAX_EVIDENCE_BYTES, Measurement, VerifiedEvidence};

use crate::error::Rejected;
use crate::simulated::Simulator;
use crate::{intel, snp};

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
