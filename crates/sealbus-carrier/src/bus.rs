//! Publishing with confirmation on core NATS or MQTT, whose topics have no history.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::FixedBytes;
use sealbus_net::socket;
use sealbus_proto::carrier::{CarrierMessage, Topic};
use sealbus_proto::wire::carrier::Protocol;
use sealbus_proto::wire::data::CallbackToken;

use crate::context::StreamContext;
use crate::health::{ANSWER_TIMEOUT, failure, timeout_for};
use crate::inbox::{CarrierInfo, Inbox, PubSubClient};
use crate::{mqtt, nats};

/// A connection to a carrier with no log. Where the carrier confirms nothing, an echo does: a message that the
/// connection sends to itself, behind the others.
pub(crate) struct Bus {
    context: StreamContext,
    /// The random part of the topic on which this connection sends itself echoes.
    echo: CallbackToken,
    client: Box<dyn PubSubClient>,
    pub(crate) inbox: Arc<Inbox>,
    /// How many echoes were sent. Locked from sending one until it is back.
    echoes_sent: tokio::sync::Mutex<u64>,
}

impl Bus {
    /// Connects and subscribes to `topics`. Returns once an echo has come back, which shows that messages pass.
    pub(crate) async fn open(context: &StreamContext, topics: &[Topic]) -> io::Result<Self> {
        let echo = FixedBytes(SystemEntropy.id());
        let inbox = Arc::new(Inbox::new(context.clone(), context.wrapping.name(Topic::Echo(Some(echo)))));
        let client = match context.via.carrier.url.protocol {
            Protocol::Nats => nats::open_client(context, inbox.clone()).await?,
            Protocol::Mqtt => mqtt::open_client(&context.via, inbox.clone()).await?,
        };
        for topic in topics.iter().chain([&Topic::Echo(Some(echo))]) {
            let subscribing = socket::within(ANSWER_TIMEOUT, client.subscribe(context.wrapping.name(*topic)));
            inbox.health.guard(subscribing).await?;
        }
        let bus = Self { context: context.clone(), echo, client, inbox, echoes_sent: Default::default() };
        bus.echo(0).await.map(|()| bus)
    }

    pub(crate) fn info(&self) -> CarrierInfo {
        self.client.info()
    }

    /// Sends messages, and returns once the carrier has taken them all.
    pub(crate) async fn publish(&self, messages: Vec<CarrierMessage>) -> io::Result<()> {
        let bytes: usize = messages.iter().map(|message| message.payload.len()).sum();
        let pause_after = |message: &CarrierMessage| self.context.via.carrier.pause_after(message.payload.len());
        let limit = timeout_for(bytes) + 2 * messages.iter().map(pause_after).sum::<Duration>();
        let work = async { if self.client.publish(messages).await? { Ok(()) } else { self.round_trip(0).await } };
        self.inbox.health.guard(socket::within(limit, work)).await
    }

    /// Sends an echo with this much padding, and waits for it to come back.
    pub(crate) async fn echo(&self, padding: usize) -> io::Result<()> {
        let silent = || failure("it did not pass on a test message; it may deny this user the topics under `sealbus`");
        let bounded =
            async { tokio::time::timeout(timeout_for(padding), self.round_trip(padding)).await.map_err(|_| silent())? };
        self.inbox.health.guard(bounded).await
    }

    async fn round_trip(&self, padding: usize) -> io::Result<()> {
        let mut sent = self.echoes_sent.lock().await;
        *sent += 1;
        let mut body = sent.to_be_bytes().to_vec();
        body.resize(padding.max(body.len()), 0);
        let echo = self.context.wrapping.pack(Topic::Echo(Some(self.echo)), &[body.into()]).map_err(failure)?;
        self.client.publish(echo).await?;
        self.inbox.await_echo(*sent).await
    }
}
