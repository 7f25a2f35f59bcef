//! Taking events, deciding when a batch is due, and handing batches to the driver.

use std::time::Duration;

use bytes::Bytes;
use sealbus_model::event::{has_fields, sealed_size};
use sealbus_model::rate::tick_at;
use sealbus_model::{Event, NodeId, ParsedEvent, Time, share};

use super::error::PublishError;
use super::limits::{FULL_BATCH_BYTES, SIGNING_GAP};
use super::partitions::Location;
use super::run::PublisherRun;
use super::view_writer::ViewWriter;
use crate::wire::data::HEARTBEAT_INTERVAL;
use crate::wire::snapshot::{PublishRights, StreamInfo};

/// What each waiting KiB adds to [`SIGNING_GAP`] for each view, up to [`LONGEST_GAP`]. So the busier a run, and the
/// more there are to verify each batch, the fuller its batches.
const GAP_PER_KIB: Duration = Duration::from_micros(16);
const LONGEST_GAP: Duration = Duration::from_millis(3);
/// How long a run seals nothing after its process was paused.
const WAKING_TIME: Duration = Duration::from_millis(500);
/// How many views' worth of plaintext fills a batch, even if no one view is full.
const FULL_VIEWS: usize = 4;
/// How many chunks fill a batch, however small they are.
const FULL_CHUNKS: usize = 512;

impl PublisherRun {
    /// Adds an event to each view that may see it, and seals a batch if one is due. After an error the run goes on,
    /// without that event.
    pub fn publish(&mut self, event: Event, now: Time) -> Result<(), PublishError> {
        assert!(!self.ended, "a run that has ended takes no events");
        self.check(now).map_err(PublishError::Expired)?;
        if let Some(unusable) = &self.blocked_by {
            return Err(PublishError::Module(unusable.clone()));
        }
        assert!(self.starting.is_none(), "a run takes no events before it has started");
        let time = event.time().unwrap_or(now);
        let event = event.with_time(time);
        if self.is_table_full() {
            return self.check_event(&event).and(Err(PublishError::TableFull));
        }
        if self.held.is_empty() && self.window.has_relay_up() {
            return self.add(event, now);
        }
        self.check_event(&event)?;
        self.held_bytes += sealed_size(&event);
        self.held.push_back(event);
        Ok(())
    }

    /// Whether the events that it has accepted may have taken all its lanes.
    pub fn is_table_full(&self) -> bool {
        let Some(partitions) = &self.partitions else { return false };
        let chunks = self.unsealed_chunks + self.held.len() * self.writers.len();
        self.table.lane_count() + chunks * partitions.rights().fields.depth() >= self.max_lanes
    }

    /// Fails if the present policy refuses the event.
    pub fn check_event(&self, event: &Event) -> Result<(), PublishError> {
        self.admit(&ParsedEvent::new(event)).map(drop)
    }

    /// The same. In a partitioned stream it returns the event's partition.
    fn admit<'a>(&self, parsed: &ParsedEvent<'a>) -> Result<Option<Location<'a>>, PublishError> {
        let event = parsed.event();
        if sealed_size(event) > self.max_content_bytes {
            return Err(PublishError::TooLarge { limit: self.max_content_bytes });
        }
        if !self.takes_shares && !share::shares(event).is_empty() {
            return Err(PublishError::SharesNeedBroker);
        }
        let location = self.partitions.as_ref().map(|own| own.locate(parsed, &self.views[0])).transpose()?;
        (self.allowed.is_full() || self.allowed.admits(parsed)).then_some(location).ok_or(PublishError::OutsideGrant)
    }

    /// Whether there are events that could be sealed under the present policy.
    fn has_sealable(&self) -> bool {
        self.has_unsealed() && self.blocked_by.is_none()
    }

    /// Adds held events for as long as `should` says so. One that the policy has come to refuse is numbered as lost.
    fn release_held(&mut self, should: impl Fn(&Self) -> bool, now: Time) {
        while let Some(event) = (self.has_sealable() && should(self)).then(|| self.held.pop_front()).flatten() {
            self.held_bytes -= sealed_size(&event);
            let tick = self.tick_of(&event, now);
            match self.add(event, now) {
                Ok(()) => {}
                Err(PublishError::Erased) => self.skip_erased(1, now),
                Err(refusal) => {
                    self.seal_events(now);
                    // The views no longer say what they want outside the grant, so each hears of the loss.
                    self.writers.iter_mut().for_each(ViewWriter::note_loss);
                    self.tick = tick;
                    (self.accepted, self.refusal) = (self.accepted + 1, Some(refusal));
                    self.seal_with_loss(now);
                }
            }
        }
    }

    fn tick_of(&self, event: &Event, now: Time) -> i64 {
        self.rate.map_or(0, |rate| tick_at(rate, event.time().unwrap_or(now)))
    }

    /// Offers the views an event, unless the present policy refuses it.
    pub(super) fn add(&mut self, event: Event, now: Time) -> Result<(), PublishError> {
        let (parsed, tick) = (ParsedEvent::new(&event), self.tick_of(&event, now));
        let location = self.admit(&parsed)?;
        if tick != self.tick || self.unsealed_bytes + sealed_size(&event) > self.max_content_bytes {
            self.seal_events(now);
            self.tick = tick;
        }
        let parsed = parsed.in_stream(self.rate, &self.pseudonym_keys);
        if self.unsealed_bytes == 0 {
            self.gathering_since = now;
        }
        self.selector.find(&parsed, &mut self.found);
        let mut has_loss = false;
        for &place in &self.found {
            let writer = &mut self.writers[place];
            let (bytes, chunks) = writer.offer(&parsed, location.as_ref());
            (self.unsealed_bytes, self.unsealed_chunks) = (self.unsealed_bytes + bytes, self.unsealed_chunks + chunks);
            self.active.extend(writer.activate().then_some(place));
            has_loss |= writer.has_loss();
        }
        self.accepted += 1;
        self.opaque += u64::from(self.takes_shares && !has_fields(&event));
        drop((parsed, location));
        self.unsealed.push(event);
        if has_loss {
            self.refusal = None;
            self.seal_with_loss(now);
        } else if self.is_full() || self.is_overdue(now) {
            self.seal_events(now);
        } else if self.unsealed_bytes == 0 {
            self.forget_unsealed();
            self.sealed = self.accepted;
            self.window.complete(self.accepted);
        }
        Ok(())
    }

    /// Whether `end` may be called. If not, wait as for `is_ready`.
    pub fn may_end(&self, now: Time) -> bool {
        self.ended
            || !self.has_unsealed()
            || (self.check(now).is_ok() && !self.is_waking(now) && self.held.is_empty() && self.window.has_relay_up())
    }

    /// Seals what is waiting, and signs the end of the run.
    pub fn end(&mut self, now: Time) {
        if !self.ended {
            self.release_held(|_| true, now);
            self.seal_events(now);
            self.sign_end(now);
            self.ended = true;
        }
    }

    /// Returns the next batch to send on the present connection to this relay. It first seals waiting events, or a
    /// heartbeat, if that is due.
    pub fn poll_send(&mut self, relay: NodeId, now: Time) -> Option<Bytes> {
        self.woke_at = if self.has_slept(now) { now } else { self.woke_at };
        self.polled_at = now;
        (self.check(now).is_ok() && self.starting.is_none()).then_some(())?;
        self.release_held(|run| run.window.has_room() && !run.window.has_unsent(relay) && !run.is_waking(now), now);
        if !self.window.has_unsent(relay) && self.poll_wait(now).is_zero() {
            if self.has_sealable() {
                self.seal_events(now);
            } else {
                self.sign_heartbeat(now);
            }
        }
        // A run that is always busy must still mark the views that get none of its events.
        let is_due = now.distance(self.marked_at) >= HEARTBEAT_INTERVAL || self.is_table_due(now);
        if !self.ended && is_due && self.window.has_room() {
            self.sign_heartbeat(now);
        }
        self.window.next_unsent(relay)
    }

    /// How long until `poll_send` has something that it does not have now, if nothing else happens.
    pub fn poll_wait(&self, now: Time) -> Duration {
        if self.ended || !self.window.has_room() || self.check(now).is_err() || self.starting.is_some() {
            HEARTBEAT_INTERVAL
        } else if self.is_waking(now) {
            WAKING_TIME
        } else if self.has_sealable() {
            self.gap().saturating_sub(now.distance(self.next.sealed_at))
        } else {
            HEARTBEAT_INTERVAL.saturating_sub(now.distance(self.marked_at))
        }
    }

    /// Whether the process has just woken from a pause. It then seals nothing for a moment, in which it can hear of what
    /// changed meanwhile.
    pub(super) fn is_waking(&self, now: Time) -> bool {
        self.has_slept(now) || now.distance(self.woke_at) < WAKING_TIME
    }

    /// Whether a relay seems to be up, and yet the driver has missed a heartbeat.
    fn has_slept(&self, now: Time) -> bool {
        now.distance(self.polled_at) > HEARTBEAT_INTERVAL + WAKING_TIME
            && self.starting.is_none()
            && self.window.has_relay_up()
    }

    fn is_full(&self) -> bool {
        let is_slowed = self.full_batch_bytes < FULL_BATCH_BYTES;
        let has_bytes = self.unsealed_bytes >= self.full_batch_bytes
            && (is_slowed
                || self.unsealed_bytes >= FULL_VIEWS * FULL_BATCH_BYTES
                || self.found.iter().any(|place| self.writers[*place].unsealed_bytes() >= FULL_BATCH_BYTES));
        has_bytes || self.unsealed_chunks >= FULL_CHUNKS
    }

    /// Seals the newest event at once, if events have been coming one by one. Call this after waking the thread that
    /// calls `poll_send`, so that sealing overlaps with its waking.
    pub fn seal_if_single(&mut self, now: Time) {
        if self.was_single_event
            && self.held.is_empty()
            && self.window.has_idle_relay()
            && self.poll_wait(now).is_zero()
        {
            self.seal_events(now);
        }
    }

    /// Whether the waiting events have gathered for long enough that `publish` should seal them. A driver's timers are
    /// coarser than the gap, so a steady run ends its own batches. That gains nothing while every relay has yet to be
    /// sent the last one.
    fn is_overdue(&self, now: Time) -> bool {
        let gathered = now.distance(self.gathering_since);
        gathered >= SIGNING_GAP && gathered >= self.gap() && self.window.has_idle_relay()
    }

    /// How long to gather events before the next signature.
    fn gap(&self) -> Duration {
        LONGEST_GAP.min(SIGNING_GAP + GAP_PER_KIB * ((self.unsealed_bytes * self.active.len()) >> 10) as u32)
    }
}

/// Fails if these rights refuse the event, which must have its time.
pub fn check_event(event: &Event, rights: &PublishRights, stream: &StreamInfo) -> Result<(), PublishError> {
    if stream.broker.is_none() && !share::shares(event).is_empty() {
        return Err(PublishError::SharesNeedBroker);
    }
    let parsed = ParsedEvent::new(event);
    locate(&parsed, rights)?;
    (rights.allowed.is_full() || rights.allowed.admits(&parsed)).then_some(()).ok_or(PublishError::OutsideGrant)
}

/// Whether these rights say that the event's partition has been erased.
pub fn is_erased(event: &Event, rights: &PublishRights) -> bool {
    locate(&ParsedEvent::new(event), rights) == Err(PublishError::Erased)
}

fn locate(event: &ParsedEvent<'_>, rights: &PublishRights) -> Result<(), PublishError> {
    let Some(partitions) = &rights.partitions else { return Ok(()) };
    Location::of(event, partitions, &rights.views[0], |tag| partitions.is_erased(tag)).map(drop)
}
