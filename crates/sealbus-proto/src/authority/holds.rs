//! A reader's holds: which view it reads under which policy versions, and what it loses when its grants are narrowed.

use std::time::Duration;

use sealbus_model::{Time, View};

use super::records::{Closing, HoldRecord, Reader, Stream};
use crate::wire::snapshot::{Hold, Withdrawal, WithdrawnHold};

/// How long a subscription that is running when its grant is narrowed may go on reading its backlog in the wider view.
pub const CROSSING: Duration = Duration::from_secs(60);

impl Reader {
    pub(super) fn present(&self) -> Option<&HoldRecord> {
        self.holds.iter().find(|held| held.hold.to.is_none())
    }

    /// The holds whose keys it is given.
    pub(super) fn readable(&self) -> Vec<Hold> {
        self.holds.iter().filter(|held| held.withdrawal.is_none()).map(|held| held.hold).collect()
    }

    pub(super) fn withdrawn(&self) -> Vec<WithdrawnHold> {
        self.holds
            .iter()
            .filter_map(|held| Some(WithdrawnHold { hold: held.hold, withdrawal: held.withdrawal? }))
            .collect()
    }

    /// Withdraws each closed hold that shows more than `granted` does. Where the present view lies within such a hold,
    /// the reader gets that for the same period, if it was sealed at the time or a broker can make it.
    pub(super) fn withdraw_beyond(&mut self, granted: &View, stream: &Stream, here: Closing) {
        let Some(present) = self.present().map(|held| held.hold.view) else { return };
        let (views, mut replacements) = (&stream.views, Vec::new());
        for held in self.holds.iter_mut().filter(|held| held.withdrawal.is_none() && !held.is_history) {
            let shown = held.granted.as_ref().unwrap_or(&views[&held.hold.view].view);
            let Some(to) = held.hold.to.filter(|_| !granted.includes(shown)) else { continue };
            // A key that was made before the hold began would open events that the reader was never granted.
            let starts = views[&present].keys.iter().map(|key| key.from_policy);
            let starts = starts.chain(stream.settings.broker.map(|_| held.hold.from));
            let from = starts.filter(|from| (held.hold.from..to).contains(from)).min();
            if let Some(from) = from.filter(|_| held.granted.is_none() && shown.includes(granted)) {
                replacements.push(HoldRecord { hold: Hold { view: present, from, to: Some(to) }, ..held.clone() });
            }
            held.withdrawal = Some(Withdrawal { policy: here.policy, at: here.at, is_crossing: true });
        }
        self.holds.extend(replacements);
    }
}

impl Stream {
    /// When each crossing ends.
    pub(super) fn crossing_deadlines(&self) -> impl Iterator<Item = Time> {
        let withdrawals = self.readers.values().flat_map(|reader| &reader.holds).filter_map(|held| held.withdrawal);
        withdrawals.filter(|one| one.is_crossing).map(|one| one.at + CROSSING)
    }

    pub(super) fn end_crossings(&mut self, now: Time) {
        let holds = self.readers.values_mut().flat_map(|reader| &mut reader.holds);
        holds.flat_map(|held| &mut held.withdrawal).for_each(|one| one.is_crossing &= now < one.at + CROSSING);
    }
}
