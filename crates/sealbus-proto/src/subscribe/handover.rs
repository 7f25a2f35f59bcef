//! Subscriptions inside a broker. It reads the present once for all its subscribers, and the past once for each that
//! is behind, so a position passes from one machine to another. No gap may be lost on the way.

use std::sync::Arc;

use sealbus_crypto::batch::BatchHeader;
use sealbus_crypto::module::Library;
use sealbus_model::Time;

use super::output::REVIEW_INTERVAL;
use super::silence::{self, SILENCE};
use super::subscriber::{Selection, Subscribing};
use crate::wire::position::{InitialAccess, Position};
use crate::wire::snapshot::{Expiry, Snapshot, StreamFacts};

impl Subscribing {
    /// It reads the full view from the start of `window`, and takes nothing under a policy that it has not been told.
    pub(crate) fn begin_in_broker(
        stream: &StreamFacts,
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

    /// Of the event that `poll` has just returned.
    pub(crate) fn current_batch(&self) -> Option<BatchHeader> {
        self.draining.as_ref().map(|(admitted, ..)| admitted.header)
    }

    pub(crate) fn has_notices(&self) -> bool {
        !self.notices.is_empty()
    }

    /// Between two batches.
    pub(crate) fn settled_position(&self) -> &Position {
        &self.position
    }

    /// Whether `shared`, at the same place in the log, will from now on notice all that this one would.
    pub(crate) fn can_merge_into(&self, shared: &Self) -> bool {
        let (own, other) = (&self.position, &shared.position);
        // It knows nothing of what came before it began, so that must all have been accounted for.
        let is_accounted = own.since >= other.since || self.reviewed_at >= other.since + SILENCE + REVIEW_INTERVAL;
        let is_level = other.runs().all(|(signer, run, at)| match own.run(signer, run) {
            Some(own) => own.next_batch >= at.next_batch,
            None => at.sealed_at < own.since || self.rights.interval_at(at.policy, None).is_none(),
        });
        let owes_nothing =
            || silence::overdue(&mut own.clone(), &self.rights, None, shared.reviewed_at - SILENCE, true).is_empty();
        is_accounted && is_level && !self.needs_authority() && !shared.needs_authority() && owes_nothing()
    }

    /// What `shared` does not know.
    pub(crate) fn merge_into(mut self, shared: &Self) -> Position {
        for (signer, known) in &mut self.position.publishers {
            known.runs.retain(|run, _| shared.position.run(*signer, *run).is_none());
        }
        self.position.publishers.retain(|_, known| !known.runs.is_empty());
        self.position
    }

    /// The position of one that yielded `own` to this machine, and is to go on alone.
    pub(crate) fn split_off(&self, mut own: Position, access: InitialAccess) -> Position {
        own.adopt(self.position.runs(), access);
        own.bookmarks = self.position.bookmarks.clone();
        own.reported_absent.extend(&self.position.reported_absent);
        own
    }
}
