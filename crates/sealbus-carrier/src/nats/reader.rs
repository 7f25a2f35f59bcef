//! Reading a stream's log from JetStream.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_nats::jetstream::consumer::{AckPolicy, DeliverPolicy, PullConsumer, pull};
use async_nats::{StatusCode, Subscriber, jetstream};
use bytes::Bytes;
use futures_util::StreamExt;
use sealbus_crypto::batch::Batch;
use sealbus_crypto::digest;
use sealbus_model::{FixedBytes, Time, ViewId};
use sealbus_net::socket;
use sealbus_proto::carrier::Topic;
use sealbus_proto::wire::data::{Bookmark, RelayFrame, Signal, SubscribeRequest};
use time::OffsetDateTime;

use super::connection::SUBSCRIPTION_MESSAGES;
use super::log::{CONSUMER_LIFETIME, Log, name_of};
use crate::context::StreamContext;
use crate::health::{ANSWER_TIMEOUT, failure};

/// The most that one pull request brings, and how long the server keeps it open.
const PULL_MESSAGES: usize = SUBSCRIPTION_MESSAGES / 2;
const PULL_BYTES: usize = 8 << 20;
const PULL_TIME: Duration = Duration::from_secs(1);
/// How many empty pulls pass between two calls of `skip_other_views`.
const PULLS_PER_SKIP: u32 = 10;

/// Calls `visit` with each batch that is stored under the topic, its view, and the time at which it was stored.
pub(crate) async fn scan(
    context: &StreamContext,
    topic: Topic,
    mut visit: impl FnMut(ViewId, Batch, Time),
) -> io::Result<()> {
    let mut cursor = Cursor::open(context, Log::open(context).await?, topic, DeliverPolicy::All).await?;
    while cursor.has_backlog() {
        if let Some(StoredMessage { view: Some(view), parts, stored_at }) = cursor.next().await? {
            parts.into_iter().flat_map(Batch::decode).for_each(|batch| visit(view, batch, stored_at));
        }
    }
    Ok(())
}

/// One message of the log, unwrapped.
struct StoredMessage {
    /// `None` if its subject names no view.
    view: Option<ViewId>,
    parts: Vec<Bytes>,
    stored_at: Time,
}

/// A reader of one view, which yields the frames that a relay would send.
pub(crate) struct LogReader {
    cursor: Cursor,
    frames: VecDeque<RelayFrame>,
    /// The sequence number after the last message of any view, when the reader was opened.
    end: u64,
    is_caught_up: bool,
    empty_pulls: u32,
}

impl LogReader {
    pub(crate) async fn open(
        context: &StreamContext,
        view: ViewId,
        start: &SubscribeRequest,
    ) -> io::Result<(Signal, Self)> {
        let log = Log::open(context).await?;
        let info = log.stream.cached_info();
        // A stream that was deleted and made again numbers its messages anew.
        let id = digest(&[&info.created.unix_timestamp().to_be_bytes()]);
        let id = FixedBytes(*id.0.first_chunk().expect("a digest has 32 bytes"));
        let own =
            start.bookmark.filter(|mark| mark.log == id && mark.offset <= info.state.last_sequence.saturating_add(1));
        let has_lost = match own {
            Some(mark) => mark.offset < info.state.first_sequence,
            None => start.bookmark.is_some(),
        };
        let end = info.state.last_sequence.saturating_add(1);
        let since = OffsetDateTime::from_unix_timestamp_nanos(start.since.unix_nanos().into());
        let policy = match (own, since) {
            (Some(mark), _) => DeliverPolicy::ByStartSequence { start_sequence: mark.offset.max(1) },
            (None, _) if start.since == Time::MAX => DeliverPolicy::ByStartSequence { start_sequence: end },
            (None, Ok(start_time)) if start.since.unix_nanos() > 0 => DeliverPolicy::ByStartTime { start_time },
            (None, _) => DeliverPolicy::All,
        };
        let first = info.state.first_sequence;
        let topic = Topic::Batches { view: Some(view), signer: None, run: None };
        let mut cursor = Cursor::open(context, log, topic, policy).await?;
        cursor.offset = cursor.offset.max(first);
        let start = Bookmark { log: id, offset: cursor.offset };
        let frames = has_lost.then_some(RelayFrame::Signal(Signal::Expired)).into_iter().collect();
        let answer = Signal::Subscribed { start, from: start.offset, has_earlier: false };
        Ok((answer, Self { cursor, frames, end, is_caught_up: false, empty_pulls: 0 }))
    }

    pub(crate) async fn receive(&mut self) -> io::Result<RelayFrame> {
        loop {
            if let Some(frame) = self.frames.pop_front() {
                return Ok(frame);
            }
            if !self.cursor.has_backlog() && !std::mem::replace(&mut self.is_caught_up, true) {
                self.cursor.offset = self.cursor.offset.max(self.end);
                self.frames.push_back(RelayFrame::Signal(Signal::CaughtUp));
                return Ok(RelayFrame::Signal(Signal::Idle { resume: Some(self.cursor.offset) }));
            }
            let Some(StoredMessage { parts, .. }) = self.cursor.next().await? else {
                if self.empty_pulls.is_multiple_of(PULLS_PER_SKIP) {
                    self.cursor.skip_other_views().await?;
                }
                self.empty_pulls = self.empty_pulls.wrapping_add(1);
                let resume = (!self.cursor.has_backlog()).then_some(self.cursor.offset);
                return Ok(RelayFrame::Signal(Signal::Idle { resume }));
            };
            let (end, count) = (self.cursor.offset, parts.len());
            let frame = |(index, batch)| RelayFrame::Batch { resume: end - u64::from(index < count), end, batch };
            self.frames.extend((1..).zip(parts).map(frame));
        }
    }
}

/// A pull consumer that acknowledges nothing, and so has nothing sent twice. Its position is kept here and not by the
/// server.
struct Cursor {
    context: StreamContext,
    log: Log,
    consumer: PullConsumer,
    replies: Subscriber,
    reply_to: String,
    /// The stream's sequence number from which to go on.
    offset: u64,
    /// The consumer's own sequence number of the last message that came.
    delivered: u64,
    filter: String,
    /// The sequence number of the last message that there was at the start. It comes from the stream's leader, since
    /// the consumer's own server may be behind.
    backlog_end: u64,
    /// How many messages the open pull request may yet bring.
    outstanding: usize,
}

impl Cursor {
    async fn open(context: &StreamContext, log: Log, topic: Topic, deliver_policy: DeliverPolicy) -> io::Result<Self> {
        let filter = context.wrapping.name(topic);
        let backlog_end = log.last(&filter).await?;
        let config = pull::Config {
            deliver_policy,
            ack_policy: AckPolicy::None,
            filter_subject: filter.clone(),
            inactive_threshold: CONSUMER_LIFETIME,
            memory_storage: true,
            num_replicas: 1,
            ..Default::default()
        };
        let creating = async { log.stream.create_consumer(config).await.map_err(failure) };
        let consumer = log.health.guard(socket::within(ANSWER_TIMEOUT, creating)).await?;
        let (info, reply_to) = (consumer.cached_info(), log.client.new_inbox());
        let offset = info.delivered.stream_sequence.saturating_add(1);
        let replies = log.client.subscribe(reply_to.clone()).await.map_err(failure)?;
        Ok(Self {
            context: context.clone(),
            log,
            consumer,
            replies,
            reply_to,
            offset,
            delivered: 0,
            filter,
            backlog_end,
            outstanding: 0,
        })
    }

    fn has_backlog(&self) -> bool {
        self.offset <= self.backlog_end
    }

    /// Waits for the next message. `None` if a pull request ran out with nothing.
    async fn next(&mut self) -> io::Result<Option<StoredMessage>> {
        loop {
            if self.outstanding == 0 {
                self.pull().await?;
            }
            let message = jetstream::Message { message: self.reply().await?, context: self.log.jetstream.clone() };
            if let Some(status) = message.status {
                match (status, std::mem::take(&mut self.outstanding) == PULL_MESSAGES) {
                    (StatusCode::TIMEOUT | StatusCode::REQUEST_TERMINATED, false) => continue,
                    // What was awaited may have expired since.
                    (StatusCode::TIMEOUT, true) if self.has_backlog() => {
                        self.backlog_end = self.log.last(&self.filter).await?.min(self.backlog_end);
                    }
                    (StatusCode::TIMEOUT, true) => {}
                    _ => {
                        return Err(failure(format!(
                            "JetStream ended a read: {status} {}",
                            message.description.as_deref().unwrap_or("")
                        )));
                    }
                }
                return Ok(None);
            }
            let parts = self.context.unpack(&message.subject, &message.payload);
            let Some(info) = message.info().ok().filter(|info| info.consumer == self.consumer.cached_info().name)
            else {
                continue;
            };
            if Some(info.consumer_sequence) != self.delivered.checked_add(1) {
                return Err(failure("a message from JetStream went missing on the way"));
            }
            (self.delivered, self.offset) = (info.consumer_sequence, info.stream_sequence.saturating_add(1));
            self.outstanding -= 1;
            let stored_at =
                i64::try_from(info.published.unix_timestamp_nanos()).map_or(Time::MAX, Time::from_unix_nanos);
            return Ok(Some(StoredMessage { view: self.context.wrapping.view_of(&message.subject), parts, stored_at }));
        }
    }

    async fn pull(&mut self) -> io::Result<()> {
        let info = self.consumer.cached_info();
        let subject = format!("$JS.API.CONSUMER.MSG.NEXT.{}.{}", name_of(self.context.stream), info.name);
        let expires = PULL_TIME.as_nanos();
        let request = format!(r#"{{"batch":{PULL_MESSAGES},"max_bytes":{PULL_BYTES},"expires":{expires}}}"#);
        self.outstanding = PULL_MESSAGES;
        self.log.client.note_progress();
        self.log.client.publish_with_reply(subject, self.reply_to.clone(), request.into()).await.map_err(failure)
    }

    async fn reply(&mut self) -> io::Result<async_nats::Message> {
        let (statistics, replies) = (self.log.client.statistics(), &mut self.replies);
        let waiting = async {
            loop {
                let before = statistics.in_bytes.load(Relaxed);
                match tokio::time::timeout(PULL_TIME + ANSWER_TIMEOUT, replies.next()).await {
                    Ok(message) => return message.ok_or_else(|| failure("the connection was lost")),
                    // A large message takes long on a narrow link.
                    Err(_) if statistics.in_bytes.load(Relaxed) > before + 1024 => {}
                    Err(_) => return Err(failure("JetStream has stopped answering")),
                }
            }
        };
        self.log.health.guard(waiting).await
    }

    /// Moves the position past other views' messages. Otherwise their expiry would look like a loss, to a reader that
    /// comes back later.
    async fn skip_other_views(&mut self) -> io::Result<()> {
        let asking = socket::within(ANSWER_TIMEOUT, async { self.consumer.info().await.map_err(failure) });
        let info = self.log.health.guard(asking).await?;
        if info.delivered.consumer_sequence == self.delivered {
            self.offset = self.offset.max(info.delivered.stream_sequence.saturating_add(1));
        }
        Ok(())
    }
}
