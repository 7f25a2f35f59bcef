//! Reading a stream's log from JetStream.

use std::collections::VecDeque;
use std::io;

use async_nats::jetstream::consumer::DeliverPolicy;
use sealbus_crypto::batch::Batch;
use sealbus_model::{Time, ViewId};
use sealbus_proto::carrier::{LogPlace, Resumption, Topic};
use sealbus_proto::wire::data::{Bookmark, RelayFrame, Signal, SubscribeRequest};
use time::OffsetDateTime;

use super::cursor::{Cursor, Start, StoredMessage};
use super::log::Log;
use crate::context::StreamContext;

/// How many empty pulls pass between two calls of `skip_other_views`.
const PULLS_PER_SKIP: u32 = 10;

/// Calls `visit` with each batch that is stored under the topic, its view, and the time at which it was stored.
pub(crate) async fn scan(
    context: &StreamContext,
    topic: Topic,
    mut visit: impl FnMut(ViewId, Batch, Time),
) -> io::Result<()> {
    let mut cursor = Cursor::open(context, Log::open(context).await?, topic, Start::Seek(DeliverPolicy::All)).await?;
    while cursor.has_backlog() {
        if let Some(StoredMessage { view: Some(view), parts, stored_at }) = cursor.next().await? {
            parts.into_iter().flat_map(Batch::decode).for_each(|batch| visit(view, batch, stored_at));
        }
    }
    // The server deletes a consumer by itself, a little later.
    let _ = cursor.close().await;
    Ok(())
}

/// A reader of one view, which yields the frames that a relay would send.
pub(crate) struct LogReader {
    cursor: Cursor,
    frames: VecDeque<RelayFrame>,
    /// The place after the last message of any view, when the reader was opened.
    end: LogPlace,
    follows: bool,
    is_caught_up: bool,
    empty_pulls: u32,
}

impl LogReader {
    pub(crate) async fn open(
        context: &StreamContext,
        view: ViewId,
        request: &SubscribeRequest,
    ) -> io::Result<(Signal, Self)> {
        let log = Log::open(context).await?;
        let span = log.first_span();
        let Resumption { place, has_lost } = match request.bookmark {
            Some(bookmark) => log.resume(span, bookmark).await?,
            None => Resumption { place: None, has_lost: false },
        };
        let start = match (place, OffsetDateTime::from_unix_timestamp_nanos(request.since.unix_nanos().into())) {
            (Some(place), _) => Start::At(place),
            (None, _) if request.since == Time::MAX => Start::At(span.end),
            (None, Ok(start_time)) if request.since.unix_nanos() > 0 => {
                Start::Seek(DeliverPolicy::ByStartTime { start_time })
            }
            (None, _) => Start::Seek(DeliverPolicy::All),
        };
        let topic = Topic::Batches { view: Some(view), signer: None, run: None };
        let mut cursor = Cursor::open(context, log, topic, start).await?;
        cursor.skip_to(LogPlace::before(span.first));
        let start = Bookmark { log: span.id, offset: cursor.place().offset() };
        let frames = has_lost.then_some(RelayFrame::Signal(Signal::Expired)).into_iter().collect();
        let answer = Signal::Subscribed { start, from: start.offset, has_earlier: false };
        Ok((
            answer,
            Self { cursor, frames, end: span.end, follows: request.follow, is_caught_up: false, empty_pulls: 0 },
        ))
    }

    pub(crate) async fn receive(&mut self) -> io::Result<RelayFrame> {
        loop {
            if let Some(frame) = self.frames.pop_front() {
                return Ok(frame);
            }
            if !self.cursor.has_backlog() && !self.is_caught_up {
                if !self.follows {
                    // The process may end before it could do so in the background.
                    let _ = self.cursor.close().await;
                }
                self.is_caught_up = true;
                self.cursor.skip_to(self.end);
                self.frames.push_back(RelayFrame::Signal(Signal::CaughtUp));
                return Ok(RelayFrame::Signal(Signal::Idle { resume: Some(self.cursor.place().offset()) }));
            }
            if self.is_caught_up && !self.follows {
                return std::future::pending().await;
            }
            let before = self.cursor.place().offset();
            let Some(StoredMessage { parts, .. }) = self.cursor.next().await? else {
                if self.empty_pulls.is_multiple_of(PULLS_PER_SKIP) {
                    self.cursor.skip_other_views().await?;
                }
                self.empty_pulls = self.empty_pulls.wrapping_add(1);
                let resume = (!self.cursor.has_backlog()).then_some(self.cursor.place().offset());
                return Ok(RelayFrame::Signal(Signal::Idle { resume }));
            };
            let (end, count) = (self.cursor.place().offset(), parts.len());
            let frame =
                |(index, batch)| RelayFrame::Batch { resume: if index < count { before } else { end }, end, batch };
            self.frames.extend((1..).zip(parts).map(frame));
        }
    }
}
