//! A run's part in a partitioned stream: finding each event's partition, and the tags and keys of its chunks.

use std::collections::HashSet;

use sealbus_crypto::batch::{Audience, BatchHeader, Chunk, ChunkHeader, LaneState, Levels, Payload, Table};
use sealbus_crypto::stack::Transforms;
use sealbus_model::{MAX_LEVELS, ParsedEvent, PartitionValues, Tag, TagPath, ViewId};

use super::error::PublishError;
use crate::wire::snapshot::{Generation, Keyed, PublishPartitions, SealingPrefix, SealingView};

/// The most prefixes that a switch names. Past that it names their views.
const MAX_CHANGED: usize = 1024;

/// A run's prefixes, with what it has looked up in their generations.
pub(super) struct Partitions {
    rights: PublishPartitions,
    erased: HashSet<Tag>,
    /// When each lane of the run's table was last raised.
    raised: Vec<u64>,
}

/// The partition of one event.
pub(super) struct Location<'a> {
    values: PartitionValues<'a>,
    /// Which of the publisher's prefixes it is under.
    pub(super) prefix: usize,
    /// Its path in the full view.
    full_path: TagPath,
}

/// Consecutive events of one partition in one view, which are to be one chunk.
pub(super) struct Group {
    pub(super) prefix: usize,
    pub(super) path: TagPath,
    pub(super) payload: Payload,
}

impl<'a> Location<'a> {
    /// Finds an event's partition among a publisher's. `full` is its full view.
    pub(super) fn of(
        event: &ParsedEvent<'a>,
        rights: &PublishPartitions,
        full: &SealingView,
        is_erased: impl Fn(&Tag) -> bool,
    ) -> Result<Self, PublishError> {
        let values = rights.fields.values(event).map_err(PublishError::NoPartition)?;
        let found = rights.prefixes.binary_search_by(|prefix| prefix.compare_with(&values));
        let prefix = found.map_err(|_| PublishError::OutsideGrant)?;
        let full_path = path_under(&full.prefixes[prefix], &values);
        if full_path.tags().iter().any(is_erased) {
            Err(PublishError::Erased)
        } else {
            Ok(Self { values, prefix, full_path })
        }
    }

    pub(super) fn path_in(&self, view: &SealingView) -> TagPath {
        if view.id == ViewId::FULL { self.full_path } else { path_under(&view.prefixes[self.prefix], &self.values) }
    }
}

impl Partitions {
    pub(super) fn new(rights: &PublishPartitions) -> Self {
        let erased = rights.generations.iter().filter(|one| one.is_erased).map(Keyed::key).collect();
        Self { rights: rights.clone(), erased, raised: Vec::new() }
    }

    pub(super) fn rights(&self) -> &PublishPartitions {
        &self.rights
    }

    pub(super) fn locate<'a>(&self, event: &ParsedEvent<'a>, full: &SealingView) -> Result<Location<'a>, PublishError> {
        Location::of(event, &self.rights, full, |tag| self.erased.contains(tag))
    }

    /// Moves from the policy version `previous` and its views to new ones. Returns whom the switch concerns.
    pub(super) fn switch(
        &mut self,
        (previous, old_views): (u64, &[SealingView]),
        (rights, views): (&PublishPartitions, &[SealingView]),
        table: &Table,
    ) -> Audience {
        let old = std::mem::replace(&mut self.rights, rights.clone());
        let mut changed = Vec::new();
        for one in rights.generations.not_shared_with(&old.generations) {
            table.find(&one.key()).into_iter().for_each(|lane| self.raised[lane] = one.raised);
            self.erased.extend(one.is_erased.then(|| one.key()));
            changed.extend((one.raised > previous).then_some((one.view, one.path)));
        }
        let is_many = changed.len() > MAX_CHANGED;
        changed.iter_mut().filter(|_| is_many).for_each(|(_, path)| *path = TagPath::EMPTY);
        let is_kept = |view: &SealingView, others: &[SealingView]| {
            let other = others.binary_search_by_key(&view.id, |other| other.id).map(|at| &others[at]);
            old.prefixes == rights.prefixes && other.is_ok_and(|other| other.key_version == view.key_version)
        };
        let ended = old_views.iter().filter(|view| !is_kept(view, views));
        let begun = views.iter().filter(|view| !is_kept(view, old_views));
        changed.extend(ended.chain(begun).map(|view| (view.id, TagPath::EMPTY)));
        changed.sort_unstable();
        changed.dedup_by(|next, kept| next.0 == kept.0 && kept.1.contains(&next.1));
        Audience { reach: reach_of(old_views.iter().chain(views)), changed }
    }

    /// Encrypts a group as the chunk with this header, and moves its lanes past it.
    pub(super) fn seal(
        &mut self,
        (batch, header): (&BatchHeader, ChunkHeader),
        (Group { prefix, path, payload }, view): (Group, &SealingView),
        table: &mut Table,
        transforms: &Transforms,
    ) -> Chunk {
        let SealingPrefix { generations: own, key, .. } = &view.prefixes[prefix];
        let (generations, states) = ([0; MAX_LEVELS], [LaneState::UNUSED; MAX_LEVELS]);
        let mut levels = Box::new(Levels { path, publisher_depth: own.len() as u8, generations, lanes: states });
        let mut lanes = [0; MAX_LEVELS];
        for (level, tag) in path.tags().iter().enumerate() {
            lanes[level] = table.lane(&path.truncated(level + 1));
            if lanes[level] == self.raised.len() {
                self.raised.push(self.rights.generations.get(*tag).map_or(0, |one| one.raised));
            }
            let listed = || Generation::under_key_of(self.raised[lanes[level]], view.key_since.unwrap_or(0));
            levels.generations[level] = own.get(level).copied().unwrap_or_else(listed);
            levels.lanes[level] = table.state(lanes[level]);
        }
        let below = path.tags().iter().copied().zip(levels.generations).skip(own.len());
        let chunk = match key.as_ref().map(|key| key.descend(below).cipher(batch.run, header.first, transforms)) {
            Some(mut cipher) => Chunk::seal_bytes(batch, (header, Some(levels)), payload.into_bytes(), &mut cipher),
            None => Chunk::lost(header, Some(levels)),
        };
        (0..path.depth()).for_each(|level| table.set_state(lanes[level], chunk.lane_after(level + 1, batch)));
        chunk
    }
}

/// The prefixes of these views, for an [`Audience`].
pub(super) fn reach_of<'a>(views: impl Iterator<Item = &'a SealingView>) -> Vec<(ViewId, TagPath)> {
    let mut reach = Vec::from_iter(views.flat_map(|view| view.prefixes.iter().map(|prefix| (view.id, prefix.path))));
    reach.sort_unstable();
    reach.dedup();
    let is_listed = reach.len() <= Audience::MAX_LISTED && reach.iter().all(|(_, path)| !path.is_empty());
    if is_listed { reach } else { Vec::new() }
}

/// The path of a partition that lies under one of the publisher's prefixes.
fn path_under(prefix: &SealingPrefix, values: &PartitionValues<'_>) -> TagPath {
    let (mut path, mut key) = (prefix.path, None);
    for value in &values[path.depth()..] {
        let (next, tag) = key.as_ref().unwrap_or(&prefix.tag_key).child(value);
        (path, key) = (path.child(tag), Some(next));
    }
    path
}
