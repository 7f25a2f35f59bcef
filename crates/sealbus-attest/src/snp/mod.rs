//! The verifier of AMD's SEV-SNP reports. The `sev` crate parses a report, and every check is here.
//!
//! Offsets are from AMD's SEV-SNP firmware ABI (56860), and the extensions from its VCEK specification (57230).

mod certificates;

use aws_lc_rs::signature::{ECDSA_P384_SHA384_FIXED, UnparsedPublicKey};
use certificates::{Issuers, amd_extension, check_dates, check_revocation, documents, extensions, public_key};
use sealbus_model::Time;
use sealbus_proto::wire::attest::{Evidence, Measurement, PatchLevel, Platform, VerifiedEvidence};
use sev::firmware::guest::AttestationReport;
use sev::firmware::host::TcbVersion;
use sev::parser::ByteParser;
use x509_cert::Certificate;
use x509_cert::crl::CertificateList;
use x509_cert::der::Decode;
use x509_cert::ext::Extension;

use crate::error::Rejected;

pub(crate) const REPORT_BYTES: usize = 1184;
const SIGNED_BYTES: usize = 0x2a0;
/// The length to which each half of the signature, a little-endian number, is padded.
const SCALAR_FIELD_BYTES: usize = 72;
const ECDSA_P384: u32 = 1;
/// The concern that is raised when the collateral has no revocation list. The host chooses the collateral, so it could
/// otherwise hide a revocation by leaving the list out.
const UNCHECKED_REVOCATION: &str = "NoRevocationList";

/// Checks a report against the VCEK certificate, and any revocation lists, in its collateral.
pub(crate) fn verify(evidence: &Evidence, now: Time) -> Result<VerifiedEvidence, Rejected> {
    let report = parse(&evidence.report)?;
    let files: Vec<Vec<u8>> = evidence.collateral.iter().flat_map(|file| documents(file)).collect();
    let mut certificates = files.iter().filter_map(|der| Certificate::from_der(der).ok());
    let vcek = certificates.find(|certificate| amd_extension(extensions(certificate), "4").is_some());
    let vcek = vcek.ok_or_else(|| Rejected::Malformed("an SEV-SNP report needs its chip's VCEK certificate".into()))?;
    let Issuers { generation, ark, ask } = Issuers::of(&vcek)?;
    check_signature(&evidence.report, &vcek)?;
    check_chip(&report, extensions(&vcek))?;
    let mut good_until = Time::MAX;
    for validity in [&ark, &ask, &vcek].map(|certificate| certificate.tbs_certificate().validity()) {
        good_until = good_until.min(check_dates("a certificate", validity.not_before, Some(validity.not_after), now)?);
    }
    let lists: Vec<_> = files.iter().filter_map(|der| CertificateList::from_der(der).ok()).collect();
    for list in &lists {
        good_until = good_until.min(check_revocation(list, public_key(&ark), &ask, now)?);
    }
    check_guest(&report)?;
    // The lower of the two patch levels counts, since the firmware at launch could have compromised the guest before it
    // was replaced.
    let patch_level = parts(report.reported_tcb).zip(parts(report.launch_tcb)).map(|(now, then)| now.min(then));
    Ok(VerifiedEvidence {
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

/// The components of a patch level, in the order in which a policy lists them.
fn parts(TcbVersion { fmc, bootloader, tee, snp, microcode }: TcbVersion) -> impl Iterator<Item = u32> {
    fmc.into_iter().chain([bootloader, tee, snp, microcode]).map(u32::from)
}

pub(crate) fn claimed_measurement(report: &[u8]) -> Result<Measurement, Rejected> {
    parse(report).map(|report| Measurement(report.measurement.to_vec()))
}

fn parse(report: &[u8]) -> Result<AttestationReport, Rejected> {
    let parsed = AttestationReport::from_bytes(report).ok().filter(|report| (2..=5).contains(&report.version));
    parsed.ok_or_else(|| Rejected::Malformed("it is not an SEV-SNP report of version 2 to 5".into()))
}

/// Checks the VCEK's signature over the report's raw bytes. A report that was parsed and encoded again would leave its
/// reserved bytes unchecked.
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

/// Checks that the VCEK's extensions name the report's chip and patch level. Compromised firmware holds a real key for
/// its own old version, and could otherwise claim any version in a report.
fn check_chip(report: &AttestationReport, vcek: &[Extension]) -> Result<(), Rejected> {
    let tcb = report.reported_tcb;
    let certified = |arc| amd_extension(vcek, arc).and_then(|value| u8::from_der(value).ok());
    let is_same_tcb = ["3.1", "3.2", "3.3", "3.8", "3.9"].map(certified)
        == [Some(tcb.bootloader), Some(tcb.tee), Some(tcb.snp), Some(tcb.microcode), tcb.fmc];
    // A host may mask the id. On Turin the certificate has only its first eight bytes.
    let is_same_chip =
        report.chip_id == [0; 64] || amd_extension(vcek, "4").is_some_and(|id| report.chip_id.starts_with(id));
    let is_by_vcek = report.sig_algo == ECDSA_P384 && report.key_info.signing_key() == 0;
    (is_same_tcb && is_same_chip && is_by_vcek)
        .then_some(())
        .ok_or_else(|| Rejected::NotAuthentic("the VCEK is for another chip or patch level".into()))
}

/// Refuses a guest that can be debugged or migrated, and a report from below the highest privilege level.
fn check_guest(report: &AttestationReport) -> Result<(), Rejected> {
    if report.policy.debug_allowed() {
        Err(Rejected::Debug)
    } else if report.policy.migrate_ma_allowed() {
        Err(Rejected::Unsafe("it allows a migration agent, which could copy its memory".into()))
    } else if report.vmpl != 0 {
        Err(Rejected::Unsafe(format!(
            "it runs at privilege level {} and not at 0, as under an SVSM, which could read its memory",
            report.vmpl
        )))
    } else {
        Ok(())
    }
}

/// Checks that no sample can reach, since changing a sample breaks its signature first.
#[cfg(test)]
mod tests {
    use x509_cert::der::Encode;
    use x509_cert::der::asn1::OctetString;

    use super::*;

    #[test]
    fn a_guest_that_can_be_debugged_or_migrated_or_is_less_privileged_is_refused() {
        let guest =
            |policy: u64, vmpl| check_guest(&AttestationReport { policy: policy.into(), vmpl, ..Default::default() });
        assert_eq!((guest(0x30000, 0), guest(0xb0000, 0)), (Ok(()), Err(Rejected::Debug)));
        assert!(matches!([guest(0x70000, 0), guest(0x30000, 1)], [Err(Rejected::Unsafe(_)), Err(Rejected::Unsafe(_))]));
    }

    #[test]
    fn a_report_must_have_the_chip_and_the_patch_level_of_its_certificate() {
        let values = [("3.1", 3), ("3.2", 0), ("3.3", 8), ("3.8", 115_u8)];
        let all = values.map(|(arc, value)| (arc, value.to_der().unwrap())).into_iter().chain([("4", vec![7; 64])]);
        let extension = |(arc, value): (&str, Vec<u8>)| Extension {
            extn_id: format!("1.3.6.1.4.1.3704.1.{arc}").parse().unwrap(),
            critical: false,
            extn_value: OctetString::new(value).unwrap(),
        };
        let vcek: Vec<_> = all.map(extension).collect();
        let is_accepted = |snp, chip| {
            let reported_tcb = TcbVersion { fmc: None, bootloader: 3, tee: 0, snp, microcode: 115 };
            let report = AttestationReport { reported_tcb, chip_id: [chip; 64], sig_algo: 1, ..Default::default() };
            check_chip(&report, &vcek).is_ok()
        };
        assert_eq!([is_accepted(8, 7), is_accepted(9, 7), is_accepted(8, 6)], [true, false, false]);
    }
}
