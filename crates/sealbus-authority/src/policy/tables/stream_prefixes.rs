//! How a partitioned stream's records and members are found by prefix.

use sealbus_crypto::TagKey;
use sealbus_model::{NodeId, Prefix, Tag, TagPath, Time, ViewId};
use sealbus_proto::wire::snapshot::Erasure;

use super::prefix::{PrefixRecord, PrefixTag};
use super::publisher::{PublisherRecord, PublisherTag};
use super::reader::ReaderTag;
use super::stream::Stream;
use super::view::PolicyMark;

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

    /// Its erasures as relays are told them, in the order of their keys.
    pub(crate) fn erasure_orders(&self) -> impl DoubleEndedIterator<Item = Erasure> {
        self.erased_below(Prefix::empty()).filter_map(|record| self.order_of(record))
    }
}
