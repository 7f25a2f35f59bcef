//! A platform with no hardware. It mints SGX quotes of version 3, and their collateral, under a test root.
//!
//! The layouts are from Intel's ECDSA quote library reference, appendix A, and its PCK certificate specification.

use std::time::Duration;

use aws_lc_rs::encoding::AsBigEndian;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair as _};
use aws_lc_rs::{agreement, rand};
use bytes::BufMut;
use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CustomExtension, DnType, IsCa, Issuer,
    KeyIdMethod, KeyUsagePurpose,
};
use sealbus_crypto::{Digest, Secret, digest};
use sealbus_model::Time;
use sealbus_proto::wire::attest::Evidence;
use serde_json::{Value, json};
use time::OffsetDateTime;
use x509_cert::der::asn1::ObjectIdentifier;
use x509_cert::der::pem::{self, LineEnding};
use x509_cert::der::{Any, Encode, Tag};

const COLLATERAL_LIFETIME: Duration = Duration::from_secs(30 * 86_400);
const CLOCK_SLACK: Duration = Duration::from_secs(3600);
const SGX_EXTENSION: [u64; 7] = [1, 2, 840, 113_741, 1, 13, 1];
const INTEL_QE_VENDOR_ID: u128 = 0x939a7233_f79c4ca9_940a0db3_957f0607;
const ECDSA_P256: u16 = 2;
const PCK_CHAIN: u16 = 5;
/// The message for failures that no input can cause.
const FIXED: &str = "the simulator's keys and parameters are fixed and valid";

/// A simulated SGX platform, whose keys all derive from one seed. Anyone with the seed can mint any evidence, and every
/// broker of the domain is given it.
pub struct Simulator {
    seed: Secret,
}

/// The enclave that a simulated quote describes.
#[derive(Debug, Clone, Copy)]
pub struct SimulatedEnclave {
    pub measurement: Digest,
    pub is_debug: bool,
}

impl Simulator {
    pub fn new(seed: Secret) -> Self {
        Self { seed }
    }

    /// Makes a quote over `report_data`, with collateral that lasts 30 days.
    pub fn mint(&self, enclave: SimulatedEnclave, report_data: &[u8; 64], now: Time) -> Evidence {
        let collateral = serde_json::to_vec(&self.collateral(now)).expect(FIXED);
        Evidence { report: self.quote(enclave, report_data).into(), collateral: vec![collateral.into()] }
    }

    /// The test root's certificate, in DER.
    pub(crate) fn root(&self) -> Vec<u8> {
        root_params().self_signed(&self.certificate_key("root")).expect(FIXED).der().to_vec()
    }

    fn quote(&self, enclave: SimulatedEnclave, report_data: &[u8; 64]) -> Vec<u8> {
        let mut quote = Vec::new();
        quote.put_u16_le(3);
        quote.put_u16_le(ECDSA_P256);
        quote.put_bytes(0, 8);
        quote.put_u128(INTEL_QE_VENDOR_ID);
        quote.put_bytes(0, 20);
        quote.extend(report_body(enclave, report_data));

        let (key, authentication) = (self.key("attestation"), [0; 32]);
        let point = &key.public_key().as_ref()[1..];
        let quoting_enclave = SimulatedEnclave { measurement: digest(&[]), is_debug: false };
        let quoting_report = report_body(quoting_enclave, &digest(&[point, &authentication]).0);
        let chain = self.chain("platform", vec![platform_extension()]);
        let mut proof =
            [&self.sign("attestation", &quote), point, &quoting_report, &self.sign("platform", &quoting_report)]
                .concat();
        proof.put_u16_le(authentication.len() as u16);
        proof.extend(authentication);
        proof.put_u16_le(PCK_CHAIN);
        proof.put_u32_le(chain.len() as u32);
        proof.extend(chain.into_bytes());
        quote.put_u32_le(proof.len() as u32);
        [quote, proof].concat()
    }

    /// The collateral, in the JSON of dcap-qvl.
    fn collateral(&self, now: Time) -> Value {
        let (from, to) = (now - CLOCK_SLACK, now + COLLATERAL_LIFETIME);
        let (issued, next) = (from.to_string(), to.to_string());
        let levels = |tcb| json!([{ "tcb": tcb, "tcbDate": issued, "tcbStatus": "UpToDate" }]);
        let tcb_info = json!({
            "id": "SGX", "version": 3, "issueDate": issued, "nextUpdate": next, "fmspc": "000000000000",
            "pceId": "0000", "tcbType": 0, "tcbEvaluationDataNumber": 1,
            "tcbLevels": levels(json!({ "sgxtcbcomponents": vec![json!({ "svn": 0 }); 16], "pcesvn": 0 })),
        })
        .to_string();
        let zeros = |bytes| "00".repeat(bytes);
        let qe_identity = json!({
            "id": "QE", "version": 2, "issueDate": issued, "nextUpdate": next, "tcbEvaluationDataNumber": 1,
            "miscselect": zeros(4), "miscselectMask": zeros(4), "attributes": zeros(16), "attributesMask": zeros(16),
            "mrsigner": zeros(32), "isvprodid": 0, "tcbLevels": levels(json!({ "isvsvn": 0 })),
        })
        .to_string();
        let date = |time: Time| OffsetDateTime::UNIX_EPOCH + time::Duration::nanoseconds(time.unix_nanos());
        let list = CertificateRevocationListParams {
            this_update: date(from),
            next_update: date(to),
            crl_number: 1.into(),
            issuing_distribution_point: None,
            revoked_certs: Vec::new(),
            key_identifier_method: KeyIdMethod::Sha256,
        };
        let (list, chain) =
            (hex::encode(list.signed_by(&self.issuer()).expect(FIXED).der()), self.chain("collateral", Vec::new()));
        let signature = |text: &str| hex::encode(self.sign("collateral", text.as_bytes()));
        json!({
            "pck_crl_issuer_chain": to_pem(&self.root()), "root_ca_crl": list, "pck_crl": list,
            "tcb_info_issuer_chain": chain, "tcb_info": tcb_info, "tcb_info_signature": signature(&tcb_info),
            "qe_identity_issuer_chain": chain, "qe_identity": qe_identity,
            "qe_identity_signature": signature(&qe_identity),
        })
    }

    /// A certificate for the key called `name`, followed by the root's, in PEM.
    fn chain(&self, name: &str, custom_extensions: Vec<CustomExtension>) -> String {
        let mut leaf = params(name);
        leaf.custom_extensions = custom_extensions;
        to_pem(leaf.signed_by(&self.certificate_key(name), &self.issuer()).expect(FIXED).der()) + &to_pem(&self.root())
    }

    fn issuer(&self) -> Issuer<'static, rcgen::KeyPair> {
        Issuer::new(root_params(), self.certificate_key("root"))
    }

    fn sign(&self, key: &str, message: &[u8]) -> Vec<u8> {
        self.key(key).sign(&rand::SystemRandom::new(), message).expect(FIXED).as_ref().to_vec()
    }

    fn certificate_key(&self, name: &str) -> rcgen::KeyPair {
        rcgen::KeyPair::try_from(self.key(name).to_pkcs8v1().expect(FIXED).as_ref()).expect(FIXED)
    }

    /// Derives the key called `name` from the seed.
    fn key(&self, name: &str) -> EcdsaKeyPair {
        let mut scalar = *self.seed.derive("sealbus/v1/simulated-key", &[name.as_bytes()]).expose();
        // Clearing the top bit keeps the scalar below the order of the curve.
        scalar[0] &= 0x7f;
        let point =
            agreement::PrivateKey::from_private_key(&agreement::ECDH_P256, &scalar).expect(FIXED).compute_public_key();
        let point: aws_lc_rs::encoding::EcPublicKeyUncompressedBin<'_> =
            point.expect(FIXED).as_be_bytes().expect(FIXED);
        EcdsaKeyPair::from_private_key_and_public_key(&ECDSA_P256_SHA256_FIXED_SIGNING, &scalar, point.as_ref())
            .expect(FIXED)
    }
}

fn report_body(enclave: SimulatedEnclave, report_data: &[u8]) -> [u8; 384] {
    let mut body = [0; 384];
    // The attributes: initialised, perhaps debug, and 64-bit.
    body[48] = 0b101 | u8::from(enclave.is_debug) << 1;
    body[64..96].copy_from_slice(&enclave.measurement.0);
    body[320..][..report_data.len()].copy_from_slice(report_data);
    body
}

/// The SGX extension of a PCK certificate: the platform's identity and patch level, all zero.
fn platform_extension() -> CustomExtension {
    let encode = |tag, content: &[u8]| Any::new(tag, content).and_then(|any| any.to_der()).expect(FIXED);
    let entry = |arcs: &[u64], tag, content: &[u8]| {
        let id = ObjectIdentifier::from_arcs(SGX_EXTENSION.iter().chain(arcs).map(|arc| *arc as u32));
        encode(Tag::Sequence, &[id.expect(FIXED).to_der().expect(FIXED), encode(tag, content)].concat())
    };
    let tcb = [entry(&[2, 17], Tag::Integer, &[0]), entry(&[2, 18], Tag::OctetString, &[0; 16])];
    let entries = [
        entry(&[1], Tag::OctetString, &[0; 16]),
        entry(&[2], Tag::Sequence, &tcb.concat()),
        entry(&[3], Tag::OctetString, &[0; 2]),
        entry(&[4], Tag::OctetString, &[0; 6]),
        entry(&[5], Tag::Enumerated, &[0]),
    ];
    CustomExtension::from_oid_content(&SGX_EXTENSION, encode(Tag::Sequence, &entries.concat()))
}

fn root_params() -> CertificateParams {
    let mut root = params("root");
    root.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    root.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    root
}

fn params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, format!("Sealbus SIMULATED {name}"));
    params
}

fn to_pem(certificate: &[u8]) -> String {
    pem::encode_string("CERTIFICATE", LineEnding::LF, certificate).expect(FIXED)
}
