//! Sealbus: an authority, a separate relay, and two members that use the client library.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use sealbus::{Client, Delivery, Event, Publisher, SubscribeOptions, Subscription};
use tempfile::TempDir;

use crate::drive::{self, EventReceiver, EventSender, Outcome, Workload};
use crate::process::{Server, command_under};

pub const STREAM: &str = "load";
/// The flags of a stream that keeps no log, and makes its publisher wait for slow subscribers.
pub const NO_LOG: &str = "--retain 0 --overflow block";

/// A running Sealbus domain with one stream, a relay, a publisher and a subscriber.
pub struct Deployment {
    pub relay: Server,
    pub authority: Server,
    pub homes: Homes,
}

/// A folder with one home for each node.
pub struct Homes {
    binary: PathBuf,
    folder: Arc<TempDir>,
    /// The command under which the nodes' commands run, if any.
    wrapper: String,
}

impl Homes {
    pub fn new(binary: &Path) -> Result<Self> {
        Ok(Self { binary: binary.canonicalize()?, folder: tempfile::tempdir()?.into(), wrapper: String::new() })
    }

    /// The same homes, with their commands run under another.
    pub fn under(&self, wrapper: &str) -> Self {
        Self { binary: self.binary.clone(), folder: self.folder.clone(), wrapper: wrapper.into() }
    }

    /// Creates a domain, and starts its authority with no relay of its own.
    pub fn serving(binary: &Path) -> Result<(Self, Server)> {
        let homes = Self::new(binary)?;
        homes.run("authority", "init bench --listen 127.0.0.1:0")?;
        let authority = homes.start("authority", "serve --no-relay")?;
        Ok((homes, authority))
    }

    pub fn start(&self, home: &str, arguments: &str) -> Result<Server> {
        Ok(Server::start(&mut self.command(home, arguments), "ready")?.0)
    }

    pub async fn open(&self, name: &str) -> Result<Client> {
        Ok(Client::open(self.folder.path().join(name)).await?)
    }

    pub fn enrol(&self, name: &str, flags: &str) -> Result<()> {
        self.run("authority", &format!("invite {name} --out {name}.invite {flags}"))?;
        self.run(name, &format!("join {name}.invite")).map(drop)
    }

    /// Runs a command in a home, and returns its standard output.
    pub fn run(&self, home: &str, arguments: &str) -> Result<String> {
        let output = self.command(home, arguments).output()?;
        ensure!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn command(&self, home: &str, arguments: &str) -> Command {
        let mut command = command_under(&self.wrapper, &self.binary);
        command.current_dir(self.folder.path()).args(["--home", home]).args(arguments.split_whitespace());
        command
    }
}

impl Deployment {
    pub fn start(binary: &Path, stream_flags: &str) -> Result<Self> {
        let (homes, authority) = Homes::serving(binary)?;
        homes.enrol("relay", "--kind relay")?;
        let relay = homes.start("relay", "relay --listen 127.0.0.1:0")?;
        homes.run("authority", &format!("stream add {STREAM} {stream_flags}"))?;
        for (name, action) in [("publisher", "publish"), ("subscriber", "subscribe")] {
            homes.enrol(name, &format!("--role {name}"))?;
            homes.run("authority", &format!("grant role:{name} {action} {STREAM}"))?;
        }
        Ok(Self { relay, authority, homes })
    }

    pub async fn round(&self, work: Workload) -> Result<Outcome> {
        let mut subscriptions = Vec::new();
        for _ in 0..work.subscribers {
            subscriptions.push(self.subscribe("subscriber").await?);
        }
        let (outcome, publisher) = drive::run(work, self.publisher().await?, subscriptions).await?;
        publisher.finish().await?;
        Ok(outcome)
    }

    pub async fn publisher(&self) -> Result<Publisher> {
        Ok(self.homes.open("publisher").await?.publisher(STREAM).await?)
    }

    pub async fn subscribe(&self, home: &str) -> Result<Subscription> {
        Ok(self.homes.open(home).await?.subscribe(STREAM, SubscribeOptions::default()).await?)
    }
}

impl EventSender for Publisher {
    async fn send(&mut self, event: Bytes) -> Result<()> {
        Ok(self.publish(Event::opaque(event)?).await?)
    }

    async fn flush(&mut self) -> Result<()> {
        Ok(Publisher::flush(self).await?)
    }
}

impl EventReceiver for Subscription {
    async fn receive(&mut self, check: impl FnOnce(&[u8]) -> Result<()> + Send) -> Result<()> {
        match self.recv().await? {
            Some(Delivery::Event(received)) => check(received.event.content()),
            other => bail!("expected an event, got {other:?}"),
        }
    }
}
