//! The record of a stream's reader.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sealbus_model::{Prefix, Time, View, ViewId};
use sealbus_proto::wire::snapshot::{AccessInterval, Withdrawal, WithdrawnInterval};
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use crate::state::Record;

/// How long a subscription that is running when its grant is narrowed may go on reading its backlog in the wider view.
pub const NARROWING_GRACE: Duration = Duration::from_secs(60);

/// One member's access to a stream, now and in the past.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ReaderRecord {
    /// The policy version since which it has been a reader without a break.
    pub(crate) granted_since: u64,
    /// When that began. `None` in a record from before this was kept.
    #[serde(default)]
    pub(crate) granted_at: Option<Time>,
    /// When its present view next narrows because a grant expires, if one does.
    pub(crate) until: Option<Time>,
    /// Which view it reads under which policy versions. Exactly one interval has no end.
    #[serde(rename = "holds")]
    pub(crate) intervals: Vec<IntervalRecord>,
    /// Grants whose history this reader has already been given.
    pub(in crate::policy) history_given: BTreeSet<u64>,
    /// For each of its grants, the policy version since which it has had it.
    #[serde(default)]
    pub(in crate::policy) grants_since: BTreeMap<u64, u64>,
    /// The view of each template that it holds, and in a partitioned stream of each grant. It is sealed meanwhile.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(in crate::policy) filled_views: Vec<ViewId>,
    /// Whether it has ever held a pinned grant. Its past then goes to no other node of its member.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(in crate::policy) was_pinned: bool,
}

/// One access interval of a reader, with how it came about and how it ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct IntervalRecord {
    #[serde(rename = "hold")]
    pub(crate) interval: AccessInterval,
    /// When it was closed. `None` for the present interval.
    pub(crate) closed_at: Option<Time>,
    /// Whether a grant with history gave it. If so, it is withdrawn with that grant.
    pub(crate) is_history: bool,
    /// What the reader's keys let through, in a mesh or for some prefixes. `None` if that is all of the view.
    pub(crate) granted: Option<View>,
    /// The prefixes to which it is limited. Empty for a whole view.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) prefixes: Vec<Prefix>,
    /// Set once the reader's grants have been narrowed, and do not cover it.
    #[serde(default)]
    pub(crate) withdrawal: Option<Withdrawal>,
}

/// What a reader can be found by.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ReaderTag {
    /// The view of its present interval, or of one of its templates.
    Reads(ViewId),
    /// A prefix of one of its intervals, which is the empty one for a whole view.
    Holds(Prefix),
    Due(Time),
    HasWithdrawal,
}

impl Stored for ReaderRecord {
    const KIND: [u8; 4] = *b"read";
}

impl Record for ReaderRecord {
    type Tag = ReaderTag;

    fn tags(&self) -> BTreeSet<ReaderTag> {
        let reads = self.current_interval().map(|held| ReaderTag::Reads(held.interval.view));
        let withdrawal = self.intervals.iter().find_map(|held| held.withdrawal).map(|_| ReaderTag::HasWithdrawal);
        [reads, self.next_deadline().map(ReaderTag::Due), withdrawal]
            .into_iter()
            .flatten()
            .chain(self.filled_views.iter().copied().map(ReaderTag::Reads))
            .chain(self.intervals.iter().flat_map(IntervalRecord::held_prefixes).cloned().map(ReaderTag::Holds))
            .collect()
    }
}

impl IntervalRecord {
    pub(crate) fn new(interval: AccessInterval) -> Self {
        Self { interval, closed_at: None, is_history: false, granted: None, prefixes: Vec::new(), withdrawal: None }
    }

    pub(in crate::policy) fn is_in_mesh(&self) -> bool {
        self.granted.is_some() && self.prefixes.is_empty()
    }

    /// Its prefixes, which for a whole view is the empty one.
    pub(in crate::policy) fn held_prefixes(&self) -> &[Prefix] {
        if self.prefixes.is_empty() { std::slice::from_ref(Prefix::empty()) } else { &self.prefixes }
    }
}

impl ReaderRecord {
    /// When its view next narrows, or its time to cross over from a wider one ends.
    pub(super) fn next_deadline(&self) -> Option<Time> {
        let crossings = self.intervals.iter().filter_map(|held| held.withdrawal).filter(|one| one.is_crossing);
        crossings.map(|one| one.at + NARROWING_GRACE).chain(self.until).min()
    }

    /// A reader that has this one interval, and no grants behind it.
    pub(crate) fn with_only(interval: AccessInterval) -> Self {
        Self { intervals: vec![IntervalRecord::new(interval)], ..Self::default() }
    }

    /// The interval that has no end.
    pub(in crate::policy) fn current_interval(&self) -> Option<&IntervalRecord> {
        self.intervals.iter().find(|held| held.interval.to.is_none())
    }

    /// The intervals whose keys the reader is given.
    pub(crate) fn readable(&self) -> Vec<AccessInterval> {
        self.intervals.iter().filter(|held| held.withdrawal.is_none()).map(|held| held.interval).collect()
    }

    /// The intervals that have been taken back.
    pub(crate) fn withdrawn(&self) -> Vec<WithdrawnInterval> {
        self.intervals
            .iter()
            .filter_map(|held| Some(WithdrawnInterval { interval: held.interval, withdrawal: held.withdrawal? }))
            .collect()
    }
}

/// A reader's intervals, including withdrawn ones.
pub(crate) fn all_intervals(reader: &ReaderRecord) -> Vec<AccessInterval> {
    reader.intervals.iter().map(|held| held.interval).collect()
}
