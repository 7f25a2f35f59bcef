//! Who could read a stream at some time, going by the audit log alone.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use sealbus_model::{StreamName, Time, View};

use super::log::{AuditEntry, kind};

/// One member's or broker's access, from one change of it to the next.
#[derive(Debug, Clone, PartialEq)]
pub struct AccessPeriod {
    pub who: String,
    pub view: View,
    /// When the access began, or how far back history reaches.
    pub from: Time,
    /// When the access ended. `None` while it lasts.
    pub to: Option<Time>,
    /// Whether the access was given only at `to`, for what had been published until then.
    pub is_history: bool,
}

/// A collector of audit entries that works out who could read one stream in one period.
pub struct AccessHistory {
    stream: StreamName,
    period: RangeInclusive<Time>,
    open: BTreeMap<String, AccessPeriod>,
    closed: Vec<AccessPeriod>,
    /// Whether the log mentions the stream at all.
    pub is_known: bool,
    /// Whether publishers chose, in the period, what each event showed to other domains.
    pub had_shares: bool,
    /// The spans whose entries a restore lost. The last may have no end yet.
    lost: Vec<(Time, Option<Time>)>,
}

impl AccessHistory {
    pub fn new(stream: StreamName, period: RangeInclusive<Time>) -> Self {
        let (open, closed, lost) = Default::default();
        Self { stream, period, open, closed, is_known: false, had_shares: false, lost }
    }

    /// Takes in the next entry of the log.
    pub fn take(&mut self, AuditEntry { time, fact, .. }: AuditEntry) {
        let (time, since, is_meant) =
            (time.0, fact.since.map(|since| since.0), fact.stream.as_ref() == Some(&self.stream));
        match (fact.kind.as_str(), fact.who, since) {
            (kind::RESTORE, _, Some(since)) => self.lost.push((since, None)),
            // Until the recovery, nodes went on with what the lost authority had given them.
            (kind::RECOVERY, ..) => self.lost.iter_mut().for_each(|(_, end)| _ = end.get_or_insert(time)),
            _ if !is_meant => {}
            (kind::STREAM, ..) => {
                let stays = self.had_shares && time > *self.period.start();
                self.had_shares = stays || (time <= *self.period.end() && fact.share_per_event == Some(true));
                self.is_known = true;
            }
            (kind::ACCESS, Some(who), _) => {
                self.closed.extend(self.open.remove(&who).map(|ended| AccessPeriod { to: Some(time), ..ended }));
                let begun = |view| (who.clone(), AccessPeriod { who, view, from: time, to: None, is_history: false });
                self.open.extend(fact.view.map(begun));
            }
            (kind::HISTORY, Some(who), Some(from)) => {
                self.closed.extend(fact.view.map(|view| AccessPeriod {
                    who,
                    view,
                    from,
                    to: Some(time),
                    is_history: true,
                }));
            }
            _ => {}
        }
    }

    /// The times in or around the period whose entries were lost with a database.
    pub fn unrecorded(&self) -> impl Iterator<Item = (Time, Option<Time>)> {
        self.lost.iter().copied().filter(|(from, to)| meets(&self.period, *from, *to))
    }

    /// The access that overlaps the period, sorted by name and then by time.
    pub fn readings(&self) -> Vec<&AccessPeriod> {
        let all = self.closed.iter().chain(self.open.values());
        let mut all: Vec<&AccessPeriod> = all.filter(|one| meets(&self.period, one.from, one.to)).collect();
        all.sort_by_key(|one| (&one.who, one.from));
        all
    }
}

fn meets(period: &RangeInclusive<Time>, from: Time, to: Option<Time>) -> bool {
    from <= *period.end() && to.is_none_or(|to| to >= *period.start())
}
