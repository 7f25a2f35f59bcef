//! The record of a stream's publisher.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::{Digest, KeyId, PublicKeys};
use sealbus_model::{FilterRules, NodeId, Prefix, RunId, Time, View};
use sealbus_proto::wire::snapshot::{Cutoff, FormerKeys, RunEnd};
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use super::view::{PolicyMark, PolicyStamp};
use crate::state::Record;

/// How long the other relays have to report, once one has. Subscribers are waiting for the cutoff.
pub(crate) const CUTOFF_TIMEOUT: Duration = Duration::from_secs(30);

/// One member's right to publish on a stream, with the rights that it has lost.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct PublisherRecord {
    /// What it may publish. `None` once it has no grant left.
    pub(crate) current: Option<View>,
    /// When `current` next narrows because a grant expires, if one does.
    pub(crate) until: Option<Time>,
    /// The policy version since which no right has been taken from it.
    pub(crate) since: u64,
    pub(crate) former: Vec<LostRight>,
    /// The relays that it publishes to, or last did.
    pub(crate) origins: BTreeSet<NodeId>,
    /// Its public keys for added authenticator modules, by their names.
    pub(in crate::policy) module_keys: BTreeMap<Digest, Bytes>,
    /// The signing keys that it has replaced, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(in crate::policy) replaced_keys: Vec<ReplacedKeys>,
    /// After a restore: later signing keys than the node's record has, from a recovery copy. They stand until the node
    /// brings its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(in crate::policy) recovered_keys: Option<PublicKeys>,
    /// How often its member's keys have changed. Readers are sent those again whenever this record changes.
    #[serde(default)]
    pub(in crate::policy) key_changes: u64,
    /// In a partitioned stream: its prefixes through time, oldest first, and the last policy that changed this record.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(in crate::policy) reach: Vec<Reach>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(in crate::policy) changed: Option<PolicyMark>,
}

/// The prefixes to which a publisher was limited under some policy versions.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Reach {
    pub(in crate::policy) prefixes: Vec<Prefix>,
    pub(in crate::policy) from: u64,
    /// `None` for the present ones.
    pub(in crate::policy) end: Option<PolicyStamp>,
}

/// What a publisher can be found by.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PublisherTag {
    /// A prefix of its reach, now or in the past.
    Reaches(Prefix),
    Due(Time),
    /// It has lost a right whose cutoff is not final.
    Unsettled,
    /// Whether it may publish now, and its origins.
    SendsTo(bool, BTreeSet<NodeId>),
}

impl Stored for PublisherRecord {
    const KIND: [u8; 4] = *b"publ";
}

impl Record for PublisherRecord {
    type Tag = PublisherTag;

    fn tags(&self) -> BTreeSet<PublisherTag> {
        let is_unsettled = self.former.iter().any(|right| right.cutoff.is_none() || !right.awaited_relays.is_empty());
        (self.reach.iter().flat_map(|reach| &reach.prefixes).cloned().map(PublisherTag::Reaches))
            .chain(self.next_deadline().map(PublisherTag::Due))
            .chain(is_unsettled.then_some(PublisherTag::Unsettled))
            .chain([PublisherTag::SendsTo(self.current.is_some(), self.origins.clone())])
            .collect()
    }
}

impl Reach {
    pub(in crate::policy) fn period(&self) -> Range<u64> {
        self.from..self.end.map_or(u64::MAX, |end| end.policy)
    }
}

impl PublisherRecord {
    /// Its present prefixes. It has none in a stream without partitions.
    pub(in crate::policy) fn prefixes(&self) -> &[Prefix] {
        self.reach.last().filter(|reach| reach.end.is_none()).map_or(&[], |reach| &reach.prefixes)
    }

    /// When its right next runs out, or a cutoff stops waiting for relays that have not reported.
    pub(super) fn next_deadline(&self) -> Option<Time> {
        let cutoffs = self.former.iter().filter_map(|right| Some(right.reported.as_ref()?.0 + CUTOFF_TIMEOUT));
        cutoffs.chain(self.until).min()
    }

    /// The keys that it signs with now, given those in its member's record.
    pub(crate) fn signing_keys<'a>(&'a self, recorded: &'a PublicKeys) -> &'a PublicKeys {
        self.recovered_keys.as_ref().unwrap_or(recorded)
    }

    pub(crate) fn former_keys(&self) -> impl DoubleEndedIterator<Item = &FormerKeys> {
        self.replaced_keys.iter().map(|replaced| &replaced.former)
    }
}

/// Signing keys that a publisher has replaced, as far as the stream's stacks call for them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ReplacedKeys {
    pub(in crate::policy) id: KeyId,
    pub(in crate::policy) at: Time,
    pub(in crate::policy) former: FormerKeys,
}

/// A right to publish that has been narrowed or revoked. What was stored under it stays valid, up to the cutoff.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct LostRight {
    pub(crate) allowed: View,
    /// The filter rules under which `allowed` applied.
    #[serde(default)]
    pub(in crate::policy) rules: FilterRules,
    pub(crate) closed: PolicyStamp,
    /// Whether the publisher was left with no right at all.
    pub(in crate::policy) was_revoked: bool,
    /// Where the publisher's runs ended. `None` until relays have reported that.
    #[serde(rename = "pin")]
    pub(crate) cutoff: Option<Cutoff>,
    /// The relays that have yet to say where the runs stood. What a late one says is added to the cutoff.
    #[serde(rename = "unheard")]
    pub(in crate::policy) awaited_relays: BTreeSet<NodeId>,
    /// The latest run that was known to be finished when the right was lost.
    #[serde(default)]
    pub(in crate::policy) last_finished: Option<RunId>,
    /// Whether the publisher has since told of the runs that it made while the authority was away. It may do so once.
    #[serde(default)]
    pub(in crate::policy) has_told_runs: bool,
    /// Until there is a cutoff, what the other relays have said, with when the first of them did.
    pub(in crate::policy) reported: Option<(Time, Vec<RunEnd>)>,
}
