//! The record of one prefix in one view of a partitioned stream, and how a stream's members are found by prefix.

use std::collections::BTreeSet;

use sealbus_crypto::TagKey;
use sealbus_model::{NodeId, Prefix, Tag, TagPath, Time, ViewId};
use sealbus_proto::wire::snapshot::Generation;
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use super::publisher::{PublisherRecord, PublisherTag};
use super::reader::ReaderTag;
use super::stream::Stream;
use super::view::PolicyStamp;
use crate::state::Record;

/// A prefix that readers have joined or left, or that has been erased. It is stored under its tag.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct PrefixRecord {
    pub(crate) view: ViewId,
    pub(crate) prefix: Prefix,
    pub(crate) path: TagPath,
    /// When its generation was raised, oldest first.
    pub(in crate::policy) raises: Vec<PolicyStamp>,
    /// Its generations under earlier policy versions than this have been forgotten.
    pub(in crate::policy) known_from: u64,
    /// Set only in the full view.
    pub(crate) erased: Option<PolicyStamp>,
    pub(in crate::policy) changed: PolicyMark,
}

/// A policy version, with the number of the head that brought it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct PolicyMark {
    pub(in crate::policy) policy: u64,
    pub(in crate::policy) head: u64,
}

/// What a prefix can be found by.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PrefixTag {
    At(Prefix),
    /// One of its ancestors, and the policy version of its last change.
    Below(Prefix, u64),
    /// The same, for the version that erased it.
    ErasedBelow(Prefix, u64),
}

impl Stored for PrefixRecord {
    const KIND: [u8; 4] = *b"prfx";
}

impl Record for PrefixRecord {
    type Tag = PrefixTag;

    fn tags(&self) -> BTreeSet<PrefixTag> {
        let ancestors = || self.prefix.lineage().take(self.prefix.depth());
        let erased = self.erased.iter().flat_map(|at| ancestors().map(|one| PrefixTag::ErasedBelow(one, at.policy)));
        let changed = ancestors().map(|one| PrefixTag::Below(one, self.changed.policy));
        changed.chain(erased).chain([PrefixTag::At(self.prefix.clone())]).collect()
    }
}

impl PrefixRecord {
    /// The last raise under or before a policy version, or else zero.
    pub(in crate::policy) fn raised_by(&self, policy: u64) -> u64 {
        self.raises.iter().rev().map(|raise| raise.policy).find(|raised| *raised <= policy).unwrap_or(0)
    }

    /// What publishers are told of it.
    pub(in crate::policy) fn generation(&self) -> Generation {
        Generation {
            view: self.view,
            path: self.path,
            raised: self.raised_by(u64::MAX),
            is_erased: self.erased.is_some(),
        }
    }
}

impl Stream {
    /// A prefix's path in a view, and the key to the tags below it.
    pub(crate) fn locate(&self, view: ViewId, prefix: &Prefix) -> (TagPath, TagKey) {
        let descend = |(path, key): (TagPath, TagKey), value: &String| {
            let (key, tag) = key.child(value);
            (path.child(tag), key)
        };
        prefix.values().iter().fold((TagPath::EMPTY, TagKey::of_view(&self.pseudonym_seed, view)), descend)
    }

    pub(crate) fn paths_of(&self, view: ViewId, prefixes: &[Prefix]) -> Vec<TagPath> {
        prefixes.iter().map(|prefix| self.locate(view, prefix).0).collect()
    }

    /// Changes the record of a prefix that is not empty. It is made if there is none.
    pub(in crate::policy) fn update_prefix(
        &mut self,
        (view, prefix): (ViewId, &Prefix),
        changed: PolicyMark,
        change: impl FnOnce(&mut PrefixRecord),
    ) {
        let (path, _) = self.locate(view, prefix);
        let tag: Tag = *path.tags().last().expect("the empty prefix changes with its view");
        let new = || PrefixRecord {
            view,
            prefix: prefix.clone(),
            path,
            raises: Vec::new(),
            known_from: 0,
            erased: None,
            changed,
        };
        let mut record = self.prefixes.get(&tag).map_or_else(new, |known| PrefixRecord::clone(known));
        record.changed = record.changed.max(changed);
        change(&mut record);
        self.prefixes.insert(tag, record);
    }

    /// The records of a prefix and of its ancestors, in every view.
    pub(in crate::policy) fn prefixes_above(&self, prefix: &Prefix) -> impl Iterator<Item = &PrefixRecord> {
        prefix.lineage().flat_map(|one| self.prefixes.tagged(PrefixTag::At(one))).map(|(_, record)| record)
    }

    /// The records below a prefix, in every view. The last to change comes last.
    pub(in crate::policy) fn prefixes_below(&self, prefix: &Prefix) -> impl DoubleEndedIterator<Item = &PrefixRecord> {
        let [first, end] = [0, u64::MAX].map(|policy| PrefixTag::Below(prefix.clone(), policy));
        self.prefixes.tagged_between(first, end).map(|(.., record)| record)
    }

    /// The erased prefixes below this one. The last to be erased comes last.
    pub(crate) fn erased_below(&self, prefix: &Prefix) -> impl DoubleEndedIterator<Item = &PrefixRecord> + use<'_> {
        let [first, end] = [0, u64::MAX].map(|policy| PrefixTag::ErasedBelow(prefix.clone(), policy));
        self.prefixes.tagged_between(first, end).map(|(.., record)| record)
    }

    /// The policy version that erased a prefix or one of its ancestors, if any did.
    pub fn erased_by(&self, prefix: &Prefix) -> Option<u64> {
        self.prefixes_above(prefix).find_map(|record| Some(record.erased?.policy))
    }

    /// The policy version of the last erasure, or else zero.
    pub fn latest_erasure(&self) -> u64 {
        self.erased_below(&Prefix::default()).next_back().and_then(|last| last.erased).map_or(0, |at| at.policy)
    }

    /// The readers that hold a prefix or one below it, now or for the past. One may come twice.
    pub(crate) fn readers_under<'a>(&'a self, prefix: &'a Prefix) -> impl Iterator<Item = NodeId> {
        let all = self.readers.tagged_between(ReaderTag::Holds(prefix.clone()), ReaderTag::Due(Time::MIN));
        all.take_while(|(tag, ..)| matches!(tag, ReaderTag::Holds(held) if prefix.contains(held))).map(|(_, id, _)| *id)
    }

    /// The same, with the readers of its ancestors.
    pub(crate) fn readers_of<'a>(&'a self, prefix: &'a Prefix) -> impl Iterator<Item = NodeId> {
        let above = prefix.lineage().take(prefix.depth()).flat_map(|one| self.readers.tagged(ReaderTag::Holds(one)));
        above.map(|(id, _)| *id).chain(self.readers_under(prefix))
    }

    /// The publishers that have, or have had, an ancestor of a prefix. One may come twice.
    pub(crate) fn publishers_above(&self, prefix: &Prefix) -> impl Iterator<Item = (&NodeId, &PublisherRecord)> {
        prefix.lineage().take(prefix.depth()).flat_map(|one| self.publishers.tagged(PublisherTag::Reaches(one)))
    }

    /// The same, with those of the prefix itself and of any below it.
    pub(crate) fn publishers_of<'a>(&'a self, prefix: &'a Prefix) -> impl Iterator<Item = NodeId> {
        let all = self.publishers.tagged_between(PublisherTag::Reaches(prefix.clone()), PublisherTag::Due(Time::MIN));
        let under = all.take_while(|(tag, ..)| matches!(tag, PublisherTag::Reaches(own) if prefix.contains(own)));
        self.publishers_above(prefix).map(|(id, _)| *id).chain(under.map(|(_, id, _)| *id))
    }
}
