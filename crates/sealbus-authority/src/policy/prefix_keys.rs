//! The keys and generations of prefixes, as a partitioned stream's publishers and readers are given them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use sealbus_model::{NodeId, Prefix, Tag, TagPath, ViewId};
use sealbus_proto::wire::snapshot::{Edits, Generation, HeldPrefix, Keyed, PublishPartitions, SealingPrefix};

use super::lists::edits_between;
use super::tables::{KeyVersion, PolicyMark, PrefixRecord, PublisherRecord, Stream};

/// The most generations in a policy that relays carry.
const MAX_CARRIED_GENERATIONS: usize = 256;

/// Which of its generations a publisher is told.
#[derive(Clone, Copy)]
pub(crate) enum Generations {
    All,
    Latest,
    /// A delta has their changes.
    None,
}

impl Stream {
    /// A publisher's prefixes, and the generations that overlap them. `None` unless the stream is partitioned.
    pub(super) fn publish_partitions(
        &self,
        publisher: &PublisherRecord,
        which: Generations,
    ) -> Option<PublishPartitions> {
        let fields = self.settings.partition_by.clone()?;
        let (told, listed_after) = match which {
            Generations::All => (self.overlapping(publisher, usize::MAX), 0),
            Generations::Latest => {
                let mut latest = self.overlapping(publisher, MAX_CARRIED_GENERATIONS + 1);
                latest.sort_by_key(|record| std::cmp::Reverse(record.changed));
                let listed_after = latest.get(MAX_CARRIED_GENERATIONS).map_or(0, |record| record.changed.policy);
                latest.truncate(MAX_CARRIED_GENERATIONS);
                (latest, listed_after)
            }
            Generations::None => (Vec::new(), 0),
        };
        let mut generations = Vec::from_iter(told.into_iter().map(PrefixRecord::generation));
        generations.sort_by_key(Keyed::key);
        Some(PublishPartitions {
            fields,
            prefixes: publisher.prefixes().to_vec(),
            generations: generations.into_iter().collect(),
            listed_after,
        })
    }

    /// What turns a publisher's generations in `old` into its present ones. `None` unless it has some in both.
    pub(crate) fn generation_edits(&self, old: &Self, id: NodeId) -> Option<Edits<Tag, Generation>> {
        let [had, has] = [old, self].map(|stream| stream.publishers.get(&id).filter(|one| !one.prefixes().is_empty()));
        let (had, has) = (had?, has?);
        if [had, has].iter().all(|one| one.prefixes()[0].is_empty()) {
            let changes = self.prefixes.changes_since(&old.prefixes);
            let told = changes.map(|(tag, was, is)| (*tag, [was, is].map(|one| one.map(PrefixRecord::generation))));
            return Some(told.filter(|(_, [was, is])| was != is).map(|(tag, [_, is])| (tag, is)).collect());
        }
        let all = |stream: &Self, own| {
            Vec::from_iter(stream.overlapping(own, usize::MAX).into_iter().map(PrefixRecord::generation))
        };
        Some(edits_between(all(old, had), all(self, has), Keyed::key))
    }

    /// The last policy that concerns a publisher.
    pub(super) fn due_to(&self, publisher: &PublisherRecord) -> PolicyMark {
        let Some(for_all) = self.changed_for_all else {
            return PolicyMark { policy: self.policy, head: self.policy_head };
        };
        let prefixes = self.overlapping(publisher, 1).into_iter().map(|record| record.changed);
        prefixes.chain(publisher.changed).fold(for_all, PolicyMark::max)
    }

    /// One of a publisher's prefixes under a view's present key. It has no key of its own unless `id` is given.
    pub(super) fn sealing_prefix(
        &self,
        (view, key): (ViewId, &KeyVersion),
        prefix: &Prefix,
        id: Option<NodeId>,
    ) -> SealingPrefix {
        let (path, tag_key) = self.locate(view, prefix);
        let generations = self.generations_at(&path, key, u64::MAX);
        let of_readers = || key.key.prefix_key().descend(path.tags().iter().copied().zip(generations.iter().copied()));
        let key = id.filter(|_| self.erased_by(prefix).is_none()).map(|id| of_readers().for_publisher(id));
        SealingPrefix { path, generations, tag_key, key }
    }

    /// Each generation of a prefix, under one key of a view, that seals anything in one of these periods.
    pub(super) fn held_prefixes(
        &self,
        (view, key): (ViewId, &KeyVersion),
        prefix: &Prefix,
        periods: &[Range<u64>],
    ) -> Vec<HeldPrefix> {
        let (path, end) = (self.locate(view, prefix).0, key.end.map_or(u64::MAX, |end| end.policy));
        let records = || path.tags().iter().filter_map(|tag| self.prefixes.get(tag));
        let raises = records().flat_map(|record| &record.raises).map(|raise| raise.policy);
        let bounds = raises.filter(|raised| (key.from_policy..end).contains(raised)).chain([key.from_policy, end]);
        let bounds = Vec::from_iter(BTreeSet::from_iter(bounds));
        let known_from = records().map(|record| record.known_from).max().unwrap_or(0);
        let wider = BTreeMap::from_iter(self.publishers_above(prefix));
        let hold = |own: Range<u64>| {
            let generations = self.generations_at(&path, key, own.start);
            let levels = || path.tags().iter().copied().zip(generations.iter().copied());
            let root = key.key.prefix_key();
            let of_publisher = |(id, publisher): (&&NodeId, &&PublisherRecord)| {
                let above = publisher
                    .reach
                    .iter()
                    .filter(|reach| meet(&reach.period(), &own))
                    .flat_map(|reach| &reach.prefixes);
                let depths = above.filter(|one| one.contains(prefix) && *one != prefix).map(Prefix::depth);
                let under =
                    |depth| root.descend(levels().take(depth)).for_publisher(**id).descend(levels().skip(depth));
                Vec::from_iter(BTreeSet::from_iter(depths).into_iter().map(|depth| (**id, depth as u8, under(depth))))
            };
            let (of_publishers, key) = (wider.iter().flat_map(of_publisher).collect(), root.descend(levels()));
            let to_policy = (own.end < u64::MAX).then_some(own.end);
            HeldPrefix { path, generations, from_policy: own.start, to_policy, key, of_publishers }
        };
        let all = bounds.windows(2).map(|pair| pair[0]..pair[1]);
        all.filter(|own| own.start >= known_from && periods.iter().any(|period| meet(period, own))).map(hold).collect()
    }

    /// The generation of each level of a path, under a key of its view and a policy version.
    fn generations_at(&self, path: &TagPath, key: &KeyVersion, policy: u64) -> Vec<u64> {
        let raised = |tag| self.prefixes.get(tag).map_or(0, |record| record.raised_by(policy));
        path.tags().iter().map(|tag| Generation::under_key_of(raised(tag), key.from_policy)).collect()
    }

    /// The records that overlap a publisher's prefixes, with at most this many of the latest below each.
    fn overlapping<'a>(&'a self, publisher: &'a PublisherRecord, most: usize) -> Vec<&'a PrefixRecord> {
        let of_prefix = |prefix| self.prefixes_above(prefix).chain(self.prefixes_below(prefix).rev().take(most));
        let mut all = Vec::from_iter(publisher.prefixes().iter().flat_map(of_prefix));
        all.sort_unstable_by_key(|record| record.path);
        all.dedup_by_key(|record| record.path);
        all
    }
}

pub(super) fn meet(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}
