//! A stream's log in JetStream.
//!
//! Messages have no `Nats-Msg-Id`. Subscribers drop repeats anyway, and a tenant who could guess an id could have the
//! real message acknowledged and thrown away.

use std::io;
use std::time::Duration;

use async_nats::jetstream::context::{GetStreamError, GetStreamErrorKind, PublishErrorKind};
use async_nats::jetstream::stream::{Info, LastRawMessageErrorKind, RawMessageErrorKind, Stream};
use async_nats::jetstream::{self, Context, ErrorCode};
use sealbus_crypto::digest;
use sealbus_model::{FixedBytes, Time};
use sealbus_net::socket;
use sealbus_proto::carrier::{CarrierMessage, LogPlace, LogSpan, Resumption};
use sealbus_proto::wire::carrier::MAX_MESSAGE_BYTES;
use sealbus_proto::wire::data::Bookmark;
use time::OffsetDateTime;

use super::connection::{Connection, connect};
use crate::context::StreamContext;
use crate::health::{ANSWER_TIMEOUT, Health, failure, timeout_for};

/// A connection to JetStream's API.
pub(super) struct Api {
    pub(super) client: Connection,
    pub(super) jetstream: Context,
    pub(super) health: Health,
}

/// A connection to one stream's log in JetStream.
pub(crate) struct Log {
    pub(super) api: Api,
    pub(super) stream: Stream,
}

impl Api {
    pub(super) async fn open(context: &StreamContext) -> io::Result<Self> {
        let health = Health::default();
        let client = connect(context, &health).await?;
        let mut jetstream = jetstream::with_prefix(client.clone(), &context.api_prefix());
        // Each request has a limit of its own, which allows for its size.
        jetstream.set_timeout(timeout_for(MAX_MESSAGE_BYTES as usize));
        Ok(Self { client, jetstream, health })
    }

    /// Runs a request until the time limit, or until the connection fails.
    pub(super) async fn bounded<T>(
        &self,
        limit: Duration,
        request: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        self.client.note_progress();
        self.health.guard(socket::within(limit, request)).await
    }
}

impl Log {
    pub(crate) async fn open(context: &StreamContext) -> io::Result<Self> {
        let api = Api::open(context).await?;
        let describe = |error: GetStreamError| match error.kind() {
            GetStreamErrorKind::JetStream(cause) if cause.error_code() == ErrorCode::STREAM_NOT_FOUND => {
                failure(format!("its JetStream has no stream {}, which setting --via again makes", context.log_name()))
            }
            _ => failure(format!(
                "JetStream is not enabled there, or does not answer; its own log may say why ({error})"
            )),
        };
        let asking = async { api.jetstream.get_stream(context.log_name()).await.map_err(describe) };
        let stream = api.bounded(ANSWER_TIMEOUT, asking).await?;
        Ok(Self { api, stream })
    }

    /// What the log held when it was opened.
    pub(super) fn first_span(&self) -> LogSpan {
        span_of(self.stream.cached_info())
    }

    /// What the log holds now.
    pub(super) async fn span(&self) -> io::Result<LogSpan> {
        self.api.bounded(ANSWER_TIMEOUT, async { Ok(span_of(&self.stream.get_info().await.map_err(failure)?)) }).await
    }

    /// Finds where a reader with this bookmark goes on.
    pub(super) async fn resume(&self, span: LogSpan, bookmark: Bookmark) -> io::Result<Resumption> {
        let fetching = async {
            let Some(sequence) = span.message_to_check(LogPlace::from_offset(bookmark.offset)) else { return Ok(None) };
            match self.stream.get_raw_message(sequence).await {
                Ok(message) => Ok(Some(LogPlace::after(sequence, time_of(message.time)))),
                Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok(None),
                Err(error) => Err(failure(error)),
            }
        };
        Ok(span.resume(bookmark, self.api.bounded(timeout_for(1 << 20), fetching).await?))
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
        self.api.bounded(timeout_for(1 << 20), asking).await
    }

    /// Stores one message, and waits for JetStream's acknowledgement.
    pub(crate) async fn append(&self, CarrierMessage { topic, payload, .. }: CarrierMessage) -> io::Result<()> {
        let (limit, bytes) = (timeout_for(payload.len()), payload.len());
        let storing = async { self.api.jetstream.publish(topic, payload).await?.await };
        let unstored = |error: jetstream::context::PublishError| match error.kind() {
            PublishErrorKind::MaxPayloadExceeded => failure(format!(
                "its max_payload has been lowered below a message of {bytes} bytes; set --via again, and \
                 restart publishers"
            )),
            _ if error.to_string().contains("resource") => failure(format!(
                "JetStream's storage is full, so events wait; raise its limit, or shorten --retain ({error})"
            )),
            _ => failure(format!("JetStream did not store a message: {error}")),
        };
        self.api.bounded(limit, async { storing.await.map(drop).map_err(unstored) }).await
    }
}

fn span_of(Info { created, state, .. }: &Info) -> LogSpan {
    let id = digest(&[&created.unix_timestamp().to_be_bytes()]);
    LogSpan {
        id: FixedBytes(*id.0.first_chunk().expect("a digest has 32 bytes")),
        first: state.first_sequence,
        end: LogPlace::after(state.last_sequence, time_of(state.last_timestamp)),
    }
}

pub(super) fn time_of(time: OffsetDateTime) -> Time {
    i64::try_from(time.unix_timestamp_nanos()).map_or(Time::MAX, Time::from_unix_nanos)
}
