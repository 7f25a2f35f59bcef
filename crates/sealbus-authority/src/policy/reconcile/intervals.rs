//! Withdrawing a reader's access intervals when its grants are narrowed, and noting what it is still owed.

use std::ops::Range;

use sealbus_model::View;
use sealbus_proto::wire::snapshot::{AccessInterval, Withdrawal};

use crate::policy::tables::{IntervalRecord, PolicyStamp, ReaderRecord, Stream};

/// What a reader's present grants let it have of the past.
pub(super) struct HistoryLimits<'a> {
    /// What all its grants add up to.
    pub(super) granted: &'a View,
    /// What its grants with history add up to.
    pub(super) reach: View,
}

impl HistoryLimits<'_> {
    /// Whether the reader may keep a past interval on this view. One that was given as history needs a grant with
    /// history.
    pub(super) fn allow(&self, past: &View, is_history: bool) -> bool {
        !self.reveals_names_of(past) && if is_history { &self.reach } else { self.granted }.includes(past)
    }

    /// Whether `past` hid publishers' names, and the present grants do not. A reader has one name for each publisher,
    /// so names would also show beside the pseudonyms of the past.
    pub(super) fn reveals_names_of(&self, past: &View) -> bool {
        past.labelling_grant().is_some() && self.granted.labelling_grant().is_none()
    }
}

/// One of a reader's present grants.
pub(super) struct CurrentGrant {
    pub(super) view: View,
    /// The first policy version that it covers.
    pub(super) since: u64,
}

/// The grants that already covered part of what this closed interval shows.
pub(super) fn owed_in<'a>(
    held: &IntervalRecord,
    current_grants: &'a [CurrentGrant],
    stream: &Stream,
) -> Vec<&'a CurrentGrant> {
    let (shown, interval) = (stream.shown_in(held), held.interval);
    current_grants.iter().filter(|one| Some(one.since) < interval.to && shown.includes(&one.view)).collect()
}

impl ReaderRecord {
    /// The parts of `from..to` for which the reader has no readable interval.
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

    /// Adds an interval on a past period, in place of a withdrawn one that it repeats.
    pub(super) fn add_closed(&mut self, added: IntervalRecord) {
        self.intervals.retain(|held| {
            !(held.interval.is(&added.interval) && held.interval.to.is_some() && held.interval.to <= added.interval.to)
        });
        self.intervals.push(added);
    }

    /// Withdraws each closed interval that shows more than the grants do, and returns those.
    pub(super) fn withdraw_beyond(
        &mut self,
        limits: &HistoryLimits<'_>,
        stream: &Stream,
        stamp: PolicyStamp,
    ) -> Vec<AccessInterval> {
        let mut withdrawn = Vec::new();
        for held in self.intervals.iter_mut().filter(|held| held.interval.to.is_some()) {
            let shown = &stream.shown_in(held).clone();
            if held.withdrawal.is_none() && !limits.allow(shown, held.is_history) {
                withdrawn.push(held.interval);
                held.withdrawal = Some(Withdrawal {
                    policy: stamp.policy,
                    at: stamp.at,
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

    /// Marks each withdrawn interval that has events of a present grant in it, so that their loss is never silent.
    /// `earlier` has the intervals that the reader could read before this change.
    pub(super) fn mark_owed(
        &mut self,
        current_grants: &[CurrentGrant],
        earlier: &[AccessInterval],
        stream: &Stream,
        stamp: PolicyStamp,
    ) {
        let readable = Vec::from_iter(self.intervals.iter().filter(|held| held.withdrawal.is_none()).cloned());
        for held in self.intervals.iter_mut().filter(|held| !held.is_in_mesh()) {
            let owed = owed_in(held, current_grants, stream);
            let Some(withdrawal) = &mut held.withdrawal else { continue };
            let substitutes = Vec::from_iter(readable.iter().filter(|other| other.interval.overlaps(&held.interval)));
            let lacks = |other: &IntervalRecord, one: &CurrentGrant| !stream.shown_in(other).includes(&one.view);
            let is_short = |one: &&&CurrentGrant| {
                substitutes.iter().any(|other| Some(one.since) < other.interval.to && lacks(other, one))
            };
            withdrawal.owed_from = owed.iter().map(|one| one.since).min();
            withdrawal.short_from = owed.iter().filter(is_short).map(|one| one.since).min();
            // A grant that is widened later takes nothing from a view that is already a substitute.
            let mut new = substitutes
                .iter()
                .filter(|other| withdrawal.policy == stamp.policy || !earlier.contains(&other.interval));
            withdrawal.is_partly_replaced |= new.any(|other| current_grants.iter().any(|one| lacks(other, one)));
        }
    }
}
