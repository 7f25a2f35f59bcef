//! A pull consumer that acknowledges nothing, and so has nothing sent twice. Its place is kept here and not by the
//! server.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_nats::jetstream::consumer::{AckPolicy, DeliverPolicy, Info, PullConsumer, pull};
use async_nats::jetstream::stream::ConsumerErrorKind;
use async_nats::jetstream::{self, ErrorCode};
use async_nats::{StatusCode, Subscriber};
use bytes::Bytes;
use futures_util::StreamExt;
use sealbus_model::{Time, ViewId};
use sealbus_proto::carrier::{LogPlace, Topic};
use sealbus_proto::wire::data::Bookmark;
use serde_json::json;
use tokio::time::Instant;

use super::connection::{LOST, SUBSCRIPTION_MESSAGES};
use super::log::{Log, time_of};
use crate::context::StreamContext;
use crate::health::{ANSWER_TIMEOUT, failure};

/// The most that one pull request brings, and how long the server keeps it open.
const PULL_MESSAGES: usize = SUBSCRIPTION_MESSAGES / 2;
const PULL_BYTES: usize = 8 << 20;
const PULL_TIME: Duration = Duration::from_secs(1);
/// How long the server keeps a consumer that asks for nothing. It is short, since an account may allow only a few, and
/// a process that is killed cannot delete its own.
const CONSUMER_LIFETIME: Duration = Duration::from_secs(3);
/// A consumer that has asked for nothing for this long is replaced, since the server may be about to delete it.
const STALE_AFTER: Duration = Duration::from_secs(2);
/// How long to wait for room for a consumer. The server adds up to a second to a lifetime.
const ROOM_WAIT: Duration = Duration::from_secs(6);
const ROOM_INTERVAL: Duration = Duration::from_millis(200);

/// Where a cursor begins.
pub(super) enum Start {
    At(LogPlace),
    /// Where the server finds.
    Seek(DeliverPolicy),
}

/// One message of the log, unwrapped.
pub(super) struct StoredMessage {
    /// `None` if its subject names no view.
    pub(super) view: Option<ViewId>,
    pub(super) parts: Vec<Bytes>,
    pub(super) stored_at: Time,
}

/// A reader of the messages under one filter.
pub(super) struct Cursor {
    context: StreamContext,
    log: Log,
    filter: String,
    consumer: Consumer,
    place: LogPlace,
    /// The sequence number of the last message that there was at the start. It comes from the stream's leader, since
    /// the consumer's own server may be behind.
    backlog_end: u64,
    /// An end that the log had, and that the consumer has yet to be seen to pass.
    unpassed_end: Option<LogPlace>,
}

/// One consumer on the server, which is deleted when this is dropped.
struct Consumer {
    handle: PullConsumer,
    replies: Subscriber,
    reply_to: String,
    /// Its own sequence number of the last message that came.
    delivered: u64,
    /// How many messages one pull request asks for, and how many the open one may yet bring.
    batch: usize,
    outstanding: usize,
    pulled_at: Instant,
    /// `None` once it has been deleted.
    jetstream: Option<jetstream::Context>,
}

impl Cursor {
    pub(super) async fn open(context: &StreamContext, log: Log, topic: Topic, start: Start) -> io::Result<Self> {
        let filter = context.wrapping.name(topic);
        let last = log.last(&filter).await?;
        let consumer = Consumer::create(&log, &filter, &start).await?;
        // nats-server 2.9 finds no last message if it has deleted that one, as it does when its storage is full.
        let is_hidden = last == 0 && consumer.handle.cached_info().num_pending > 0;
        let backlog_end = if is_hidden { log.first_span().end.next.saturating_sub(1) } else { last };
        let place = match start {
            Start::At(place) => place,
            Start::Seek(_) => {
                LogPlace::before(consumer.handle.cached_info().delivered.stream_sequence.saturating_add(1))
            }
        };
        Ok(Self { context: context.clone(), log, filter, consumer, place, backlog_end, unpassed_end: None })
    }

    /// Makes each kind of request that a reader does, under a topic that has no message.
    pub(super) async fn try_reading(context: &StreamContext, log: Log, topic: Topic) -> io::Result<()> {
        let mut cursor = Self::open(context, log, topic, Start::Seek(DeliverPolicy::All)).await?;
        cursor.pull(PULL_TIME / 20).await?;
        cursor.next().await?;
        cursor.skip_other_views().await?;
        cursor.close().await
    }

    pub(super) fn place(&self) -> LogPlace {
        self.place
    }

    /// Moves on to a place before which there is nothing more to read.
    pub(super) fn skip_to(&mut self, place: LogPlace) {
        if (place.next, place.offset()) > (self.place.next, self.place.offset()) {
            self.place = place;
        }
    }

    pub(super) fn has_backlog(&self) -> bool {
        self.place.next <= self.backlog_end
    }

    /// Waits for the next message. `None` if a pull request ran out with nothing.
    pub(super) async fn next(&mut self) -> io::Result<Option<StoredMessage>> {
        loop {
            if self.consumer.outstanding == 0 {
                self.pull(PULL_TIME).await?;
            }
            let message = jetstream::Message { message: self.reply().await?, context: self.log.api.jetstream.clone() };
            let consumer = &mut self.consumer;
            // This follows a pull request's last message, so it is not about the request that is now open.
            if message.description.as_deref() == Some("Batch Completed") {
                continue;
            }
            if let Some(status) = message.status {
                match (status, std::mem::take(&mut consumer.outstanding) == consumer.batch) {
                    (StatusCode::TIMEOUT | StatusCode::REQUEST_TERMINATED, false) => continue,
                    // What was awaited may have expired since.
                    (StatusCode::TIMEOUT, true) if self.has_backlog() => {
                        let last = self.log.last(&self.filter).await?;
                        if last > 0 || self.pending().await? == 0 {
                            self.backlog_end = last.min(self.backlog_end);
                        }
                    }
                    (StatusCode::TIMEOUT, true) => {}
                    _ => {
                        let description = message.description.as_deref().unwrap_or("");
                        return Err(failure(format!("JetStream ended a read: {status} {description}")));
                    }
                }
                return Ok(None);
            }
            let parts = self.context.unpack(&message.subject, &message.payload);
            let Some(info) = message.info().ok().filter(|info| info.consumer == consumer.handle.cached_info().name)
            else {
                continue;
            };
            if Some(info.consumer_sequence) != consumer.delivered.checked_add(1) {
                return Err(failure("a message from JetStream went missing on the way"));
            }
            let stored_at = time_of(info.published);
            (consumer.delivered, consumer.outstanding) = (info.consumer_sequence, consumer.outstanding - 1);
            self.place = LogPlace::after(info.stream_sequence, stored_at);
            return Ok(Some(StoredMessage { view: self.context.wrapping.view_of(&message.subject), parts, stored_at }));
        }
    }

    /// Moves the place past other views' messages. Otherwise their expiry would look like a loss, to a reader that
    /// comes back later.
    pub(super) async fn skip_other_views(&mut self) -> io::Result<()> {
        if self.consumer.is_stale() {
            return Ok(());
        }
        let delivered = self.consumer_info().await?.delivered;
        let has_all = delivered.consumer_sequence == self.consumer.delivered;
        let is_passed = |end: &mut LogPlace| has_all && end.next <= delivered.stream_sequence.saturating_add(1);
        self.unpassed_end.take_if(is_passed).into_iter().for_each(|end| self.skip_to(end));
        if self.unpassed_end.is_none() {
            self.unpassed_end = Some(self.log.span().await?.end);
            self.unpassed_end.take_if(is_passed).into_iter().for_each(|end| self.skip_to(end));
        }
        Ok(())
    }

    /// Deletes the consumer.
    pub(super) async fn close(&mut self) -> io::Result<()> {
        let Some(deletion) = self.consumer.delete() else { return Ok(()) };
        self.log.api.bounded(ANSWER_TIMEOUT, deletion).await
    }

    /// How many messages the server has yet to send.
    async fn pending(&mut self) -> io::Result<u64> {
        if !self.consumer.is_stale() {
            return Ok(self.consumer_info().await?.num_pending);
        }
        self.replace_consumer().await?;
        Ok(self.consumer.handle.cached_info().num_pending)
    }

    async fn consumer_info(&self) -> io::Result<Info> {
        self.log.api.bounded(ANSWER_TIMEOUT, async { self.consumer.handle.get_info().await.map_err(failure) }).await
    }

    async fn pull(&mut self, time: Duration) -> io::Result<()> {
        if self.consumer.is_stale() {
            self.replace_consumer().await?;
        }
        let (consumer, client) = (&mut self.consumer, &self.log.api.client);
        let (api, name) = (self.context.api_prefix(), &consumer.handle.cached_info().name);
        let subject = format!("{api}.CONSUMER.MSG.NEXT.{}.{name}", self.context.log_name());
        let request = json!({ "batch": consumer.batch, "max_bytes": PULL_BYTES, "expires": time.as_nanos() });
        (consumer.outstanding, consumer.pulled_at) = (consumer.batch, Instant::now());
        client.note_progress();
        client.publish_with_reply(subject, consumer.reply_to.clone(), request.to_string().into()).await.map_err(failure)
    }

    async fn replace_consumer(&mut self) -> io::Result<()> {
        let _ = self.close().await;
        let span = self.log.span().await?;
        let resumption = self.log.resume(span, Bookmark { log: span.id, offset: self.place.offset() }).await?;
        if resumption.has_lost || (self.place.has_check() && resumption.place.is_none()) {
            return Err(failure("the log no longer has the place that was being read"));
        }
        self.consumer = Consumer::create(&self.log, &self.filter, &Start::At(self.place)).await?;
        Ok(())
    }

    async fn reply(&mut self) -> io::Result<async_nats::Message> {
        let (statistics, replies) = (self.log.api.client.statistics(), &mut self.consumer.replies);
        let waiting = async {
            loop {
                let before = statistics.in_bytes.load(Relaxed);
                match tokio::time::timeout(PULL_TIME + ANSWER_TIMEOUT, replies.next()).await {
                    Ok(message) => return message.ok_or_else(|| failure(LOST)),
                    // A large message takes long on a narrow link.
                    Err(_) if statistics.in_bytes.load(Relaxed) > before + 1024 => {}
                    Err(_) => return Err(failure("JetStream has stopped answering")),
                }
            }
        };
        self.log.api.health.guard(waiting).await
    }
}

impl Consumer {
    async fn create(Log { api, stream }: &Log, filter: &str, start: &Start) -> io::Result<Self> {
        let config = pull::Config {
            deliver_policy: match start {
                Start::At(place) => DeliverPolicy::ByStartSequence { start_sequence: place.next.max(1) },
                Start::Seek(policy) => *policy,
            },
            ack_policy: AckPolicy::None,
            filter_subject: filter.into(),
            inactive_threshold: CONSUMER_LIFETIME,
            memory_storage: true,
            num_replicas: 1,
            ..Default::default()
        };
        let began_at = Instant::now();
        let handle = loop {
            let error =
                match api.bounded(ANSWER_TIMEOUT, async { Ok(stream.create_consumer(config.clone()).await) }).await? {
                    Ok(handle) => break handle,
                    Err(error) => error,
                };
            match error.kind() {
                ConsumerErrorKind::JetStream(cause) if cause.error_code() == ErrorCode::MAXIMUM_CONSUMERS_LIMIT => {}
                _ => return Err(failure(format!("JetStream would not start a read: {error}"))),
            }
            if began_at.elapsed() >= ROOM_WAIT {
                return Err(failure("its max_consumers allows no more, and each subscriber needs one for each view"));
            }
            tokio::time::sleep(ROOM_INTERVAL).await;
        };
        // The server gives a new consumer its own `max_request_batch`.
        let limit = usize::try_from(handle.cached_info().config.max_batch).ok().filter(|limit| *limit > 0);
        let reply_to = api.client.new_inbox();
        Ok(Self {
            handle,
            replies: api.client.subscribe(reply_to.clone()).await.map_err(failure)?,
            reply_to,
            delivered: 0,
            batch: limit.map_or(PULL_MESSAGES, |limit| limit.min(PULL_MESSAGES)),
            outstanding: 0,
            pulled_at: Instant::now(),
            jetstream: Some(api.jetstream.clone()),
        })
    }

    fn is_stale(&self) -> bool {
        self.pulled_at.elapsed() >= STALE_AFTER
    }

    /// The request that deletes it. `None` if that has been made.
    fn delete(&mut self) -> Option<impl Future<Output = io::Result<()>> + use<>> {
        let (jetstream, info) = (self.jetstream.take()?, self.handle.cached_info());
        let (name, log) = (info.name.clone(), info.stream_name.clone());
        Some(async move { jetstream.delete_consumer_from_stream(name, log).await.map(drop).map_err(failure) })
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        if let (Some(deletion), Ok(runtime)) = (self.delete(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(async { tokio::time::timeout(CONSUMER_LIFETIME, deletion).await });
        }
    }
}
