//! Reading a carrier that keeps nothing, and the publishers' part in repairing what a reader missed.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::batch::Batch;
use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::{FixedBytes, ViewId};
use sealbus_net::Clock;
use sealbus_proto::carrier::{ReorderBuffer, Topic};
use sealbus_proto::wire;
use sealbus_proto::wire::carrier::{Protocol, ResendRequest};
use sealbus_proto::wire::data::{Bookmark, RelayFrame, Signal, SubscribeRequest};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::bus::Bus;
use crate::context::StreamContext;
use crate::health::failure;

/// How long without a resent batch counts as having caught up. Publishers do not say when they have sent all, since a
/// reader cannot know how many publishers there are.
const ANSWERS_QUIET: Duration = Duration::from_secs(1);
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// How often to look whether a batch that came early has waited long enough.
const REORDER_INTERVAL: Duration = Duration::from_millis(50);

/// A reader of one view on a carrier with no log.
pub(crate) struct LiveReader {
    bus: Bus,
    /// The topic on which publishers send this reader what it asked for again.
    answers: String,
    /// Whether it has asked publishers to send again. If not, it is caught up from the start.
    asks: bool,
    /// When to signal `CaughtUp`. `None` once that is done.
    caught_up_at: Option<Instant>,
    /// `None` on NATS, which keeps each publisher's order.
    early: Option<ReorderBuffer>,
    clock: Arc<Clock>,
}

impl LiveReader {
    pub(crate) async fn open(
        context: &StreamContext,
        view: ViewId,
        asks: bool,
        start: &SubscribeRequest,
    ) -> io::Result<(Signal, Self)> {
        let token = FixedBytes(SystemEntropy.id());
        let live = start.follow.then_some(Topic::Batches { view: Some(view), signer: None, run: None });
        let topics: Vec<Topic> = live.into_iter().chain(asks.then_some(Topic::Answers(token))).collect();
        let bus = Bus::open(context, &topics).await?;
        if asks {
            let have = start.have.iter().map(|(_, run, batches)| (*run, *batches)).collect();
            let ask = ResendRequest { token, asked_at: context.state.clock.now(), view, since: start.since, have };
            bus.publish(context.wrapping.pack(Topic::ResendRequests, &[wire::encode(&ask).into()]).map_err(failure)?)
                .await?;
        }
        let caught_up_at = Some(Instant::now() + ANSWERS_QUIET);
        let start = Bookmark { log: FixedBytes([0; 16]), offset: 0 };
        let early = (context.via.carrier.url.protocol == Protocol::Mqtt).then(|| ReorderBuffer::new(view));
        let (answers, clock) = (context.wrapping.name(Topic::Answers(token)), context.state.clock.clone());
        let reader = Self { bus, answers, asks, caught_up_at, early, clock };
        Ok((Signal::Subscribed { start, from: 0, has_earlier: false }, reader))
    }

    pub(crate) async fn receive(&mut self) -> io::Result<RelayFrame> {
        if self.caught_up_at.take_if(|_| !self.asks).is_some() {
            return Ok(RelayFrame::Signal(Signal::CaughtUp));
        }
        loop {
            if let Some(batch) = self.early.as_mut().and_then(|early| early.pop(self.clock.now())) {
                return Ok(RelayFrame::Batch { resume: 0, end: 0, batch });
            }
            let is_holding = self.early.as_ref().is_some_and(|early| !early.is_empty());
            let deadline = match is_holding {
                true => Instant::now() + REORDER_INTERVAL,
                false => self.caught_up_at.unwrap_or_else(|| Instant::now() + IDLE_INTERVAL),
            };
            let arrival = match tokio::time::timeout_at(deadline, self.bus.inbox.next()).await {
                Ok(Ok(arrival)) => arrival,
                // What came before a failure is given first.
                _ if is_holding => {
                    tokio::time::sleep_until(deadline).await;
                    continue;
                }
                Ok(Err(error)) => return Err(error),
                Err(_) => {
                    let signal =
                        self.caught_up_at.take().map_or(Signal::Idle { resume: Some(0) }, |_| Signal::CaughtUp);
                    return Ok(RelayFrame::Signal(signal));
                }
            };
            if let Some(at) = self.caught_up_at.as_mut().filter(|_| *arrival.topic == self.answers) {
                *at = Instant::now() + ANSWERS_QUIET;
            }
            match self.early.as_mut().and_then(|early| Some((early, Batch::decode(arrival.part.clone()).ok()?))) {
                Some((early, batch)) => early.push(batch, self.clock.now()),
                None => return Ok(RelayFrame::Batch { resume: 0, end: 0, batch: arrival.part }),
            }
        }
    }
}

/// Answers subscribers' requests for batches that they missed, one at a time, and passes policies on, until the
/// connection fails.
pub(crate) async fn serve_publisher(context: StreamContext, bus: Arc<Bus>, policies: watch::Sender<Option<Bytes>>) {
    let requests = context.wrapping.name(Topic::ResendRequests);
    while let Ok(arrival) = bus.inbox.next().await {
        if *arrival.topic != requests {
            policies.send_replace(Some(arrival.part));
            continue;
        }
        let Ok(ask) = wire::decode::<ResendRequest>(&arrival.part) else { continue };
        let mut copies = context.state.sent.lock().answer(&ask, context.state.clock.now());
        // The limit on a message may have been lowered since these were sent.
        copies.retain(|copy| copy.len() <= context.via.carrier.max_batch_bytes());
        // The messages go one at a time, so that new batches can go between them.
        for message in context.wrapping.pack(Topic::Answers(ask.token), &copies).unwrap_or_default() {
            if let Err(error) = bus.publish(vec![message]).await {
                return bus.inbox.health.fail(error);
            }
        }
    }
}
