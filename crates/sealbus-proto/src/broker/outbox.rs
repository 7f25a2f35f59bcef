//! The queue of messages from a broker to one subscriber.
//!
//! Without a shape, a full outbox holds up whatever fills it. With one it must hold up nothing, since the host would
//! see that, so it drops what does not fit and says so in the stream itself. Its [`Reports`] then have a lane of
//! their own.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use sealbus_model::TrafficShape;

use super::cells::{self, LENGTH_BYTES, Lane};
use super::reports::Reports;
use crate::subscribe::Notice;
use crate::wire::broker::{ControlMessage, Load};
use crate::wire::data::RelayError;

/// The queue's working size when there is no shape. The log is read for a subscription while it has less than this
/// waiting, and a live one is detached when it has four times as much.
const ROOM_BYTES: usize = 256 << 10;
/// How much may wait when there is a shape, as sending time. [`MAX_SHAPED_BYTES`] caps it.
const SHAPED_BACKLOG: Duration = Duration::from_secs(30);
pub(super) const MAX_SHAPED_BYTES: usize = 16 << 20;
/// The most messages that may wait and cannot be dropped. Only a peer that asks and never reads has so many.
const MAX_ANSWERS: usize = 1024;

/// A handle to the messages that wait to be sent on one connection. Clones share the queue.
#[derive(Clone)]
pub struct Outbox(Arc<Mutex<OutboxQueue>>);

/// The state behind an [`Outbox`].
#[derive(Default)]
struct OutboxQueue {
    /// The shape and the reports. `None` without a shape, when reports wait with all else.
    shaped: Option<(TrafficShape, Reports)>,
    /// The waiting messages. Those that are counted count towards [`MAX_ANSWERS`].
    lane: Lane,
    /// What has been offered since the last report.
    offered: Load,
    is_dropping: bool,
    is_refused: bool,
    /// The task that waits for something to send.
    sender: Option<Waker>,
    /// The task that waits for room.
    filler: Option<Waker>,
}

impl Outbox {
    pub fn new(shape: Option<TrafficShape>) -> Self {
        let shaped = shape.map(|shape| (shape, Reports::new(backlog(shape))));
        Self(Arc::new(Mutex::new(OutboxQueue { shaped, ..OutboxQueue::default() })))
    }

    /// Queues a message that must not be dropped.
    pub fn push(&self, message: Bytes) {
        let mut queue = self.queue();
        queue.push(message, true);
        if queue.lane.counted > MAX_ANSWERS {
            drop(queue);
            self.refuse(RelayError::TooMany);
        }
    }

    /// Queues a message of this broker's own that must not be dropped, and that does not depend on a match.
    pub(super) fn push_control(&self, message: &ControlMessage) {
        let message = message.encode();
        self.with_reports(|reports| reports.expect_answer(Load::of(LENGTH_BYTES + message.len())));
        self.push(message);
    }

    /// Queues a message, or drops it if a shaped queue is full. The first drop queues a gap notice.
    pub(super) fn offer(&self, message: Bytes) {
        let mut queue = self.queue();
        queue.offered = queue.offered.and(Load::of(LENGTH_BYTES + message.len()));
        let is_full = queue.is_full();
        if is_full && !queue.is_dropping {
            queue.push(
                ControlMessage::Notice(Notice::Gap { publisher: None, run: None, missing: None }).encode(),
                false,
            );
        }
        queue.is_dropping = is_full;
        if !queue.is_dropping {
            queue.push(message, false);
        }
    }

    /// Says how much a shaped outbox may have been offered, for all that its host knows.
    pub(super) fn expect(&self, load: Load) {
        self.with_reports(|reports| reports.expect(load));
    }

    /// Says that the peer is another domain's broker.
    pub(super) fn send_loads(&self) {
        self.with_reports(|reports| reports.is_for_broker = true);
    }

    /// Whether a replay should report now. No match affects that.
    pub(super) fn is_report_wanted(&self) -> bool {
        self.queue().shaped.as_ref().is_some_and(|(_, reports)| reports.is_report_wanted())
    }

    /// Queues a report, which arrives after all that has been offered.
    pub(super) fn report(&self, message: Bytes) {
        let mut queue = self.queue();
        let (offered, waiting) = (std::mem::take(&mut queue.offered), queue.lane.bytes);
        queue.shaped.iter_mut().for_each(|(_, reports)| reports.cover(offered, waiting));
        queue.hold(message);
    }

    /// Queues another broker's report, which arrives after all that has been expected. Later events may have been
    /// offered already, and it does not wait for those.
    pub(super) fn pass_on_report(&self, message: Bytes) {
        self.queue().hold(message);
    }

    /// Replaces all that is waiting with a refusal. Nothing is sent after that.
    pub fn refuse(&self, refusal: RelayError) {
        let (queue, refusal) = (&mut *self.queue(), ControlMessage::Refused(refusal).encode());
        match &mut queue.shaped {
            _ if queue.is_refused => {}
            Some((_, reports)) => {
                queue.lane = Lane::default();
                reports.replace(refusal);
            }
            None => {
                queue.lane.clear();
                queue.push(refusal, false);
            }
        }
        queue.is_refused = true;
    }

    pub fn is_refused(&self) -> bool {
        self.queue().is_refused
    }

    /// Whether more of the log should be read for this subscription.
    pub fn has_room(&self) -> bool {
        let queue = self.queue();
        queue.shaped.is_some() || queue.lane.bytes < ROOM_BYTES
    }

    /// Whether an unshaped subscription is too slow to stay live.
    pub(super) fn is_overfull(&self) -> bool {
        let queue = self.queue();
        queue.shaped.is_none() && queue.lane.bytes >= 4 * ROOM_BYTES
    }

    /// Whether a shaped outbox has a whole backlog of reports, and should be given no more. No match affects that.
    pub(super) fn is_full_of_reports(&self) -> bool {
        self.queue().shaped.as_ref().is_some_and(|(shape, reports)| reports.bytes() >= backlog(*shape))
    }

    /// The size of a shaped outbox's unsent reports.
    pub(super) fn report_bytes(&self) -> usize {
        self.queue().shaped.as_ref().map_or(0, |(_, reports)| reports.bytes())
    }

    /// Sets the waker that is woken whenever sending makes room where there was none.
    pub fn set_filler(&self, filler: &Waker) {
        self.queue().filler = Some(filler.clone());
    }

    /// Is ready once `take` has something. It is for a connection without a shape.
    pub fn poll_waiting(&self, context: &Context<'_>) -> Poll<()> {
        let mut queue = self.queue();
        if queue.lane.bytes > 0 {
            return Poll::Ready(());
        }
        queue.sender = Some(context.waker().clone());
        Poll::Pending
    }

    /// Returns the next cell, which may hold nothing. With a shape, its size is always the same.
    pub fn take(&self) -> Bytes {
        let OutboxQueue { shaped, lane, filler, .. } = &mut *self.queue();
        if let Some((shape, reports)) = shaped {
            let capacity = shape.cell_bytes() - cells::HEAD_BYTES;
            let reports = reports.take(capacity);
            return cells::frame(&reports, &lane.take(capacity - reports.len()), shape.cell_bytes());
        }
        let (had_room, content) = (lane.bytes < ROOM_BYTES, lane.take(ROOM_BYTES / 2));
        filler.iter().filter(|_| !had_room && lane.bytes < ROOM_BYTES).for_each(Waker::wake_by_ref);
        cells::frame(&[], &content, 0)
    }

    fn with_reports(&self, change: impl FnOnce(&mut Reports)) {
        if let Some((_, reports)) = &mut self.queue().shaped {
            change(reports);
        }
    }

    fn queue(&self) -> MutexGuard<'_, OutboxQueue> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl OutboxQueue {
    fn is_full(&self) -> bool {
        let limit = self.shaped.as_ref().map(|(shape, _)| backlog(*shape));
        // Dropping goes on until the queue is half empty, which keeps the gap notices few.
        limit.is_some_and(|limit| self.lane.bytes >= if self.is_dropping { limit / 2 } else { limit })
    }

    fn push(&mut self, message: Bytes, is_answer: bool) {
        if !self.is_refused {
            self.lane.push(message, is_answer);
            self.sender.take().into_iter().for_each(Waker::wake);
        }
    }

    fn hold(&mut self, report: Bytes) {
        match &mut self.shaped {
            Some(_) if self.is_refused => {}
            Some((_, reports)) => reports.hold(report),
            None => self.push(report, false),
        }
    }
}

/// How many bytes may wait under this shape.
fn backlog(shape: TrafficShape) -> usize {
    shape.bytes_in(SHAPED_BACKLOG).min(MAX_SHAPED_BYTES)
}
