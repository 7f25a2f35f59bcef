//! The records of a stream's publishers and their runs.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use sealbus_crypto::{Digest, KeyId, PublicKeys};
use sealbus_model::{FilterRules, NodeId, RunId, Time, View, ViewId};
use sealbus_proto::wire::snapshot::{Cutoff, FormerKeys, ListedRun, RunEnd};
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use super::view::PolicyStamp;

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
}

impl PublisherRecord {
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

/// A stream's runs that are still going, and each publisher's last few. A publisher's highest run is its *mark*, and
/// stays however old it is.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct RecentRuns {
    pub(crate) listed: Vec<ListedRun>,
    /// How many events each of those runs has kept from each view. It is apart from the list, which subscribers get.
    pub(crate) withheld: BTreeMap<RunId, Vec<(ViewId, u64)>>,
}

impl Stored for RecentRuns {
    const KIND: [u8; 4] = *b"runs";
}
