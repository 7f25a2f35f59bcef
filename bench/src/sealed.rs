//! Sealbus: an authority, a separate relay, and two members that use the client library.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use sealbus::{Client, Delivery, Event, SubscribeOptions};
use tempfile::TempDir;
use tokio::sync::Semaphore;

use crate::load;
use crate::nats::STEP;
use crate::process::Server;

pub const STREAM: &str = "load";

pub struct Deployment {
    pub relay: Server,
    pub authority: Server,
    pub homes: Homes,
}

/// A folder with one home for each node.
pub struct Homes {
    binary: PathBuf,
    folder: TempDir,
}

impl Homes {
    /// With an authority that has no relay of its own.
    pub fn serving(binary: &Path) -> Result<(Self, Server)> {
        let homes = Self { binary: binary.canonicalize()?, folder: tempfile::tempdir()? };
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

    /// Returns what it printed on standard output.
    pub fn run(&self, home: &str, arguments: &str) -> Result<String> {
        let output = self.command(home, arguments).output()?;
        ensure!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn command(&self, home: &str, arguments: &str) -> Command {
        let mut command = Command::new(&self.binary);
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

    /// Events per second, from the first call to publish until the last verified delivery.
    pub async fn measure(&self, events: u64) -> Result<f64> {
        self.measure_within(events, events + STEP).await
    }

    /// The publisher stays at most `window` events ahead of the subscriber.
    pub async fn measure_within(&self, events: u64, window: u64) -> Result<f64> {
        let subscriber = self.homes.open("subscriber").await?;
        let mut subscription = subscriber.subscribe(STREAM, SubscribeOptions::default()).await?;
        let publisher = self.homes.open("publisher").await?.publisher(STREAM).await?;
        let credit = Arc::new(Semaphore::new((window / STEP) as usize));
        let (started, returned) = (Instant::now(), credit.clone());
        let sending = tokio::spawn(async move {
            for number in 0..events {
                if number % STEP == 0 {
                    credit.acquire().await?.forget();
                }
                publisher.publish(Event::opaque(load::event(number))?).await?;
            }
            anyhow::Ok(publisher.finish().await?)
        });
        let receiving = tokio::spawn(async move {
            for number in 0..events {
                match subscription.recv().await? {
                    Some(Delivery::Event(received)) => load::check(number, received.event.content())?,
                    other => bail!("expected event {number}, got {other:?}"),
                }
                if number % STEP == STEP - 1 {
                    returned.add_permits(1);
                }
            }
            Ok(started.elapsed())
        });
        let (elapsed, _) = tokio::try_join!(async { receiving.await? }, async { sending.await? })?;
        Ok(events as f64 / elapsed.as_secs_f64())
    }
}
