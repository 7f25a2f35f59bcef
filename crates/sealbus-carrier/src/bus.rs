//! What core NATS and MQTT have in common: topics with no history, and a bounded queue of what has arrived on them.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::FixedBytes;
use sealbus_net::socket;
use sealbus_proto::carrier::{Message, Topic};
use sealbus_proto::wire::carrier::Protocol;
use sealbus_proto::wire::data::CallbackToken;
use tokio::sync::{Notify, watch};

use crate::{ANSWER_TIMEOUT, CarrierSession, failure, mqtt, nats};

/// What waits for a subscriber that is slow, on one connection. Later messages are dropped, and asked for again.
const INBOX_BYTES: usize = 64 << 20;

#[async_trait]
pub(crate) trait Wire: Send + Sync {
    async fn subscribe(&self, filter: String) -> io::Result<()>;

    /// Returns whether the carrier has itself said that it took them.
    async fn publish(&self, messages: Vec<Message>) -> io::Result<bool>;
}

pub(crate) struct Bus {
    wire: Box<dyn Wire>,
    pub(crate) inbox: Arc<Inbox>,
    /// Held from sending an echo until it is back.
    echoes_sent: tokio::sync::Mutex<u64>,
}

pub(crate) struct Inbox {
    carrier_session: CarrierSession,
    echo: CallbackToken,
    echo_topic: String,
    echoed: watch::Sender<u64>,
    queue: Mutex<(VecDeque<Arrival>, usize)>,
    arrived: Notify,
    pub(crate) health: Health,
}

pub(crate) struct Arrival {
    pub(crate) topic: Arc<str>,
    pub(crate) part: Bytes,
}

/// The first reason for which a connection is of no more use.
#[derive(Clone, Default)]
pub(crate) struct Health(watch::Sender<Option<String>>);

impl Bus {
    /// It returns once a message has gone through the carrier and come back.
    pub(crate) async fn open(carrier_session: &CarrierSession, topics: &[Topic]) -> io::Result<Self> {
        let (echo, (echoed, queue, arrived, health)) = (FixedBytes(SystemEntropy.id()), Default::default());
        let echo_topic = carrier_session.wrapping.name(Topic::Echo(echo));
        let inbox = Arc::new(Inbox {
            carrier_session: carrier_session.clone(),
            echo,
            echo_topic,
            echoed,
            queue,
            arrived,
            health,
        });
        let wire: Box<dyn Wire> = match carrier_session.via.carrier.url.protocol {
            Protocol::Nats => Box::new(nats::Core::open(&carrier_session.via, inbox.clone()).await?),
            Protocol::Mqtt => Box::new(mqtt::Client::open(&carrier_session.via, inbox.clone()).await?),
        };
        for topic in topics.iter().chain([&Topic::Echo(echo)]) {
            let subscribing = socket::within(ANSWER_TIMEOUT, wire.subscribe(carrier_session.wrapping.name(*topic)));
            inbox.health.guard(subscribing).await?;
        }
        let bus = Self { wire, inbox, echoes_sent: Default::default() };
        bus.echo(0).await.map(|()| bus)
    }

    /// Returns once the carrier has taken them all.
    pub(crate) async fn publish(&self, messages: Vec<Message>) -> io::Result<()> {
        let bytes: usize = messages.iter().map(|message| message.payload.len()).sum();
        let work = async { if self.wire.publish(messages).await? { Ok(()) } else { self.round_trip(0).await } };
        self.inbox.health.guard(socket::within(time_for(bytes), work)).await
    }

    /// Sends itself a message with this much padding.
    pub(crate) async fn echo(&self, padding: usize) -> io::Result<()> {
        let silent = || failure("it did not pass on a test message; it may deny this user the topics under `sealbus`");
        let bounded =
            async { tokio::time::timeout(time_for(padding), self.round_trip(padding)).await.map_err(|_| silent())? };
        self.inbox.health.guard(bounded).await
    }

    async fn round_trip(&self, padding: usize) -> io::Result<()> {
        let mut sent = self.echoes_sent.lock().await;
        *sent += 1;
        let mut body = sent.to_be_bytes().to_vec();
        body.resize(padding.max(body.len()), 0);
        let echo =
            self.inbox.carrier_session.wrapping.pack(Topic::Echo(self.inbox.echo), &[body.into()]).map_err(failure)?;
        self.wire.publish(echo).await?;
        self.inbox.echoed.subscribe().wait_for(|back| *back >= *sent).await.map(drop).map_err(failure)
    }
}

/// It allows for a link of 64 KiB a second.
pub(crate) fn time_for(bytes: usize) -> std::time::Duration {
    ANSWER_TIMEOUT + std::time::Duration::from_secs((bytes >> 16) as u64)
}

impl Inbox {
    pub(crate) fn offer(&self, topic: &str, payload: &[u8]) {
        let parts = self.carrier_session.unpack(topic, payload);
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

    /// Safe to cancel. What came before a failure is given first.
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

    fn pop(&self) -> Option<Arrival> {
        let (queue, bytes) = &mut *self.queue.lock();
        queue.pop_front().inspect(|arrival| *bytes -= cost(&arrival.part))
    }
}

fn cost(part: &Bytes) -> usize {
    part.len() + 256
}

impl Health {
    pub(crate) fn fail(&self, cause: impl std::fmt::Display) {
        self.0.send_modify(|known| _ = known.get_or_insert_with(|| cause.to_string()));
    }

    /// The connection's failure comes before any result of the work.
    pub(crate) async fn guard<T>(&self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let mut watcher = self.0.subscribe();
        let failed = async { watcher.wait_for(Option::is_some).await.map(drop) };
        let outcome = tokio::select! {
            outcome = work => outcome,
            _ = failed => Err(io::ErrorKind::NotConnected.into()),
        };
        self.0.borrow().as_ref().map_or(outcome, |cause| Err(failure(cause)))
    }
}
