//! X.509 certificates for data links. Each domain has its own root, and a certificate names a node by its id.

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use bytes::Bytes;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyUsagePurpose, SerialNumber, SignatureAlgorithm,
};
use sealbus_model::{Domain, FixedBytes, NodeId, Time};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;
use zeroize::Zeroizing;

use crate::{Entropy, Secret, digest};

const NAME_SUFFIX: &str = ".node.sealbus.invalid";

/// The private key behind a certificate, a root's or a node's.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum CertificateKey {
    Ed25519(Secret),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum CertifiedKey {
    Ed25519(FixedBytes<32>),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Certificate {
    pub der: Bytes,
    pub issued_at: Time,
    pub expires_at: Time,
}

/// What a node's certificate says.
#[derive(Debug)]
pub struct Subject<'a> {
    pub node: NodeId,
    pub key: &'a CertifiedKey,
    /// Whether it may accept connections, and not only make them.
    pub is_server: bool,
}

impl CertificateKey {
    pub fn generate(entropy: &mut dyn Entropy) -> Self {
        Self::Ed25519(Secret::generate(entropy))
    }

    pub fn public(&self) -> CertifiedKey {
        CertifiedKey::Ed25519(FixedBytes(self.pair().public_key().as_ref().try_into().expect("32 bytes")))
    }

    pub fn expose_pkcs8(&self) -> Zeroizing<Vec<u8>> {
        Zeroizing::new(self.pair().to_pkcs8v1().expect("a valid key encodes").as_ref().to_vec())
    }

    /// The domain's root certificate, for this key.
    pub fn self_sign(&self, domain: &Domain, issued_at: Time, expires_at: Time) -> Certificate {
        let mut params = root_params(domain);
        date(&mut params, issued_at, expires_at, domain.to_string().as_bytes());
        let der = params.self_signed(&self.rcgen_key()).expect("the parameters are fixed and valid");
        Certificate { der: der.der().to_vec().into(), issued_at, expires_at }
    }

    /// A node's certificate, under this root key.
    pub fn issue(&self, domain: &Domain, subject: &Subject<'_>, issued_at: Time, expires_at: Time) -> Certificate {
        let mut params = CertificateParams::new([server_name(subject.node)]).expect("hex is a valid DNS label");
        params.distinguished_name = common_name(subject.node.to_string());
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        params.extended_key_usages.extend(subject.is_server.then_some(ExtendedKeyUsagePurpose::ServerAuth));
        date(&mut params, issued_at, expires_at, subject.node.as_bytes());
        let issuer = Issuer::new(root_params(domain), self.rcgen_key());
        let der = params.signed_by(subject.key, &issuer).expect("the parameters are fixed and valid");
        Certificate { der: der.der().to_vec().into(), issued_at, expires_at }
    }

    fn pair(&self) -> Ed25519KeyPair {
        let Self::Ed25519(seed) = self;
        Ed25519KeyPair::from_seed_unchecked(seed.expose()).expect("any 32 bytes are a seed")
    }

    fn rcgen_key(&self) -> rcgen::KeyPair {
        rcgen::KeyPair::try_from(self.expose_pkcs8().as_slice()).expect("rcgen reads Ed25519 keys")
    }
}

impl rcgen::PublicKeyData for CertifiedKey {
    fn der_bytes(&self) -> &[u8] {
        let Self::Ed25519(key) = self;
        &key.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &rcgen::PKCS_ED25519
    }
}

/// The DNS name in a node's certificate. It never resolves (RFC 6761).
pub fn server_name(node: NodeId) -> String {
    format!("{node}{NAME_SUFFIX}")
}

pub fn node_of_server_name(name: &str) -> Option<NodeId> {
    name.strip_suffix(NAME_SUFFIX)?.parse().ok()
}

fn root_params(domain: &Domain) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = common_name(domain.to_string());
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

fn common_name(name: String) -> DistinguishedName {
    let mut distinguished = DistinguishedName::new();
    distinguished.push(DnType::CommonName, name);
    distinguished
}

fn date(params: &mut CertificateParams, issued_at: Time, expires_at: Time, owner: &[u8]) {
    let date = |time: Time| OffsetDateTime::UNIX_EPOCH + time::Duration::nanoseconds(time.unix_nanos());
    // A peer whose clock is a little behind must accept a certificate that was issued just now.
    params.not_before = date(issued_at) - time::Duration::HOUR;
    params.not_after = date(expires_at);
    let serial = digest(&[&issued_at.unix_nanos().to_be_bytes(), owner]);
    params.serial_number = Some(SerialNumber::from_slice(&serial.0[..16]));
}
