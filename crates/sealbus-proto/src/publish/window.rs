//! The send window: sealed batches that some relay has yet to acknowledge.
//!
//! A publisher that attaches at several relays sends everything to each. A batch counts as acknowledged once every
//! relay that is keeping up has it, so one that lies cannot stand in for the others, and one that fails holds up
//! nothing.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use sealbus_model::{NodeId, Time};

/// Past this many unacknowledged bytes the publisher waits. The event that crosses the line adds one copy of itself for
/// each view. As much again is kept for a relay that has fallen behind.
const WINDOW_BYTES: usize = 8 << 20;
/// A relay that lacks what another acknowledged this long ago is no longer waited for, until it has caught up.
const MAX_LAG: Duration = Duration::from_secs(5);

/// The queue of a run's sealed batches, with how far each relay has been sent it and has acknowledged it.
#[derive(Default)]
pub(super) struct SendWindow {
    /// The batches that are kept, numbered on from `first`.
    batches: VecDeque<SealedBatch>,
    first: u64,
    /// How many batches count as acknowledged.
    acknowledged: u64,
    /// How many batches at least one relay has acknowledged.
    stored: u64,
    /// The size of the batches that do not yet count as acknowledged.
    waiting_bytes: usize,
    /// The limit on those, if it is not `WINDOW_BYTES`.
    pub(super) limit_bytes: Option<usize>,
    /// The size of the acknowledged batches that are kept for a relay which is behind.
    kept_bytes: usize,
    relays: BTreeMap<NodeId, RelayProgress>,
    acknowledged_events: Option<u64>,
}

/// An encoded batch in the send window.
struct SealedBatch {
    bytes: Bytes,
    /// How many of the run's events are complete with this batch, if it completes any.
    completes_events: Option<u64>,
    /// When the first relay acknowledged it.
    first_stored_at: Option<Time>,
}

/// One relay's place in the send window. Each count is also the number of the next batch.
struct RelayProgress {
    sent: u64,
    acknowledged: u64,
    is_down: bool,
    is_behind: bool,
}

impl SendWindow {
    pub(super) fn push(&mut self, bytes: Bytes, completes_events: Option<u64>) {
        self.waiting_bytes += bytes.len();
        self.batches.push_back(SealedBatch { bytes, completes_events, first_stored_at: None });
    }

    /// Records that filters dropped the run's latest events, so that `events` are acknowledged as soon as all that is
    /// sealed is.
    pub(super) fn complete(&mut self, events: u64) {
        let is_empty = self.is_empty();
        match self.batches.back_mut().filter(|_| !is_empty) {
            Some(newest) => newest.completes_events = Some(events),
            None => self.acknowledged_events = Some(events),
        }
    }

    pub(super) fn has_room(&self) -> bool {
        self.has_room_beside(0)
    }

    pub(super) fn has_room_beside(&self, other_bytes: usize) -> bool {
        self.waiting_bytes + other_bytes < self.limit_bytes.unwrap_or(WINDOW_BYTES)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.acknowledged == self.end()
    }

    /// Sets the relays to send to. A new one is waited for from the start, or a short run would reach only the
    /// quickest.
    pub(super) fn set_relays(&mut self, relays: &[NodeId]) {
        self.relays.retain(|relay, _| relays.contains(relay));
        for relay in relays {
            let from = self.acknowledged;
            self.relays.entry(*relay).or_insert(RelayProgress {
                sent: from,
                acknowledged: from,
                is_down: false,
                is_behind: false,
            });
        }
    }

    /// The relays that are not known to be down.
    pub(super) fn relays_up(&self) -> impl Iterator<Item = NodeId> {
        self.relays.iter().filter(|(_, progress)| !progress.is_down).map(|(relay, _)| *relay)
    }

    pub(super) fn has_relay_up(&self) -> bool {
        self.relays_up().next().is_some()
    }

    pub(super) fn has_unsent(&self, relay: NodeId) -> bool {
        self.relays.get(&relay).is_some_and(|progress| progress.sent < self.end())
    }

    /// Whether some relay is up and has been sent everything.
    pub(super) fn has_idle_relay(&self) -> bool {
        self.relays.values().any(|progress| !progress.is_down && progress.sent >= self.end())
    }

    pub(super) fn next_unsent(&mut self, relay: NodeId) -> Option<Bytes> {
        let progress = self.relays.get_mut(&relay)?;
        progress.sent = progress.sent.max(self.first);
        let bytes = self.batches.get((progress.sent - self.first) as usize)?.bytes.clone();
        progress.sent += 1;
        Some(bytes)
    }

    pub(super) fn set_down(&mut self, relay: NodeId, is_down: bool) {
        if let Some(progress) = self.relays.get_mut(&relay) {
            (progress.sent, progress.is_down) = (progress.acknowledged, is_down);
        }
    }

    /// Records a relay's acknowledgement of the batches up to `number`. It counts only for those that the relay has
    /// been sent.
    pub(super) fn acknowledge(&mut self, relay: NodeId, number: u64, now: Time) {
        let Some(progress) = self.relays.get_mut(&relay) else { return };
        progress.acknowledged = progress.acknowledged.max(progress.sent.min(number.saturating_add(1)));
        while self.stored < progress.acknowledged {
            self.batches[(self.stored - self.first) as usize].first_stored_at = Some(now);
            self.stored += 1;
        }
        self.review(now);
    }

    /// Works out which relays are keeping up and which batches are acknowledged, and drops those that need not be kept.
    pub(super) fn review(&mut self, now: Time) {
        for progress in self.relays.values_mut() {
            let lacks_since = progress
                .acknowledged
                .checked_sub(self.first)
                .map(|index| self.batches.get(index as usize)?.first_stored_at);
            let is_late = lacks_since.is_none_or(|since| since.is_some_and(|since| now.distance(since) >= MAX_LAG));
            progress.is_behind = is_late || (progress.is_behind && progress.acknowledged < self.acknowledged);
        }
        let keeping_up = self.relays.values().filter(|progress| !progress.is_down && !progress.is_behind);
        let safe = keeping_up.map(|progress| progress.acknowledged).min().unwrap_or(self.stored);
        while self.acknowledged < safe {
            let done = &self.batches[(self.acknowledged - self.first) as usize];
            self.waiting_bytes -= done.bytes.len();
            self.kept_bytes += done.bytes.len();
            self.acknowledged_events = done.completes_events.or(self.acknowledged_events).or(Some(0));
            self.acknowledged += 1;
        }
        let needed_from = self.relays.values().map(|progress| progress.acknowledged).fold(self.acknowledged, u64::min);
        while let Some(done) = self.batches.pop_front_if(|_| self.first < needed_from || self.kept_bytes > WINDOW_BYTES)
        {
            self.kept_bytes -= done.bytes.len();
            self.first += 1;
        }
    }

    /// How many events are acknowledged. `None` until the first batch is.
    pub(super) fn acknowledged_events(&self) -> Option<u64> {
        self.acknowledged_events
    }

    fn end(&self) -> u64 {
        self.first + self.batches.len() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RELAYS: [NodeId; 2] = [NodeId::from_bytes([1; 16]), NodeId::from_bytes([2; 16])];
    const START: Time = Time::from_unix_nanos(0);

    /// Three batches of one event each, which the first relay has acknowledged.
    fn acknowledged_by_one() -> SendWindow {
        let mut window = SendWindow::default();
        window.set_relays(&RELAYS);
        (1..=3).for_each(|events| window.push(Bytes::from(vec![events as u8]), Some(events)));
        while window.next_unsent(RELAYS[0]).is_some() {}
        window.acknowledge(RELAYS[0], u64::MAX, START);
        window
    }

    #[test]
    fn one_acknowledgement_is_not_enough_while_another_relay_keeps_up() {
        let mut window = acknowledged_by_one();
        assert_eq!(window.acknowledged_events(), None);
        window.next_unsent(RELAYS[1]);
        window.acknowledge(RELAYS[1], 2, START);
        assert_eq!(window.acknowledged_events(), Some(1));
    }

    #[test]
    fn a_relay_that_is_down_or_slow_is_not_waited_for_and_still_gets_everything() {
        for is_down in [true, false] {
            let mut window = acknowledged_by_one();
            window.set_down(RELAYS[1], is_down);
            window.review(if is_down { START } else { START + MAX_LAG });
            assert!(window.is_empty() && window.acknowledged_events() == Some(3));
            window.set_down(RELAYS[1], false);
            assert_eq!(std::iter::from_fn(|| window.next_unsent(RELAYS[1])).flatten().collect::<Vec<_>>(), [1, 2, 3]);
        }
    }
}
