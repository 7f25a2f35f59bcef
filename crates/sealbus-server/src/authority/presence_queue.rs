//! Changes to presence that wait to be stored. Those that nobody is waiting for are stored together.

use std::collections::BTreeMap;
use std::time::Duration;

use sealbus_authority::{Presence, PresenceChange, SessionId};
use tokio::time::Instant;

use super::effect::CONFIRMATION_LIMIT;
use crate::store::{Store, StoreError};

/// How long a renewed lease may go unstored.
const LEASE_DELAY: Duration = Duration::from_secs(1);

/// The presence that is yet to be stored, and by when.
#[derive(Default)]
pub(super) struct PresenceQueue {
    /// `None` deletes a session's.
    changed: BTreeMap<SessionId, Option<Presence>>,
    pub(super) due_at: Option<Instant>,
    /// Until when another process may be waiting for nodes to confirm its change.
    awaited_until: Option<Instant>,
}

impl PresenceQueue {
    /// Notes that another process has made a change.
    pub(super) fn note_foreign_change(&mut self) {
        self.awaited_until = Some(Instant::now() + CONFIRMATION_LIMIT);
    }

    pub(super) fn push(&mut self, session: SessionId, presence: Presence, change: PresenceChange) {
        let now = Instant::now();
        let due_at = match change {
            _ if self.awaited_until.is_some_and(|until| now < until) => now,
            PresenceChange::Reported => now,
            PresenceChange::Leased => now + LEASE_DELAY,
            PresenceChange::Confirmed => return,
        };
        self.changed.insert(session, presence.is_worth_keeping().then_some(presence));
        self.due_at = Some(self.due_at.map_or(due_at, |earlier| earlier.min(due_at)));
    }

    /// Stores everything, if any of it is due. After an error it is all still there.
    pub(super) async fn flush(&mut self, store: &dyn Store) -> Result<(), StoreError> {
        if self.due_at.is_some_and(|at| at <= Instant::now()) {
            store.put_presence(self.changed.clone().into_iter().collect()).await?;
            (self.changed, self.due_at) = Default::default();
        }
        Ok(())
    }
}
