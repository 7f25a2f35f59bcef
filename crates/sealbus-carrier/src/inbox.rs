//! What the clients of core NATS and of MQTT have in common: their interface, and the queue that they deliver to.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use sealbus_proto::carrier::CarrierMessage;
use tokio::sync::{Notify, watch};

use crate::context::StreamContext;
use crate::health::{Health, failure};

/// The most that waits for a slow subscriber on one connection. Later messages are dropped, and asked for again.
const INBOX_BYTES: usize = 64 << 20;

/// A carrier's description of itself.
pub struct CarrierInfo {
    /// Its limit on one message. `None` if it states none.
    pub max_message_bytes: Option<u32>,
    /// The addresses of a NATS cluster's servers.
    pub cluster: Vec<String>,
    /// Whether it is an MQTT broker that keeps no retained messages.
    pub refuses_retained: bool,
}

/// A connection to a carrier that keeps nothing: core NATS or an MQTT broker.
#[async_trait]
pub(crate) trait PubSubClient: Send + Sync {
    /// What the carrier has said of itself so far.
    fn info(&self) -> CarrierInfo;

    /// Has the messages that match `filter` delivered to the connection's inbox.
    async fn subscribe(&self, filter: String) -> io::Result<()>;

    /// Sends messages in order. Returns whether the carrier has itself confirmed that it took them.
    async fn publish(&self, messages: Vec<CarrierMessage>) -> io::Result<bool>;
}

/// A bounded queue of what has arrived on one connection, already unwrapped.
pub(crate) struct Inbox {
    context: StreamContext,
    echo_topic: String,
    /// The number of the latest echo that has come back.
    echoed: watch::Sender<u64>,
    /// The arrivals, and their cost in bytes.
    queue: Mutex<(VecDeque<Arrival>, usize)>,
    arrived: Notify,
    pub(crate) health: Health,
}

/// One batch or resend request from a message, with the message's topic.
pub(crate) struct Arrival {
    pub(crate) topic: Arc<str>,
    pub(crate) part: Bytes,
}

impl Inbox {
    pub(crate) fn new(context: StreamContext, echo_topic: String) -> Self {
        let (echoed, queue, arrived, health) = Default::default();
        Self { context, echo_topic, echoed, queue, arrived, health }
    }

    /// Waits until the echo with this number, or a later one, has come back.
    pub(crate) async fn await_echo(&self, number: u64) -> io::Result<()> {
        self.echoed.subscribe().wait_for(|back| *back >= number).await.map(drop).map_err(failure)
    }

    /// Unwraps a message and queues its parts, unless the queue is full.
    pub(crate) fn offer(&self, topic: &str, payload: &[u8]) {
        let parts = self.context.unpack(topic, payload);
        if topic == self.echo_topic {
            let number =
                parts.first().and_then(|part| part.first_chunk()).map_or(0, |bytes| u64::from_be_bytes(*bytes));
            return self.echoed.send_modify(|back| *back = number.max(*back));
        }
        let (topic, (queue, bytes)) = (Arc::<str>::from(topic), &mut *self.queue.lock());
        if *bytes < INBOX_BYTES {
            *bytes += parts.iter().map(cost).sum::<usize>();
            queue.extend(parts.into_iter().map(|part| Arrival { topic: topic.clone(), part }));
            self.arrived.notify_one();
        }
    }

    /// Waits for the next arrival. What came before a failure is given first. Safe to cancel.
    pub(crate) async fn next(&self) -> io::Result<Arrival> {
        loop {
            if let Some(arrival) = self.pop() {
                return Ok(arrival);
            }
            self.health
                .guard(async {
                    self.arrived.notified().await;
                    Ok(())
                })
                .await?;
        }
    }

    /// Removes all that has arrived on a topic, and returns the last of it.
    pub(crate) fn take_last(&self, topic: &str) -> Option<Bytes> {
        let (queue, bytes) = &mut *self.queue.lock();
        let (taken, kept): (VecDeque<_>, _) = queue.drain(..).partition(|arrival| &*arrival.topic == topic);
        (*queue, *bytes) = (kept, *bytes - taken.iter().map(|arrival| cost(&arrival.part)).sum::<usize>());
        taken.back().map(|arrival| arrival.part.clone())
    }

    fn pop(&self) -> Option<Arrival> {
        let (queue, bytes) = &mut *self.queue.lock();
        queue.pop_front().inspect(|arrival| *bytes -= cost(&arrival.part))
    }
}

/// The memory that a queued part is taken to use.
fn cost(part: &Bytes) -> usize {
    part.len() + 256
}
