//! What a reader keeps, loses and gains of the past when its grants change.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use sealbus_model::{Grant, Prefix, View, ViewId};
use sealbus_proto::wire::snapshot::AccessInterval;

use super::intervals::{CurrentGrant, HistoryLimits, owed_in};
use super::views::{Reconciler, Slice};
use crate::policy::access::EffectiveAccess;
use crate::policy::tables::{IntervalRecord, ReaderRecord, own_view};

impl Reconciler {
    /// Takes back the closed intervals that the reader's grants do not cover, and gives those that they do.
    pub(super) fn reconcile_past(&mut self, reader: &mut ReaderRecord, present: &Slice, access: &EffectiveAccess<'_>) {
        let (current_grants, earlier) = (self.note_grants(reader, access), reader.readable());
        let with_history: Vec<&Grant> =
            access.grants.iter().map(|grant| &**grant).filter(|grant| grant.history).collect();
        let reach = View::new(with_history.iter().map(|grant| grant.scope.clone()));
        let limits = HistoryLimits { granted: &access.view, reach };
        let withdrawn = reader.withdraw_beyond(&limits, &self.stream, self.stamp);
        // An interval that was withdrawn earlier may just have lost its substitute.
        let overlaps = |held: &IntervalRecord| withdrawn.iter().any(|interval| held.interval.overlaps(interval));
        let is_replaceable =
            |held: &&IntervalRecord| held.withdrawal.is_some() && !held.is_in_mesh() && !held.is_history;
        let mut lost: Vec<IntervalRecord> =
            reader.intervals.iter().filter(is_replaceable).filter(|held| overlaps(held)).cloned().collect();
        lost.sort_by_key(|held| Reverse(held.withdrawal.map(|one| one.policy)));
        for held in &lost {
            self.replace_interval(reader, held, &current_grants, &limits);
        }

        let due =
            || with_history.iter().filter(|grant| !withdrawn.is_empty() || !reader.history_given.contains(&grant.id));
        let whole = (due().next().is_some() && limits.reach.includes(&access.view))
            .then(|| (present.clone(), access.view.clone()));
        let each_alone = due().map(|grant| own_view(grant)).filter_map(|view| Some((self.live_slice(&view)?, view)));
        for (past, granted) in whole.into_iter().chain(each_alone).collect::<Vec<_>>() {
            let shown = if past.prefixes.is_empty() { &self.stream.views[&past.view].view } else { &granted };
            if limits.allow(shown, true) {
                self.give_history(reader, (&past, &granted), present);
            }
        }
        reader.history_given = with_history.iter().map(|grant| grant.id).collect();
        reader.mark_owed(&current_grants, &earlier, &self.stream, self.stamp);
    }

    /// Records since when the reader has had each grant. The grant's own view changes key then, so that it can be the
    /// substitute for a wider one later.
    fn note_grants(&mut self, reader: &mut ReaderRecord, access: &EffectiveAccess<'_>) -> Vec<CurrentGrant> {
        let known = std::mem::take(&mut reader.grants_since);
        // A reader that was stored without these has had its grants for as long as its view.
        let stored_since = reader.current_interval().map(|held| held.interval.from).filter(|_| known.is_empty());
        let current_grants = access.grants.iter().map(|grant| {
            let view = own_view(grant);
            let slice = self.live_slice(&view);
            let since = known.get(&grant.id).copied().or(stored_since).unwrap_or(self.stamp.policy);
            if let Some(own) = slice.as_ref().filter(|_| since == self.stamp.policy) {
                self.make_stale(own.view, &own.prefixes);
            }
            reader.grants_since.insert(grant.id, since);
            let oldest_key =
                slice.filter(|_| grant.history).and_then(|own| self.stream.views[&own.view].first_provable_key());
            CurrentGrant { view, since: oldest_key.map_or(since, |key| key.from_policy.min(since)) }
        });
        current_grants.collect()
    }

    /// Gives the reader, for the period of an interval that it has lost, the most that it may still read of it.
    fn replace_interval(
        &mut self,
        reader: &mut ReaderRecord,
        lost: &IntervalRecord,
        current_grants: &[CurrentGrant],
        limits: &HistoryLimits<'_>,
    ) {
        let AccessInterval { from, to, .. } = lost.interval;
        let shown = self.stream.shown_in(lost).clone();
        // Any view of that period would now come with the names that this one hid.
        if limits.reveals_names_of(&shown) {
            return;
        }
        let owed = owed_in(lost, current_grants, &self.stream);
        // A later grant counts only if the reader has been able to read all of it ever since.
        let is_unbroken = lost.withdrawal.is_some_and(|one| one.policy == self.stamp.policy);
        let later = Vec::from_iter(current_grants.iter().filter(|one| is_unbroken && one.view.follows_from(&shown)));
        // A grant that tells more than the lost view did, such as a pseudonym, reaches no further back than its start.
        let start_of = |one: &CurrentGrant| if one.view.follows_from(&shown) { from } else { from.max(one.since) };
        let starts = Vec::from_iter(owed.iter().map(|one| start_of(one)).chain([from]).collect::<BTreeSet<_>>());
        for (index, &start) in starts.iter().enumerate() {
            let part = AccessInterval { from: start, to: starts.get(index + 1).copied().or(to), ..lost.interval };
            if reader.readable().iter().any(|interval| interval.overlaps(&part)) {
                continue;
            }
            let union = |grants: &[&CurrentGrant]| View::new(grants.iter().flat_map(|one| one.view.scopes()).cloned());
            let owed = Vec::from_iter(owed.iter().copied().filter(|one| start_of(one) <= start));
            let (widest, together) = (union(&[&later[..], &owed].concat()), union(&owed));
            let each_alone = owed.iter().map(|one| (&one.view, one.since.min(start_of(one))));
            let choices = [(&widest, start), (&together, start)].into_iter().chain(each_alone);
            let mut allowed = choices.filter(|(view, _)| !view.scopes().is_empty() && limits.allow(view, false));
            if let Some(held) = allowed.find_map(|(view, earliest)| self.substitute_interval(view, earliest, part)) {
                self.make_stale(held.interval.view, &held.prefixes);
                reader.add_closed(IntervalRecord { closed_at: lost.closed_at, is_history: lost.is_history, ..held });
            }
        }
    }

    /// An interval on `view` for as much of the period of `lost` as can be read in it. A key that was made before
    /// `earliest` would open events that the reader was never granted.
    fn substitute_interval(&mut self, view: &View, earliest: u64, lost: AccessInterval) -> Option<IntervalRecord> {
        if self.stream.settings.broker.is_some() {
            return Some(IntervalRecord::new(AccessInterval { view: self.want_for_past(view), ..lost }));
        }
        let (slice, stream) = (self.live_slice(view)?, &self.stream);
        let first_key = |prefix: &Prefix| {
            let raises = stream.prefixes_above(prefix).filter(|one| one.view == slice.view).flat_map(|one| &one.raises);
            let starts = stream.views[&slice.view].keys.values().map(|key| key.from_policy);
            starts.chain(raises.map(|raise| raise.policy)).filter(|start| earliest <= *start).min().unwrap_or(u64::MAX)
        };
        let start = slice.prefixes.iter().map(first_key).max().unwrap_or_else(|| first_key(Prefix::empty()));
        // A batch under `pairwise-mac` convinces a reader only in the view that it read then.
        let keys = stream.views[&slice.view].keys.values();
        let tagged = keys.filter(|key| key.stack.is_pairwise() && Some(key.from_policy) < lost.to);
        let start = tagged.map(|key| key.end.map_or(u64::MAX, |end| end.policy)).fold(start, u64::max);
        (Some(start) < lost.to).then(|| self.interval_on(&slice, view, start.max(lost.from), lost.to))
    }

    /// Adds intervals on `past`, back to its oldest key. A subscriber reads one view at a time, so they fill only the
    /// periods that the reader's others leave; only the full view, which includes them all, may overlap them.
    fn give_history(&mut self, reader: &mut ReaderRecord, (past, granted): (&Slice, &View), present: &Slice) {
        let from = self.stream.views[&past.view].first_provable_key().map_or(self.stamp.policy, |key| key.from_policy);
        let to = reader.current_interval().map_or(from, |held| held.interval.from);
        let periods = match past.view {
            ViewId::FULL if past.prefixes.is_empty() => Vec::from_iter((from < to).then_some(from..to)),
            _ => reader.unread_periods(from, to),
        };
        for period in periods {
            let held = self.interval_on(past, granted, period.start, Some(period.end));
            if !reader.readable().contains(&held.interval) {
                reader.add_closed(IntervalRecord { closed_at: Some(self.stamp.at), is_history: true, ..held });
                (past != present).then(|| self.make_stale(past.view, &past.prefixes));
            }
        }
    }
}
