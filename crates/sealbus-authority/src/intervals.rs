//! A reader's holds: which view it reads under which policy versions, and what it loses when its grants are narrowed.

use std::ops::Range;
use std::time::Duration;

use sealbus_model::{Time, View};

use super::records::{Closing, IntervalRecord, Reader, Stream};
use sealbus_proto::wire::snapshot::{AccessInterval, Withdrawal, WithdrawnInterval};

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
pub(super) fn owed_in<'a>(
    interval: &AccessInterval,
    remaining: &'a [Remaining],
    stream: &Stream,
) -> Vec<&'a Remaining> {
    let shown = &stream.views[&interval.view].view;
    remaining.iter().filter(|one| Some(one.since) < interval.to && shown.includes(&one.view)).collect()
}

impl Reader {
    pub(super) fn present(&self) -> Option<&IntervalRecord> {
        self.intervals.iter().find(|held| held.interval.to.is_none())
    }

    /// The holds whose keys it is given.
    pub(super) fn readable(&self) -> Vec<AccessInterval> {
        self.intervals.iter().filter(|held| held.withdrawal.is_none()).map(|held| held.interval).collect()
    }

    pub(super) fn withdrawn(&self) -> Vec<WithdrawnInterval> {
        self.intervals
            .iter()
            .filter_map(|held| Some(WithdrawnInterval { interval: held.interval, withdrawal: held.withdrawal? }))
            .collect()
    }

    /// The parts of `from..to` for which it has no readable hold.
    pub(super) fn unread_periods(&self, from: u64, to: u64) -> Vec<Range<u64>> {
        let mut intervals = self.readable();
        intervals.sort_by_key(|interval| interval.from);
        let (mut periods, mut reach) = (Vec::new(), from);
        for interval in intervals {
            periods.push(reach..interval.from.min(to));
            reach = reach.max(interval.to.unwrap_or(u64::MAX));
        }
        periods.retain(|period| !period.is_empty());
        periods
    }

    /// Adds a hold on a past period, in place of a withdrawn one that it repeats.
    pub(super) fn add_closed(&mut self, added: IntervalRecord) {
        self.intervals.retain(|held| {
            !(held.interval.is(&added.interval) && held.interval.to.is_some() && held.interval.to <= added.interval.to)
        });
        self.intervals.push(added);
    }

    /// Withdraws each closed hold that shows more than the grants now do. Returns those.
    pub(super) fn withdraw_beyond(
        &mut self,
        limits: &Limits<'_>,
        stream: &Stream,
        here: Closing,
    ) -> Vec<AccessInterval> {
        let mut withdrawn = Vec::new();
        for held in self.intervals.iter_mut().filter(|held| held.interval.to.is_some()) {
            let shown = held.granted.as_ref().unwrap_or(&stream.views[&held.interval.view].view);
            if held.withdrawal.is_none() && !limits.allow(shown, held.is_history) {
                withdrawn.push(held.interval);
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
    pub(super) fn mark_owed(
        &mut self,
        remaining: &[Remaining],
        earlier: &[AccessInterval],
        stream: &Stream,
        here: Closing,
    ) {
        let readable = self.readable();
        for held in self.intervals.iter_mut().filter(|held| held.granted.is_none()) {
            let Some(withdrawal) = &mut held.withdrawal else { continue };
            let owed = owed_in(&held.interval, remaining, stream);
            let stand_ins = Vec::from_iter(readable.iter().filter(|interval| interval.overlaps(&held.interval)));
            let lacks =
                |interval: &AccessInterval, one: &Remaining| !stream.views[&interval.view].view.includes(&one.view);
            let is_short = |one: &&&Remaining| {
                stand_ins.iter().any(|interval| Some(one.since) < interval.to && lacks(interval, one))
            };
            withdrawal.owed_from = owed.iter().map(|one| one.since).min();
            withdrawal.short_from = owed.iter().filter(is_short).map(|one| one.since).min();
            // A grant that is widened later takes nothing from a view that already stands in.
            let mut new =
                stand_ins.iter().filter(|interval| withdrawal.policy == here.policy || !earlier.contains(interval));
            withdrawal.is_partly_replaced |= new.any(|interval| remaining.iter().any(|one| lacks(interval, one)));
        }
    }
}

impl Stream {
    /// When each crossing ends.
    pub(super) fn crossing_deadlines(&self) -> impl Iterator<Item = Time> {
        let withdrawals = self.readers.values().flat_map(|reader| &reader.intervals).filter_map(|held| held.withdrawal);
        withdrawals.filter(|one| one.is_crossing).map(|one| one.at + CROSSING)
    }

    pub(super) fn end_crossings(&mut self, now: Time) {
        let intervals = self.readers.values_mut().flat_map(|reader| &mut reader.intervals);
        intervals.flat_map(|held| &mut held.withdrawal).for_each(|one| one.is_crossing &= now < one.at + CROSSING);
    }
}
