//! Getting evidence from whatever the broker runs on.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use sealbus_attest::{SimulatedEnclave, Simulator};
use sealbus_crypto::{Digest, Secret, digest};
use sealbus_model::{Domain, Time};
use sealbus_proto::wire::attest::{Evidence, Measurement, Platform};

use super::device::{EvidenceError, SystemFiles};
use super::{gramine, tsm};

/// A source of attestation evidence for one platform.
pub struct EvidenceProducer {
    platform: Platform,
    /// The vendor's files. They are read for each attestation, so they can be replaced before they expire.
    collateral: Vec<PathBuf>,
    /// The hash of this program's file, for the simulated platform.
    program: OnceLock<Digest>,
}

impl EvidenceProducer {
    pub fn new(platform: Platform, collateral: Vec<PathBuf>) -> Self {
        Self { platform, collateral, program: OnceLock::new() }
    }

    pub fn platform(&self) -> Platform {
        self.platform
    }

    /// The measurement that its evidence would show. It may block.
    pub fn measurement(&self, domain: &Domain) -> Result<Measurement, EvidenceError> {
        match self.hardware(&[0; 64])? {
            Some(evidence) => sealbus_attest::claimed_measurement(&evidence.report)
                .map_err(|error| EvidenceError::Failed(error.to_string())),
            None => self.simulated_measurement(domain).map(|measurement| Measurement(measurement.0.to_vec())),
        }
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
        let Some(mut evidence) = self.hardware(data)? else { return Ok(None) };
        for path in &self.collateral {
            evidence.collateral.push(fs::read(path).map_err(EvidenceError::at(path))?.into());
        }
        Ok(Some(evidence))
    }

    fn hardware(&self, data: &[u8; 64]) -> Result<Option<Evidence>, EvidenceError> {
        match self.platform {
            Platform::Sgx => gramine::quote(&SystemFiles, data).map(Some),
            Platform::Tdx | Platform::Snp => tsm::report(&SystemFiles, self.platform, data).map(Some),
            Platform::Simulated | Platform::Trusted => Ok(None),
        }
    }

    /// A hash of the program and the domain. The program is hashed once, since an upgrade may replace its file while it
    /// runs.
    fn simulated_measurement(&self, domain: &Domain) -> Result<Digest, EvidenceError> {
        let program = match self.program.get() {
            Some(known) => known,
            None => {
                let path = std::env::current_exe().map_err(EvidenceError::at(Path::new("this program's file")))?;
                let hash = digest(&[&fs::read(&path).map_err(EvidenceError::at(&path))?]);
                self.program.get_or_init(|| hash)
            }
        };
        Ok(digest(&[b"sealbus/v1/simulated-measurement", &program.0, domain.to_string().as_bytes()]))
    }
}
