//! Attestation: how a broker proves what code it runs, and how it is then sent its secrets.
//!
//! The host holds the broker's home, so it can read and write the management link. Nothing that matters rests on that
//! link: the broker's keys are made afresh in each process and bound into its evidence, and its provisioning bundle is
//! encrypted to those keys and signed.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use bytes::Bytes;
use sealbus_crypto::bundle::BundleVerifier;
use sealbus_crypto::certificate::CertifiedKeys;
use sealbus_crypto::exchange::{KeyShare, Wrapped};
use sealbus_crypto::{Digest, Secret, digest};
use sealbus_model::{FixedBytes, NodeId, Time, serde_as_text};
use serde::{Deserialize, Serialize};

/// The largest size of a report with all its collateral.
pub const MAX_EVIDENCE_BYTES: usize = 1 << 20;

/// The kind of trusted execution environment in which a broker runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Platform {
    Sgx,
    Tdx,
    Snp,
    /// SGX's format under the domain's own test root. It protects nothing from the host.
    Simulated,
    /// No evidence at all.
    Trusted,
}

/// The hash of the code that a platform runs.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Measurement(pub Vec<u8>);

/// The security version of a platform's firmware.
///
/// For Intel, it is the number of the TCB evaluation that the collateral reflects. For AMD, it is the versions of the
/// boot loader, the TEE, the SNP firmware and the microcode, after that of the FMC where there is one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PatchLevel(pub Vec<u32>);

/// An attestation report, with what is needed to verify it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evidence {
    pub report: Bytes,
    /// Certificates and other supporting data. The vendor has signed them, so it does not matter who supplies them.
    pub collateral: Vec<Bytes>,
}

/// The facts that verified evidence establishes. Only a verifier makes one, and it is never decoded.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct VerifiedEvidence {
    /// The platform that made the report. It is `Simulated` if the report was signed under the test root.
    pub platform: Platform,
    pub measurement: Measurement,
    /// The bytes that the attested code chose to have signed.
    pub report_data: [u8; 64],
    pub patch_level: PatchLevel,
    /// What is wrong with the platform, by the names that an allowance can accept.
    pub concerns: BTreeSet<String>,
    /// Further labelled facts, for display.
    pub details: Vec<(&'static str, String)>,
    /// When the first of its collateral expires.
    pub good_until: Time,
}

/// The statement that a broker binds into its evidence: the authority's nonce, its own keys, and all that it takes on
/// trust.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttestationClaim {
    pub nonce: Digest,
    pub keys: BrokerKeys,
    pub configuration: Configuration,
    /// When the newest provisioning bundle that the broker has accepted was issued.
    pub informed_at: Time,
}

/// The public keys of one broker process.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerKeys {
    /// The keys that its TLS certificate names.
    pub certified: CertifiedKeys,
    /// The key to which its provisioning bundle is encrypted.
    pub mailbox: KeyShare,
}

/// The settings that a broker takes from its host, and so must attest to.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Configuration {
    pub node: NodeId,
    pub platform: Platform,
    /// The only key whose provisioning bundles the broker accepts.
    pub authority: BundleVerifier,
    /// Whether the program was built without the sandbox, and so can run no added module.
    pub lacks_sandbox: bool,
}

impl BrokerKeys {
    pub fn digest(&self) -> Digest {
        digest(&[b"sealbus/v1/broker-keys", &super::encode(self)])
    }
}

/// The id in the certificate of the process that has these keys. An earlier process of the same broker may have been
/// anything, and its certificate is still valid, so the broker's own id is not enough.
pub fn process_id(broker: NodeId, keys: Digest) -> NodeId {
    let hash = digest(&[b"sealbus/v1/process-id", broker.as_bytes(), &keys.0]);
    NodeId::from_bytes(*hash.0.first_chunk().expect("a digest is longer than an id"))
}

impl AttestationClaim {
    /// The report data of evidence for this claim: its hash, and then the nonce.
    pub fn report_data(&self) -> [u8; 64] {
        let mut data = [0; 64];
        data[..32].copy_from_slice(&digest(&[b"sealbus/v1/claim", &super::encode(self)]).0);
        data[32..].copy_from_slice(&self.nonce.0);
        data
    }
}

/// The part of a snapshot that only a broker is sent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Provisioning {
    /// The key with which the authority signs provisioning bundles.
    pub authority: BundleVerifier,
    /// The last challenge that the broker asked for, if any.
    pub challenge: Option<Challenge>,
    /// The seed of the domain's test root.
    pub simulator: Secret,
    /// The broker's provisioning bundle, or the reason why it has none.
    #[serde(rename = "charter")]
    pub bundle: Result<SealedBundle, String>,
}

/// A nonce from the authority, which a broker binds into its evidence to show that the evidence is fresh.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Challenge {
    /// The token in the broker's request, by which it tells its own challenge from an earlier one.
    pub token: FixedBytes<16>,
    pub nonce: Digest,
    pub issued_at: Time,
    /// Whether the evidence passed, and why not. `None` until the broker has answered. Only the first answer counts.
    pub verdict: Option<Result<(), String>>,
}

/// A provisioning bundle: a broker's real snapshot, encrypted to one attested process and signed by the authority.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SealedBundle {
    pub wrapped: Wrapped,
    pub signature: Bytes,
}

impl Platform {
    pub fn is_hardware(self) -> bool {
        !matches!(self, Self::Simulated | Self::Trusted)
    }

    /// The platform's name as certificates and `status` show it.
    pub fn marking(self) -> String {
        if self == Self::Simulated { "SIMULATED".into() } else { self.to_string() }
    }
}

impl PatchLevel {
    /// Whether the two have the same form, and no component is below that of `least`.
    pub fn is_at_least(&self, least: &Self) -> bool {
        self.0.len() == least.0.len() && self.0.iter().zip(&least.0).all(|(own, least)| own >= least)
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sgx => "sgx",
            Self::Tdx => "tdx",
            Self::Snp => "snp",
            Self::Simulated => "simulated",
            Self::Trusted => "trusted",
        })
    }
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(&self.0))
    }
}

impl FromStr for Measurement {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bytes = hex::decode(text.trim()).ok().filter(|bytes| [32, 48].contains(&bytes.len()));
        bytes.map(Self).ok_or("a measurement is 64 or 96 hexadecimal digits")
    }
}

impl fmt::Display for PatchLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.iter().map(u32::to_string).collect::<Vec<_>>().join("."))
    }
}

impl FromStr for PatchLevel {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts: Option<Vec<u32>> = text.split('.').map(|part| part.parse().ok()).collect();
        let parts = parts.filter(|parts| [1, 4, 5].contains(&parts.len()));
        parts.map(Self).ok_or("a patch level is 1, 4 or 5 numbers with dots between, such as 17 or 3.0.8.115")
    }
}

serde_as_text!(Measurement);
serde_as_text!(PatchLevel);
