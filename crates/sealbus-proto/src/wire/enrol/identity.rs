//! A node's name and private keys, and its side of replacing those keys.

use std::mem::replace;

use sealbus_crypto::builtin::pairwise::PairKey;
use sealbus_crypto::certificate::CertificateKey;
use sealbus_crypto::exchange::Mailbox;
use sealbus_crypto::module::Approver;
use sealbus_crypto::{Entropy, KeyId, PublicKeys, Secret, SigningKeys};
use sealbus_model::{NodeId, NodeName, SignerId};
use serde::{Deserialize, Serialize};

use super::invite::{Invite, NodeKind};
use super::keys::{KeyChange, KeyStatus, KeySuccession, MAX_SUCCESSIONS, NodeKeys, OrderId};
use super::reusable::Instance;
use crate::wire::stored::Stored;

/// A node's name and its newest private keys. The keys are made in its home and never leave it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Identity {
    pub id: NodeId,
    pub name: NodeName,
    pub kind: NodeKind,
    /// Where the authority listened when the node joined. Snapshots may add to it.
    pub authority: Vec<String>,
    pub certificate_key: CertificateKey,
    pub signing_keys: SigningKeys,
    /// The private key that opens what is encrypted to this node.
    pub mailbox: Mailbox,
    /// The approval key that the invite named. Only that key can hand trust on to another.
    pub approver: Approver,
    #[serde(default)]
    pub past: PastKeys,
    /// Set in a node that has joined with a reusable invite, whose id `id` then is. It is never on a disk.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance: Option<Box<Instance>>,
}

/// What a node keeps of the keys that it has replaced. Each list has the oldest first.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct PastKeys {
    /// The private keys that some authority still knows the node by.
    held: Vec<PrivateKeys>,
    erased: Vec<ErasedKeys>,
    successions: Vec<KeySuccession>,
    /// The order for which the newest keys were made.
    order: Option<OrderId>,
    /// The spool secret of the first keys. It is never replaced, so no spool is ever left without its key.
    spool_secret: Option<Secret>,
}

/// One set of a node's private keys.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct PrivateKeys {
    certificate_key: CertificateKey,
    signing_keys: SigningKeys,
    mailbox: Mailbox,
}

/// What is left of signing keys that have been erased: enough for a publisher to recognise its own earlier batches.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ErasedKeys {
    pub public: PublicKeys,
    pub own_pair_key: PairKey,
}

impl Stored for Identity {
    const KIND: [u8; 4] = *b"iden";
    const VERSION: u16 = 2;
}

impl Identity {
    pub fn generate(invite: &Invite, entropy: &mut dyn Entropy) -> Self {
        let shared = invite.reusable.as_deref();
        Self {
            id: invite.id,
            name: invite.name.clone(),
            kind: invite.kind,
            authority: invite.authority.clone(),
            certificate_key: shared
                .map_or_else(|| CertificateKey::generate(entropy), |keys| keys.certificate_key.clone()),
            signing_keys: SigningKeys::generate(entropy),
            mailbox: shared.map_or_else(|| Mailbox::generate(entropy), |keys| keys.mailbox.clone()),
            approver: invite.approver,
            past: PastKeys::default(),
            instance: None,
        }
    }

    pub fn signer_id(&self) -> SignerId {
        SignerId { node: self.id, instance: self.instance.as_ref().map_or(0, |instance| instance.number) }
    }

    pub fn public_keys(&self) -> NodeKeys {
        NodeKeys {
            certified: self.certificate_key.public(),
            signing: self.signing_keys.public(),
            mailbox: self.mailbox.address().clone(),
        }
    }

    /// The signing keys that have not been erased, oldest first.
    pub fn held_signing_keys(&self) -> impl Iterator<Item = &SigningKeys> {
        self.past.held.iter().map(|keys| &keys.signing_keys).chain([&self.signing_keys])
    }

    pub fn erased_signing_keys(&self) -> &[ErasedKeys] {
        &self.past.erased
    }

    /// The mailboxes that have not been erased, newest first.
    pub fn mailboxes(&self) -> impl Iterator<Item = &Mailbox> + Clone {
        [&self.mailbox].into_iter().chain(self.past.held.iter().rev().map(|keys| &keys.mailbox))
    }

    /// The key for a certificate that came with this status. A lease of an earlier release has none, and is for the
    /// first keys.
    pub fn certificate_key_for(&self, status: Option<KeyStatus>) -> &CertificateKey {
        let is_named = |keys: &&PrivateKeys| status.is_none_or(|status| status.id == keys.signing_keys.id());
        self.past.held.iter().find(is_named).map_or(&self.certificate_key, |keys| &keys.certificate_key)
    }

    /// The key of a stream's spools, which is the same under all of the node's keys.
    #[cfg(feature = "full")]
    pub fn spool_key(&self, stream: sealbus_model::StreamId) -> Secret {
        self.spool_secret().derive("sealbus/v1/spool", &[stream.as_bytes()])
    }

    fn spool_secret(&self) -> Secret {
        self.past.spool_secret.clone().unwrap_or_else(|| self.signing_keys.spool_secret())
    }

    /// Whether the node has the private keys of this id. A snapshot for any others is of no use to it.
    pub fn holds(&self, id: KeyId) -> bool {
        self.held_signing_keys().any(|keys| keys.id() == id)
    }

    pub fn has_replaced_keys(&self) -> bool {
        !self.past.successions.is_empty()
    }

    /// Whether the authority knows the newest keys, and wants no others.
    pub fn is_settled(&self, status: KeyStatus) -> bool {
        status.order.is_none() && status.id == self.signing_keys.id()
    }

    /// Makes new keys if the status orders that, and returns whether it did. Save them before sending `key_change`.
    pub fn follow_order(&mut self, status: KeyStatus, entropy: &mut dyn Entropy) -> bool {
        // An authority that is behind is brought up to date first. So a stale snapshot never makes keys.
        let is_behind = KeySuccession::since(&self.past.successions, status.id).is_some();
        if status.order.is_none() || status.order == self.past.order || is_behind {
            return false;
        }
        let from = self.public_keys();
        self.past.spool_secret = Some(self.spool_secret());
        let old = PrivateKeys {
            certificate_key: replace(&mut self.certificate_key, CertificateKey::generate(entropy)),
            signing_keys: replace(&mut self.signing_keys, SigningKeys::generate(entropy)),
            mailbox: replace(&mut self.mailbox, Mailbox::generate(entropy)),
        };
        let succession = KeySuccession::sign(self.id, from, &old.signing_keys, &self.public_keys());
        push_within_limit(&mut self.past.successions, succession);
        push_within_limit(&mut self.past.held, old);
        self.past.order = status.order;
        true
    }

    /// The message for an authority that knows other keys than the newest.
    pub fn key_change(&self, status: KeyStatus) -> Option<KeyChange> {
        (status.id != self.signing_keys.id()).then(|| KeyChange {
            known: status.id,
            keys: self.public_keys(),
            successions: KeySuccession::since(&self.past.successions, status.id).unwrap_or_default().to_vec(),
            order: self.past.order,
        })
    }

    /// Whether `erase_earlier_keys` would erase any.
    pub fn has_keys_to_erase(&self, status: KeyStatus) -> bool {
        !self.past.held.is_empty() && status.id == self.signing_keys.id()
    }

    /// Erases all private keys but the newest, if the status names those, and returns whether it did. The status must be
    /// that of a saved lease whose imports needed no earlier mailbox.
    pub fn erase_earlier_keys(&mut self, status: KeyStatus) -> bool {
        let is_due = self.has_keys_to_erase(status);
        for PrivateKeys { signing_keys: keys, .. } in self.past.held.extract_if(.., |_| is_due) {
            let erased = ErasedKeys { public: keys.public(), own_pair_key: keys.own_pair_key() };
            push_within_limit(&mut self.past.erased, erased);
        }
        is_due
    }
}

fn push_within_limit<T>(list: &mut Vec<T>, item: T) {
    list.push(item);
    list.drain(..list.len().saturating_sub(MAX_SUCCESSIONS));
}
