//! X.509 certificates for data links. Each domain has its own root, and a certificate names a node by its id.

use std::fmt;
use std::ops::Range;

use aws_lc_rs::signature::{Ed25519KeyPair, ML_DSA_65_SIGNING, PqdsaKeyPair};
use bytes::Bytes;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyUsagePurpose, PublicKeyData, SerialNumber, SignatureAlgorithm,
};
use sealbus_model::{Domain, NodeId, Time};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;
use zeroize::Zeroizing;

use crate::audit::AuditKey;
use crate::bundle::BundleKey;
use crate::named_keys::NamedKeys;
use crate::{Digest, Entropy, Secret, digest};

const NAME_SUFFIX: &str = ".node.sealbus.invalid";

/// A signature algorithm for certificates. A root signs with one, and certifies each node's key for the same one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Algorithm {
    Ed25519,
    MlDsa65,
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ed25519 => "ed25519",
            Self::MlDsa65 => "ml-dsa-65",
        })
    }
}

/// The seed of the private keys behind certificates, one for each algorithm.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct CertificateKey(Secret);

/// A node's public keys for certificates, by the algorithm's name. A node gives them all when it joins, so the root's
/// algorithm can change while it is away.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct CertifiedKeys(NamedKeys);

/// An X.509 certificate, with the facts about it that callers need without parsing it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Certificate {
    pub der: Bytes,
    pub algorithm: Algorithm,
    pub issued_at: Time,
    pub expires_at: Time,
}

/// The node that a certificate is issued to.
#[derive(Debug)]
pub struct Subject<'a> {
    pub node: NodeId,
    pub keys: &'a CertifiedKeys,
    /// Whether the node may accept connections, and not only make them.
    pub is_server: bool,
    /// The organisational unit, which says what kind of broker the node is. `None` for other nodes.
    pub unit: Option<&'a str>,
}

/// A domain's root: a key, and the certificate that it signed for itself.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Root {
    key: CertificateKey,
    domain: Domain,
    pub certificate: Certificate,
}

impl CertificateKey {
    pub fn generate(entropy: &mut dyn Entropy) -> Self {
        Self(Secret::generate(entropy))
    }

    pub fn public(&self) -> CertifiedKeys {
        let entry = |algorithm: Algorithm| (algorithm.to_string(), self.pair(algorithm).der_bytes().to_vec().into());
        CertifiedKeys([Algorithm::Ed25519, Algorithm::MlDsa65].into_iter().map(entry).collect())
    }

    /// The private key for `algorithm`, in PKCS #8.
    pub fn expose_pkcs8(&self, algorithm: Algorithm) -> Zeroizing<Vec<u8>> {
        let seed = self.0.derive("sealbus/v1/certificate-key", &[algorithm.to_string().as_bytes()]);
        let document = match algorithm {
            Algorithm::Ed25519 => Ed25519KeyPair::from_seed_unchecked(seed.expose()).map(|pair| pair.to_pkcs8v1()),
            Algorithm::MlDsa65 => {
                PqdsaKeyPair::from_seed(&ML_DSA_65_SIGNING, seed.expose()).map(|pair| pair.to_pkcs8v1())
            }
        };
        Zeroizing::new(document.expect("any 32 bytes are a seed").expect("a valid key encodes").as_ref().to_vec())
    }

    fn pair(&self, algorithm: Algorithm) -> rcgen::KeyPair {
        rcgen::KeyPair::try_from(self.expose_pkcs8(algorithm).as_slice()).expect("rcgen reads both kinds of key")
    }
}

impl CertifiedKeys {
    /// The hash of each key's `SubjectPublicKeyInfo`, by which any certificate for it can be recognised.
    pub fn digests(&self) -> Vec<Digest> {
        let info = |(algorithm, form): (Algorithm, _)| {
            let key = RawPublicKey(self.0.get(&algorithm.to_string())?.clone(), form);
            Some(digest(&[&key.subject_public_key_info()]))
        };
        let forms = [(Algorithm::Ed25519, &rcgen::PKCS_ED25519), (Algorithm::MlDsa65, &rcgen::PKCS_ML_DSA_65)];
        forms.into_iter().filter_map(info).collect()
    }
}

impl Root {
    pub fn generate(domain: &Domain, algorithm: Algorithm, valid: Range<Time>, entropy: &mut dyn Entropy) -> Self {
        let key = CertificateKey::generate(entropy);
        let pair = key.pair(algorithm);
        let mut params = root_params(domain, &pair);
        set_validity(&mut params, valid.start, valid.end, pair.der_bytes());
        let certificate = finish(params.self_signed(&pair), algorithm, valid);
        Self { key, domain: domain.clone(), certificate }
    }

    /// Certifies a node's key for this root's algorithm.
    pub fn issue(&self, subject: &Subject<'_>, valid: Range<Time>) -> Certificate {
        let mut params = CertificateParams::new([server_name(subject.node)]).expect("hex is a valid DNS label");
        params.distinguished_name = common_name(subject.node.to_string());
        subject.unit.into_iter().for_each(|unit| params.distinguished_name.push(DnType::OrganizationalUnitName, unit));
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        params.extended_key_usages.extend(subject.is_server.then_some(ExtendedKeyUsagePurpose::ServerAuth));
        set_validity(&mut params, valid.start, valid.end, subject.node.as_bytes());
        let (algorithm, pair) = (self.certificate.algorithm, self.pair());
        // A node that gave no such key gets a certificate that it cannot use, and harms only itself.
        let key = subject.keys.0.get(&algorithm.to_string()).cloned().unwrap_or_default();
        finish(params.signed_by(&RawPublicKey(key, pair.algorithm()), &self.issuer(pair)), algorithm, valid)
    }

    /// Cross-signs the root that replaces this one, for peers that still trust only this one.
    pub fn endorse(&self, successor: &Self, valid: Range<Time>) -> Certificate {
        let key = successor.pair();
        let mut params = root_params(&successor.domain, &key);
        set_validity(&mut params, valid.start, valid.end, key.der_bytes());
        finish(params.signed_by(&key, &self.issuer(self.pair())), successor.certificate.algorithm, valid)
    }

    pub fn bundle_key(&self) -> BundleKey {
        BundleKey(self.key.0.derive("sealbus/v1/charter-key", &[]))
    }

    pub fn audit_key(&self) -> AuditKey {
        AuditKey(self.key.0.derive("sealbus/v1/audit-key", &[]))
    }

    /// The seed and the algorithm of the key that signs heads.
    pub(crate) fn head_seed(&self) -> (Secret, Algorithm) {
        (self.key.0.derive("sealbus/v1/head-key", &[]), self.certificate.algorithm)
    }

    /// The key of what nodes keep for a recovery: heads and recovery copies.
    pub fn recovery_key(&self) -> Secret {
        self.key.0.derive("sealbus/v1/recovery-key", &[])
    }

    /// The seed of the domain's test root for simulated attestation.
    pub fn simulator_seed(&self) -> Secret {
        self.key.0.derive("sealbus/v1/simulator-seed", &[])
    }

    fn pair(&self) -> rcgen::KeyPair {
        self.key.pair(self.certificate.algorithm)
    }

    fn issuer(&self, pair: rcgen::KeyPair) -> Issuer<'static, rcgen::KeyPair> {
        Issuer::new(root_params(&self.domain, &pair), pair)
    }
}

/// The hash of a certificate's DER.
pub fn fingerprint(der: &[u8]) -> Digest {
    digest(&[der])
}

/// A public key and its algorithm, in the form that rcgen certifies.
struct RawPublicKey(Bytes, &'static SignatureAlgorithm);

impl PublicKeyData for RawPublicKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.1
    }
}

/// The DNS name in a node's certificate. It never resolves (RFC 6761).
pub fn server_name(node: NodeId) -> String {
    format!("{node}{NAME_SUFFIX}")
}

/// The inverse of [`server_name`].
pub fn node_of_server_name(name: &str) -> Option<NodeId> {
    name.strip_suffix(NAME_SUFFIX)?.parse().ok()
}

/// The fields of a root's certificate. Each root has a name of its own, so that a chain from one to the next has no
/// loop.
fn root_params(domain: &Domain, key: &rcgen::KeyPair) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = common_name(format!("{domain} {:.8}", digest(&[key.der_bytes()])));
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(1));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

fn finish(signed: Result<rcgen::Certificate, rcgen::Error>, algorithm: Algorithm, valid: Range<Time>) -> Certificate {
    let der = signed.expect("the parameters are fixed and valid").der().to_vec().into();
    Certificate { der, algorithm, issued_at: valid.start, expires_at: valid.end }
}

fn common_name(name: String) -> DistinguishedName {
    let mut distinguished = DistinguishedName::new();
    distinguished.push(DnType::CommonName, name);
    distinguished
}

/// Sets the dates, and a serial number that follows from `issued_at` and `owner`.
fn set_validity(params: &mut CertificateParams, issued_at: Time, expires_at: Time, owner: &[u8]) {
    let date = |time: Time| OffsetDateTime::UNIX_EPOCH + time::Duration::nanoseconds(time.unix_nanos());
    // A peer whose clock is a little behind must accept a certificate that was issued just now.
    params.not_before = date(issued_at) - time::Duration::HOUR;
    params.not_after = date(expires_at);
    let serial = digest(&[&issued_at.unix_nanos().to_be_bytes(), owner]);
    params.serial_number = Some(SerialNumber::from_slice(&serial.0[..16]));
}
