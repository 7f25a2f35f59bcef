//! Sealing a run's waiting events into signed batches, and putting those in the send window.

use bytes::Bytes;
use sealbus_crypto::batch::{Batch, BatchHeader, BatchKind, Chunk, MAX_SEALED_BYTES};
use sealbus_model::{Time, ViewId};

use super::counts::withheld_of;
use super::limits::{CHUNK_OVERHEAD_BYTES, SIGNING_GAP};
use super::run::PublisherRun;
use super::view_writer::ViewWriter;

impl PublisherRun {
    /// Seals the waiting events. They make one batch, unless copies of a large event for many views need several.
    pub(super) fn seal_events(&mut self, now: Time) {
        self.forget_unsealed();
        if std::mem::take(&mut self.unsealed_bytes) == 0 {
            return;
        }
        self.was_single_event =
            self.accepted == self.sealed + 1 && self.gathering_since >= self.next.sealed_at + SIGNING_GAP;
        self.next.sealed_at = now;
        let (mut chunks, mut size) = (Vec::new(), 0);
        for index in 0..self.writers.len() {
            let Some(chunk) = self.writers[index].seal(&self.next, self.tick) else { continue };
            let chunk_size = CHUNK_OVERHEAD_BYTES + chunk.ciphertext().map_or(0, Bytes::len);
            if size + chunk_size > MAX_SEALED_BYTES && !chunks.is_empty() {
                self.sign(BatchKind::Events, std::mem::take(&mut chunks), None);
                size = 0;
            }
            chunks.push(chunk);
            size += chunk_size;
        }
        self.sign(BatchKind::Events, chunks, Some(self.accepted));
    }

    /// Lets go of the waiting events, which are being sealed or need no batch.
    pub(super) fn forget_unsealed(&mut self) {
        self.unsealed.clear();
        self.writers.iter_mut().for_each(ViewWriter::settle);
    }

    /// Seals the waiting events, and then a batch that records the loss of the last one.
    pub(super) fn seal_with_loss(&mut self, now: Time) {
        self.seal_events(now);
        (self.sealed, self.next.sealed_at) = (self.accepted - 1, now);
        let losses = self.writers.iter_mut().filter_map(|writer| writer.seal_loss(&self.next, self.tick)).collect();
        self.sign(BatchKind::Events, losses, Some(self.accepted));
    }

    /// Whether `skip` may be called. If not, wait as for `is_ready`.
    pub fn may_skip(&self, now: Time) -> bool {
        self.is_ready(now) && self.held.is_empty() && self.window.has_relay_up() && self.blocked_by.is_none()
    }

    /// Signs a gap after the events so far, for this many that were dropped, or with `None` for an unknown number. It
    /// counts as that many accepted events, or as one.
    pub fn skip(&mut self, dropped: Option<u32>, now: Time) {
        self.seal_events(now);
        // A gap has no tick, so a reader at a lower rate needs the ticks before it and after it.
        self.rate.is_some().then(|| self.sign_marks(BatchKind::Heartbeat, Vec::new(), now));
        (self.sealed, self.next.sealed_at) = (self.accepted, now);
        self.accepted += u64::from(dropped.unwrap_or(1));
        let gaps = self.writers.iter_mut().filter_map(|writer| writer.seal_gap(&self.next, dropped)).collect();
        self.sign(BatchKind::Events, gaps, Some(self.accepted));
        self.rate.is_some().then(|| self.sign_marks(BatchKind::Heartbeat, Vec::new(), now));
    }

    /// Signs a batch that holds `marks` and a mark for each present view.
    pub(super) fn sign_marks(&mut self, kind: BatchKind, mut marks: Vec<Chunk>, now: Time) {
        marks.extend(self.writers.iter().map(ViewWriter::mark));
        self.withheld = withheld_of(self.view_counts());
        self.withheld.extend((self.opaque > 0).then_some((ViewId::FULL, self.opaque)));
        (self.marked_at, self.next.sealed_at) = (now, now);
        self.sign(kind, marks, None);
    }

    /// Signs one batch and queues it. `completes_events` is how many of the run's events are complete with it, if it
    /// completes any.
    fn sign(&mut self, kind: BatchKind, chunks: Vec<Chunk>, completes_events: Option<u64>) {
        let most = |only_lost: bool| {
            let counted = chunks.iter().filter(|chunk| !only_lost || chunk.is_lost());
            counted.map(|chunk| u64::from(chunk.header().count)).max().unwrap_or(0)
        };
        let (in_all, in_lost) = (most(false), most(true));
        let signed = Batch::sign(BatchHeader { kind, ..self.next }, chunks, &self.sealer.signers);
        self.lost += if signed.is_ok() { in_lost } else { in_all };
        self.first_loss = self.first_loss.or((self.lost > 0).then_some(self.sealed));
        self.sealed = completes_events.unwrap_or(self.sealed);
        let (Ok(batch) | Err(batch)) = signed;
        self.window.push(batch, completes_events);
        self.next.number += 1;
    }
}
