//! TODO

use std::collections::BTreeMap;

use sealbus_crypto::builtin::pairwise::{PairKey, ReaderKey};
use sealbus_crypto::{Digest, PseudonymKeys, PublicKeys, PublisherKey, Stack, ViewKey};
use sealbus_model::{NodeId, NodeName, Rate, Rules, Time, View, ViewId};
use serde::{Deserialize, Serialize};

use super::interval::{AccessInterval, WithdrawnInterval};
use super::runs::{ListedRun, Pin};
use crate::wire::mesh::Entitlement;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublishRights {
    pub until: Option<Time>,
    pub allowed: View,
    pub stack: Stack,
    pub views: Vec<SealingView>,
    pub pseudonym_keys: PseudonymKeys,
    /// Under `pairwise-mac`, one for each reader.
    #[serde(default)]
    pub pair_keys: Vec<PairKey>,
    /// The hash of each key that this publisher has given for an added authenticator.
    pub registered_keys: BTreeMap<Digest, Digest>,
    /// The policy version since which no right has been taken from it.
    pub since: u64,
}

/// One view, as far as the publisher's own grants can reach it. If they cannot, it has no scopes and no key, and the
/// publisher only signs that it has had nothing for it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SealingView {
    pub id: ViewId,
    pub view: View,
    pub key_version: u32,
    pub key: Option<PublisherKey>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReadRights {
    /// The policy version since which the member has held some grant without a break.
    pub granted_since: u64,
    pub until: Option<Time>,
    /// The most that its grants let through, if they limit that.
    pub rate: Option<Rate>,
    #[serde(rename = "holds")]
    pub intervals: Vec<AccessInterval>,
    #[serde(default)]
    pub withdrawn: Vec<WithdrawnInterval>,
    /// After a narrowing: what it may know of its present grants, by which a gateway judges the events that it holds.
    #[serde(default)]
    pub still_granted: Option<View>,
    /// Oldest first within each view.
    pub keys: Vec<HeldKey>,
    pub signers: Vec<Signer>,
    /// Recent runs, so that a relay cannot hide one whole.
    pub runs: Vec<ListedRun>,
    /// In a mesh.
    pub entitlements: Vec<Entitlement>,
    /// Recent events that its present view withheld, because they had no fields or lacked a pseudonym's.
    #[serde(default)]
    pub withheld: u64,
    /// Whether its present view was sealed for a listed run that it cannot read, so that history would give it more.
    #[serde(default)]
    pub has_unread_past: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldKey {
    pub view: ViewId,
    pub version: u32,
    pub stack: Stack,
    /// `None` for a withdrawn hold, whose batches can be verified and not opened.
    pub key: Option<ViewKey>,
    /// Under `pairwise-mac`.
    pub reader_key: Option<ReaderKey>,
    /// It seals only under the policy versions `from_policy..to_policy`.
    pub from_policy: u64,
    pub to_policy: Option<u64>,
}

impl HeldKey {
    /// Whether it seals anything that the hold reads.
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
pub struct Signer {
    pub id: NodeId,
    /// For a reader with pseudonyms, a label in the stream's domain.
    pub name: NodeName,
    pub keys: PublicKeys,
    /// `None` once it may no longer publish.
    pub current: Option<Checks>,
    #[serde(default)]
    pub rules: Rules,
    pub former: Vec<FormerRight>,
}

/// For each view that the subscriber holds, what it can check there of the publisher's grants.
pub type Checks = Vec<(ViewId, View)>;

/// A right that was revoked or narrowed. It still covers what was published while it held.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FormerRight {
    pub checks: Checks,
    #[serde(default)]
    pub rules: Rules,
    /// Whether the publisher was left with no right at all.
    pub was_revoked: bool,
    /// `None` until the relay has reported.
    pub pin: Option<Pin>,
}
