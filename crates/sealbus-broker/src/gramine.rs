//! SGX quotes from Gramine's /dev/attestation. This has run only against the fake below, and never on hardware.

use std::io::ErrorKind;
use std::ops::Range;
use std::path::Path;

use parking_lot::Mutex;
use sealbus_proto::wire::attest::Evidence;

use super::device::{DeviceFiles, EvidenceError};

const FOLDER: &str = "/dev/attestation";
const REPORT_DATA: Range<usize> = 368..432;

/// Held while a quote is made, since the report data is one value for the whole process.
static DEVICE: Mutex<()> = Mutex::new(());

pub(super) fn quote(files: &dyn DeviceFiles, data: &[u8; 64]) -> Result<Evidence, EvidenceError> {
    let [kind, input, output] =
        ["attestation_type", "user_report_data", "quote"].map(|name| Path::new(FOLDER).join(name));
    let unavailable = |cause: &str| Err(EvidenceError::Unavailable(cause.into()));
    match files.read(&kind) {
        Ok(kind) if kind == b"dcap" => {}
        Ok(_) => return unavailable("Gramine's manifest does not set sgx.remote_attestation to \"dcap\""),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return unavailable("this process does not run under gramine-sgx");
        }
        Err(error) => return Err(EvidenceError::at(&kind)(error)),
    }
    let _device = DEVICE.lock();
    files.write(&input, data).map_err(EvidenceError::at(&input))?;
    let quote = files.read(&output).map_err(|error| match error.kind() {
        // Gramine has this one code for every failure.
        ErrorKind::PermissionDenied => {
            EvidenceError::Failed("Gramine got no quote; check the host's AESM service".into())
        }
        _ => EvidenceError::at(&output)(error),
    })?;
    if quote.get(REPORT_DATA) != Some(data) {
        return Err(EvidenceError::Failed("Gramine gave a quote for other data".into()));
    }
    Ok(Evidence { report: quote.into(), collateral: Vec::new() })
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::io;

    use sealbus_attest::{SimulatedEnclave, Simulator};
    use sealbus_crypto::{Secret, SystemEntropy, digest};
    use sealbus_net::sys::Errno;
    use sealbus_net::system_time;

    use super::*;

    /// A stand-in for Gramine's attestation files.
    struct FakeGramine {
        /// `None` outside SGX.
        kind: Option<&'static str>,
        has_aesm: bool,
        /// Something else in the process sets the data after each write.
        is_raced: bool,
        data: Cell<[u8; 64]>,
        simulator: Simulator,
    }

    impl FakeGramine {
        fn new() -> Self {
            let simulator = Simulator::new(Secret::generate(&mut SystemEntropy));
            Self { kind: Some("dcap"), has_aesm: true, is_raced: false, data: Cell::new([0; 64]), simulator }
        }

        fn mint(&self) -> Evidence {
            let enclave = SimulatedEnclave { measurement: digest(&[]), is_debug: false };
            self.simulator.mint(enclave, &self.data.get(), system_time())
        }
    }

    impl DeviceFiles for FakeGramine {
        fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
            match (path.to_str().unwrap(), self.kind) {
                ("/dev/attestation/attestation_type", Some(kind)) => Ok(kind.into()),
                ("/dev/attestation/quote", Some("dcap")) if self.has_aesm => Ok(self.mint().report.into()),
                ("/dev/attestation/quote", Some("dcap")) => Err(Errno::ACCESS.into()),
                _ => Err(Errno::NOENT.into()),
            }
        }

        /// Each write replaces the value, padded with zeros or cut.
        fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
            assert_eq!(path, Path::new("/dev/attestation/user_report_data"));
            self.data
                .set(std::array::from_fn(|index| bytes.get(index).copied().filter(|_| !self.is_raced).unwrap_or(0)));
            Ok(())
        }

        fn create_folder(&self, _: &Path) -> io::Result<()> {
            Err(Errno::ACCESS.into())
        }

        fn remove_folder(&self, path: &Path) -> io::Result<()> {
            self.create_folder(path)
        }
    }

    #[test]
    fn the_quote_binds_the_data_and_verifies() {
        let fake = FakeGramine::new();
        let evidence = Evidence { report: quote(&fake, &[7; 64]).unwrap().report, ..fake.mint() };
        assert_eq!(
            sealbus_attest::verify(&evidence, Some(&fake.simulator), system_time()).unwrap().report_data,
            [7; 64]
        );
    }

    #[test]
    fn each_failure_names_its_cause() {
        for (fake, cause) in [
            (FakeGramine { kind: None, ..FakeGramine::new() }, "gramine-sgx"),
            (FakeGramine { kind: Some("none"), ..FakeGramine::new() }, "sgx.remote_attestation"),
            (FakeGramine { has_aesm: false, ..FakeGramine::new() }, "AESM"),
            (FakeGramine { is_raced: true, ..FakeGramine::new() }, "other data"),
        ] {
            assert!(quote(&fake, &[7; 64]).unwrap_err().to_string().contains(cause), "{cause}");
        }
    }
}
