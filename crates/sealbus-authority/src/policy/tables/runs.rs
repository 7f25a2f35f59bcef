//! The records of a stream's runs.

use std::collections::{BTreeMap, BTreeSet};

use sealbus_model::{RunId, SignerId, Time, ViewId};
use sealbus_proto::wire::snapshot::ListedRun;
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use crate::state::{Record, Records};

/// One stream's runs, by their publishers.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct StreamRuns(pub(crate) Records<SignerId, RecentRuns>);

/// One publisher's runs that are still going, and its last few. The highest is its *mark*, and a home's stays however
/// old it is.
///
/// A row of an earlier format has all of a stream's publishers in one such record.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct RecentRuns {
    /// In the order of their ids.
    pub(crate) listed: Vec<ListedRun>,
    /// How many events each of those runs has kept from each view. It is apart from the list, which subscribers get.
    pub(crate) withheld: BTreeMap<RunId, Vec<(ViewId, u64)>>,
}

/// What a publisher's runs can be found by.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RunTag {
    Policy(u64),
    Withholds,
    /// A run that is not the mark, with when it ended. A live one comes last.
    BelowMark(Time, RunId),
    /// The end of the range of `BelowMark`.
    Last,
    /// When the last run of a node in memory ended. One that is live comes last.
    Instance(Time),
}

impl Stored for RecentRuns {
    const KIND: [u8; 4] = *b"runs";
}

impl Record for StreamRuns {
    type Tag = ();
}

impl Record for RecentRuns {
    type Tag = RunTag;

    fn tags(&self) -> BTreeSet<RunTag> {
        let (mark, of_instance) = (self.mark(), self.listed.iter().filter(|run| run.publisher.instance > 0));
        let others = self.listed.iter().filter(|run| Some(run.run) != mark);
        (self.listed.iter().map(|run| RunTag::Policy(run.policy)))
            .chain(others.map(|run| RunTag::BelowMark(run.ended_at.unwrap_or(Time::MAX), run.run)))
            .chain(of_instance.map(|run| run.ended_at.unwrap_or(Time::MAX)).max().map(RunTag::Instance))
            .chain((!self.withheld.is_empty()).then_some(RunTag::Withholds))
            .collect()
    }
}

impl RecentRuns {
    /// Several nodes' runs in one record, as they are stored.
    pub(crate) fn joined<'a>(each: impl Iterator<Item = &'a Self>) -> Self {
        each.fold(Self::default(), |mut all, own| {
            all.listed.extend_from_slice(&own.listed);
            all.withheld.extend(own.withheld.clone());
            all
        })
    }

    /// The run with the highest number.
    pub(in crate::policy) fn mark(&self) -> Option<RunId> {
        self.listed.iter().filter(|run| run.serial > 0).max_by_key(|run| run.serial).map(|run| run.run)
    }

    /// Adds a run, or replaces the one with its id.
    pub(in crate::policy) fn put(&mut self, run: ListedRun) {
        match self.listed.binary_search_by_key(&run.run, |known| known.run) {
            Ok(index) => self.listed[index] = run,
            Err(index) => self.listed.insert(index, run),
        }
    }
}

impl StreamRuns {
    /// Every run, in the order of their publishers and then of their ids.
    pub(crate) fn listed(&self) -> impl Iterator<Item = &ListedRun> {
        self.0.values().flat_map(|runs| &runs.listed)
    }
}

impl From<RecentRuns> for StreamRuns {
    fn from(RecentRuns { listed, mut withheld }: RecentRuns) -> Self {
        let mut all = Self::default();
        for run in listed {
            all.0.update_or_default(run.publisher, |own| {
                own.withheld.extend(withheld.remove_entry(&run.run));
                own.put(run);
            });
        }
        all
    }
}
