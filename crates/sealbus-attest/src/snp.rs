//! SEV-SNP reports. The `sev` crate parses them and checks AMD's chain, and every other check is here.
//!
//! Offsets are from AMD's SEV-SNP firmware ABI (56860), and the extensions from its VCEK specification (57230).

use aws_lc_rs::signature::{ECDSA_P384_SHA384_FIXED, RSA_PSS_2048_8192_SHA384, UnparsedPublicKey};
use bytes::{Buf, Bytes};
use sealbus_model::Time;
use sealbus_proto::wire::attest::{Evidence, Measurement, PatchLevel, Platform, Proof};
use sev::certs::snp::builtin::{genoa, milan, turin};
use sev::certs::snp::{Chain, Verifiable, ca};
use sev::firmware::guest::AttestationReport;
use sev::firmware::host::TcbVersion;
use sev::parser::ByteParser;
use x509_cert::Certificate;
use x509_cert::crl::CertificateList;
use x509_cert::der::{Decode, DecodePem, Encode, pem};

use crate::{Rejected, from_unix_seconds};

pub(crate) const REPORT_BYTES: usize = 1184;
const SIGNED_BYTES: usize = 0x2a0;
/// Each half of the signature is a little-endian number, padded to this length.
const SCALAR_FIELD_BYTES: usize = 72;
const ECDSA_P384: u32 = 1;
/// The host chooses the collateral, so it could otherwise hide a revocation by leaving the list out.
const UNCHECKED_REVOCATION: &str = "NoRevocationList";

/// Each generation's root and signing key. A root that comes with the evidence is never used.
const GENERATIONS: [(&str, &[u8], &[u8]); 3] =
    [("Milan", milan::ARK, milan::ASK), ("Genoa", genoa::ARK, genoa::ASK), ("Turin", turin::ARK, turin::ASK)];

pub(crate) fn verify(evidence: &Evidence, now: Time) -> Result<Proof, Rejected> {
    let report = parse(&evidence.report)?;
    let files: Vec<Vec<u8>> = evidence.collateral.iter().flat_map(|file| documents(file)).collect();
    let mut certificates = files.iter().filter_map(|der| Certificate::from_der(der).ok());
    let vcek = certificates.find(|certificate| extension(certificate, "4").is_some());
    let vcek = vcek.ok_or_else(|| Rejected::Malformed("an SEV-SNP report needs its chip's VCEK certificate".into()))?;
    let (generation, ark, ask) = issuers(&vcek)?;
    check_signature(&evidence.report, &vcek)?;
    check_chip(&report, &vcek)?;
    let mut good_until = Time::MAX;
    for validity in [&ark, &ask, &vcek].map(|certificate| certificate.tbs_certificate.validity) {
        good_until = good_until.min(check_dates("a certificate", validity.not_before, Some(validity.not_after), now)?);
    }
    let lists: Vec<_> = files.iter().filter_map(|der| CertificateList::from_der(der).ok()).collect();
    for list in &lists {
        good_until = good_until.min(check_revocation(list, public_key(&ark), &ask, now)?);
    }
    check_guest(&report)?;
    // Firmware that was replaced while the guest ran has already had it at its mercy.
    let patch_level = parts(report.reported_tcb).zip(parts(report.launch_tcb)).map(|(now, then)| now.min(then));
    Ok(Proof {
        platform: Platform::Snp,
        measurement: Measurement(report.measurement.to_vec()),
        report_data: report.report_data,
        patch_level: PatchLevel(patch_level.collect()),
        concerns: lists.is_empty().then(|| UNCHECKED_REVOCATION.to_owned()).into_iter().collect(),
        details: vec![
            ("version", report.version.to_string()),
            ("generation", generation.into()),
            ("policy", format!("{:#x}", u64::from(report.policy))),
        ],
        good_until,
    })
}

fn parts(TcbVersion { fmc, bootloader, tee, snp, microcode }: TcbVersion) -> impl Iterator<Item = u32> {
    fmc.into_iter().chain([bootloader, tee, snp, microcode]).map(u32::from)
}

pub(crate) fn claimed_measurement(report: &[u8]) -> Result<Measurement, Rejected> {
    parse(report).map(|report| Measurement(report.measurement.to_vec()))
}

/// What a host's certificate table holds (GHCB specification, 4.1.8.1). `sev` reads one without checking its bounds.
pub fn certificates_in_table(table: &[u8]) -> Vec<Bytes> {
    let entries = table.as_chunks::<24>().0.iter().take_while(|entry| **entry != [0; 24]).take(16);
    let content = |entry: &[u8; 24]| {
        let mut place = &entry[16..];
        let (offset, length) = (place.get_u32_le() as usize, place.get_u32_le() as usize);
        table.get(offset..)?.get(..length).map(Bytes::copy_from_slice)
    };
    entries.filter_map(content).collect()
}

fn parse(report: &[u8]) -> Result<AttestationReport, Rejected> {
    let parsed = AttestationReport::from_bytes(report).ok().filter(|report| (2..=5).contains(&report.version));
    parsed.ok_or_else(|| Rejected::Malformed("it is not an SEV-SNP report of version 2 to 5".into()))
}

/// A file is one DER document, or any number in PEM.
fn documents(file: &[u8]) -> Vec<Vec<u8>> {
    let Some(text) = str::from_utf8(file).ok().filter(|text| text.contains("-----BEGIN")) else {
        return vec![file.to_vec()];
    };
    let decode =
        |rest: &str| pem::decode_vec(format!("-----BEGIN{}", rest.trim_end()).as_bytes()).ok().map(|one| one.1);
    text.split("-----BEGIN").skip(1).filter_map(decode).collect()
}

fn issuers(vcek: &Certificate) -> Result<(&'static str, Certificate, Certificate), Rejected> {
    let find = |(name, ark, ask): (&'static str, &[u8], &[u8])| {
        let (ark, ask) = (Certificate::from_pem(ark).ok()?, Certificate::from_pem(ask).ok()?);
        (ask.tbs_certificate.subject == vcek.tbs_certificate.issuer).then_some(())?;
        let ca = ca::Chain { ark: ark.clone().into(), ask: ask.clone().into() };
        (&Chain { ca, vek: vcek.clone().into() }).verify().ok().map(|_| (name, ark, ask))
    };
    let found = GENERATIONS.into_iter().find_map(find);
    found.ok_or_else(|| Rejected::NotAuthentic("AMD did not sign the VCEK for Milan, Genoa or Turin".into()))
}

/// Over the bytes as they came. `sev` checks what it has parsed and encoded again, which misses the reserved ones.
fn check_signature(report: &[u8], vcek: &Certificate) -> Result<(), Rejected> {
    let (signed, signature) = report.split_at(SIGNED_BYTES);
    let (mut scalars, mut padding) = (Vec::new(), signature[2 * SCALAR_FIELD_BYTES..].to_vec());
    for field in signature.chunks(SCALAR_FIELD_BYTES).take(2) {
        scalars.extend(field[..48].iter().rev());
        padding.extend(&field[48..]);
    }
    let key = UnparsedPublicKey::new(&ECDSA_P384_SHA384_FIXED, public_key(vcek));
    let is_good = padding.iter().all(|byte| *byte == 0) && key.verify(signed, &scalars).is_ok();
    is_good.then_some(()).ok_or_else(|| Rejected::NotAuthentic("the VCEK did not sign this report".into()))
}

/// Firmware that has been broken holds a real key, for its own old version, and could claim any other in a report.
fn check_chip(report: &AttestationReport, vcek: &Certificate) -> Result<(), Rejected> {
    let tcb = report.reported_tcb;
    let certified = |arc| extension(vcek, arc).and_then(|value| u8::from_der(value).ok());
    let is_same_tcb = ["3.1", "3.2", "3.3", "3.8", "3.9"].map(certified)
        == [Some(tcb.bootloader), Some(tcb.tee), Some(tcb.snp), Some(tcb.microcode), tcb.fmc];
    // A host may mask the id. On Turin the certificate has only its first eight bytes.
    let is_same_chip =
        report.chip_id == [0; 64] || extension(vcek, "4").is_some_and(|id| report.chip_id.starts_with(id));
    let is_by_vcek = report.sig_algo == ECDSA_P384 && report.key_info.signing_key() == 0;
    (is_same_tcb && is_same_chip && is_by_vcek)
        .then_some(())
        .ok_or_else(|| Rejected::NotAuthentic("the VCEK is for another chip or patch level".into()))
}

fn check_guest(report: &AttestationReport) -> Result<(), Rejected> {
    if report.policy.debug_allowed() {
        Err(Rejected::Debug)
    } else if report.policy.migrate_ma_allowed() {
        Err(Rejected::Unsafe("it allows a migration agent, which could copy its memory".into()))
    } else if report.vmpl != 0 {
        Err(Rejected::Unsafe(format!("it was asked for at privilege level {}, and not at 0", report.vmpl)))
    } else {
        Ok(())
    }
}

/// AMD's list is signed by the root, and names signing keys. A VCEK is retired by raising the least patch level.
fn check_revocation(list: &CertificateList, root: &[u8], ask: &Certificate, now: Time) -> Result<Time, Rejected> {
    let (body, key) = (&list.tbs_cert_list, UnparsedPublicKey::new(&RSA_PSS_2048_8192_SHA384, root));
    if !body.to_der().is_ok_and(|signed| key.verify(&signed, list.signature.raw_bytes()).is_ok()) {
        return Err(Rejected::NotAuthentic("this generation's root did not sign the revocation list".into()));
    }
    if body.revoked_certificates.iter().flatten().any(|entry| entry.serial_number == ask.tbs_certificate.serial_number)
    {
        return Err(Rejected::Unsafe("AMD has revoked the key that signed its VCEK".into()));
    }
    check_dates("the revocation list", body.this_update, body.next_update, now)
}

/// Returns the end.
fn check_dates(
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

fn public_key(certificate: &Certificate) -> &[u8] {
    certificate.tbs_certificate.subject_public_key_info.subject_public_key.raw_bytes()
}

/// One of AMD's own, by the end of its object identifier.
fn extension<'a>(certificate: &'a Certificate, arc: &str) -> Option<&'a [u8]> {
    let (id, mut all) = (format!("1.3.6.1.4.1.3704.1.{arc}"), certificate.tbs_certificate.extensions.iter().flatten());
    all.find(|extension| extension.extn_id.to_string() == id).map(|extension| extension.extn_value.as_bytes())
}

/// No sample can reach these checks, since changing it breaks its signature first.
#[cfg(test)]
mod tests {
    use std::time::Duration;

    use aws_lc_rs::rsa::{KeyPair, KeySize};
    use aws_lc_rs::signature::{KeyPair as _, RSA_PSS_SHA384};
    use x509_cert::crl::{RevokedCert, TbsCertList};
    use x509_cert::der::asn1::{BitString, OctetString, UtcTime};
    use x509_cert::ext::Extension;

    use super::*;

    fn ask() -> Certificate {
        Certificate::from_pem(milan::ASK).unwrap()
    }

    #[test]
    fn a_guest_that_can_be_debugged_or_migrated_or_is_less_privileged_is_refused() {
        let guest =
            |policy: u64, vmpl| check_guest(&AttestationReport { policy: policy.into(), vmpl, ..Default::default() });
        assert_eq!((guest(0x30000, 0), guest(0xb0000, 0)), (Ok(()), Err(Rejected::Debug)));
        assert!(matches!([guest(0x70000, 0), guest(0x30000, 1)], [Err(Rejected::Unsafe(_)), Err(Rejected::Unsafe(_))]));
    }

    #[test]
    fn a_report_must_have_the_chip_and_the_patch_level_of_its_certificate() {
        let (mut vcek, values) = (ask(), [("3.1", 3), ("3.2", 0), ("3.3", 8), ("3.8", 115_u8)]);
        let all = values.map(|(arc, value)| (arc, value.to_der().unwrap())).into_iter().chain([("4", vec![7; 64])]);
        let extension = |(arc, value): (&str, Vec<u8>)| Extension {
            extn_id: format!("1.3.6.1.4.1.3704.1.{arc}").parse().unwrap(),
            critical: false,
            extn_value: OctetString::new(value).unwrap(),
        };
        vcek.tbs_certificate.extensions = Some(all.map(extension).collect());
        let is_accepted = |snp, chip| {
            let reported_tcb = TcbVersion { fmc: None, bootloader: 3, tee: 0, snp, microcode: 115 };
            let report = AttestationReport { reported_tcb, chip_id: [chip; 64], sig_algo: 1, ..Default::default() };
            check_chip(&report, &vcek).is_ok()
        };
        assert_eq!([is_accepted(8, 7), is_accepted(9, 7), is_accepted(8, 6)], [true, false, false]);
    }

    #[test]
    fn a_revocation_list_must_be_signed_and_fresh_and_not_name_the_signing_key() {
        let (root, ask) = (KeyPair::generate(KeySize::Rsa2048).unwrap(), ask());
        let time = |seconds| UtcTime::from_unix_duration(Duration::from_secs(seconds)).unwrap().into();
        let list = |serial_number| {
            let tbs_cert_list = TbsCertList {
                version: x509_cert::Version::V2,
                signature: ask.signature_algorithm.clone(),
                issuer: ask.tbs_certificate.issuer.clone(),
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
                (BitString::from_bytes(&signature).unwrap(), ask.signature_algorithm.clone());
            CertificateList { tbs_cert_list, signature_algorithm, signature }
        };
        let (clean, naming) = (list(7_u32.into()), list(ask.tbs_certificate.serial_number.clone()));
        let check = |list, key, at| check_revocation(list, key, &ask, from_unix_seconds(at));
        let key = root.public_key().as_ref();
        assert_eq!(check(&clean, key, 150), Ok(from_unix_seconds(200)));
        assert!(matches!(check(&clean, key, 201), Err(Rejected::OutOfDate(_))));
        assert!(matches!(check(&naming, key, 150), Err(Rejected::Unsafe(_))));
        assert!(matches!(check(&clean, public_key(&ask), 150), Err(Rejected::NotAuthentic(_))));
    }
}
