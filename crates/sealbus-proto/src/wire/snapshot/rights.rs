//! A member's rights and keys for publishing to a stream, and for reading it.

use std::collections::BTreeMap;
use std::ops::Range;

use sealbus_crypto::batch::MAX_MARKS;
use sealbus_crypto::builtin::pairwise::{MAX_READERS, PairKey, ReaderKey};
use sealbus_crypto::{Digest, KeyId, PseudonymKeys, PublicKeys, PublisherKey, Secret, Stack, ViewKey};
use sealbus_model::{FilterRules, NodeId, NodeName, Rate, Time, View, ViewId};
use serde::{Deserialize, Serialize};

use super::interval::{AccessInterval, WithdrawnInterval};
use super::lineage::Lineage;
use super::list::SortedList;
use super::partitions::{Erasure, HeldPrefix, PublishPartitions, ReadPartitions, SealingPrefix};
use super::runs::{Cutoff, ListedRun};
#[cfg(feature = "full")]
use crate::wire::mesh::Entitlement;

/// A member's right to publish to one stream, with the keys to seal each view.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublishRights {
    /// When the right expires. `None` if it does not.
    pub until: Option<Time>,
    /// The events that the member's grants let it publish.
    pub allowed: View,
    pub stack: Stack,
    pub views: Vec<SealingView>,
    pub pseudonym_keys: PseudonymKeys,
    /// The MAC keys of the `pairwise-mac` authenticator, one for each reader.
    #[serde(default)]
    pub pair_keys: Vec<PairKey>,
    /// The hash of each key that this publisher has given for an added authenticator.
    pub registered_keys: BTreeMap<Digest, Digest>,
    /// The publisher's keys that readers know under this policy. `None` in a lease of an earlier release.
    #[serde(default)]
    pub signing_keys: Option<KeyId>,
    /// The policy version from which no earlier keys of the publisher count.
    #[serde(default)]
    pub signing_keys_since: u64,
    /// The policy version since which no right has been taken from the publisher.
    pub since: u64,
    /// The key under which relays and carriers hand this publisher a later policy.
    #[serde(default)]
    pub policy_key: Option<Secret>,
    #[serde(default)]
    pub lineage: Lineage,
    /// The publisher's own runs that the authority lists.
    #[serde(default)]
    pub runs: Vec<ListedRun>,
    /// `None` unless the stream is partitioned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partitions: Option<PublishPartitions>,
}

impl PublishRights {
    /// Whether a run could seal under these rights. Another domain's authority may send any.
    pub(crate) fn is_usable(&self) -> bool {
        let fits = |partitions: &PublishPartitions| {
            partitions.is_usable()
                && self.views[0].id == ViewId::FULL
                && self.views.iter().all(|view| partitions.is_served_by(&view.prefixes))
        };
        (1..=MAX_MARKS / 2).contains(&self.views.len())
            && self.partitions.iter().all(fits)
            && self.pair_keys.len() <= MAX_READERS
            && self.views.is_sorted_by(|one, next| one.id < next.id)
    }
}

/// A view as one publisher seals it, cut down to what the publisher's own grants can reach. If they reach none of it,
/// it has no scopes and no key, and the publisher only signs that it has had nothing for it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SealingView {
    pub id: ViewId,
    pub view: View,
    pub key_version: u32,
    /// `None` in a partitioned stream too.
    pub key: Option<PublisherKey>,
    /// In a partitioned stream: the policy version that brought the key, and each of the publisher's prefixes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_since: Option<u64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub prefixes: Vec<SealingPrefix>,
}

/// A member's right to read one stream, with its keys and what it needs to verify publishers.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReadRights {
    /// The policy version since which the member has held some grant without a break.
    pub granted_since: u64,
    /// When that began. `None` if it is not known.
    #[serde(default)]
    pub granted_at: Option<Time>,
    /// When the right expires. `None` if it does not.
    pub until: Option<Time>,
    /// The highest rate that the member's grants let through. `None` if they set no limit.
    pub rate: Option<Rate>,
    #[serde(rename = "holds")]
    pub intervals: Vec<AccessInterval>,
    #[serde(default)]
    pub withdrawn: Vec<WithdrawnInterval>,
    /// After a narrowing: what the member may know of its present grants. A gateway checks the events that it holds
    /// against this.
    #[serde(default)]
    pub still_granted: Option<View>,
    /// The view keys, oldest first within each view.
    pub keys: Vec<HeldKey>,
    pub signers: Vec<KnownPublisher>,
    /// Each publisher's live runs and its last few others, so that a relay cannot hide the latest.
    pub runs: Vec<ListedRun>,
    /// In a mesh: the grants behind each access interval.
    #[cfg(feature = "full")]
    pub entitlements: Vec<Entitlement>,
    /// How many recent events the member's present view withheld, because they had no fields or lacked one that a
    /// pseudonym needs.
    #[serde(default)]
    pub withheld: u64,
    /// Whether the member's present view was sealed for a listed run that it cannot read, so that granting history
    /// would give it more.
    #[serde(default)]
    pub has_unread_past: bool,
    /// `None` unless the stream is partitioned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partitions: Option<ReadPartitions>,
    /// The erasures of what it could have read.
    #[serde(default, skip_serializing_if = "SortedList::is_empty")]
    pub erasures: SortedList<Erasure>,
}

/// One version of a view's key, as a reader holds it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldKey {
    pub view: ViewId,
    pub version: u32,
    pub stack: Stack,
    /// The key itself. `None` for a withdrawn interval, whose batches can be verified and not opened.
    pub key: Option<ViewKey>,
    /// The reader's key for the `pairwise-mac` authenticator, if the stack has that.
    pub reader_key: Option<ReaderKey>,
    /// The key is valid only for batches of the policy versions `from_policy..to_policy`.
    pub from_policy: u64,
    pub to_policy: Option<u64>,
    /// What a reader of only some prefixes holds in place of `key`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub prefixes: Vec<HeldPrefix>,
}

impl HeldKey {
    /// Whether the key seals anything that is read in this interval.
    pub fn is_used_in(&self, interval: &AccessInterval) -> bool {
        interval.view == self.view
            && interval.to.is_none_or(|to| self.from_policy < to)
            && self.to_policy.is_none_or(|to| interval.from < to)
    }

    pub fn covers(&self, policy: u64) -> bool {
        self.from_policy <= policy && self.to_policy.is_none_or(|to| policy < to)
    }
}

/// A publisher, as a subscriber knows it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KnownPublisher {
    pub id: NodeId,
    /// The publisher's name. A reader with pseudonyms gets a label in the stream's domain instead.
    pub name: NodeName,
    pub keys: PublicKeys,
    /// The keys that it has replaced, oldest first, for as long as events that they signed may be retained.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub former_keys: Vec<FormerKeys>,
    /// What can be checked of its present grants. `None` once it may no longer publish.
    pub current: Option<Checks>,
    /// The version of the filter rules by which `current` is checked.
    #[serde(default)]
    pub rules: FilterRules,
    pub former: Vec<FormerRight>,
    /// In a partitioned stream, the policy versions under which its prefixes overlap the reader's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub periods: Option<Vec<Range<u64>>>,
}

/// Signing keys that a publisher has replaced.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FormerKeys {
    pub keys: PublicKeys,
    /// They are valid only for batches of the policy versions below this.
    pub to_policy: u64,
}

impl FormerKeys {
    /// The keys that may have signed a batch of this policy version, the likeliest first. Later keys count too, since
    /// a restored authority learns of them late.
    pub fn valid_at<'a>(
        former: &'a [Self],
        present: &'a PublicKeys,
        policy: u64,
    ) -> impl Iterator<Item = &'a PublicKeys> {
        former.iter().filter(move |one| policy < one.to_policy).map(|one| &one.keys).chain([present])
    }
}

/// A publisher's grants, as far as a subscriber can check them in each view that it reads.
pub type Checks = Vec<(ViewId, View)>;

/// A right to publish that was revoked or narrowed. It still covers what was published while it held.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FormerRight {
    pub checks: Checks,
    #[serde(default)]
    pub rules: FilterRules,
    /// Whether the publisher was left with no right at all.
    pub was_revoked: bool,
    /// The cutoff of the publisher's runs. `None` until the relay has reported.
    #[serde(rename = "pin")]
    pub cutoff: Option<Cutoff>,
    /// The relays that have yet to report. The cutoff will grow by what they hold.
    #[serde(default)]
    pub awaited_relays: Vec<NodeId>,
}
