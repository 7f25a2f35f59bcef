//! Servers, as child processes that end with the benchmark.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

/// A child process, which is killed when this is dropped.
pub struct Server(Child);

impl Server {
    /// Starts a process, and waits for a line on standard error that holds `marker`. Returns what follows the marker
    /// too.
    pub fn start(command: &mut Command, marker: &str) -> Result<(Self, String)> {
        let mut server =
            Self(command.stderr(Stdio::piped()).spawn().with_context(|| format!("cannot start {command:?}"))?);
        let mut lines =
            BufReader::new(server.0.stderr.take().context("no standard error")?).lines().map_while(Result::ok);
        let found = lines.find_map(|line| Some(line.split_once(marker)?.1.to_owned()));
        std::thread::spawn(move || lines.count());
        Ok((server, found.with_context(|| format!("{command:?} ended before it was ready"))?))
    }

    pub fn spawn(command: &mut Command) -> Result<Self> {
        Ok(Self(command.stderr(Stdio::null()).spawn()?))
    }

    pub fn take_stdin(&mut self) -> Result<ChildStdin> {
        self.0.stdin.take().context("no standard input")
    }

    pub fn take_stdout(&mut self) -> Result<ChildStdout> {
        self.0.stdout.take().context("no standard output")
    }

    /// The CPU time used so far, in user and kernel mode, over all its threads.
    pub fn cpu_seconds(&self) -> Result<f64> {
        cpu_seconds_of(self.0.id())
    }

    /// The bytes that it has read from files, whether or not they were cached.
    pub fn bytes_read(&self) -> Result<u64> {
        let counts = std::fs::read_to_string(format!("/proc/{}/io", self.0.id()))?;
        let read = counts.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse().ok());
        read.context("the kernel does not report reads")
    }

    pub fn stop(&mut self) -> Result<()> {
        Ok(self.0.kill().and_then(|()| self.0.wait()).map(drop)?)
    }

    /// The most memory that was ever resident, as the kernel counts it.
    pub fn peak_memory_mib(&self) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        let kib = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<f64>().ok());
        Ok(kib.context("the kernel does not report peak memory")? / 1024.0)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}

/// The CPU time that a process has used, to the nanosecond.
pub fn cpu_seconds_of(id: u32) -> Result<f64> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // Safety: each call writes only through its pointer, which is to a local of the right type.
    let is_read = unsafe {
        libc::clock_getcpuclockid(id.cast_signed(), &mut clock) == 0 && libc::clock_gettime(clock, &mut time) == 0
    };
    ensure!(is_read, "process {id} has ended");
    Ok(time.tv_sec as f64 + time.tv_nsec as f64 / 1e9)
}

/// The CPU time of all child processes that have ended and been waited for.
pub fn ended_children_cpu_seconds() -> f64 {
    // Safety: all zeros are a valid `rusage`, and the call writes only to that.
    let usage = unsafe {
        let mut usage = std::mem::zeroed::<libc::rusage>();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    [usage.ru_utime, usage.ru_stime].iter().map(|time| time.tv_sec as f64 + time.tv_usec as f64 / 1e6).sum()
}

/// Makes the command that runs `program` under `wrapper`, which is another command with its arguments, or empty.
pub fn command_under(wrapper: &str, program: &Path) -> Command {
    let mut words = wrapper.split_whitespace().map(OsStr::new).chain([program.as_os_str()]);
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    command
}

/// Writes `cert.pem` and `key.pem`, for a server on loopback.
pub fn write_certificate(folder: &Path) -> Result<()> {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
    std::fs::write(folder.join("cert.pem"), identity.cert.pem())?;
    Ok(std::fs::write(folder.join("key.pem"), identity.signing_key.serialize_pem())?)
}

/// Makes a TLS client that trusts the certificate in `folder`.
pub fn tls_connector(folder: &Path) -> Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(folder.join("cert.pem"))?)?;
    let config =
        ClientConfig::builder_with_provider(Arc::new(tokio_rustls::rustls::crypto::aws_lc_rs::default_provider()));
    let config = config.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
    Ok(TlsConnector::from(Arc::new(config)))
}
