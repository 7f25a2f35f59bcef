//! AMD's certificate chain and its revocation list.
//!
//! Each generation of processors has a root key (ARK), which certifies a signing key (ASK). That certifies a key for
//! each chip at each patch level (VCEK), which signs reports.

use aws_lc_rs::signature::{RSA_PSS_2048_8192_SHA384, UnparsedPublicKey};
use sealbus_model::Time;
use x509_cert::Certificate;
use x509_cert::crl::CertificateList;
use x509_cert::der::asn1::{BitString, ObjectIdentifier};
use x509_cert::der::{DecodePem, Encode, pem};
use x509_cert::ext::Extension;

use crate::error::Rejected;
use crate::unix_time::from_unix_seconds;

const RSASSA_PSS: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.1.10");

/// A generation of processors, with its ARK's and ASK's certificates in PEM.
struct Generation {
    name: &'static str,
    ark: &'static [u8],
    ask: &'static [u8],
}

/// The trusted certificates, whose source roots/README.md gives. A root that comes with the evidence is never used.
const GENERATIONS: [Generation; 3] = [
    Generation {
        name: "Milan",
        ark: include_bytes!("../../roots/amd-milan-ark.pem"),
        ask: include_bytes!("../../roots/amd-milan-ask.pem"),
    },
    Generation {
        name: "Genoa",
        ark: include_bytes!("../../roots/amd-genoa-ark.pem"),
        ask: include_bytes!("../../roots/amd-genoa-ask.pem"),
    },
    Generation {
        name: "Turin",
        ark: include_bytes!("../../roots/amd-turin-ark.pem"),
        ask: include_bytes!("../../roots/amd-turin-ask.pem"),
    },
];

/// The certificates above a VCEK, with the signatures of the whole chain checked. The caller checks the dates.
pub(super) struct Issuers {
    pub(super) generation: &'static str,
    pub(super) ark: Certificate,
    pub(super) ask: Certificate,
}

impl Issuers {
    /// Finds the generation whose ASK signed `vcek`.
    pub(super) fn of(vcek: &Certificate) -> Result<Self, Rejected> {
        let verified = |generation: &Generation| {
            let (ark, ask) = (Certificate::from_pem(generation.ark).ok()?, Certificate::from_pem(generation.ask).ok()?);
            is_chain(&ark, &ask, vcek).then_some(Self { generation: generation.name, ark, ask })
        };
        let found = GENERATIONS.iter().find_map(verified);
        found.ok_or_else(|| Rejected::NotAuthentic("AMD did not sign the VCEK for Milan, Genoa or Turin".into()))
    }
}

/// Whether `ark` signed itself and `ask`, and `ask` is the issuer of `vcek` and signed it.
fn is_chain(ark: &Certificate, ask: &Certificate, vcek: &Certificate) -> bool {
    let signs = |issuer, subject: &Certificate| {
        subject.signature_algorithm().oid == RSASSA_PSS
            && is_pss_signature(public_key(issuer), subject.tbs_certificate(), subject.signature())
    };
    ask.tbs_certificate().subject() == vcek.tbs_certificate().issuer()
        && signs(ark, ark)
        && signs(ark, ask)
        && signs(ask, vcek)
}

/// Whether `signature` is that of `key` over the DER of `body`, by RSA-PSS with SHA-384.
fn is_pss_signature(key: &[u8], body: &impl Encode, signature: &BitString) -> bool {
    let key = UnparsedPublicKey::new(&RSA_PSS_2048_8192_SHA384, key);
    body.to_der().is_ok_and(|signed| key.verify(&signed, signature.raw_bytes()).is_ok())
}

/// The DER documents in a file, which is either one in DER or any number in PEM.
pub(super) fn documents(file: &[u8]) -> Vec<Vec<u8>> {
    let Some(text) = str::from_utf8(file).ok().filter(|text| text.contains("-----BEGIN")) else {
        return vec![file.to_vec()];
    };
    let decode =
        |rest: &str| pem::decode_vec(format!("-----BEGIN{}", rest.trim_end()).as_bytes()).ok().map(|one| one.1);
    text.split("-----BEGIN").skip(1).filter_map(decode).collect()
}

/// Checks that `root` signed the list, that it is in date and that it does not name `ask`. Returns when it expires. AMD
/// lists only signing keys: a VCEK is retired by raising the minimum patch level.
pub(super) fn check_revocation(
    list: &CertificateList,
    root: &[u8],
    ask: &Certificate,
    now: Time,
) -> Result<Time, Rejected> {
    let body = &list.tbs_cert_list;
    if !is_pss_signature(root, body, &list.signature) {
        return Err(Rejected::NotAuthentic("this generation's root did not sign the revocation list".into()));
    }
    if body
        .revoked_certificates
        .iter()
        .flatten()
        .any(|entry| entry.serial_number == *ask.tbs_certificate().serial_number())
    {
        return Err(Rejected::Unsafe("AMD has revoked the key that signed its VCEK".into()));
    }
    check_dates("the revocation list", body.this_update, body.next_update, now)
}

/// Checks that `now` is within a period of validity, and returns the period's end.
pub(super) fn check_dates(
    what: &str,
    from: x509_cert::time::Time,
    to: Option<x509_cert::time::Time>,
    now: Time,
) -> Result<Time, Rejected> {
    let [from, to] = [from, to.unwrap_or(from)].map(|time| from_unix_seconds(time.to_unix_duration().as_secs()));
    (from..=to)
        .contains(&now)
        .then_some(to)
        .ok_or_else(|| Rejected::OutOfDate(format!("{what} is good from {from} to {to}")))
}

pub(super) fn public_key(certificate: &Certificate) -> &[u8] {
    certificate.tbs_certificate().subject_public_key_info().subject_public_key.raw_bytes()
}

pub(super) fn extensions(certificate: &Certificate) -> &[Extension] {
    certificate.tbs_certificate().extensions().map_or(&[], Vec::as_slice)
}

/// The value of the extension whose object identifier is AMD's prefix followed by `arc`.
pub(super) fn amd_extension<'a>(extensions: &'a [Extension], arc: &str) -> Option<&'a [u8]> {
    let id = format!("1.3.6.1.4.1.3704.1.{arc}");
    extensions.iter().find(|extension| extension.extn_id.to_string() == id).map(|found| found.extn_value.as_bytes())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use aws_lc_rs::rsa::{KeyPair, KeySize};
    use aws_lc_rs::signature::{KeyPair as _, RSA_PSS_SHA384};
    use x509_cert::crl::{RevokedCert, TbsCertList};
    use x509_cert::der::Decode;
    use x509_cert::der::asn1::UtcTime;

    use super::*;

    fn certificate(pem: &[u8]) -> Certificate {
        Certificate::from_pem(pem).unwrap()
    }

    /// The copies of a certificate that differ in one bit and still parse, for every seventh byte.
    fn damaged(certificate: &Certificate) -> Vec<Certificate> {
        let der = certificate.to_der().unwrap();
        // The algorithm's parameters after the signed part are not signed, and the verifier fixes them itself.
        let signed = (0..certificate.tbs_certificate().to_der().unwrap().len()).step_by(7);
        let flip = |index: usize| {
            let mut der = der.clone();
            der[index] ^= 1;
            Certificate::from_der(&der).ok()
        };
        let copies: Vec<_> = signed.chain([der.len() - 1]).filter_map(flip).collect();
        assert!(copies.len() > 50);
        copies
    }

    /// A root is its own issuer, so (ARK, ARK, ASK) is a chain of three that needs no sample.
    #[test]
    fn a_chain_needs_all_three_signatures_under_one_root() {
        let pairs = GENERATIONS.map(|generation| (certificate(generation.ark), certificate(generation.ask)));
        for (index, (ark, ask)) in pairs.iter().enumerate() {
            assert!(is_chain(ark, ark, ask));
            let (other_ark, other_ask) = &pairs[(index + 1) % pairs.len()];
            assert!(!is_chain(other_ark, ark, ask) && !is_chain(ark, ark, other_ask));
        }
        let (ark, ask) = &pairs[0];
        assert!(damaged(ark).iter().all(|bad| !is_chain(bad, ark, ask) && !is_chain(ark, bad, ask)));
        assert!(damaged(ask).iter().all(|bad| !is_chain(ark, ark, bad)));
    }

    #[test]
    fn a_certificate_must_name_rsa_pss_as_its_algorithm() {
        let (ark, mut der) = (certificate(GENERATIONS[0].ark), documents(GENERATIONS[0].ask).remove(0));
        // The last mention is outside the signed part, so the signature stays good.
        let id = RSASSA_PSS.as_bytes();
        let start = der.windows(id.len()).rposition(|window| window == id).unwrap();
        der[start + id.len() - 1] ^= 1;
        assert!(!is_chain(&ark, &ark, &Certificate::from_der(&der).unwrap()));
    }

    #[test]
    #[ignore = "needs SEALBUS_TEST_DATA"]
    fn a_genuine_vcek_fails_under_a_damaged_ask_or_another_root() {
        let der = std::fs::read(std::env::var("SEALBUS_TEST_DATA").unwrap() + "/attestation/snp/genoa_vcek.der");
        let vcek = Certificate::from_der(&der.unwrap()).unwrap();
        let Issuers { ark, ask, .. } = Issuers::of(&vcek).unwrap();
        assert!(damaged(&ask).iter().all(|bad| !is_chain(&ark, bad, &vcek)));
        assert!(damaged(&vcek).iter().all(|bad| Issuers::of(bad).is_err()));
        assert!(!is_chain(&certificate(GENERATIONS[0].ark), &ask, &vcek));
    }

    #[test]
    fn a_revocation_list_must_be_signed_and_fresh_and_not_name_the_signing_key() {
        let (root, ask) = (KeyPair::generate(KeySize::Rsa2048).unwrap(), certificate(GENERATIONS[0].ask));
        let time = |seconds| UtcTime::from_unix_duration(Duration::from_secs(seconds)).unwrap().into();
        let list = |serial_number| {
            let tbs_cert_list = TbsCertList {
                version: x509_cert::Version::V2,
                signature: ask.signature_algorithm().clone(),
                issuer: ask.tbs_certificate().issuer().clone(),
                this_update: time(100),
                next_update: Some(time(200)),
                revoked_certificates: Some(vec![RevokedCert {
                    serial_number,
                    revocation_date: time(1),
                    crl_entry_extensions: None,
                }]),
                crl_extensions: None,
            };
            let (mut signature, random) = ([0; 256], aws_lc_rs::rand::SystemRandom::new());
            root.sign(&RSA_PSS_SHA384, &random, &tbs_cert_list.to_der().unwrap(), &mut signature).unwrap();
            let (signature, signature_algorithm) =
                (BitString::from_bytes(&signature).unwrap(), ask.signature_algorithm().clone());
            CertificateList { tbs_cert_list, signature_algorithm, signature }
        };
        let (clean, naming) = (list(7_u32.into()), list(ask.tbs_certificate().serial_number().clone()));
        let check = |list, key, at| check_revocation(list, key, &ask, from_unix_seconds(at));
        let key = root.public_key().as_ref();
        assert_eq!(check(&clean, key, 150), Ok(from_unix_seconds(200)));
        assert!(matches!(check(&clean, key, 201), Err(Rejected::OutOfDate(_))));
        assert!(matches!(check(&naming, key, 150), Err(Rejected::Unsafe(_))));
        assert!(matches!(check(&clean, public_key(&ask), 150), Err(Rejected::NotAuthentic(_))));
    }
}
