//! Sealing a run's waiting events into signed batches, and putting those in the send window.

use bytes::Bytes;
use sealbus_crypto::batch::{Batch, BatchHeader, BatchKind, Chunk, MAX_CHUNKS, MAX_SEALED_BYTES};
use sealbus_model::Time;

use super::limits::{CHUNK_OVERHEAD_BYTES, SIGNING_GAP};
use super::run::PublisherRun;

impl PublisherRun {
    /// Seals the waiting events. They make one batch, unless copies for many views need several.
    pub(super) fn seal_events(&mut self, now: Time) {
        let active = self.forget_unsealed();
        if std::mem::take(&mut self.unsealed_bytes) == 0 {
            return;
        }
        self.was_single_event =
            self.accepted == self.sealed + 1 && self.gathering_since >= self.next.sealed_at + SIGNING_GAP;
        self.next.sealed_at = now;
        let mut chunks = Vec::with_capacity(std::mem::take(&mut self.unsealed_chunks));
        for writer in active {
            let lanes =
                self.partitions.as_mut().map(|partitions| (partitions, &mut self.table, &self.sealer.transforms));
            self.writers[writer].seal((&self.next, self.tick), lanes, &mut chunks);
        }
        self.sign_events(chunks);
    }

    /// Lets go of the waiting events, which are being sealed or need no batch. Returns the writers that were offered
    /// any, in order.
    pub(super) fn forget_unsealed(&mut self) -> Vec<usize> {
        self.unsealed.clear();
        let mut active = std::mem::take(&mut self.active);
        active.sort_unstable();
        active.iter().for_each(|writer| self.writers[*writer].settle());
        active
    }

    /// Seals the waiting events, and then a batch that records the loss of the last one.
    pub(super) fn seal_with_loss(&mut self, now: Time) {
        self.seal_events(now);
        (self.sealed, self.next.sealed_at) = (self.accepted - 1, now);
        let losses = self.writers.iter_mut().filter_map(|writer| writer.seal_loss(&self.next, self.tick)).collect();
        self.sign_events(losses);
        self.announce_loss(now);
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
        self.rate.is_some().then(|| self.sign_heartbeat(now));
        (self.sealed, self.next.sealed_at) = (self.accepted, now);
        self.accepted += u64::from(dropped.unwrap_or(1));
        let gaps = self.writers.iter_mut().filter_map(|writer| writer.seal_gap(&self.next, dropped)).collect();
        self.sign_events(gaps);
        self.announce_loss(now);
        self.rate.is_some().then(|| self.sign_heartbeat(now));
    }

    /// Like [`Self::skip`], for events that have been erased. Subscribers get no gap for those.
    pub fn skip_erased(&mut self, count: u32, now: Time) {
        self.seal_events(now);
        (self.sealed, self.next.sealed_at) = (self.accepted, now);
        self.accepted += u64::from(count);
        let skipped = self.writers.last_mut().map(|full| full.seal_skipped(&self.next, count, self.tick));
        self.sign_events(skipped.into_iter().collect());
    }

    /// Tells the readers of every prefix of a loss that was just signed, since it is in none of their lanes.
    fn announce_loss(&mut self, now: Time) {
        if let Some(activity) = &mut self.next.partitioned {
            activity.last_loss = Some((self.next.number - 1, now));
            self.sign_heartbeat(now);
        }
    }

    /// Signs chunks in as few batches as hold them. All accepted events are complete with the last.
    fn sign_events(&mut self, mut chunks: Vec<Chunk>) {
        loop {
            let mut room = MAX_SEALED_BYTES;
            let fits = |chunk: &&Chunk| {
                let size = CHUNK_OVERHEAD_BYTES + chunk.ciphertext().map_or(0, Bytes::len);
                room.checked_sub(size).map(|left| room = left).is_some()
            };
            let count = chunks.iter().take(MAX_CHUNKS).take_while(fits).count().max(1);
            if count >= chunks.len() {
                return self.sign(chunks, Some(self.accepted));
            }
            let rest = chunks.split_off(count);
            self.sign(std::mem::replace(&mut chunks, rest), None);
        }
    }

    /// Signs one batch and queues it. `completes_events` is how many of the run's events are complete with it, if it
    /// completes any.
    fn sign(&mut self, chunks: Vec<Chunk>, completes_events: Option<u64>) {
        let most = |only_lost: bool| {
            let count = |chunk: &Chunk| if only_lost && !chunk.is_lost() { 0 } else { u64::from(chunk.header().count) };
            let views = chunks.chunk_by(|one, next| one.header().view == next.header().view);
            views.map(|own| own.iter().map(count).sum::<u64>()).max().unwrap_or(0)
        };
        let (in_all, in_lost) = (most(false), most(true));
        let signed = Batch::sign(BatchHeader { kind: BatchKind::Events, ..self.next }, chunks, &self.sealer.signers);
        self.lost += if signed.is_ok() { in_lost } else { in_all };
        self.first_loss = self.first_loss.or((self.lost > 0).then_some(self.sealed));
        self.sealed = completes_events.unwrap_or(self.sealed);
        let (Ok(batch) | Err(batch)) = signed;
        self.window.push(batch, completes_events);
        self.next.partitioned.iter_mut().for_each(|activity| activity.active_at = self.next.sealed_at);
        self.next.number += 1;
    }
}
