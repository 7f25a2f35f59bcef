//! What is stored about brokers: a stream's broker settings, allowances and attestations.

use std::collections::BTreeSet;
use std::time::Duration;

use sealbus_crypto::bundle::BundleKey;
use sealbus_crypto::certificate::Certificate;
use sealbus_crypto::exchange::Wrapper;
use sealbus_model::Time;
use sealbus_proto::wire::attest::{BrokerKeys, Challenge, Measurement, PatchLevel, Platform};
use sealbus_proto::wire::broker::BrokerMode;
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use crate::state::Record;

pub(crate) const DEFAULT_ATTESTATION_PERIOD: Duration = Duration::from_secs(1800);

/// The settings of a stream in broker mode.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerSettings {
    pub mode: BrokerMode,
    /// Whether a broker in a simulated enclave may serve the stream.
    pub accepts_simulated: bool,
    /// Whether a broker with no enclave at all may serve it.
    pub accepts_trusted: bool,
}

impl BrokerSettings {
    pub(in crate::modes) fn accepts(&self, platform: Platform) -> bool {
        match platform {
            Platform::Simulated => self.accepts_simulated,
            Platform::Trusted => self.accepts_trusted,
            Platform::Sgx | Platform::Tdx | Platform::Snp => true,
        }
    }
}

/// An entry in the list of code that brokers may run, with what it demands of the platform.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allowance {
    pub measurement: Measurement,
    /// The lowest patch level that is accepted, if there is one.
    pub min_patch: Option<PatchLevel>,
    /// Concerns about a platform that do not rule it out.
    pub accepted: BTreeSet<String>,
    /// When the allowance expires, if it does.
    pub until: Option<Time>,
}

/// All that the authority knows of one broker's attestation.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Attestation {
    /// The platform on which the broker last passed. `None` if it never has.
    pub platform: Option<Platform>,
    /// Whether the program that last passed can run no added module.
    #[serde(default)]
    pub(crate) lacks_sandbox: bool,
    /// The pass that is in force. `None` while the broker is given no keys.
    #[serde(rename = "standing")]
    pub pass: Option<AttestationPass>,
    /// Why the attestation last failed or expired. `None` if it has passed since.
    pub failure: Option<String>,
    /// The latest challenge that the broker asked for.
    pub(crate) challenge: Option<Challenge>,
    pub(crate) process: Option<AttestedProcess>,
}

impl Record for Attestation {
    type Tag = ();
}

impl Stored for Attestation {
    const KIND: [u8; 4] = *b"atst";
}

/// A successful attestation that is still in force.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AttestationPass {
    /// What the evidence showed. `None` for a trusted broker, which gives none.
    pub measured: Option<Measured>,
    pub attested_at: Time,
    /// The certificate of the attested process. The pass expires with it.
    pub certificate: Certificate,
}

/// What a broker's evidence showed of its code and its platform.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Measured {
    pub measurement: Measurement,
    pub patch_level: PatchLevel,
    pub concerns: BTreeSet<String>,
}

/// The broker process that last passed attestation.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct AttestedProcess {
    pub(crate) keys: BrokerKeys,
    /// Encrypts provisioning bundles to the process.
    pub(crate) wrapper: Wrapper,
    /// Signs those bundles. The process keeps this key for as long as it runs, even if the root is replaced.
    #[serde(rename = "charter_key")]
    pub(crate) bundle_key: BundleKey,
}
