//! The verifier of Intel's SGX and TDX quotes, built on dcap-qvl.

use aws_lc_rs::digest::{SHA384, digest};
use dcap_qvl::config::{Config, CryptoProvider};
use dcap_qvl::quote::{Quote, Report, TDReport10};
use dcap_qvl::verify::QuoteVerifier;
use dcap_qvl::{PckCertFlag, QuoteClaims, QuoteCollateralV3, QuotePolicy, TcbStatus};
use sealbus_model::Time;
use sealbus_proto::wire::attest::{Evidence, Measurement, PatchLevel, Platform, VerifiedEvidence};

use crate::error::Rejected;
use crate::unix_time::{from_unix_seconds, unix_seconds};

/// Intel's root certificate. roots/README.md gives its source.
const INTEL_ROOT: &[u8] = include_bytes!("../roots/intel-sgx-root.der");

/// The backend of dcap-qvl: its own X.509 parser and signature encoder, with the cryptography of aws-lc-rs.
struct AwsLc;

impl Config for AwsLc {
    type X509 = dcap_qvl::x509::X509CertBackend;
    type SigEncoder = dcap_qvl::signature::DerSigEncoder;
    type Crypto = Self;
}

impl CryptoProvider for AwsLc {
    fn sig_algo() -> &'static dyn rustls_pki_types::SignatureVerificationAlgorithm {
        webpki::aws_lc_rs::ECDSA_P256_SHA256
    }

    fn sha256(data: &[u8]) -> [u8; 32] {
        sealbus_crypto::digest(&[data]).0
    }

    fn sha384(data: &[u8]) -> [u8; 48] {
        digest(&SHA384, data).as_ref().try_into().expect("SHA-384 gives 48 bytes")
    }
}

/// Checks a quote and its collateral under `test_root` (DER), or under Intel's root if that is `None`.
pub(crate) fn verify(evidence: &Evidence, test_root: Option<Vec<u8>>, now: Time) -> Result<VerifiedEvidence, Rejected> {
    parse(&evidence.report)?;
    let collateral = evidence.collateral.iter().find_map(|file| serde_json::from_slice::<QuoteCollateralV3>(file).ok());
    let collateral = collateral.ok_or_else(|| {
        Rejected::Malformed("an Intel quote needs its collateral, as one JSON file in dcap-qvl's form".into())
    })?;
    let (is_simulated, seconds) = (test_root.is_some(), unix_seconds(now));
    let verifier = QuoteVerifier::<AwsLc>::new_with_config(test_root.unwrap_or_else(|| INTEL_ROOT.to_vec()));
    // `claims_only` still refuses debug mode and a revoked platform. Any other status becomes a concern, which the
    // authority judges.
    let claims = verifier.verify_with_policy(&evidence.report, collateral, seconds, &QuotePolicy::claims_only(seconds));
    let claims = claims.map_err(|error| classify(format!("{error:#}")))?;
    if !(claims.latest_issue_date..=claims.earliest_expiration_date).contains(&seconds) {
        let window = [claims.latest_issue_date, claims.earliest_expiration_date].map(from_unix_seconds);
        return Err(Rejected::OutOfDate(format!("it is good from {} to {}", window[0], window[1])));
    }
    let (platform, report_data) = match (claims.report.as_sgx(), claims.report.as_td10()) {
        (Some(enclave), _) => (if is_simulated { Platform::Simulated } else { Platform::Sgx }, enclave.report_data),
        (_, Some(domain)) if !is_simulated => (Platform::Tdx, domain.report_data),
        _ => return Err(Rejected::Malformed("only SGX is simulated".into())),
    };
    let status = (claims.tcb.status != TcbStatus::UpToDate).then(|| claims.tcb.status.to_string());
    Ok(VerifiedEvidence {
        platform,
        measurement: measurement(&claims.report),
        report_data,
        patch_level: PatchLevel(vec![claims.tcb.eval_data_number]),
        concerns: status.into_iter().chain(claims.tcb.advisory_ids.iter().cloned()).collect(),
        details: details(&claims),
        good_until: from_unix_seconds(claims.earliest_expiration_date),
    })
}

pub(crate) fn claimed_measurement(quote: &[u8]) -> Result<Measurement, Rejected> {
    parse(quote).map(|quote| measurement(&quote.report))
}

fn parse(quote: &[u8]) -> Result<Quote, Rejected> {
    Quote::parse(quote).map_err(|_| Rejected::Malformed("it is not an SGX or TDX quote, or an SEV-SNP report".into()))
}

/// Sorts an error of dcap-qvl by its text, since that library has no error type.
fn classify(cause: String) -> Rejected {
    // The text may quote the host's input, and is shown to people.
    let cause: String = cause.chars().filter(|letter| !letter.is_control()).take(300).collect();
    let says = |words: &[&str]| words.iter().any(|word| cause.contains(word));
    if says(&["Debug mode"]) {
        Rejected::Debug
    } else if says(&["xpired", "in the future", "NotValidYet"]) {
        Rejected::OutOfDate(cause.split(" { ").next().unwrap_or_default().into())
    } else if says(&["Revoked", "enabled"]) {
        Rejected::Unsafe(cause)
    } else {
        Rejected::NotAuthentic(cause)
    }
}

/// An enclave's MRENCLAVE, or the hash of a trust domain's five registers. MRTD alone covers only the firmware. The
/// kernel and what it runs are in the other four.
fn measurement(report: &Report) -> Measurement {
    let of_domain = |domain| digest(&SHA384, &registers(domain).map(|(_, value)| value).concat()).as_ref().to_vec();
    let of_enclave = report.as_sgx().map(|enclave| enclave.mr_enclave.to_vec());
    Measurement(of_enclave.or(report.as_td10().map(of_domain)).unwrap_or_default())
}

fn registers(domain: &TDReport10) -> [(&'static str, [u8; 48]); 5] {
    let TDReport10 { mr_td, rt_mr0, rt_mr1, rt_mr2, rt_mr3, .. } = *domain;
    [("mrtd", mr_td), ("rtmr0", rt_mr0), ("rtmr1", rt_mr1), ("rtmr2", rt_mr2), ("rtmr3", rt_mr3)]
}

/// The facts about a verified quote that are shown to people, by name.
fn details(claims: &QuoteClaims) -> Vec<(&'static str, String)> {
    let mut details = vec![("version", claims.header.version.to_string()), ("status", claims.tcb.status.to_string())];
    if let Some(enclave) = claims.report.as_sgx() {
        details.extend([
            ("mrenclave", hex::encode(enclave.mr_enclave)),
            ("mrsigner", hex::encode(enclave.mr_signer)),
            ("product", enclave.isv_prod_id.to_string()),
            ("svn", enclave.isv_svn.to_string()),
        ]);
    }
    details.extend(claims.report.as_td10().into_iter().flat_map(registers).map(|(name, at)| (name, hex::encode(at))));
    let pck = &claims.platform.pck;
    let flags =
        [("dynamic_platform", pck.dynamic_platform), ("cached_keys", pck.cached_keys), ("smt", pck.smt_enabled)];
    let stated = flags.into_iter().filter(|(_, flag)| *flag != PckCertFlag::Undefined);
    details.extend(stated.map(|(name, flag)| (name, (flag == PckCertFlag::True).to_string())));
    details
}
