//! The record of one prefix in one view of a partitioned stream.

use std::collections::BTreeSet;

use sealbus_model::{Prefix, StreamId, TagPath, ViewId};
use sealbus_proto::wire::snapshot::Generation;
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use super::view::{PolicyMark, PolicyStamp};
use crate::state::Record;

/// The most publishers that are wider than one partition. Its readers are handed a key under each.
pub(crate) const MAX_WIDE_PUBLISHERS: usize = 64;

/// One erasure as a head carries it.
pub(crate) type RepeatedErasure = (StreamId, Prefix, u64);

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
