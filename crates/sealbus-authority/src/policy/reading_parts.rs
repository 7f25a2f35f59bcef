//! What a reader of a partitioned stream is told of its prefixes, and of the publishers and erasures that overlap them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use sealbus_crypto::PseudonymKeys;
use sealbus_model::{MAX_PREFIXES, NodeId, Partitioning, Prefix, TagPath, View, ViewId};
use sealbus_proto::wire::snapshot::{Erasure, HeldPrefix, Keyed, LaneEnd, Part, ReadPartitions, ReadPrefix, Tail};

use super::prefix_keys::meet;
use super::tables::{IntervalRecord, KeyVersion, PrefixRecord, PublisherRecord, ReaderRecord, Stream};

/// One reader of a partitioned stream.
#[derive(Clone, Copy)]
pub(super) struct PartReading<'a> {
    stream: &'a Stream,
    fields: &'a Partitioning,
    intervals: &'a [IntervalRecord],
}

impl<'a> PartReading<'a> {
    /// `None` unless the stream is partitioned.
    pub(super) fn new(stream: &'a Stream, reader: &'a ReaderRecord) -> Option<Self> {
        Some(Self { stream, fields: stream.settings.partition_by.as_ref()?, intervals: &reader.intervals })
    }

    /// Whether some interval is limited to prefixes.
    pub(super) fn has_prefixes(&self) -> bool {
        self.intervals.iter().any(|held| !held.prefixes.is_empty())
    }

    pub(super) fn rights(self) -> ReadPartitions {
        let part = |((view, id), held): ((ViewId, u64), &IntervalRecord)| {
            let shown = &self.stream.views[&view].view;
            let has_pseudonyms = shown.scopes().iter().any(|scope| scope.pseudonyms.is_some());
            let read = |prefix: &Prefix| {
                let (path, tag_key) = self.stream.locate(view, prefix);
                let is_plain = self.fields.is_plain_from(if has_pseudonyms { 0 } else { prefix.depth() }, shown);
                ReadPrefix { prefix: prefix.clone(), path, tag_key: is_plain.then_some(tag_key) }
            };
            // A grant may fix a value that it hides, or shows only as a pseudonym.
            let hide = |one: ReadPrefix| {
                let keys = PseudonymKeys::derive(&self.stream.pseudonym_seed, [shown]);
                let seen = self.fields.seen_in(&one.prefix, shown, &keys);
                ReadPrefix { prefix: seen.unwrap_or(one.prefix), ..one }
            };
            Part { view, id, prefixes: held.held_prefixes().iter().map(read).map(hide).collect() }
        };
        let parts = self.intervals.iter().map(|held| ((held.interval.view, held.interval.part), held));
        let closed_at = self.intervals.iter().filter_map(|held| held.interval.to.zip(held.closed_at));
        ReadPartitions {
            fields: self.fields.clone(),
            parts: BTreeMap::from_iter(parts).into_iter().map(part).collect(),
            closed_at: BTreeSet::from_iter(closed_at).into_iter().collect(),
        }
    }

    /// The generations of its prefixes that it holds under one key of a view.
    pub(super) fn held_prefixes(self, view: ViewId, key: &KeyVersion) -> Vec<HeldPrefix> {
        let mut periods = BTreeMap::<&Prefix, Vec<Range<u64>>>::new();
        for held in self.intervals.iter().filter(|held| held.withdrawal.is_none() && held.interval.view == view) {
            held.prefixes.iter().for_each(|prefix| periods.entry(prefix).or_default().push(period_of(held)));
        }
        let kept = periods.into_iter().filter(|(prefix, _)| self.stream.erased_by(prefix).is_none());
        kept.flat_map(|(prefix, periods)| self.stream.held_prefixes((view, key), prefix, &periods)).collect()
    }

    /// The publishers that have ever overlapped one of its prefixes.
    pub(super) fn publishers(self) -> BTreeSet<NodeId> {
        self.prefixes().into_iter().flat_map(|prefix| self.stream.publishers_of(prefix)).collect()
    }

    /// The policy versions under which a publisher overlaps what it reads. Its first interval counts from the
    /// beginning, since a run may not have heard of that.
    pub(super) fn periods_of(self, publisher: &PublisherRecord) -> Vec<Range<u64>> {
        let first = self.intervals.iter().map(|held| held.interval.from).min();
        let mut periods = Vec::new();
        for (held, reach) in
            self.intervals.iter().flat_map(|held| publisher.reach.iter().map(move |reach| (held, reach)))
        {
            let (own, theirs) = (period_of(held), reach.period());
            let own = if Some(own.start) == first { 0..own.end } else { own };
            let overlaps = |prefix: &Prefix| reach.prefixes.iter().any(|other| other.overlaps(prefix));
            if meet(&own, &theirs) && held.held_prefixes().iter().any(overlaps) {
                periods.push(own.start.max(theirs.start)..own.end.min(theirs.end));
            }
        }
        crate::audit::join_ranges(periods.into_iter())
    }

    /// The part of a publisher's grants that can match events of its prefixes.
    pub(super) fn own_part_of(self, allowed: &View) -> View {
        allowed.reachable_by(&self.fields.view_of(self.prefixes()))
    }

    /// The part of a run's tail that is under its prefixes. If that is long, it has only the lanes of those themselves.
    pub(super) fn own_tail(self, tail: &Tail) -> Tail {
        let Tail::Lanes { lanes, last_loss } = tail else { return tail.clone() };
        let paths =
            self.intervals.iter().flat_map(|held| self.stream.paths_of(held.interval.view, held.held_prefixes()));
        let paths = BTreeSet::from_iter(paths);
        let under = |path: &TagPath| -> &[LaneEnd] {
            let rest = &lanes[lanes.partition_point(|lane| lane.path < *path)..];
            &rest[..rest.partition_point(|lane| path.contains(&lane.path))]
        };
        let most =
            if paths.iter().map(|path| under(path).len()).sum::<usize>() <= MAX_PREFIXES { MAX_PREFIXES } else { 1 };
        let own = paths
            .iter()
            .flat_map(|path| under(path).iter().take(most).filter(move |lane| most > 1 || lane.path == *path));
        let own = BTreeMap::from_iter(own.map(|lane| (lane.path, *lane)));
        Tail::Lanes { lanes: own.into_values().collect(), last_loss: *last_loss }
    }

    /// The erasures of what it could have read, in the order of their keys.
    pub(super) fn erasures(self) -> Vec<Erasure> {
        let overlapping = |prefix| self.stream.prefixes_above(prefix).chain(self.stream.erased_below(prefix));
        let records = BTreeMap::from_iter(self.prefixes().into_iter().flat_map(overlapping).map(|one| (one.path, one)));
        let mut all = Vec::from_iter(records.into_values().filter_map(|record| self.erasure(record)));
        all.sort_by_key(Keyed::key);
        all
    }

    /// One erasure as it sees it. `None` if it could have read nothing of that.
    pub(super) fn erasure(self, record: &PrefixRecord) -> Option<Erasure> {
        let (policy, erased) = (record.erased?.policy, &record.prefix);
        let seen_in = |held: &IntervalRecord| {
            let view = &self.stream.views[&held.interval.view].view;
            let seen =
                self.fields.seen_in(erased, view, &PseudonymKeys::derive(&self.stream.pseudonym_seed, [view]))?;
            Some((held.interval.view, seen))
        };
        let could_read = |held: &&IntervalRecord| {
            held.withdrawal.is_none()
                && held.interval.from < policy
                && held.held_prefixes().iter().any(|prefix| prefix.overlaps(erased))
        };
        let views = BTreeMap::from_iter(self.intervals.iter().filter(could_read).filter_map(seen_in));
        let paths = views.keys().map(|view| self.stream.locate(*view, erased).0).collect();
        // A pseudonym is never shown beside the value that it stands for. Otherwise the fullest form is.
        let rank = |seen: &&Prefix| {
            let shown = || seen.values().iter().zip(erased.values()).filter(|(value, _)| !value.is_empty());
            (shown().any(|(value, plain)| value != plain), shown().count())
        };
        let seen = views.values().max_by_key(rank)?.clone();
        Some(Erasure { policy, paths, seen })
    }

    fn prefixes(self) -> BTreeSet<&'a Prefix> {
        self.intervals.iter().flat_map(IntervalRecord::held_prefixes).collect()
    }
}

fn period_of(held: &IntervalRecord) -> Range<u64> {
    held.interval.from..held.interval.to.unwrap_or(u64::MAX)
}
