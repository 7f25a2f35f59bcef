//! Merging and splitting subscriptions inside a broker.
//!
//! A broker reads new batches once for all its subscribers, with a shared state machine, and reads the past with a
//! machine for each subscriber that is behind. So a position passes from one machine to another, and no gap may be lost
//! on the way.

use std::sync::Arc;

use sealbus_crypto::batch::BatchHeader;
use sealbus_crypto::module::Library;
use sealbus_model::Time;

use super::output::REVIEW_INTERVAL;
use super::silence::{self, SILENCE};
use super::subscriber::{Selection, SubscriberState};
use crate::wire::position::{InitialAccess, Position};
use crate::wire::snapshot::{Expiry, Snapshot, StreamInfo};

impl SubscriberState {
    /// Begins a broker's machine for one subscriber. It reads the full view from the start of that subscriber's
    /// `access`, and takes nothing under a policy version that it has not been told of.
    pub(crate) fn begin_in_broker(
        stream: &StreamInfo,
        snapshot: &Snapshot,
        (mut position, access): (Position, InitialAccess),
        follows: bool,
        library: Option<Arc<dyn Library>>,
        now: Time,
    ) -> Result<Self, Expiry> {
        let (earlier, selection) =
            (position.access.take(), Selection { stops_at_end: !follows, ..Selection::default() });
        let mut this =
            Self::begin(stream.name.domain().clone(), stream.id, snapshot, position, selection, library, now)?;
        this.position.access = earlier;
        this.rights.confine(access);
        this.note_access();
        Ok(this)
    }

    /// The header of the batch whose event `poll` has just returned.
    pub(crate) fn current_batch(&self) -> Option<BatchHeader> {
        self.draining.as_ref().map(|(admitted, ..)| admitted.header)
    }

    pub(crate) fn has_notices(&self) -> bool {
        !self.notices.is_empty()
    }

    /// The position as of the last whole batch.
    pub(crate) fn settled_position(&self) -> &Position {
        &self.position
    }

    /// Whether `shared`, at the same place in the log, will from now on notice all that this machine would.
    pub(crate) fn can_merge_into(&self, shared: &Self) -> bool {
        let (own, other) = (&self.position, &shared.position);
        // `shared` knows nothing of what came before it began, so that must all have been accounted for.
        let is_accounted = own.since >= other.since || self.reviewed_at >= other.since + SILENCE + REVIEW_INTERVAL;
        let is_level = other.runs().all(|(signer, run, at)| match own.run(signer, run) {
            Some(own) => own.next_batch >= at.next_batch,
            None => at.sealed_at < own.since || self.rights.interval_at(at.policy, None).is_none(),
        });
        let owes_nothing = || {
            silence::overdue(&mut own.clone(), &self.rights, None, (shared.reviewed_at - SILENCE, Time::MAX), true)
                .is_empty()
        };
        own.is_placed()
            && is_accounted
            && is_level
            && !self.needs_authority()
            && !shared.needs_authority()
            && owes_nothing()
    }

    /// Ends this machine, and returns the part of its position that `shared` does not know.
    pub(crate) fn merge_into(mut self, shared: &Self) -> Position {
        for (signer, known) in &mut self.position.publishers {
            known.runs.retain(|run, _| shared.position.run(*signer, *run).is_none());
        }
        self.position
    }

    /// Returns the whole position of a subscriber that leaves this shared machine. `own` is what `merge_into` returned
    /// for it.
    pub(crate) fn split_off(&self, mut own: Position, access: InitialAccess) -> Position {
        own.merge_histories(self.position.histories());
        own.adopt(self.position.runs(), access);
        own.bookmarks = self.position.bookmarks.clone();
        own.reported_absent.extend(&self.position.reported_absent);
        own
    }
}
