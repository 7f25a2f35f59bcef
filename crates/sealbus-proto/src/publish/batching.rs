//! Taking events, deciding when a batch is due, and handing batches to the driver.

use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::batch::BatchKind;
use sealbus_model::event::{has_fields, sealed_size};
use sealbus_model::rate::tick_at;
use sealbus_model::{Event, NodeId, ParsedEvent, Time, share};

use super::error::PublishError;
use super::limits::{FULL_BATCH_BYTES, HEARTBEAT_INTERVAL, SIGNING_GAP};
use super::run::PublisherRun;
use super::view_writer::ViewWriter;

/// What each waiting KiB adds to [`SIGNING_GAP`] for each view, up to [`LONGEST_GAP`]. So the busier a run, and the
/// more there are to verify each batch, the fuller its batches.
const GAP_PER_KIB: Duration = Duration::from_micros(16);
const LONGEST_GAP: Duration = Duration::from_millis(3);
/// How many views' worth of plaintext fills a batch, even if no one view is full.
const FULL_VIEWS: usize = 4;

impl PublisherRun {
    /// Adds an event to each view that may see it, and seals a batch if one is due. After an error the run goes on,
    /// without that event.
    pub fn publish(&mut self, event: Event, now: Time) -> Result<(), PublishError> {
        assert!(!self.ended, "a run that has ended takes no events");
        self.check(now).map_err(PublishError::Expired)?;
        if let Some(unusable) = &self.blocked_by {
            return Err(PublishError::Module(unusable.clone()));
        }
        let size = sealed_size(&event);
        if size > self.max_content_bytes {
            return Err(PublishError::TooLarge { limit: self.max_content_bytes });
        }
        if !self.takes_shares && !share::shares(&event).is_empty() {
            return Err(PublishError::SharesNeedBroker);
        }
        let time = event.time().unwrap_or(now);
        let (event, tick) = (event.with_time(time), self.rate.map_or(0, |rate| tick_at(rate, time)));
        if tick != self.tick || self.unsealed_bytes + size > self.max_content_bytes {
            self.seal_events(now);
            self.tick = tick;
        }
        let parsed = ParsedEvent::new(&event).in_stream(self.rate, &self.pseudonym_keys);
        if !self.allowed.is_full() && !self.allowed.admits(&parsed) {
            return Err(PublishError::OutsideGrant);
        }
        if !self.has_unsealed() {
            self.gathering_since = now;
        }
        self.unsealed_bytes += self.writers.iter_mut().map(|writer| writer.offer(&parsed)).sum::<usize>();
        self.accepted += 1;
        self.opaque += u64::from(self.takes_shares && !has_fields(&event));
        if self.writers.iter().any(ViewWriter::has_loss) {
            self.seal_with_loss(now);
        } else if self.is_full() || self.is_overdue(now) {
            self.seal_events(now);
        } else if self.unsealed_bytes == 0 {
            self.sealed = self.accepted;
            self.window.complete(self.accepted);
        }
        Ok(())
    }

    /// Seals what is waiting, and signs the end of the run.
    pub fn end(&mut self, now: Time) {
        if !self.ended {
            self.seal_events(now);
            self.sign_marks(BatchKind::End, Vec::new(), now);
            self.ended = true;
        }
    }

    /// Returns the next batch to send on the present connection to this relay. It first seals waiting events, or a
    /// heartbeat, if that is due.
    pub fn poll_send(&mut self, relay: NodeId, now: Time) -> Option<Bytes> {
        self.check(now).ok()?;
        if !self.window.has_unsent(relay) && self.poll_wait(now).is_zero() {
            if self.has_unsealed() {
                self.seal_events(now);
            } else {
                self.sign_marks(BatchKind::Heartbeat, Vec::new(), now);
            }
        }
        // A run that is always busy must still mark the views that get none of its events.
        if !self.ended && now.distance(self.marked_at) >= HEARTBEAT_INTERVAL && self.window.has_room() {
            self.sign_marks(BatchKind::Heartbeat, Vec::new(), now);
        }
        self.window.next_unsent(relay)
    }

    /// How long until `poll_send` has something that it does not have now, if nothing else happens.
    pub fn poll_wait(&self, now: Time) -> Duration {
        if self.ended || !self.window.has_room() || self.check(now).is_err() {
            HEARTBEAT_INTERVAL
        } else if self.has_unsealed() {
            self.gap().saturating_sub(now.distance(self.next.sealed_at))
        } else {
            HEARTBEAT_INTERVAL.saturating_sub(now.distance(self.marked_at))
        }
    }

    fn is_full(&self) -> bool {
        let is_slowed = self.full_batch_bytes < FULL_BATCH_BYTES;
        self.unsealed_bytes >= self.full_batch_bytes
            && (is_slowed
                || self.unsealed_bytes >= FULL_VIEWS * FULL_BATCH_BYTES
                || self.writers.iter().any(|writer| writer.unsealed_bytes() >= FULL_BATCH_BYTES))
    }

    /// Seals the newest event at once, if events have been coming one by one. Call this after waking the thread that
    /// calls `poll_send`, so that sealing overlaps with its waking.
    pub fn seal_if_single(&mut self, now: Time) {
        if self.was_single_event && self.window.has_idle_relay() && self.poll_wait(now).is_zero() {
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
        LONGEST_GAP.min(SIGNING_GAP + GAP_PER_KIB * ((self.unsealed_bytes * self.writers.len()) >> 10) as u32)
    }
}
