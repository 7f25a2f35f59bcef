//! `attest verify`, on genuine evidence.

use std::fs;

use sealbus_attest::{SimulatedEnclave, Simulator};
use sealbus_crypto::{Secret, SystemEntropy, digest};
use sealbus_net::system_time;

use crate::harness::{Domain, Output};
use crate::real_data::data;

const JULY_2025: u64 = 1_751_328_000;
const OCTOBER_2026: u64 = 1_792_022_400;

#[track_caller]
fn verify(files: &str, flags: &str, exit: i32) -> Output {
    let paths: Vec<String> =
        files.split(' ').map(|file| format!("`{}`", data("attestation").join(file).display())).collect();
    Domain::empty().run("nobody", &format!("attest verify {} {flags}", paths.join(" ")), exit)
}

#[test]
#[ignore = "needs SEALBUS_TEST_DATA"]
fn genuine_samples_verify_with_the_measurements_that_their_source_states() {
    let stated = fs::read_to_string(data("attestation/SOURCES.md")).unwrap();
    let snp = |chip| format!("snp/{chip}_report.bin snp/{chip}_vcek.der snp/{chip}_ask.pem snp/{chip}_ark.pem");
    let registers = ["mrtd", "rtmr0", "rtmr1", "rtmr2", "rtmr3"].as_slice();
    for (files, at, patch_level, names) in [
        ("sgx/sgx_quote sgx/sgx_quote_collateral.json".into(), JULY_2025, "17", ["mrenclave", "mrsigner"].as_slice()),
        ("tdx/tdx_quote tdx/tdx_quote_collateral.json".into(), JULY_2025, "17", registers),
        ("tdx/tdx_quote_td15ex tdx/tdx_quote_td15ex_collateral.json".into(), OCTOBER_2026, "20", registers),
        (snp("milan"), OCTOBER_2026, "3.0.8.115", &["measurement"]),
        (snp("genoa"), OCTOBER_2026, "10.0.23.84", &["measurement"]),
        (snp("turin"), OCTOBER_2026, "0.1.0.2.71", &["measurement"]),
    ] {
        let (proof, first) = (verify(&files, &format!("--at {at} --json"), 0).json(), files.split(' ').next().unwrap());
        let section = stated.split("### ").find(|section| section.starts_with(&format!("{first},"))).unwrap();
        for name in names.iter().chain(&["report_data"]) {
            assert!(section.contains(&format!("{name}={}\n", proof[name].as_str().unwrap())), "{files}: {name}");
        }
        assert!(proof["patch_level"] == patch_level && proof["platform"] == first[..3], "{proof}");
    }
}

#[test]
#[ignore = "needs SEALBUS_TEST_DATA"]
fn debug_mode_another_measurement_and_expired_collateral_are_refused() {
    let (sgx, october) = ("sgx/sgx_quote sgx/sgx_quote_collateral.json", format!("--at {OCTOBER_2026}"));
    verify("snp/milan_debug_report.bin snp/milan_debug_vcek.der", &october, 3).says("debug mode");
    verify(sgx, &october, 3).says("expired");
    verify("snp/milan_report.bin snp/milan_vcek.der", "--at 1910000000", 3).says("expired");
    verify("snp/milan_report.bin snp/genoa_vcek.der", &october, 3).says("did not sign");
    verify("snp/milan_report.bin", &october, 2).says("VCEK");
    verify(sgx, &format!("--at {JULY_2025}"), 0).says("INTEL-SA-00615");
    verify(sgx, &format!("--at {JULY_2025} --measurement {}", "0".repeat(64)), 3).says("another measurement");

    let folder = Domain::empty();
    for (report, collateral, offset, at) in [
        ("sgx/sgx_quote", "sgx/sgx_quote_collateral.json", 48 + 64, JULY_2025),
        ("tdx/tdx_quote", "tdx/tdx_quote_collateral.json", 48 + 136, JULY_2025),
        ("snp/turin_report.bin", "snp/turin_vcek.der", 0x90, OCTOBER_2026),
    ] {
        let mut bytes = fs::read(data("attestation").join(report)).unwrap();
        bytes[offset] ^= 1;
        folder.write("changed", bytes);
        verify(&format!("{} {collateral}", folder.path("changed").display()), &format!("--at {at}"), 3)
            .says("forged, altered");
    }
}

#[test]
fn a_simulated_quote_is_refused_under_the_real_root_and_so_is_what_is_no_evidence() {
    let (folder, enclave) = (Domain::empty(), SimulatedEnclave { measurement: digest(&[]), is_debug: false });
    let evidence = Simulator::new(Secret::generate(&mut SystemEntropy)).mint(enclave, &[0; 64], system_time());
    folder.write("quote", &evidence.report);
    folder.write("collateral", &evidence.collateral[0]);
    folder.run("nobody", "attest verify quote collateral", 3).says("vendor's root");
    folder.run("nobody", "attest verify collateral quote", 2).says("not an SGX or TDX quote");
    folder.run("nobody", "attest verify quote", 2).says("needs its collateral");
}
