//! Zenoh: clients of one router, over TLS, with its default batching, and blocking on congestion.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use bytes::Bytes;
use serde_json::json;
use zenoh::handlers::{FifoChannel, FifoChannelHandler};
use zenoh::pubsub::{Publisher, Subscriber};
use zenoh::qos::CongestionControl;
use zenoh::sample::Sample;
use zenoh::{Config, Session, Wait};

use crate::drive::{self, EventReceiver, EventSender, Outcome, Workload};

const KEY: &str = "load";
/// The size of a subscriber's queue. It exceeds the benchmark's window, so the library never waits for the application.
const QUEUED_SAMPLES: usize = 1 << 17;

pub async fn route(address: &str) -> Result<()> {
    let _session = open("router", "listen", address).await?;
    eprintln!("ready");
    std::future::pending().await
}

pub async fn round(address: &str, work: Workload) -> Result<Outcome> {
    let (mut sessions, mut receivers) = (Vec::new(), Vec::new());
    for _ in 0..work.subscribers {
        let session = open("client", "connect", address).await?;
        receivers.push(session.declare_subscriber(KEY).with(FifoChannel::new(QUEUED_SAMPLES)).await.map_err(failure)?);
        sessions.push(session);
    }
    let session = open("client", "connect", address).await?;
    let publisher =
        session.declare_publisher(KEY).congestion_control(CongestionControl::Block).await.map_err(failure)?;
    // Declarations are not acknowledged.
    tokio::time::sleep(Duration::from_millis(300)).await;
    ensure!(publisher.matching_status().await.map_err(failure)?.matching(), "the router knows of no subscriber");
    Ok(drive::run(work, publisher, receivers).await?.0)
}

/// Opens a session. Scouting is off, so nothing is sent beyond the one address.
async fn open(mode: &str, role: &str, address: &str) -> Result<Session> {
    let config = json!({
        "mode": mode,
        role: { "endpoints": [format!("tls/{address}")] },
        "scouting": { "multicast": { "enabled": false }, "gossip": { "enabled": false } },
        "timestamping": { "enabled": false },
        "transport": { "link": { "tls": {
            "root_ca_certificate": "cert.pem", "listen_certificate": "cert.pem", "listen_private_key": "key.pem",
        } } },
    });
    zenoh::open(Config::from_json5(&config.to_string()).map_err(failure)?).await.map_err(failure)
}

fn failure(error: zenoh::Error) -> anyhow::Error {
    anyhow!(error)
}

impl EventSender for Publisher<'static> {
    async fn send(&mut self, event: Bytes) -> Result<()> {
        // `put` never yields, and a subscriber may be waiting for this thread.
        tokio::task::coop::consume_budget().await;
        self.put(event).wait().map_err(failure)
    }

    async fn flush(&mut self) -> Result<()> {
        Ok(())
    }
}

impl EventReceiver for Subscriber<FifoChannelHandler<Sample>> {
    async fn receive(&mut self, check: impl FnOnce(&[u8]) -> Result<()> + Send) -> Result<()> {
        check(&self.recv_async().await.map_err(failure)?.payload().to_bytes())
    }
}
