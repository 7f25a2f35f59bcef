//! A node's keys for authenticating its batches, and the public keys that check them.

use std::collections::BTreeMap;

use bytes::Bytes;
use sealbus_model::StreamId;
use serde::{Deserialize, Serialize};

use crate::builtin::Signature;
use crate::builtin::pairwise::{self, PairKey};
use crate::module::Authenticator;
use crate::named_keys::NamedKeys;
use crate::stack::Layer;
use crate::{Digest, Entropy, NotAuthentic, Secret, digest};

const SUCCESSION_LABEL: &[u8] = b"sealbus/v1/key-succession";
const ADMISSION_LABEL: &[u8] = b"sealbus/v1/admission";

/// The name of one set of a node's keys: the hash of its Ed25519 public key.
pub type KeyId = Digest;

/// The seed of a node's private key for every authenticator.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SigningKeys(Secret);

impl SigningKeys {
    pub fn generate(entropy: &mut dyn Entropy) -> Self {
        Self(Secret::generate(entropy))
    }

    /// The public keys for the built-in signature algorithms.
    pub fn public(&self) -> PublicKeys {
        let key = |algorithm: Signature| algorithm.signer(&self.built_in_seed(algorithm.name())).public_key();
        let built_in = Signature::ALL.map(|algorithm| (algorithm.name().to_owned(), key(algorithm).into()));
        PublicKeys { built_in: NamedKeys::from_iter(built_in), added: BTreeMap::new() }
    }

    pub fn id(&self) -> KeyId {
        digest(&[&Signature::Ed25519.signer(&self.built_in_seed(Signature::Ed25519.name())).public_key()])
    }

    /// Signs a statement that names the node's next keys, with both Ed25519 and ML-DSA.
    pub fn sign_succession(&self, statement: &[u8]) -> Bytes {
        self.sign_hybrid(SUCCESSION_LABEL, statement)
    }

    /// Signs, in the same way, an authority's answer to a node that joins with a reusable invite.
    pub fn sign_admission(&self, statement: &[u8]) -> Bytes {
        self.sign_hybrid(ADMISSION_LABEL, statement)
    }

    fn sign_hybrid(&self, label: &[u8], statement: &[u8]) -> Bytes {
        let signer = Signature::Hybrid.signer(&self.built_in_seed(Signature::Hybrid.name()));
        signer.sign(&[label, statement].concat()).expect("a built-in key signs anything").into()
    }

    /// The key of the tag that a publisher adds for itself under `pairwise-mac`, by which it later knows its own
    /// batches.
    pub fn own_pair_key(&self) -> PairKey {
        PairKey(self.built_in_seed(pairwise::NAME))
    }

    /// The secret behind the spools of a member whose first keys these are. It reveals nothing of the keys.
    pub fn spool_secret(&self) -> Secret {
        self.0.derive("sealbus/v1/spools", &[])
    }

    /// The seed for one authenticator. An added module gets a different one for each stream, since it may give
    /// subscribers the signing key itself.
    pub(crate) fn seed_for(&self, layer: &Layer, stream: StreamId) -> Secret {
        match layer.hash {
            None => self.built_in_seed(&layer.name),
            Some(_) => {
                self.0.derive("sealbus/v1/added-signing-key", &[&PublicKeys::name_of_added(layer).0, stream.as_bytes()])
            }
        }
    }

    pub(crate) fn built_in_seed(&self, name: &str) -> Secret {
        self.0.derive("sealbus/v1/signing-key", &[name.as_bytes()])
    }
}

/// The keys that check one publisher's proofs.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublicKeys {
    /// The keys of built-in authenticators, by the algorithm's name.
    pub built_in: NamedKeys,
    /// The keys of added authenticators, by [`PublicKeys::name_of_added`].
    pub added: BTreeMap<Digest, Bytes>,
}

impl PublicKeys {
    pub fn id(&self) -> KeyId {
        digest(&[self.built_in.get(Signature::Ed25519.name()).map_or(&[], |key| key)])
    }

    /// Checks what [`SigningKeys::sign_succession`] made.
    pub fn verify_succession(&self, statement: &[u8], signature: &[u8]) -> Result<(), NotAuthentic> {
        self.verify_hybrid(SUCCESSION_LABEL, statement, signature)
    }

    /// Checks what [`SigningKeys::sign_admission`] made.
    pub fn verify_admission(&self, statement: &[u8], signature: &[u8]) -> Result<(), NotAuthentic> {
        self.verify_hybrid(ADMISSION_LABEL, statement, signature)
    }

    fn verify_hybrid(&self, label: &[u8], statement: &[u8], signature: &[u8]) -> Result<(), NotAuthentic> {
        let key = self.built_in.get(Signature::Hybrid.name()).ok_or(NotAuthentic)?;
        Signature::Hybrid.verify(key, &[label, statement].concat(), signature).map_err(|_| NotAuthentic)
    }

    /// The id under which an added authenticator's key is stored. It covers the parameters, since a key generator sees
    /// them.
    pub fn name_of_added(layer: &Layer) -> Digest {
        digest(&[format!("{layer:#}").as_bytes()])
    }

    pub fn get(&self, layer: &Layer) -> Option<&Bytes> {
        match layer.hash {
            None => self.built_in.get(&layer.name),
            Some(_) => self.added.get(&Self::name_of_added(layer)),
        }
    }
}
