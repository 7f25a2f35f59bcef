//! A publisher's policy, as relays and carriers hand it over. So a publisher that cannot reach its authority still
//! hears of a change before it seals.

use std::borrow::Cow;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::exchange::Envelope;
use sealbus_crypto::{Digest, Secret};
use serde::{Deserialize, Serialize};

use super::data::PolicyOffer;
use crate::wire::snapshot::{HeadRank, PolicyHead, PublishRights, Snapshot, StreamAccess, StreamInfo};
use crate::wire::stored::Stored;

/// How long after a change a connected publisher is offered it. By then subscribers have their keys, and a publisher
/// that can reach its authority has heard from that.
pub const OFFER_DELAY: Duration = Duration::from_millis(400);

const CONTEXT: &[u8] = b"sealbus/v1/publish-policy";

/// One publisher's rights on one stream, under one policy version. It extends no lease.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PublishPolicy {
    pub stream: StreamInfo,
    pub rights: PublishRights,
    /// The authority's head. `None` for a publisher of another domain, which has another authority.
    pub head: Option<PolicyHead>,
}

impl Stored for PublishPolicy {
    const KIND: [u8; 4] = *b"plcy";
}

/// The heads with which a policy may be handed over. It names no one head, so that a change to another stream leaves
/// the policy as it is.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct HeadRange {
    pub signer: Digest,
    /// The head that brought the policy. Any later one of its epoch will do too.
    pub earliest: HeadRank,
}

impl HeadRange {
    fn contains(&self, head: &PolicyHead) -> bool {
        head.rank.epoch == self.earliest.epoch && head.rank >= self.earliest && head.is_signed_by(self.signer)
    }
}

impl PublishPolicy {
    /// Encrypts rights under their own `policy_key`.
    pub fn seal(stream: &StreamInfo, rights: &PublishRights, heads: Option<HeadRange>) -> Option<Bytes> {
        Some(Envelope::new(rights.policy_key.as_ref()?).seal(super::encode(&(stream, rights, heads)), CONTEXT))
    }

    /// Decrypts an offer. `None` unless the authority made it for the holder of `key`.
    pub(crate) fn open(offer: &PolicyOffer, key: &Secret) -> Option<Self> {
        let opened = Envelope::new(key).open(offer.sealed.as_ref()?, CONTEXT).ok()?;
        let (stream, rights, heads): (_, PublishRights, Option<HeadRange>) = super::decode(&opened).ok()?;
        let is_whole =
            heads.is_none_or(|heads| offer.head.iter().any(|head| heads.contains(head))) && rights.is_usable();
        is_whole.then(|| Self { stream, rights, head: heads.and(offer.head.clone()) })
    }

    /// Whether this is later than what the snapshot says, or has a narrowing that its authority has lost. A confirmed
    /// recovery outranks all that came before it.
    pub fn is_later_than(&self, snapshot: &Snapshot) -> bool {
        let Some(StreamAccess { stream, publish: Some(rights), .. }) = snapshot.stream(self.stream.id) else {
            return false;
        };
        let epoch = |head| PolicyHead::rank_of(head).epoch;
        let is_outranked = self.head.is_some() && epoch(&self.head) < epoch(&snapshot.head);
        let is_lost = self.head.is_some() && !rights.lineage.includes(&self.rights.lineage);
        !is_outranked && (stream.policy < self.stream.policy || is_lost)
    }

    /// The snapshot with this policy in place of an earlier one. The result serves only for publishing.
    pub fn applied_to<'a>(policy: Option<&Self>, snapshot: &'a Snapshot) -> Cow<'a, Snapshot> {
        let mut snapshot = Cow::Borrowed(snapshot);
        if let Some(Self { stream, rights, .. }) = policy.filter(|policy| policy.is_later_than(&snapshot)) {
            for access in snapshot.to_mut().config.streams.iter_mut().filter(|access| access.stream.id == stream.id) {
                let StreamAccess { stream: earlier, publish, .. } = access;
                let runs = publish.take().map(|rights| rights.runs).unwrap_or_default();
                *publish = Some(PublishRights { runs, ..rights.clone() });
                *earlier = StreamInfo { lease: earlier.lease, leased_at: earlier.leased_at, ..stream.clone() };
            }
        }
        snapshot
    }
}
