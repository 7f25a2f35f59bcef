//! The tasks that keep a relay's links connected, report their health, and call neighbours back.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sealbus_net::socket::HANDSHAKE_TIMEOUT;
use sealbus_net::{Backoff, OwnedTask};
use sealbus_proto::wire;
use sealbus_proto::wire::data::{CallbackToken, Request};
use sealbus_proto::wire::routing::Neighbour;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::link::Link;
use super::service::Service;
use super::trust::while_trusted;

/// How long a link is without its connection before the authority is told.
const DOWN_AFTER: Duration = Duration::from_millis(500);
/// Connections that one neighbour can have this relay dial, and keep open.
const MAX_CALLBACKS: usize = 4096;
const REPORT_INTERVAL: Duration = Duration::from_secs(2);

impl Service {
    /// Adds, updates and removes links, so that there is one to each of `neighbours`.
    pub(super) fn set_neighbours(self: &Arc<Self>, neighbours: &[Neighbour]) {
        let mut links = self.links.lock();
        links.retain(|id, _| neighbours.iter().any(|neighbour| neighbour.id == *id));
        for neighbour in neighbours {
            let (link, _) = links.entry(neighbour.id).or_insert_with(|| {
                let (link, calls) = Link::new(neighbour.clone());
                (link.clone(), OwnedTask::spawn(self.clone().maintain_link(link, calls)))
            });
            link.shaper.set_bandwidth(neighbour.bandwidth);
            *link.facts.lock() = neighbour.clone();
        }
    }

    async fn maintain_link(self: Arc<Self>, link: Arc<Link>, calls: mpsc::Receiver<CallbackToken>) {
        tokio::join!(
            self.keep_connected(&link),
            self.watch_health(&link),
            self.report_traffic(&link),
            self.return_calls(&link, calls)
        );
    }

    async fn keep_connected(&self, link: &Link) {
        let (mut controls, mut backoff, id) = (link.controls.subscribe(), Backoff::default(), link.facts.lock().id);
        while controls.wait_for(Vec::is_empty).await.is_ok() {
            let (trust, began) = (self.trust.subscribe(), Instant::now());
            let connect = async {
                let (reader, mut writer) = self.dial(link).await?;
                writer.send(&wire::encode(&Request::Link)).await?;
                link.run_control(reader, writer, true).await
            };
            if let Some(Err(error)) = while_trusted(trust, id, connect).await {
                tracing::debug!("no link to {}: {error}", link.facts.lock().name);
            }
            if began.elapsed() > 2 * HANDSHAKE_TIMEOUT {
                backoff.reset();
            }
            tokio::time::sleep(backoff.next_pause()).await;
        }
    }

    async fn watch_health(&self, link: &Link) {
        let mut controls = link.controls.subscribe();
        while controls.wait_for(Vec::is_empty).await.is_ok() {
            if tokio::time::timeout(DOWN_AFTER, controls.wait_for(|all| !all.is_empty())).await.is_ok() {
                continue;
            }
            self.note_health(link, true);
            drop(controls.wait_for(|all| !all.is_empty()).await);
            self.note_health(link, false);
        }
    }

    async fn report_traffic(&self, link: &Link) {
        let mut reported = 0;
        loop {
            tokio::time::sleep(REPORT_INTERVAL).await;
            let sent = link.shaper.bytes_sent.load(Relaxed);
            if std::mem::replace(&mut reported, sent) != sent {
                self.agent.report_soon();
            }
        }
    }

    fn note_health(&self, link: &Link, is_down: bool) {
        *link.health.lock() = (is_down, None);
        let name = link.facts.lock().name.seen_from(self.agent.identity().name.domain());
        tracing::info!("the link to {name} is {}", if is_down { "down" } else { "up" });
        self.agent.report_soon();
    }

    /// Dials the neighbour whenever it asks to be called back, and serves the request that it then makes.
    async fn return_calls(self: &Arc<Self>, link: &Arc<Link>, mut calls: mpsc::Receiver<CallbackToken>) {
        let mut connections = JoinSet::new();
        while let Some(token) = calls.recv().await {
            while connections.try_join_next().is_some() {}
            let (service, link, id) = (self.clone(), link.clone(), link.facts.lock().id);
            let call = async move {
                let (reader, mut writer) = service.dial(&link).await?;
                writer.send(&wire::encode(&Request::Callback { token })).await?;
                service.answer(id, reader, writer, None).await;
                io::Result::Ok(())
            };
            if connections.len() < MAX_CALLBACKS {
                connections.spawn(while_trusted(self.trust.subscribe(), id, call));
            }
        }
    }
}
