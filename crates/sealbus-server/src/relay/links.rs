//! A relay's links to its neighbours.
//!
//! Each link has a connection on which the two ends show that they are alive. Whichever end can dial makes it. Every
//! stream then gets a connection of its own, and so flow control of its own; the end that cannot dial asks the other
//! to.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::{FixedBytes, NodeId};
use sealbus_net::data::{self, Reader, Writer};
use sealbus_net::socket::{HANDSHAKE_TIMEOUT, within};
use sealbus_net::{Backoff, OwnedTask};
use sealbus_proto::wire;
use sealbus_proto::wire::data::{CallbackToken, LinkMessage, Request, Signal};
use sealbus_proto::wire::management::LinkReport;
use sealbus_proto::wire::routing::Neighbour;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior};

use super::Service;
use super::shaper::Shaper;

const PING_INTERVAL: Duration = Duration::from_secs(1);
/// Pings in a row that go unanswered before a link counts as cut.
const MAX_MISSED_PINGS: u32 = 3;
/// How long a link is without its connection before the authority is told.
const DOWN_AFTER: Duration = Duration::from_millis(500);
/// Connections that one neighbour can have this relay dial, and keep open.
const MAX_CALLBACKS: usize = 4096;
const REPORT_INTERVAL: Duration = Duration::from_secs(2);
const MAX_MESSAGE_BYTES: usize = 256;
const QUEUE: usize = 1024;

pub(super) struct Link {
    facts: Mutex<Neighbour>,
    pub(super) shaper: Shaper,
    /// There are two when both ends dial at once.
    controls: watch::Sender<Vec<Control>>,
    /// Whether it has been reported down, and the last round trip.
    health: Mutex<(bool, Option<Duration>)>,
    awaited: Mutex<BTreeMap<CallbackToken, oneshot::Sender<(Reader, Writer)>>>,
    to_call: mpsc::Sender<CallbackToken>,
}

#[derive(Clone)]
struct Control {
    was_dialled: bool,
    messages: mpsc::Sender<LinkMessage>,
}

impl Service {
    pub(super) fn set_neighbours(self: &Arc<Self>, neighbours: &[Neighbour]) {
        let mut links = self.links.lock();
        links.retain(|id, _| neighbours.iter().any(|neighbour| neighbour.id == *id));
        for neighbour in neighbours {
            let (link, _) = links.entry(neighbour.id).or_insert_with(|| {
                let ((to_call, calls), (controls, health, awaited)) = (mpsc::channel(QUEUE), Default::default());
                let link = Arc::new(Link {
                    facts: Mutex::new(neighbour.clone()),
                    shaper: Shaper::new(),
                    controls,
                    health,
                    awaited,
                    to_call,
                });
                (link.clone(), OwnedTask::spawn(self.clone().tend(link, calls)))
            });
            link.shaper.set_bandwidth(neighbour.bandwidth);
            *link.facts.lock() = neighbour.clone();
        }
    }

    pub(super) fn link(&self, neighbour: NodeId) -> Option<Arc<Link>> {
        self.links.lock().get(&neighbour).map(|(link, _)| link.clone())
    }

    pub(super) fn link_reports(&self) -> Vec<LinkReport> {
        let report = |(neighbour, (link, _)): (&NodeId, &(Arc<Link>, _))| {
            let (is_down, round_trip) = *link.health.lock();
            LinkReport { neighbour: *neighbour, is_down, round_trip, bytes_sent: link.shaper.bytes_sent.load(Relaxed) }
        };
        self.links.lock().iter().map(report).collect()
    }

    /// Makes one request of a neighbour, on a new connection. The signal is its answer.
    pub(super) async fn ask(&self, neighbour: NodeId, request: &Request) -> io::Result<(Signal, Reader, Writer)> {
        let link = self.link(neighbour).ok_or_else(|| io::Error::other("there is no link to it"))?;
        if link.health.lock().0 {
            return Err(io::Error::other("the link to it is down"));
        }
        let mut controls = link.controls.subscribe();
        let connected =
            async { controls.wait_for(|all| !all.is_empty()).await.map(|all| all.clone()).map_err(io::Error::other) };
        let controls = within(HANDSHAKE_TIMEOUT, connected).await?;
        let (reader, writer) = match controls.iter().any(|control| control.was_dialled) {
            true => self.dial(&link).await?,
            false => link.be_called(&controls[controls.len() - 1]).await?,
        };
        data::request(reader, writer, request).await
    }

    async fn dial(&self, link: &Link) -> io::Result<(Reader, Writer)> {
        let path = link.facts.lock().path.clone();
        self.agent.connect(&path.ok_or_else(|| io::Error::other("it has no address here"))?).await
    }

    async fn tend(self: Arc<Self>, link: Arc<Link>, calls: mpsc::Receiver<CallbackToken>) {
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
                link.converse(reader, writer, true).await
            };
            if let Some(Err(error)) = super::while_trusted(trust, id, connect).await {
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
                connections.spawn(super::while_trusted(self.trust.subscribe(), id, call));
            }
        }
    }
}

impl Link {
    /// It counts as a link only once the other end has spoken, which shows that it knows this one as a neighbour.
    pub(super) async fn converse(
        &self,
        mut reader: Reader,
        mut writer: Writer,
        was_dialled: bool,
    ) -> io::Result<Infallible> {
        let (messages, mut outbound) = mpsc::channel(QUEUE);
        let (mut registration, mut pinged_at, mut missed) = (None, Instant::now(), 0);
        let mut pings = tokio::time::interval(PING_INTERVAL);
        pings.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let reply = tokio::select! {
                frame = reader.read(MAX_MESSAGE_BYTES) => {
                    let control = || Control { was_dialled, messages: messages.clone() };
                    registration.get_or_insert_with(|| Registration::new(self, control()));
                    match wire::decode(&frame?).map_err(io::Error::other)? {
                        LinkMessage::Ping => Some(LinkMessage::Pong),
                        LinkMessage::Pong => {
                            (self.health.lock().1, missed) = (Some(pinged_at.elapsed()), 0);
                            None
                        }
                        LinkMessage::CallBack { token } => self.to_call.try_send(token).ok().and(None),
                    }
                }
                message = outbound.recv() => message,
                _ = pings.tick() => {
                    if missed >= MAX_MISSED_PINGS {
                        return Err(io::ErrorKind::TimedOut.into());
                    }
                    (pinged_at, missed) = (Instant::now(), missed + 1);
                    Some(LinkMessage::Ping)
                }
            };
            if let Some(reply) = reply {
                within(HANDSHAKE_TIMEOUT, writer.send(&wire::encode(&reply))).await?;
            }
        }
    }

    /// A token that nobody waits for is ignored.
    pub(super) fn take_callback(&self, token: CallbackToken, reader: Reader, writer: Writer) {
        if let Some(waiting) = self.awaited.lock().remove(&token) {
            let _ = waiting.send((reader, writer));
        }
    }

    async fn be_called(&self, control: &Control) -> io::Result<(Reader, Writer)> {
        let (token, (sender, receiver)) = (FixedBytes(SystemEntropy.id()), oneshot::channel());
        self.awaited.lock().retain(|_, waiting| !waiting.is_closed());
        self.awaited.lock().insert(token, sender);
        control.messages.try_send(LinkMessage::CallBack { token }).map_err(io::Error::other)?;
        within(HANDSHAKE_TIMEOUT, async { receiver.await.map_err(io::Error::other) }).await
    }
}

/// Lists a connection for as long as it lasts.
struct Registration<'a>(&'a Link, Control);

impl<'a> Registration<'a> {
    fn new(link: &'a Link, control: Control) -> Self {
        link.controls.send_modify(|all| all.push(control.clone()));
        Self(link, control)
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.0.controls.send_modify(|all| all.retain(|other| !other.messages.same_channel(&self.1.messages)));
    }
}
