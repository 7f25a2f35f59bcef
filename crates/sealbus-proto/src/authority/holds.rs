//! A reader's holds: which view it reads under which policy versions, and what it loses when its grants are narrowed.

use std::ops::Range;
use std::time::Duration;

use sealbus_model::{Time, View};

use super::records::{Closing, HoldRecord, Reader, Stream};
use crate::wire::snapshot::{Hold, Withdrawal, WithdrawnHold};

/// How long a subscription that is running when its grant is narrowed may go on reading its backlog in the wider view.
pub const CROSSING: Duration = Duration::from_secs(60);

/// What a reader's present grants let it have of the past.
pub(super) struct Limits<'a> {
    pub(super) granted: &'a View,
    /// Of its grants with history.
    pub(super) reach: View,
}

impl Limits<'_> {
    pub(super) fn allow(&self, past: &View, is_history: bool) -> bool {
        !self.reveals_names_of(past) && if is_history { &self.reach } else { self.granted }.includes(past)
    }

    /// A reader has one name for each publisher, so names would also show beside the pseudonyms of the past.
    pub(super) fn reveals_names_of(&self, past: &View) -> bool {
        past.labelling_grant().is_some() && self.granted.labelling_grant().is_none()
    }
}

/// One of a reader's present grants.
pub(super) struct Remaining {
    pub(super) view: View,
    /// The first policy version that it covers.
    pub(super) since: u64,
}

/// The grants that already covered part of what this closed hold shows.
pub(super) fn owed_in<'a>(hold: &Hold, remaining: &'a [Remaining], stream: &Stream) -> Vec<&'a Remaining> {
    let shown = &stream.views[&hold.view].view;
    remaining.iter().filter(|one| Some(one.since) < hold.to && shown.includes(&one.view)).collect()
}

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

    /// The parts of `from..to` for which it has no readable hold.
    pub(super) fn unread_periods(&self, from: u64, to: u64) -> Vec<Range<u64>> {
        let mut holds = self.readable();
        holds.sort_by_key(|hold| hold.from);
        let (mut periods, mut reach) = (Vec::new(), from);
        for hold in holds {
            periods.push(reach..hold.from.min(to));
            reach = reach.max(hold.to.unwrap_or(u64::MAX));
        }
        periods.retain(|period| !period.is_empty());
        periods
    }

    /// Adds a hold on a past period, in place of a withdrawn one that it repeats.
    pub(super) fn add_closed(&mut self, added: HoldRecord) {
        self.holds
            .retain(|held| !(held.hold.is(&added.hold) && held.hold.to.is_some() && held.hold.to <= added.hold.to));
        self.holds.push(added);
    }

    /// Withdraws each closed hold that shows more than the grants now do. Returns those.
    pub(super) fn withdraw_beyond(&mut self, limits: &Limits<'_>, stream: &Stream, here: Closing) -> Vec<Hold> {
        let mut withdrawn = Vec::new();
        for held in self.holds.iter_mut().filter(|held| held.hold.to.is_some()) {
            let shown = held.granted.as_ref().unwrap_or(&stream.views[&held.hold.view].view);
            if held.withdrawal.is_none() && !limits.allow(shown, held.is_history) {
                withdrawn.push(held.hold);
                held.withdrawal = Some(Withdrawal {
                    policy: here.policy,
                    at: here.at,
                    is_crossing: true,
                    owed_from: None,
                    short_from: None,
                    is_partly_replaced: false,
                });
            }
            held.withdrawal.iter_mut().for_each(|one| one.is_crossing &= !limits.reveals_names_of(shown));
        }
        withdrawn
    }

    /// Marks each withdrawn hold that has events of a remaining grant in it, so that their loss is never silent.
    /// `earlier` has the holds that it could read before this change.
    pub(super) fn mark_owed(&mut self, remaining: &[Remaining], earlier: &[Hold], stream: &Stream, here: Closing) {
        let readable = self.readable();
        for held in self.holds.iter_mut().filter(|held| held.granted.is_none()) {
            let Some(withdrawal) = &mut held.withdrawal else { continue };
            let owed = owed_in(&held.hold, remaining, stream);
            let stand_ins = Vec::from_iter(readable.iter().filter(|hold| hold.overlaps(&held.hold)));
            let lacks = |hold: &Hold, one: &Remaining| !stream.views[&hold.view].view.includes(&one.view);
            let is_short =
                |one: &&&Remaining| stand_ins.iter().any(|hold| Some(one.since) < hold.to && lacks(hold, one));
            withdrawal.owed_from = owed.iter().map(|one| one.since).min();
            withdrawal.short_from = owed.iter().filter(is_short).map(|one| one.since).min();
            // A grant that is widened later takes nothing from a view that already stands in.
            let mut new = stand_ins.iter().filter(|hold| withdrawal.policy == here.policy || !earlier.contains(hold));
            withdrawal.is_partly_replaced |= new.any(|hold| remaining.iter().any(|one| lacks(hold, one)));
        }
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
