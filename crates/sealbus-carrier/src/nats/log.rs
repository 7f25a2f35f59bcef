//! A stream's log in JetStream.
//!
//! Messages have no `Nats-Msg-Id`. Subscribers drop repeats anyway, and a tenant who could guess an id could have the
//! real message acknowledged and thrown away.

use std::io;
use std::time::Duration;

use async_nats::jetstream::context::{GetStreamError, GetStreamErrorKind};
use async_nats::jetstream::stream::{LastRawMessageErrorKind, Stream};
use async_nats::jetstream::{self, Context, ErrorCode};
use sealbus_model::StreamId;
use sealbus_net::socket;
use sealbus_proto::carrier::CarrierMessage;

use super::connection;
use crate::context::StreamContext;
use crate::health::{Health, failure, timeout_for};

/// How long the server keeps a consumer that asks for nothing.
pub(super) const CONSUMER_LIFETIME: Duration = Duration::from_secs(60);

/// The name of a stream's log in JetStream.
pub(super) fn name_of(stream: StreamId) -> String {
    format!("sealbus-{stream}")
}

/// A connection to one stream's log in JetStream.
pub(crate) struct Log {
    pub(super) client: connection::Connection,
    pub(super) jetstream: Context,
    pub(super) stream: Stream,
    pub(super) health: Health,
}

impl Log {
    pub(crate) async fn open(context: &StreamContext) -> io::Result<Self> {
        let health = Health::default();
        let client = connection::connect(&context.via, &health).await?;
        let mut jetstream = jetstream::new(client.clone());
        let describe = |error: GetStreamError| match error.kind() {
            GetStreamErrorKind::JetStream(cause) if cause.error_code() == ErrorCode::STREAM_NOT_FOUND => failure(
                format!("its JetStream has no stream {}, which setting --via again makes", name_of(context.stream)),
            ),
            _ => failure(format!(
                "JetStream is not enabled there, or does not answer; its own log may say why ({error})"
            )),
        };
        let stream =
            health.guard(async { jetstream.get_stream(name_of(context.stream)).await.map_err(describe) }).await?;
        // `append` has a limit of its own, which allows for the message's size.
        jetstream.set_timeout(CONSUMER_LIFETIME);
        Ok(Self { client, jetstream, stream, health })
    }

    /// The sequence number of the newest message under a filter, or zero. Only the stream's leader answers this.
    pub(super) async fn last(&self, filter: &str) -> io::Result<u64> {
        let asking = async {
            match self.stream.get_last_raw_message_by_subject(filter).await {
                Ok(message) => Ok(message.sequence),
                Err(error) if error.kind() == LastRawMessageErrorKind::NoMessageFound => Ok(0),
                Err(error) => Err(failure(error)),
            }
        };
        self.health.guard(socket::within(timeout_for(1 << 20), asking)).await
    }

    /// Stores one message, and waits for JetStream's acknowledgement.
    pub(crate) async fn append(&self, CarrierMessage { topic, payload, .. }: CarrierMessage) -> io::Result<()> {
        self.client.note_progress();
        let limit = timeout_for(payload.len());
        let storing = async { self.jetstream.publish(topic, payload).await?.await };
        let unstored = |error| failure(format!("JetStream did not store a message, and may be full: {error}"));
        self.health.guard(socket::within(limit, async { storing.await.map(drop).map_err(unstored) })).await
    }
}
