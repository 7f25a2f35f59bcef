//! Sealed batches that no relay has acknowledged yet.

use std::collections::VecDeque;

use bytes::Bytes;

/// Past this many bytes the publisher waits. The event that crosses the line adds one copy of itself for each view.
const WINDOW_BYTES: usize = 8 << 20;

#[derive(Default)]
pub(super) struct Window {
    batches: VecDeque<Sealed>,
    bytes: usize,
    /// How many of `batches` have gone out on the present connection.
    sent: usize,
    acknowledged_events: Option<u64>,
}

struct Sealed {
    number: u64,
    bytes: Bytes,
    /// How many of the run's events are complete with this batch, if it completes any.
    completes_events: Option<u64>,
}

impl Window {
    pub(super) fn push(&mut self, number: u64, bytes: Bytes, completes_events: Option<u64>) {
        self.bytes += bytes.len();
        self.batches.push_back(Sealed { number, bytes, completes_events });
    }

    /// Filters dropped the run's latest events, so it has `events` complete as soon as all that is sealed is safe.
    pub(super) fn complete(&mut self, events: u64) {
        match self.batches.back_mut() {
            Some(newest) => newest.completes_events = Some(events),
            None => self.acknowledged_events = Some(events),
        }
    }

    pub(super) fn has_room(&self) -> bool {
        self.bytes < WINDOW_BYTES
    }

    pub(super) fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    pub(super) fn has_unsent(&self) -> bool {
        self.sent < self.batches.len()
    }

    pub(super) fn next_unsent(&mut self) -> Option<Bytes> {
        let bytes = self.batches.get(self.sent)?.bytes.clone();
        self.sent += 1;
        Some(bytes)
    }

    pub(super) fn rewind(&mut self) {
        self.sent = 0;
    }

    /// A relay cannot acknowledge what it has not been sent.
    pub(super) fn acknowledge(&mut self, number: u64) {
        while self.sent > 0
            && let Some(done) = self.batches.pop_front_if(|oldest| oldest.number <= number)
        {
            self.sent -= 1;
            self.bytes -= done.bytes.len();
            self.acknowledged_events = done.completes_events.or(self.acknowledged_events).or(Some(0));
        }
    }

    /// `None` until the first acknowledgement.
    pub(super) fn acknowledged_events(&self) -> Option<u64> {
        self.acknowledged_events
    }
}
