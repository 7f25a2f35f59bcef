//! What a subscriber's snapshot says of a partitioned stream: the lanes that it reads, and what has been erased.

use std::collections::{BTreeMap, HashMap};

use sealbus_model::{Filter, MAX_PREFIXES, Partitioning, Prefix, Scope, Tag, TagPath, Time, View, ViewId};

use crate::wire::demand::Lane;
use crate::wire::notice::Notice;
use crate::wire::snapshot::{AccessInterval, Erasure, Keyed, ReadPartitions, ReadPrefix, ReadRights, SortedList};

/// The name of one erasure.
pub(super) type ErasureId = (u64, Tag);

/// A subscriber's prefixes and erasures. It has none in a stream without partitions.
pub(super) struct Partitions {
    rights: Option<ReadPartitions>,
    /// The lanes of each part, in order.
    lanes: BTreeMap<(ViewId, u64), Vec<Lane>>,
    erasures: SortedList<Erasure>,
    /// Each erasure, by the last tag of each of its paths.
    erased: HashMap<Tag, ErasureId>,
}

impl Partitions {
    pub(super) fn new(read: &ReadRights) -> Self {
        let tags = |order: &Erasure| {
            Vec::from_iter(order.paths.iter().flat_map(|path| path.tags().last()).map(|tag| (*tag, order.key())))
        };
        let (rights, erasures) = (read.partitions.clone(), read.erasures.clone());
        let mut this =
            Self { rights, lanes: BTreeMap::new(), erased: erasures.iter().flat_map(tags).collect(), erasures };
        this.narrow(&[]);
        this
    }

    pub(super) fn fields(&self) -> Option<&Partitioning> {
        self.rights.as_ref().map(|rights| &rights.fields)
    }

    /// Has it read only the lanes below its prefixes that a subscriber's own filters name, where it can find their tags.
    pub(super) fn narrow(&mut self, filters: &[Filter]) {
        let Some(ReadPartitions { fields, parts, .. }) = &self.rights else { return };
        let scopes = filters.iter().map(|filter| Scope { filter: Some(filter.clone()), ..Scope::default() });
        let named = fields.split(&View::new(scopes)).prefixes;
        for named in [&named[..], &[]] {
            let of_part = |view, prefixes: &[ReadPrefix]| {
                let mut lanes = Vec::from_iter(prefixes.iter().flat_map(|prefix| lanes_under(view, prefix, named)));
                lanes.sort_unstable_by_key(|lane| lane.path);
                lanes
            };
            self.lanes = parts.iter().map(|part| ((part.view, part.id), of_part(part.view, &part.prefixes))).collect();
            if self.narrowed().len() <= MAX_PREFIXES {
                return;
            }
        }
    }

    /// The lanes that are read in an interval, in order. None is below another.
    pub(super) fn lanes_of(&self, interval: &AccessInterval) -> Vec<Lane> {
        let whole = Lane { view: interval.view, granted: TagPath::EMPTY, path: TagPath::EMPTY };
        let listed = self.lanes.get(&(interval.view, interval.part)).cloned();
        listed.unwrap_or_else(|| Vec::from_iter((interval.part == 0).then_some(whole)))
    }

    /// The lanes that the subscriber's filters have put in place of its prefixes, in order.
    pub(super) fn narrowed(&self) -> Vec<Lane> {
        let mut all = Vec::from_iter(self.lanes.values().flatten().filter(|lane| lane.path != lane.granted).copied());
        all.sort_unstable();
        all.dedup();
        all
    }

    /// The lanes to name to a relay: the narrowed ones, and those of the present interval, which it may not know of.
    pub(super) fn to_ask_for<'a>(&self, intervals: impl Iterator<Item = &'a AccessInterval>) -> Vec<Lane> {
        let present = intervals.filter(|interval| interval.to.is_none()).flat_map(|interval| self.lanes_of(interval));
        present.filter(|lane| !lane.path.is_empty() && lane.path == lane.granted).chain(self.narrowed()).collect()
    }

    /// When the policy version at which an interval ends was made.
    pub(super) fn closed_at(&self, policy: u64) -> Option<Time> {
        self.rights.as_ref()?.closed_at.iter().find(|(own, _)| *own == policy).map(|(_, at)| *at)
    }

    /// The order that erases this partition, if there is one.
    pub(super) fn erasure_of(&self, path: &TagPath) -> Option<ErasureId> {
        path.tags().iter().filter(|_| !self.erased.is_empty()).find_map(|tag| self.erased.get(tag)).copied()
    }

    /// The orders that came after this policy version.
    pub(super) fn erasures_after(&self, policy: u64) -> impl Iterator<Item = ErasureId> {
        self.erasures.iter().filter(move |order| order.policy > policy).map(Keyed::key)
    }

    pub(super) fn notice_of(&self, id: ErasureId) -> Option<Notice> {
        let values = self.erasures.get(id)?.seen.values().iter().cloned();
        Some(Notice::Erased { values: self.fields()?.names().zip(values).collect() })
    }
}

/// The lanes of the `named` prefixes that lie below a granted one, or else its own.
fn lanes_under(view: ViewId, ReadPrefix { prefix, path, tag_key }: &ReadPrefix, named: &[Prefix]) -> Vec<Lane> {
    let lane = |below: &Prefix| {
        let (mut key, mut own) = (tag_key.clone()?, *path);
        for value in below.values().iter().skip(path.depth()) {
            let tag;
            (key, tag) = key.child(value);
            own = own.child(tag);
        }
        Some(Lane { view, granted: *path, path: own })
    };
    let lanes = Vec::from_iter(named.iter().filter(|below| prefix.contains(below)).filter_map(lane));
    if lanes.is_empty() { vec![Lane { view, granted: *path, path: *path }] } else { lanes }
}
