//! Core NATS: nats-server with TLS, and two async-nats clients.

use std::process::Command;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use async_nats::{Client, ConnectOptions, Subject};
use futures_util::StreamExt;
use tempfile::TempDir;
use tokio::sync::Semaphore;

use crate::load;
use crate::process::{Server, write_certificate};

/// Core NATS drops what a subscriber is too slow for. So that nothing is dropped, the publisher stays at most this
/// many events ahead: about 22 MiB, which is what Sealbus's window and queue hold together.
pub const WINDOW: u64 = 112 * STEP;
pub const STEP: u64 = 1024;

pub struct Deployment {
    address: String,
    _server: Server,
    folder: TempDir,
}

pub fn version() -> Result<String> {
    Ok(String::from_utf8(Command::new("nats-server").arg("--version").output()?.stdout)?.trim().replace(':', ""))
}

impl Deployment {
    pub fn start() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        write_certificate(folder.path())?;
        let mut command = Command::new("nats-server");
        command.current_dir(folder.path()).args(
            "--addr 127.0.0.1 --port -1 --tls --tlscert cert.pem --tlskey key.pem --jetstream --store_dir store"
                .split(' '),
        );
        let (_server, address) = Server::start(&mut command, "Listening for client connections on ")?;
        Ok(Self { address, _server, folder })
    }

    /// The flags that put a stream on this server.
    pub fn via(&self) -> Result<String> {
        let credentials = self.folder.path().join("credentials.toml");
        std::fs::write(&credentials, "ca = 'cert.pem'")?;
        Ok(format!("--via tls://{} --via-credentials {}", self.address, credentials.display()))
    }

    pub async fn measure(&self, events: u64) -> Result<f64> {
        let (subscriber, publisher, subject) =
            (self.connect().await?, self.connect().await?, Subject::from_static("load"));
        let mut subscription = subscriber.subscribe(subject.clone()).await?;
        // A flush does not wait for the server, but a message that comes back shows that it has the subscription.
        subscriber.publish(subject.clone(), "ready".into()).await?;
        subscription.next().await.context("the subscription ended")?;

        let credit = Arc::new(Semaphore::new((WINDOW / STEP) as usize));
        let (started, returned) = (Instant::now(), credit.clone());
        let sending = tokio::spawn(async move {
            for number in 0..events {
                if number % STEP == 0 {
                    credit.acquire().await?.forget();
                }
                publisher.publish(subject.clone(), load::event(number)).await?;
            }
            publisher.flush().await?;
            // Closing it now could reset the connection, and lose what the server has yet to read.
            anyhow::Ok(publisher)
        });
        let receiving = tokio::spawn(async move {
            for number in 0..events {
                load::check(number, &subscription.next().await.context("the subscription ended")?.payload)?;
                if number % STEP == STEP - 1 {
                    returned.add_permits(1);
                }
            }
            anyhow::Ok(started.elapsed())
        });
        let (elapsed, _) = tokio::try_join!(async { receiving.await? }, async { sending.await? })?;
        Ok(events as f64 / elapsed.as_secs_f64())
    }

    async fn connect(&self) -> Result<Client> {
        let options =
            ConnectOptions::new().require_tls(true).add_root_certificates(self.folder.path().join("cert.pem"));
        Ok(options.subscription_capacity(2 * WINDOW as usize).connect(format!("tls://{}", self.address)).await?)
    }
}
