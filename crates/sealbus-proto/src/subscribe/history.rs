//! Telling a new run from a replay, and finding the runs that are missing, by their numbers.

use std::ops::Range;

use sealbus_crypto::batch::RunLink;
use sealbus_model::{RunId, Time};

use crate::wire::position::{Absence, FinishedRun, RunHistory};
use crate::wire::snapshot::ListedRun;

/// How many finished runs are remembered by their ids, which tells a second run with one number from a replay.
const MAX_FINISHED: usize = 16;
/// The most separate ranges of unseen runs. Past it the lowest is given up.
const MAX_UNSEEN: usize = 1024;

impl RunHistory {
    /// The history of a subscription that starts now: every run up to the authority's mark is behind it, unless it is
    /// listed as unfinished. `listed` must be one publisher's numbered runs.
    pub(super) fn before_now(listed: &[&ListedRun]) -> Self {
        let mut history = Self::default();
        let first = listed.iter().map(|run| run.serial - 1).min();
        let latest = listed.iter().map(|run| run.end_sealed_at.unwrap_or(run.began_at)).max();
        let mut listed = listed.to_vec();
        listed.sort_by_key(|run| run.serial);
        for &ListedRun { serial, run, end_sealed_at, .. } in listed {
            match end_sealed_at {
                Some(sealed_at) => history.finish(FinishedRun { serial, run, sealed_at }),
                None if serial > history.highest => history.unseen.push((serial..serial + 1, Absence::Excused)),
                None => {}
            }
            history.highest = serial;
        }
        // Earlier runs are not listed, so a batch of one counts as new only if it is later than all that are.
        history.evicted = first.zip(latest);
        history
    }

    /// Whether nothing has been seen of any run with this number.
    pub(crate) fn is_unseen(&self, serial: u64) -> bool {
        serial > self.highest || self.absence(serial).is_some()
    }

    pub(crate) fn is_reported(&self, serial: u64) -> bool {
        self.absence(serial) == Some(Absence::Reported)
    }

    /// Whether some runs are owed, and no notice has named them.
    pub(super) fn has_owed(&self) -> bool {
        self.unseen.iter().any(|(_, absence)| matches!(absence, Absence::Owed { .. }))
    }

    pub(crate) fn has_finished(&self, run: RunId) -> bool {
        self.finished.iter().any(|finished| finished.run == run)
    }

    /// Whether a run that is not open, and whose number has been seen, has been read to its end. If not, it is a second
    /// run with that number, or one that was under way before the subscription.
    pub(crate) fn has_read(&self, serial: u64, run: RunId, sealed_at: Time) -> bool {
        self.has_finished(run) || self.evicted.is_some_and(|(highest, latest)| serial <= highest && sealed_at <= latest)
    }

    /// Records the first sight of a run. `absence` is what it means if runs before it are missing.
    pub(super) fn see(&mut self, RunLink { serial, previous, .. }: RunLink, absence: Absence) {
        let void_from = previous.map_or(0, |previous| previous.serial) + 1;
        self.skip_to(void_from, absence);
        self.highest = self.highest.max(serial);
        self.replace(void_from..serial + 1, None);
        // A later run came first, by another route, and could not tell that these were over before the start.
        if let Some((_, lower @ Absence::Owed { .. })) = self.unseen.iter_mut().find(|(part, _)| part.end == void_from)
            && absence == Absence::Excused
        {
            *lower = absence;
        }
    }

    /// Records that a run has been read from its beginning, if one is given.
    pub(super) fn follow_from(&mut self, serial: Option<u64>) {
        self.followed_from = self.followed_from.into_iter().chain(serial).min();
    }

    /// Whether the run began after one that was read from its beginning, so that every run between them is owed.
    pub(super) fn follows_read_run(&self, serial: u64) -> bool {
        self.followed_from.is_some_and(|first| first < serial)
    }

    /// Records that a notice has named this run. The unseen runs before it are owed, unless their number is at most
    /// `excused_through`.
    pub(crate) fn report(&mut self, serial: u64, excused_through: u64) {
        if self.followed_from.is_none() {
            self.skip_to(serial.min(excused_through.saturating_add(1)), Absence::Excused);
        }
        self.skip_to(serial, Absence::Owed { found_at: Time::MIN, run: None });
        if self.is_unseen(serial) {
            self.highest = self.highest.max(serial);
            self.replace(serial..serial + 1, Some(Absence::Reported));
        }
    }

    pub(super) fn finish(&mut self, run: FinishedRun) {
        if !self.has_finished(run.run) {
            self.finished.push(run);
        }
        if self.finished.len() > MAX_FINISHED {
            let oldest = self.finished.remove(0);
            self.evict((oldest.serial, oldest.sealed_at));
        }
    }

    /// Marks as reported the owed runs that were found missing before `due`, and returns an item for each range: the
    /// run's id, or `None` if there are several.
    pub(super) fn take_owed(&mut self, due: Time) -> Vec<Option<RunId>> {
        let (excess, mut owed) = (self.unseen.len().saturating_sub(MAX_UNSEEN), Vec::new());
        for (index, (serials, absence)) in self.unseen.iter_mut().enumerate() {
            if let Absence::Owed { found_at, run } = *absence
                && (found_at < due || index < excess)
            {
                owed.push(run.filter(|_| serials.end - serials.start == 1));
                *absence = Absence::Reported;
            }
        }
        self.unseen.drain(..excess);
        owed
    }

    /// Adds all that another machine has seen of the same log.
    pub(crate) fn merge(&mut self, other: &Self) {
        let with_rest = |history: &Self| {
            let rest = (history.highest.saturating_add(1)..u64::MAX, Absence::Excused);
            Vec::from_iter(history.unseen.iter().take(MAX_UNSEEN).cloned().chain([rest]))
        };
        let (own, others, highest) = (with_rest(self), with_rest(other), self.highest.max(other.highest));
        let pairs = own.iter().flat_map(|own| others.iter().map(move |other| (own, other)));
        let common = pairs.map(|((one, first), (other, second))| {
            (one.start.max(other.start)..one.end.min(other.end), *first.max(second))
        });
        self.unseen =
            common.filter(|(serials, _)| !serials.is_empty() && serials.start <= highest).take(MAX_UNSEEN).collect();
        self.highest = highest;
        self.follow_from(other.followed_from);
        (!other.instances.is_empty()).then(|| self.instances.merge(&other.instances));
        other.evicted.into_iter().for_each(|evicted| self.evict(evicted));
        for run in other.finished.iter().take(MAX_FINISHED) {
            if !self.has_read(run.serial, run.run, run.sealed_at) {
                self.finish(*run);
            }
        }
    }

    fn absence(&self, serial: u64) -> Option<Absence> {
        self.unseen.iter().find(|(serials, _)| serials.contains(&serial)).map(|(_, absence)| *absence)
    }

    /// Records that the numbers above the highest and below `end` exist, and are unseen.
    fn skip_to(&mut self, end: u64, absence: Absence) {
        if self.highest.saturating_add(1) < end {
            self.unseen.push((self.highest + 1..end, absence));
            self.highest = end - 1;
        }
    }

    /// Takes these numbers out of `unseen`, and puts them back with another meaning if one is given.
    fn replace(&mut self, serials: Range<u64>, absence: Option<Absence>) {
        let outside = |(unseen, absence): (Range<u64>, Absence)| {
            let lower = match absence {
                Absence::Owed { found_at, .. } if serials.start < unseen.end => Absence::Owed { found_at, run: None },
                other => other,
            };
            [(unseen.start..unseen.end.min(serials.start), lower), (unseen.start.max(serials.end)..unseen.end, absence)]
        };
        let kept = std::mem::take(&mut self.unseen).into_iter().flat_map(outside);
        self.unseen = kept
            .chain(absence.map(|absence| (serials.clone(), absence)))
            .filter(|(part, _)| !part.is_empty())
            .collect();
        self.unseen.sort_by_key(|(part, _)| part.start);
        self.unseen.dedup_by(|next, kept| {
            ((kept.0.end, kept.1) == (next.0.start, next.1)).then(|| kept.0.end = next.0.end).is_some()
        });
    }

    fn evict(&mut self, (serial, sealed_at): (u64, Time)) {
        let (highest, latest) = self.evicted.unwrap_or((0, Time::MIN));
        self.evicted = Some((highest.max(serial), latest.max(sealed_at)));
    }
}
