//! Zenoh and Mosquitto, whose clients are in the program that bench/peers builds.

use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::drive::{Outcome, Workload};
use crate::process::{Server, write_certificate};

/// A running Zenoh router or Mosquitto broker, and the program that has its clients.
pub struct Deployment {
    program: PathBuf,
    system: &'static str,
    address: String,
    _server: Server,
    folder: TempDir,
}

impl Deployment {
    pub fn zenoh(program: &Path) -> Result<Self> {
        Self::start(program, "zenoh", |program, folder| {
            let address = format!("127.0.0.1:{}", free_port()?);
            let mut command = Command::new(program);
            Ok((Server::start(command.current_dir(folder).args(["zenoh-router", &address]), "ready")?.0, address))
        })
    }

    pub fn mosquitto(program: &Path) -> Result<Self> {
        Self::start(program, "mosquitto", |_, folder| mosquitto(folder))
    }

    fn start(
        program: &Path,
        system: &'static str,
        serve: impl FnOnce(&Path, &Path) -> Result<(Server, String)>,
    ) -> Result<Self> {
        let (program, folder) = (program.canonicalize()?, tempfile::tempdir()?);
        write_certificate(folder.path())?;
        let (_server, address) = serve(&program, folder.path())?;
        Ok(Self { program, system, address, _server, folder })
    }

    pub fn round(&self, work: Workload) -> Result<Outcome> {
        let arguments = [self.system, &self.address, &serde_json::to_string(&work)?];
        let output = Command::new(&self.program).current_dir(self.folder.path()).args(arguments).output()?;
        ensure!(output.status.success(), "{}: {}", self.system, String::from_utf8_lossy(&output.stderr));
        Ok(serde_json::from_slice(&output.stdout)?)
    }
}

/// Starts Mosquitto, and returns it with its address. It sends as far ahead as Sealbus's MQTT gateway does, and neither
/// stores nor drops a message.
pub fn mosquitto(folder: &Path) -> Result<(Server, String)> {
    let port = free_port()?;
    let settings = format!(
        "user root\nmax_queued_messages 0\nmax_inflight_messages 256\nallow_anonymous true\n\
         listener {port} 127.0.0.1\ncertfile cert.pem\nkeyfile key.pem\n"
    );
    std::fs::write(folder.join("mosquitto.conf"), settings)?;
    let (server, _) =
        Server::start(Command::new("mosquitto").current_dir(folder).args(["-c", "mosquitto.conf"]), " running")?;
    Ok((server, format!("127.0.0.1:{port}")))
}

fn free_port() -> Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}
