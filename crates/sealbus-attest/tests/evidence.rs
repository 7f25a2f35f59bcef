//! The simulated platform against the production verifier, and genuine samples.

use std::time::Duration;

use bytes::Bytes;
use sealbus_attest::{Rejected, SimulatedEnclave, Simulator, claimed_measurement, verify};
use sealbus_crypto::{Secret, SystemEntropy, digest};
use sealbus_model::Time;
use sealbus_proto::wire::attest::{Evidence, Platform};

const JULY_2025: Time = Time::from_unix_nanos(1_751_328_000_000_000_000);
const OCTOBER_2026: Time = Time::from_unix_nanos(1_792_022_400_000_000_000);
const DAY: Duration = Duration::from_secs(86_400);

fn simulator() -> Simulator {
    Simulator::new(Secret::generate(&mut SystemEntropy))
}

fn flipped(evidence: &Evidence, index: usize) -> Evidence {
    let mut report = evidence.report.to_vec();
    report[index] ^= 1;
    Evidence { report: report.into(), ..evidence.clone() }
}

#[test]
fn a_simulated_quote_passes_only_whole_and_fresh_and_under_its_own_root() {
    let (own, enclave) = (simulator(), SimulatedEnclave { measurement: digest(&[b"code"]), is_debug: false });
    let evidence = own.mint(enclave, &[9; 64], JULY_2025);
    let proof = verify(&evidence, Some(&own), JULY_2025).unwrap();
    assert_eq!(
        (proof.platform, proof.report_data, &proof.measurement.0[..]),
        (Platform::Simulated, [9; 64], &enclave.measurement.0[..])
    );
    assert_eq!(claimed_measurement(&evidence.report), Ok(proof.measurement));

    for root in [None, Some(&simulator())] {
        assert!(matches!(verify(&evidence, root, JULY_2025), Err(Rejected::NotAuthentic(_))));
    }
    // The measurement, and the report data.
    for index in [48 + 64, 48 + 320] {
        assert!(matches!(verify(&flipped(&evidence, index), Some(&own), JULY_2025), Err(Rejected::NotAuthentic(_))));
    }
    assert!(matches!(verify(&evidence, Some(&own), JULY_2025 + DAY * 31), Err(Rejected::OutOfDate(_))));
    let debug = own.mint(SimulatedEnclave { is_debug: true, ..enclave }, &[9; 64], JULY_2025);
    assert_eq!(verify(&debug, Some(&own), JULY_2025), Err(Rejected::Debug));
}

#[test]
fn evidence_that_is_cut_short_is_refused() {
    let own = simulator();
    let evidence = own.mint(SimulatedEnclave { measurement: digest(&[]), is_debug: false }, &[0; 64], JULY_2025);
    for length in 0..evidence.report.len() {
        assert!(
            verify(&Evidence { report: evidence.report.slice(..length), ..evidence.clone() }, None, JULY_2025).is_err()
        );
    }
}

fn sample(report: &str, collateral: &str) -> Evidence {
    let folder = std::path::PathBuf::from(std::env::var("SEALBUS_TEST_DATA").unwrap()).join("attestation");
    let read = |name| Bytes::from(std::fs::read(folder.join(name)).unwrap());
    Evidence { report: read(report), collateral: vec![read(collateral)] }
}

#[test]
#[ignore = "needs SEALBUS_TEST_DATA"]
fn no_signed_byte_of_a_genuine_report_can_change() {
    // Among these are reserved bytes of the patch levels and the signature's padding, which parsing drops.
    let snp = sample("snp/genoa_report.bin", "snp/genoa_vcek.der");
    verify(&snp, None, OCTOBER_2026).unwrap();
    for index in [0x3a, 0x50, 0x90, 0x182, 0x1a0, 0x1e2, 0x1f2, 0x2a0, 0x2a0 + 48, 1183] {
        assert!(verify(&flipped(&snp, index), None, OCTOBER_2026).is_err(), "{index:#x}");
    }
    let sgx = sample("sgx/sgx_quote", "sgx/sgx_quote_collateral.json");
    verify(&sgx, None, JULY_2025).unwrap();
    assert!((0..48 + 384).step_by(16).all(|index| verify(&flipped(&sgx, index), None, JULY_2025).is_err()));
    assert!(matches!(verify(&sgx, Some(&simulator()), JULY_2025), Err(Rejected::NotAuthentic(_))));
}

#[test]
#[ignore = "needs SEALBUS_TEST_DATA"]
fn every_genuine_sample_verifies_and_only_the_debug_guest_is_refused() {
    for (quote, platform, now) in [
        ("sgx/sgx_quote", Platform::Sgx, JULY_2025),
        ("tdx/tdx_quote", Platform::Tdx, JULY_2025),
        ("tdx/tdx_quote_td15ex", Platform::Tdx, OCTOBER_2026),
    ] {
        let evidence = sample(quote, &format!("{quote}_collateral.json"));
        assert_eq!(verify(&evidence, None, now).unwrap().platform, platform);
        assert!(matches!(verify(&flipped(&evidence, 48 + 140), None, now), Err(Rejected::NotAuthentic(_))), "{quote}");
    }
    let snp = |name: &str| sample(&format!("snp/{name}_report.bin"), &format!("snp/{name}_vcek.der"));
    for generation in ["Milan", "Genoa", "Turin"] {
        let proof = verify(&snp(&generation.to_lowercase()), None, OCTOBER_2026).unwrap();
        assert!(proof.details.contains(&("generation", generation.into())));
    }
    assert_eq!(verify(&snp("milan_debug"), None, OCTOBER_2026), Err(Rejected::Debug));
}

#[test]
#[ignore = "needs SEALBUS_TEST_DATA"]
fn a_genuine_report_needs_its_own_vcek_undamaged() {
    let snp = sample("snp/milan_report.bin", "snp/milan_vcek.der");
    let mut vcek = snp.collateral[0].to_vec();
    *vcek.last_mut().unwrap() ^= 1;
    let refusal = |evidence| verify(&evidence, None, OCTOBER_2026).unwrap_err().to_string();
    assert!(refusal(Evidence { collateral: vec![vcek.into()], ..snp }).contains("AMD did not sign the VCEK"));
    for other in ["snp/milan_debug_vcek.der", "snp/genoa_vcek.der"] {
        assert!(refusal(sample("snp/milan_report.bin", other)).contains("the VCEK did not sign this report"));
    }
}
