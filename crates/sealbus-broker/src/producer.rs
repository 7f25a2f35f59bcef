//! Getting evidence from whatever the broker runs on.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use sealbus_attest::{SimulatedEnclave, Simulator};
use sealbus_crypto::{Digest, Secret, digest};
use sealbus_model::{Domain, Time};
use sealbus_proto::wire::attest::{Evidence, Platform};

use super::device::{EvidenceError, SystemFiles};
use super::{gramine, tsm};

/// A source of attestation evidence for one platform.
pub(crate) struct EvidenceProducer {
    platform: Platform,
    /// The vendor's files. They are read for each attestation, so they can be replaced before they expire.
    collateral: Vec<PathBuf>,
    /// This program's measurement on the simulated platform.
    simulated: OnceLock<Digest>,
}

impl EvidenceProducer {
    pub(crate) fn new(platform: Platform, collateral: Vec<PathBuf>) -> Self {
        Self { platform, collateral, simulated: OnceLock::new() }
    }

    /// Evidence that binds `data`, or `None` for a trusted broker. It may block for many seconds.
    pub(super) fn evidence(
        &self,
        data: &[u8; 64],
        domain: &Domain,
        simulator: &Secret,
        now: Time,
    ) -> Result<Option<Evidence>, EvidenceError> {
        if self.platform == Platform::Simulated {
            let enclave = SimulatedEnclave { measurement: self.simulated_measurement(domain)?, is_debug: false };
            return Ok(Some(Simulator::new(simulator.clone()).mint(enclave, data, now)));
        }
        let Some(mut evidence) = hardware_evidence(self.platform, data)? else { return Ok(None) };
        for path in &self.collateral {
            evidence.collateral.push(fs::read(path).map_err(EvidenceError::at(path))?.into());
        }
        Ok(Some(evidence))
    }

    /// The program is measured once, since an upgrade may replace its file while it runs.
    fn simulated_measurement(&self, domain: &Domain) -> Result<Digest, EvidenceError> {
        if let Some(known) = self.simulated.get() {
            return Ok(*known);
        }
        let program = std::env::current_exe().map_err(EvidenceError::at(Path::new("this program's file")))?;
        simulated_measurement(&program, domain).map(|measurement| *self.simulated.get_or_init(|| measurement))
    }
}

/// The hardware's report, which binds `data`. `None` for a platform with no hardware. It may block for many seconds.
pub fn hardware_evidence(platform: Platform, data: &[u8; 64]) -> Result<Option<Evidence>, EvidenceError> {
    match platform {
        Platform::Sgx => gramine::quote(&SystemFiles, data).map(Some),
        Platform::Tdx | Platform::Snp => tsm::report(&SystemFiles, platform, data).map(Some),
        Platform::Simulated | Platform::Trusted => Ok(None),
    }
}

/// The measurement of a program on the simulated platform: a hash of its file and the domain.
pub fn simulated_measurement(program: &Path, domain: &Domain) -> Result<Digest, EvidenceError> {
    let program = digest(&[&fs::read(program).map_err(EvidenceError::at(program))?]);
    Ok(digest(&[b"sealbus/v1/simulated-measurement", &program.0, domain.to_string().as_bytes()]))
}
