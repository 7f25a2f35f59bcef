//! TDX quotes and SEV-SNP reports from Linux's configfs-tsm. This has run only against the fake below, and never on
//! hardware.

use std::io;
use std::path::Path;
use std::time::Duration;

use bytes::{Buf, Bytes};
use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::FixedBytes;
use sealbus_net::sys::Errno;
use sealbus_proto::wire::attest::{Evidence, Platform};

use super::device::{DeviceFiles, EvidenceError};

const FOLDER: &str = "/sys/kernel/config/tsm/report";
const ATTEMPTS: u32 = 3;
const PAUSE: Duration = Duration::from_millis(200);

pub(super) fn report(files: &dyn DeviceFiles, platform: Platform, data: &[u8; 64]) -> Result<Evidence, EvidenceError> {
    let entry = Path::new(FOLDER).join(format!("sealbus-{}", FixedBytes(SystemEntropy.id())));
    files.create_folder(&entry).map_err(|error| explain(error, &entry))?;
    let outcome = check_provider(files, &entry, platform).and_then(|()| {
        for _ in 0..ATTEMPTS {
            match attempt(files, &entry, platform, data) {
                Ok(Some(evidence)) => return Ok(evidence),
                Err(error) if ![Errno::BUSY, Errno::INTR].map(Some).contains(&Errno::from_io_error(&error)) => {
                    return Err(explain(error, &entry));
                }
                Ok(None) | Err(_) => std::thread::sleep(PAUSE),
            }
        }
        Err(EvidenceError::Failed("the driver stayed busy, or something else kept writing to this request".into()))
    });
    // An entry that is left behind costs only a little of the kernel's memory.
    let _ = files.remove_folder(&entry);
    outcome
}

fn check_provider(files: &dyn DeviceFiles, entry: &Path, platform: Platform) -> Result<(), EvidenceError> {
    let read = |name| files.read(&entry.join(name)).map_err(|error| explain(error, entry));
    match (read("provider")?.trim_ascii(), platform) {
        (b"tdx_guest", Platform::Tdx) => Ok(()),
        (b"sev_guest", Platform::Snp) => match read("privlevel_floor")?.trim_ascii() {
            b"0" => Ok(()),
            _ => Err(EvidenceError::Unavailable(
                "this guest runs under an SVSM or a paravisor, which could read its memory; a broker needs a guest at \
                 privilege level 0"
                    .into(),
            )),
        },
        (other, _) => Err(EvidenceError::Unavailable(format!(
            "this machine's provider is {}, not {platform}",
            other.escape_ascii()
        ))),
    }
}

/// Asks for one report. Returns `None` if anything but this one write changed the request. That is also how a failed
/// write shows, since the kernel takes it at `close` and drops the error.
fn attempt(files: &dyn DeviceFiles, entry: &Path, platform: Platform, data: &[u8; 64]) -> io::Result<Option<Evidence>> {
    let generation = || -> io::Result<u64> {
        String::from_utf8_lossy(&files.read(&entry.join("generation"))?).trim().parse().map_err(io::Error::other)
    };
    let before = generation()?;
    files.write(&entry.join("inblob"), data)?;
    let report = files.read(&entry.join("outblob"))?.into();
    let table = if platform == Platform::Snp { files.read(&entry.join("auxblob"))? } else { Vec::new() };
    let collateral = certificates_in_table(&table);
    Ok((generation()? == before.wrapping_add(1)).then_some(Evidence { report, collateral }))
}

/// The certificates in a host's certificate table (GHCB specification, 4.1.8.1).
fn certificates_in_table(table: &[u8]) -> Vec<Bytes> {
    let entries = table.as_chunks::<24>().0.iter().take_while(|entry| **entry != [0; 24]).take(16);
    let content = |entry: &[u8; 24]| {
        let mut place = &entry[16..];
        let (offset, length) = (place.get_u32_le() as usize, place.get_u32_le() as usize);
        table.get(offset..)?.get(..length).map(Bytes::copy_from_slice)
    };
    entries.filter_map(content).collect()
}

fn explain(error: io::Error, entry: &Path) -> EvidenceError {
    let (unavailable, failed) =
        (|cause: &str| EvidenceError::Unavailable(cause.into()), |cause: &str| EvidenceError::Failed(cause.into()));
    match Errno::from_io_error(&error) {
        Some(Errno::NOENT) => unavailable("there is no configfs-tsm here; it needs Linux 6.7, and configfs mounted"),
        Some(Errno::NXIO) => {
            unavailable("configfs-tsm has no provider; load tdx_guest or sev-guest in a confidential VM")
        }
        Some(Errno::ACCESS | Errno::PERM) => {
            unavailable("only root may make reports in /sys/kernel/config/tsm/report, and not in a user namespace")
        }
        Some(Errno::ROFS) => unavailable(
            "/sys/kernel/config is read-only here; use sealbus-broker.service, or mount it writable in the container",
        ),
        Some(Errno::NOTTY) => failed("the kernel has disabled this guest's SEV-SNP key; restart the VM"),
        Some(Errno::TIMEDOUT | Errno::IO) => failed("the host gave no quote; check its quote generation service"),
        Some(Errno::FBIG) => failed("the report is larger than this kernel can return"),
        Some(Errno::INVAL) => failed("the driver refused the request"),
        _ => EvidenceError::at(entry)(error),
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::path::PathBuf;

    use super::*;

    /// A stand-in for the kernel's configfs-tsm.
    #[derive(Default)]
    struct FakeKernel {
        provider: &'static str,
        refuses_folder: Option<Errno>,
        /// What the next reads of `outblob` fail with, the last first.
        errors: Vec<Errno>,
        /// How many writes are followed by another writer's.
        races: u32,
        /// The privilege level of an SEV-SNP guest.
        level: u8,
        entry: Option<PathBuf>,
        generation: u64,
        inblob: Vec<u8>,
    }

    impl DeviceFiles for RefCell<FakeKernel> {
        fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
            let mut kernel = self.borrow_mut();
            assert_eq!(path.parent(), kernel.entry.as_deref());
            match path.file_name().unwrap().to_str().unwrap() {
                "provider" => Ok(format!("{}\n", kernel.provider).into()),
                "privlevel_floor" if kernel.provider == "sev_guest" => Ok(format!("{}\n", kernel.level).into()),
                "generation" => Ok(format!("{}\n", kernel.generation).into()),
                "outblob" if kernel.inblob.len() != 64 => Err(Errno::INVAL.into()),
                "outblob" => kernel
                    .errors
                    .pop()
                    .map_or(Ok([b"report of ", &kernel.inblob[..]].concat()), |error| Err(error.into())),
                "auxblob" if kernel.provider == "sev_guest" => {
                    Ok([&[1; 16][..], &48_u32.to_le_bytes(), &4_u32.to_le_bytes(), &[0; 24], b"vcek"].concat())
                }
                _ => Err(Errno::NOENT.into()),
            }
        }

        fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
            let mut kernel = self.borrow_mut();
            assert_eq!(Some(path.to_owned()), kernel.entry.as_ref().map(|entry| entry.join("inblob")));
            (kernel.inblob, kernel.generation) = (bytes.into(), kernel.generation + 1);
            if kernel.races > 0 {
                (kernel.inblob, kernel.generation, kernel.races) =
                    (vec![0; 64], kernel.generation + 1, kernel.races - 1);
            }
            Ok(())
        }

        fn create_folder(&self, path: &Path) -> io::Result<()> {
            let mut kernel = self.borrow_mut();
            assert_eq!(path.parent(), Some(Path::new("/sys/kernel/config/tsm/report")));
            kernel.refuses_folder.map_or(Ok(()), Err)?;
            kernel.entry = Some(path.into());
            Ok(())
        }

        fn remove_folder(&self, path: &Path) -> io::Result<()> {
            assert_eq!(self.borrow_mut().entry.take().as_deref(), Some(path));
            Ok(())
        }
    }

    fn ask(kernel: FakeKernel, platform: Platform) -> Result<Evidence, String> {
        let kernel = RefCell::new(kernel);
        let outcome = report(&kernel, platform, &[7; 64]).map_err(|error| error.to_string());
        assert_eq!(kernel.borrow().entry, None);
        outcome
    }

    fn tdx() -> FakeKernel {
        FakeKernel { provider: "tdx_guest", ..FakeKernel::default() }
    }

    #[test]
    fn the_report_is_for_this_data_even_after_a_race_or_a_busy_driver() {
        let expected = [&b"report of "[..], &[7; 64]].concat();
        for kernel in
            [tdx(), FakeKernel { races: 2, ..tdx() }, FakeKernel { errors: vec![Errno::BUSY, Errno::INTR], ..tdx() }]
        {
            assert_eq!(
                ask(kernel, Platform::Tdx),
                Ok(Evidence { report: expected.clone().into(), collateral: Vec::new() })
            );
        }
        let snp = ask(FakeKernel { provider: "sev_guest", ..tdx() }, Platform::Snp);
        assert_eq!(snp, Ok(Evidence { report: expected.into(), collateral: vec!["vcek".into()] }));
    }

    #[test]
    fn a_certificate_table_is_read_within_its_bounds() {
        let entry = |offset: u32, length: u32| [&[1; 16][..], &offset.to_le_bytes(), &length.to_le_bytes()].concat();
        let table = [entry(96, 3), entry(98, 9), entry(u32::MAX, u32::MAX), vec![0; 24], b"abc".to_vec()].concat();
        assert_eq!(certificates_in_table(&table), [Bytes::from_static(b"abc")]);
    }

    #[test]
    fn each_failure_names_its_cause_and_leaves_nothing_behind() {
        let failing = |error| FakeKernel { errors: vec![error], ..tdx() };
        let refusing = |error| FakeKernel { refuses_folder: Some(error), ..tdx() };
        for (kernel, cause) in [
            (refusing(Errno::NOENT), "Linux 6.7"),
            (refusing(Errno::NXIO), "no provider"),
            (refusing(Errno::ACCESS), "only root"),
            (refusing(Errno::ROFS), "read-only"),
            (FakeKernel { provider: "sev_guest", ..tdx() }, "is sev_guest, not tdx"),
            (FakeKernel { races: 3, ..tdx() }, "kept writing"),
            (failing(Errno::TIMEDOUT), "quote generation service"),
            (failing(Errno::IO), "quote generation service"),
            (failing(Errno::FBIG), "larger"),
            (failing(Errno::NOTTY), "disabled"),
            (failing(Errno::INVAL), "refused the request"),
        ] {
            assert!(ask(kernel, Platform::Tdx).unwrap_err().contains(cause), "{cause}");
        }
        assert!(
            ask(FakeKernel { provider: "sev_guest", level: 2, ..tdx() }, Platform::Snp).unwrap_err().contains("SVSM")
        );
    }
}
