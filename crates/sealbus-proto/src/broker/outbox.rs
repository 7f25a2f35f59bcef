//! The queue of messages from a broker to one subscriber.
//!
//! Without a shape, a full outbox holds up whatever fills it. With one it must hold up nothing, since the host would
//! see that, so it drops what does not fit and says so in the stream itself.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::{Buf, Bytes};
use sealbus_model::TrafficShape;

use super::cells;
use crate::subscribe::Notice;
use crate::wire::broker::ControlMessage;
use crate::wire::data::RelayError;

/// The queue's working size when there is no shape. The log is read for a subscription while it has less than this
/// waiting, and a live one is detached when it has four times as much.
const ROOM_BYTES: usize = 256 << 10;
/// How much may wait when there is a shape, as sending time. [`MAX_SHAPED_BYTES`] caps it.
const SHAPED_BACKLOG: Duration = Duration::from_secs(30);
const MAX_SHAPED_BYTES: usize = 16 << 20;
const LENGTH_BYTES: usize = 4;
/// The most messages that may wait and cannot be dropped. Only a peer that asks and never reads has so many.
const MAX_ANSWERS: usize = 1024;

/// A handle to the messages that wait to be sent on one connection. Clones share the queue.
#[derive(Clone)]
pub struct Outbox(Arc<Mutex<OutboxQueue>>);

/// The state behind an [`Outbox`].
#[derive(Default)]
struct OutboxQueue {
    shape: Option<TrafficShape>,
    /// The unsent parts of the current message's length, and of the message itself.
    begun: [Bytes; 2],
    /// The waiting messages, each with whether it counts towards [`MAX_ANSWERS`].
    messages: VecDeque<(Bytes, bool)>,
    bytes: usize,
    answers: usize,
    is_dropping: bool,
    is_refused: bool,
    /// The task that waits for something to send.
    sender: Option<Waker>,
    /// The task that waits for room.
    filler: Option<Waker>,
}

impl Outbox {
    pub fn new(shape: Option<TrafficShape>) -> Self {
        Self(Arc::new(Mutex::new(OutboxQueue { shape, ..OutboxQueue::default() })))
    }

    /// Queues a message that must not be dropped.
    pub fn push(&self, message: Bytes) {
        let mut queue = self.queue();
        queue.push(message, true);
        if queue.answers > MAX_ANSWERS {
            drop(queue);
            self.refuse(RelayError::TooMany);
        }
    }

    pub(super) fn push_control(&self, message: &ControlMessage) {
        self.push(message.encode());
    }

    /// Queues a message, or drops it if a shaped queue is full. The first drop queues a gap notice.
    pub(super) fn offer(&self, message: Bytes) {
        let mut queue = self.queue();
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

    /// Replaces all that is waiting with a refusal. Nothing is sent after that.
    pub fn refuse(&self, refusal: RelayError) {
        let mut queue = self.queue();
        if !queue.is_refused {
            (queue.messages, queue.bytes, queue.answers) = Default::default();
            queue.push(ControlMessage::Refused(refusal).encode(), false);
            queue.is_refused = true;
        }
    }

    pub fn is_refused(&self) -> bool {
        self.queue().is_refused
    }

    /// Whether more of the log should be read for this subscription.
    pub fn has_room(&self) -> bool {
        let queue = self.queue();
        queue.shape.is_some() || queue.bytes < ROOM_BYTES
    }

    /// Whether it would drop what it is offered.
    pub(super) fn is_full(&self) -> bool {
        self.queue().is_full()
    }

    /// Whether an unshaped subscription is too slow to stay live.
    pub(super) fn is_overfull(&self) -> bool {
        let queue = self.queue();
        queue.shape.is_none() && queue.bytes >= 4 * ROOM_BYTES
    }

    /// Sets the waker that is woken whenever sending makes room where there was none.
    pub fn set_filler(&self, filler: &Waker) {
        self.queue().filler = Some(filler.clone());
    }

    /// Is ready once `take` has something. It is for a connection without a shape.
    pub fn poll_waiting(&self, context: &Context<'_>) -> Poll<()> {
        let mut queue = self.queue();
        if !queue.messages.is_empty() || !queue.begun[1].is_empty() {
            return Poll::Ready(());
        }
        queue.sender = Some(context.waker().clone());
        Poll::Pending
    }

    /// Returns the next cell, which may hold nothing. With a shape, its size is always the same.
    pub fn take(&self) -> Bytes {
        let mut queue = self.queue();
        let (size, had_room) = (queue.shape.map(TrafficShape::cell_bytes), queue.bytes < ROOM_BYTES);
        let (capacity, mut content) = (size.unwrap_or(ROOM_BYTES / 2) - cells::HEAD_BYTES, Vec::new());
        while content.len() < capacity {
            if queue.begun[1].is_empty() {
                let Some((message, is_answer)) = queue.messages.pop_front() else { break };
                queue.answers -= usize::from(is_answer);
                queue.bytes -= LENGTH_BYTES + message.len();
                queue.begun = [(message.len() as u32).to_be_bytes().to_vec().into(), message];
            }
            for part in &mut queue.begun {
                let length = part.len().min(capacity - content.len());
                content.extend_from_slice(&part[..length]);
                part.advance(length);
            }
        }
        queue
            .filler
            .iter()
            .filter(|_| size.is_none() && !had_room && queue.bytes < ROOM_BYTES)
            .for_each(Waker::wake_by_ref);
        cells::frame(&content, size.unwrap_or(0))
    }

    fn queue(&self) -> MutexGuard<'_, OutboxQueue> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl OutboxQueue {
    fn is_full(&self) -> bool {
        let limit = self.shape.map(|shape| shape.bytes_in(SHAPED_BACKLOG).min(MAX_SHAPED_BYTES));
        // Dropping goes on until the queue is half empty, which keeps the gap notices few.
        limit.is_some_and(|limit| self.bytes >= if self.is_dropping { limit / 2 } else { limit })
    }

    fn push(&mut self, message: Bytes, is_answer: bool) {
        if !self.is_refused {
            self.bytes += LENGTH_BYTES + message.len();
            self.answers += usize::from(is_answer);
            self.messages.push_back((message, is_answer));
            self.sender.take().into_iter().for_each(Waker::wake);
        }
    }
}
