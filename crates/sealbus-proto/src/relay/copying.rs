//! A stream's part in copying: serving other relays, taking in copies, and closing a log that has been moved.

use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::batch::Batch;
use sealbus_model::{NodeId, Time};

use super::StreamRelay;
use super::erasing::for_storing;
use super::source::{CopyJob, bytes_after};
use crate::log::Disk;
use crate::wire::copy::{CopyMark, CopyRequest, MAX_SPANS, Span};
use crate::wire::data::RelayError;
use crate::wire::management::{CopyProgress, DiskSpace};

/// How long after a run's last batch came from its publisher more are expected that way.
const ARRIVAL_TIME: Duration = Duration::from_secs(1);
/// How long a copier's word that it keeps the log is believed. It repeats that each second, unless it has lost its disk.
const CLAIM_LIFETIME: Duration = Duration::from_secs(5);

/// The outcome of offering a copied batch for the end of the log.
pub(super) enum Appended {
    Taken,
    /// Offer it again after a write.
    NoRoom(Box<Batch>),
    /// The publisher has meanwhile sent this batch or a later one, so the end is not its place.
    Overtaken,
}

impl<D: Disk> StreamRelay<D> {
    /// Fails unless this relay may copy from the log.
    pub fn check_copier(&self, copier: NodeId, now: Time) -> Result<(), RelayError> {
        self.access.check_lease(now)?;
        self.copying.copiers.contains(&copier).then_some(()).ok_or(RelayError::NoRoute)
    }

    /// Returns the job that answers a copying relay. Give it back to [`Self::finish_copy`].
    pub fn serve_copy(&mut self, copier: NodeId, request: &CopyRequest, now: Time) -> Result<CopyJob<D>, RelayError> {
        self.check_copier(copier, now)?;
        let log = self.store.readable_log().ok_or(RelayError::NotCarried)?.clone();
        match *request {
            CopyRequest::List { after, is_kept, erasure } => {
                let after = after.filter(|mark| mark.opening == self.opening).unwrap_or(self.first_mark());
                match is_kept {
                    true => self.kept_by.insert(copier, (after, now)),
                    false => self.kept_by.remove(&copier),
                };
                let erasures = self.copying.erasures.get(&copier).filter(|_| erasure < self.latest_erasure());
                Ok(CopyJob::list(log, after, erasures.cloned()))
            }
            CopyRequest::Fetch(ref spans) if spans.len() <= MAX_SPANS => {
                Ok(CopyJob::fetch(log, spans, self.erasing.all.clone()))
            }
            CopyRequest::Fetch(_) => Err(RelayError::Malformed),
        }
    }

    /// Takes note of any damage that a job has met.
    pub fn finish_copy(&mut self, job: &CopyJob<D>, now: Time) {
        job.suspect.into_iter().for_each(|segment| self.suspect(segment, now));
    }

    /// Closes a log that is being moved, once it has no publisher and all of it has been copied.
    pub(super) fn close_if_moved(&mut self, now: Time) {
        self.kept_by.retain(|_, (_, at)| now.distance(*at) < CLAIM_LIFETIME);
        let has_publisher = Arc::strong_count(&self.publishers_connected) > 1;
        if self.copying.moving_since.is_some()
            && self.store.closed_for.is_none()
            && !has_publisher
            && self.is_copied_by_all()
        {
            (self.store.closed_for, self.store.is_checkpoint_due) = (self.copying.moving_since, true);
        }
    }

    pub(super) fn is_copied_by_all(&self) -> bool {
        let Some(log) = self.store.readable_log().filter(|_| self.store.unwritten.is_empty()) else { return false };
        let has_all = |copier| self.kept_by.get(copier).is_some_and(|(mark, _)| bytes_after(log, *mark) == 0);
        !self.copying.copiers.is_empty() && self.copying.copiers.iter().all(has_all)
    }

    /// The mark before all of the log.
    pub(super) fn first_mark(&self) -> CopyMark {
        CopyMark { opening: self.opening, received: 0, copied: 0 }
    }

    pub(super) fn progress_of(&self, source: NodeId) -> CopyProgress {
        self.progress.get(&source).copied().unwrap_or(CopyProgress::Checking)
    }

    /// Whether the log has yet to be found to have all that its sources have.
    pub(super) fn is_unchecked(&self) -> bool {
        let is_checked = |id| matches!(self.progress_of(id), CopyProgress::Complete | CopyProgress::Unreachable);
        !self.copying.sources.iter().all(|source| is_checked(source.id))
    }

    /// Whether copies from this source may be stored now. They never take the disk's last room from publishers.
    pub(super) fn takes_copies_from(&self, source: NodeId) -> bool {
        self.copying.sources.iter().any(|one| one.id == source && !one.is_paused)
            && self.store.readable_log().is_some()
            && !self.writing.is_refusing
            && !self.writing.space.is_some_and(DiskSpace::is_low)
    }

    /// Whether these batches seem to be on their way from their publisher.
    pub(super) fn expects(&self, span: &Span, now: Time) -> bool {
        let run = self.store.runs.get(span.signer, span.run);
        run.is_some_and(|run| now.distance(run.last_stored_at) < ARRIVAL_TIME)
    }

    pub(super) fn append_copy(&mut self, batch: Batch, stored_at: Time, now: Time) -> Appended {
        let header = batch.header();
        if self.store.summaries(header.signer, header.run).any(|run| run.end.last_batch >= header.number) {
            return Appended::Overtaken;
        }
        if !self.make_room(&batch, now) {
            return Appended::NoRoom(batch.into());
        }
        self.store.append(for_storing(batch, &self.erasing.all), stored_at, true);
        self.tick_soon();
        Appended::Taken
    }

    /// Adds the segment that a repair has written to the revision that is being made.
    pub(super) fn commit_staged(&mut self) {
        let Some(staged) = self.staged.take() else { return };
        let is_taken = self.takes_copies_from(staged.source) && self.store.layout.has_room_for(staged.places.len());
        let Some(log) = self.store.log.as_mut().filter(|_| is_taken) else { return };
        log.add(staged.segment);
        let mut inserted = 0;
        for (position, offsets) in staged.places {
            let bytes = offsets.end - offsets.start;
            self.store.layout.insert(position + inserted, offsets);
            inserted += bytes;
        }
        (self.store.copied_runs, self.store.is_checkpoint_due) = (staged.runs, true);
    }

    /// Lets readers see what a repair has added, once that is in the checkpoint.
    pub(super) fn end_repair(&mut self) {
        self.is_repairing = false;
        self.store.is_checkpoint_due |= self.store.layout.has_unpublished();
    }
}
