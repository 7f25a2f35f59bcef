//! Sealbus: an authority, a separate relay, and two members that use the client library.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use sealbus::{Client, Delivery, Event, SubscribeOptions};
use tempfile::TempDir;

use crate::load;
use crate::process::Server;

pub struct Deployment {
    pub relay: Server,
    _authority: Server,
    folder: TempDir,
}

impl Deployment {
    pub fn start(binary: &Path, stream_flags: &[&str]) -> Result<Self> {
        let (folder, binary) = (tempfile::tempdir()?, binary.canonicalize()?);
        let command = |home: &str, arguments: &[&str]| {
            let mut command = Command::new(&binary);
            command.current_dir(folder.path()).args(["--home", home]).args(arguments);
            command
        };
        let run = |home: &str, arguments: &[&str]| {
            let output = command(home, arguments).output()?;
            ensure!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
            Ok(())
        };
        run("authority", &["init", "bench", "--listen", "127.0.0.1:0"])?;
        let (_authority, _) = Server::start(&mut command("authority", &["serve", "--no-relay"]), "ready")?;
        for (name, kind) in [("relay", "relay"), ("publisher", "member"), ("subscriber", "member")] {
            let invite = format!("{name}.invite");
            run("authority", &["invite", name, "--kind", kind, "--out", &invite])?;
            run(name, &["join", &invite])?;
        }
        let (relay, _) = Server::start(&mut command("relay", &["relay", "--listen", "127.0.0.1:0"]), "ready")?;
        run("authority", &[&["stream", "add", "load"], stream_flags].concat())?;
        run("authority", &["grant", "publisher", "publish", "load"])?;
        run("authority", &["grant", "subscriber", "subscribe", "load"])?;
        Ok(Self { relay, _authority, folder })
    }

    /// Events per second, from the first call to publish until the last verified delivery.
    pub async fn measure(&self, events: u64) -> Result<f64> {
        let subscriber = Client::open(self.folder.path().join("subscriber")).await?;
        let mut subscription = subscriber.subscribe("load", SubscribeOptions::default()).await?;
        let publisher = Client::open(self.folder.path().join("publisher")).await?.publisher("load").await?;
        let started = Instant::now();
        let sending = tokio::spawn(async move {
            for number in 0..events {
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
            }
            Ok(started.elapsed())
        });
        let elapsed = receiving.await??;
        sending.await??;
        Ok(events as f64 / elapsed.as_secs_f64())
    }
}
