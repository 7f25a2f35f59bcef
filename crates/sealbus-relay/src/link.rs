//! A relay's link to one neighbour.
//!
//! Each link has a control connection, on which the two ends show that they are alive. Whichever end can dial makes it.
//! Every stream then gets a connection of its own, and so flow control of its own; the end that cannot dial asks the
//! other to call it back.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::FixedBytes;
use sealbus_net::data::{Reader, Writer};
use sealbus_net::socket::{HANDSHAKE_TIMEOUT, within};
use sealbus_proto::wire;
use sealbus_proto::wire::data::{CallbackToken, LinkMessage};
use sealbus_proto::wire::routing::Neighbour;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, MissedTickBehavior};

use super::shaper::Shaper;

const PING_INTERVAL: Duration = Duration::from_secs(1);
/// Pings in a row that go unanswered before a link counts as cut.
const MAX_MISSED_PINGS: u32 = 3;
const MAX_MESSAGE_BYTES: usize = 256;
const QUEUE: usize = 1024;

/// A link to a neighbouring relay.
pub(super) struct Link {
    /// What the authority last said of the neighbour.
    pub(super) facts: Mutex<Neighbour>,
    pub(super) shaper: Shaper,
    /// The control connections that are open. There are two when both ends dial at once.
    pub(super) controls: watch::Sender<Vec<ControlConnection>>,
    /// Whether the link has been reported down, and the last round trip.
    pub(super) health: Mutex<(bool, Option<Duration>)>,
    /// The requests that wait for the neighbour to call back.
    awaited: Mutex<BTreeMap<CallbackToken, oneshot::Sender<(Reader, Writer)>>>,
    /// The neighbour's own requests to be called back.
    to_call: mpsc::Sender<CallbackToken>,
}

/// A handle on one open control connection.
#[derive(Clone)]
pub(super) struct ControlConnection {
    /// Whether this relay dialled it, and so can dial others.
    pub(super) was_dialled: bool,
    messages: mpsc::Sender<LinkMessage>,
}

impl Link {
    /// Returns the link, and the queue of the neighbour's requests to be called back.
    pub(super) fn new(neighbour: Neighbour) -> (Arc<Self>, mpsc::Receiver<CallbackToken>) {
        let ((to_call, calls), (controls, health, awaited)) = (mpsc::channel(QUEUE), Default::default());
        let (facts, shaper) = (Mutex::new(neighbour), Shaper::new());
        (Arc::new(Self { facts, shaper, controls, health, awaited, to_call }), calls)
    }

    /// Runs a control connection until it fails. The connection counts only once the other end has spoken, which shows
    /// that it knows this one as a neighbour.
    pub(super) async fn run_control(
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
                    let control = || ControlConnection { was_dialled, messages: messages.clone() };
                    registration.get_or_insert_with(|| ControlGuard::new(self, control()));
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

    /// Hands a connection from the neighbour to the request that asked for it. An unknown token is ignored.
    pub(super) fn take_callback(&self, token: CallbackToken, reader: Reader, writer: Writer) {
        if let Some(waiting) = self.awaited.lock().remove(&token) {
            let _ = waiting.send((reader, writer));
        }
    }

    /// Asks the neighbour to dial this relay, and waits for that connection.
    pub(super) async fn request_callback(&self, control: &ControlConnection) -> io::Result<(Reader, Writer)> {
        let (token, (sender, receiver)) = (FixedBytes(SystemEntropy.id()), oneshot::channel());
        self.awaited.lock().retain(|_, waiting| !waiting.is_closed());
        self.awaited.lock().insert(token, sender);
        control.messages.try_send(LinkMessage::CallBack { token }).map_err(io::Error::other)?;
        within(HANDSHAKE_TIMEOUT, async { receiver.await.map_err(io::Error::other) }).await
    }
}

/// A guard that keeps a control connection listed in its link for as long as it lasts.
struct ControlGuard<'a>(&'a Link, ControlConnection);

impl<'a> ControlGuard<'a> {
    fn new(link: &'a Link, control: ControlConnection) -> Self {
        link.controls.send_modify(|all| all.push(control.clone()));
        Self(link, control)
    }
}

impl Drop for ControlGuard<'_> {
    fn drop(&mut self) {
        self.0.controls.send_modify(|all| all.retain(|other| !other.messages.same_channel(&self.1.messages)));
    }
}
