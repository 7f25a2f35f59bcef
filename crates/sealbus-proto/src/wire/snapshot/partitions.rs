//! What members and relays are told of a partitioned stream. docs/partition-format.md has the reasons.

use sealbus_crypto::{PrefixKey, TagKey};
use sealbus_model::{MAX_PREFIXES, NodeId, Partitioning, Prefix, Tag, TagPath, Time, ViewId};
use serde::{Deserialize, Serialize};

use super::list::{Keyed, SortedList};

/// The prefixes of a publisher, and the generations that it seals under.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublishPartitions {
    pub fields: Partitioning,
    /// In order, and with none below another.
    pub prefixes: Vec<Prefix>,
    /// Those of the prefixes that overlap its own.
    pub generations: SortedList<Generation>,
    /// Generations up to this may be left out. It is zero unless a relay carries the rights.
    pub listed_after: u64,
}

/// The last change to one prefix of one view.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Generation {
    pub view: ViewId,
    pub path: TagPath,
    /// The policy version of the change.
    pub raised: u64,
    /// Set in the full view for a prefix that has been erased.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_erased: bool,
}

/// One of a publisher's prefixes in one view.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SealingPrefix {
    pub path: TagPath,
    /// The generation of each of its levels, from which `key` was derived.
    pub generations: Vec<u64>,
    pub tag_key: TagKey,
    /// `None` if the publisher cannot reach the view, or the prefix has been erased.
    pub key: Option<PrefixKey>,
}

/// The prefixes of a reader.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReadPartitions {
    pub fields: Partitioning,
    pub parts: Vec<Part>,
    /// When each policy version at which one of its intervals ends was made.
    pub closed_at: Vec<(u64, Time)>,
}

/// The prefixes that are read in one view, in the access intervals that name `id`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    pub view: ViewId,
    pub id: u64,
    pub prefixes: Vec<ReadPrefix>,
}

/// One prefix of a [`Part`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReadPrefix {
    pub prefix: Prefix,
    pub path: TagPath,
    /// `None` unless the reader sees every later field plainly.
    pub tag_key: Option<TagKey>,
}

/// One generation of a prefix's key, as its reader holds it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldPrefix {
    pub path: TagPath,
    pub generations: Vec<u64>,
    /// The key seals under the policy versions `from_policy..to_policy`.
    pub from_policy: u64,
    pub to_policy: Option<u64>,
    pub key: PrefixKey,
    /// The same under each wider publisher, with the length of that one's own prefix.
    pub of_publishers: Vec<(NodeId, u8, PrefixKey)>,
}

/// An order to erase one prefix.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Erasure {
    /// The policy version that brought it.
    pub policy: u64,
    /// Its path in each view that the holder may have. There is at least one.
    pub paths: Vec<TagPath>,
    /// For a reader, its values as that sees them. Empty for a relay.
    #[serde(default, skip_serializing_if = "Prefix::is_empty")]
    pub seen: Prefix,
}

impl PublishPartitions {
    /// Whether a run could seal under it. Another domain's authority may send any.
    pub(super) fn is_usable(&self) -> bool {
        (1..=MAX_PREFIXES).contains(&self.prefixes.len())
            && self.prefixes.iter().all(|prefix| prefix.depth() <= self.fields.depth())
    }

    /// Whether these are one view's forms of its prefixes.
    pub(super) fn is_served_by(&self, sealing: &[SealingPrefix]) -> bool {
        let depths = |one: &SealingPrefix| (one.path.depth(), one.generations.len());
        sealing.iter().map(depths).eq(self.prefixes.iter().map(|prefix| (prefix.depth(), prefix.depth())))
    }

    pub fn is_erased(&self, tag: &Tag) -> bool {
        self.generations.get(*tag).is_some_and(|generation| generation.is_erased)
    }

    /// Adds what a relay's copy leaves out, from the rights of the policy version `known_policy`. `None` if those
    /// are too old, or know of a change that this lacks.
    pub(crate) fn completed_from(self, known: &Self, known_policy: u64) -> Option<Self> {
        let is_latest = |one: &Generation| {
            known
                .generations
                .get(one.key())
                .is_none_or(|old| old.raised <= one.raised && old.is_erased <= one.is_erased)
        };
        self.generations.iter().all(is_latest).then_some(())?;
        if self.prefixes != known.prefixes {
            return Some(self).filter(|new| new.listed_after == 0);
        }
        let mut generations = known.generations.clone();
        let changed = self.generations.iter().filter(|one| known.generations.get(one.key()) != Some(one));
        changed.for_each(|one| generations.insert(one.clone()));
        (self.listed_after <= known_policy).then_some(Self { generations, listed_after: 0, ..self })
    }
}

impl Generation {
    /// The generation under a view key that was made at this policy version. A new key starts each at zero again.
    pub fn under_key_of(raised: u64, key_since: u64) -> u64 {
        if raised > key_since { raised } else { 0 }
    }
}

impl Keyed for Generation {
    type Key = Tag;

    fn key(&self) -> Tag {
        last_tag(&self.path)
    }
}

impl Keyed for Erasure {
    type Key = (u64, Tag);

    fn key(&self) -> Self::Key {
        (self.policy, last_tag(self.paths.first().unwrap_or(&TagPath::EMPTY)))
    }
}

fn last_tag(path: &TagPath) -> Tag {
    path.tags().last().copied().unwrap_or(sealbus_model::FixedBytes([0; 16]))
}
