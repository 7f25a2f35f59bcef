//! When a shaped connection's *reports* are sent: its progress, that it has caught up, and its end.
//!
//! The host sees where a subscriber resumes, and when it hangs up, and so learns when a report arrived. A report cannot
//! go before the events that it covers. So it waits for as long as they would take if every event had matched, which
//! is the same whatever did.

use std::collections::VecDeque;

use bytes::Bytes;

use super::cells::Lane;
use crate::wire::broker::{ControlMessage, Load};

/// The room for the gap notice that follows the last event which a full queue took.
const GAP_BYTES: u64 = 256;
/// How many reports a replay makes for a full queue, and the least load between two of them.
const REPORTS_PER_BACKLOG: u64 = 16;
const MIN_REPORTED_BYTES: u64 = 4096;

/// The reports of one shaped connection. Time here is counted in the bytes of room that cells have had for events.
#[derive(Default)]
pub(super) struct Reports {
    /// The most that may wait before events are dropped.
    limit: u64,
    now: u64,
    /// When all that has been expected so far is sure to have been sent.
    idle_at: u64,
    /// Whether the peer is another domain's broker, which needs the load of each report to hold it in turn.
    pub(super) is_for_broker: bool,
    /// What has been expected since the last report.
    unreported: Load,
    /// The reports that are not yet due, each with when it is.
    held: VecDeque<(u64, Bytes)>,
    held_bytes: usize,
    due: Lane,
}

impl Reports {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit: limit as u64, ..Self::default() }
    }

    /// Allows for events that may have been queued. A full queue drops events, so the wait has a bound.
    pub(super) fn expect(&mut self, load: Load) {
        let when_full = (self.now + self.limit + GAP_BYTES).saturating_add(load.largest.into());
        self.idle_at = self.idle_at.max(when_full.min(self.idle_at.max(self.now) + u64::from(load.bytes)));
        self.unreported = self.unreported.and(load);
    }

    /// Allows for a message that is queued even if the queue is full.
    pub(super) fn expect_answer(&mut self, load: Load) {
        self.idle_at = self.idle_at.max(self.now) + u64::from(load.bytes);
        self.unreported = self.unreported.and(load);
    }

    /// Allows for what has really been offered since the last report, and is really waiting, if that is more than was
    /// expected. That would show a match, but a report that came too soon could lose events.
    pub(super) fn cover(&mut self, offered: Load, waiting: usize) {
        self.idle_at = self.idle_at.max(self.now + waiting as u64);
        self.unreported = self.unreported.or(offered);
    }

    /// Whether a report now would be due well after the last. A replay makes one then, or a subscriber that is often
    /// cut off would never get further.
    pub(super) fn is_report_wanted(&self) -> bool {
        let last_due = self.held.back().map_or(0, |(due_at, _)| *due_at).max(self.now);
        self.idle_at >= last_due + (self.limit / REPORTS_PER_BACKLOG).max(MIN_REPORTED_BYTES)
    }

    /// Queues a report, which is due once all that has been expected is sure to have been sent.
    pub(super) fn hold(&mut self, report: Bytes) {
        let load = Some(std::mem::take(&mut self.unreported)).filter(|load| self.is_for_broker && load.bytes > 0);
        for message in load.map(|load| ControlMessage::Load(load).encode()).into_iter().chain([report]) {
            self.held_bytes += message.len();
            self.held.push_back((self.idle_at, message));
        }
    }

    /// Replaces the waiting reports with a last one, which is due at once.
    pub(super) fn replace(&mut self, last: Bytes) {
        (self.held, self.held_bytes) = Default::default();
        self.due.clear();
        self.due.push(last, false);
    }

    /// The size of the reports that have yet to be sent.
    pub(super) fn bytes(&self) -> usize {
        self.held_bytes + self.due.bytes
    }

    /// Takes the reports' part of a cell with this much room. The rest of the room is for events.
    pub(super) fn take(&mut self, capacity: usize) -> Vec<u8> {
        while let Some((_, message)) = self.held.pop_front_if(|(due_at, _)| *due_at <= self.now) {
            self.held_bytes -= message.len();
            self.due.push(message, false);
        }
        let content = self.due.take(capacity);
        self.now += (capacity - content.len()) as u64;
        content
    }
}
