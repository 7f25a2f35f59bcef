//! The signing keys that a publisher has now, and what it keeps of those that it had.

use sealbus_crypto::builtin::pairwise::PairKey;
use sealbus_crypto::{PublicKeys, SigningKeys};
use sealbus_model::StreamId;

use crate::wire::enrol::{ErasedKeys, Identity, Instance};
use crate::wire::snapshot::{PublishRights, Snapshot};

/// A publisher's keys for one stream. It has several while a replacement is under way.
#[derive(Debug, Clone)]
pub struct PublisherKeys {
    /// Oldest first.
    held: Vec<SigningKeys>,
    erased: Vec<ErasedKeys>,
    /// The erased keys count only for batches of the policy versions below this.
    erased_to_policy: u64,
    instance: Option<Box<Instance>>,
}

impl PublisherKeys {
    pub fn new(identity: &Identity, snapshot: &Snapshot, stream: StreamId) -> Self {
        let rights = snapshot.stream(stream).and_then(|access| access.publish.as_ref());
        Self {
            held: identity.held_signing_keys().cloned().collect(),
            erased: identity.erased_signing_keys().to_vec(),
            erased_to_policy: rights.map_or(0, |rights| rights.signing_keys_since),
            instance: identity.instance.clone(),
        }
    }

    /// `None` unless the node has joined with a reusable invite.
    pub(super) fn instance(&self) -> Option<&Instance> {
        self.instance.as_deref()
    }

    /// The keys that readers expect under these rights. `None` if the publisher lacks them.
    pub(super) fn named_by(&self, rights: &PublishRights) -> Option<&SigningKeys> {
        let invite = self.instance().map(|instance| instance.shared.authority.id());
        self.held.iter().find(|keys| rights.signing_keys.is_none_or(|id| id == invite.unwrap_or_else(|| keys.id())))
    }

    /// The keys that may check one of the publisher's own batches of this policy version, newest first.
    pub(super) fn verifiers(&self, policy: u64) -> impl Iterator<Item = (PublicKeys, PairKey)> {
        let erased = self.erased.iter().rev().filter(move |_| policy < self.erased_to_policy);
        let held = self.held.iter().rev().map(|keys| {
            (
                self.instance().map_or_else(|| keys.public(), |instance| instance.shared.authority.clone()),
                keys.own_pair_key(),
            )
        });
        held.chain(erased.map(|keys| (keys.public.clone(), keys.own_pair_key.clone())))
    }
}

impl From<SigningKeys> for PublisherKeys {
    fn from(keys: SigningKeys) -> Self {
        Self { held: vec![keys], erased: Vec::new(), erased_to_policy: 0, instance: None }
    }
}
