//! The keys of a stream: view key, to publisher key, to the key that seals a chunk. Also a node's signing keys.

use std::collections::BTreeMap;

use bytes::Bytes;
use sealbus_model::{NodeId, RunId, StreamId};
use serde::{Deserialize, Serialize};

use crate::builtin::Signature;
use crate::builtin::pairwise::{self, PairKey};
use crate::module::{Failure, KeyedTransform};
use crate::stack::{Layer, Transforms};
use crate::{Digest, Entropy, Secret, digest};

/// A chunk key serves 2^16 sequence numbers, which keeps it within AES-GCM's limits whatever the size of events.
const SEQUENCE_BITS_PER_KEY: u32 = 16;

/// One version of one view's key. Subscribers hold it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ViewKey(pub(crate) Secret);

impl ViewKey {
    pub fn generate(entropy: &mut dyn Entropy) -> Self {
        Self(Secret::generate(entropy))
    }

    pub fn for_publisher(&self, publisher: NodeId) -> PublisherKey {
        PublisherKey(self.0.derive("sealbus/v1/publisher-key", &[publisher.as_bytes()]))
    }
}

/// What one publisher holds of a view's key. It opens nothing that another publisher sealed. In a mesh,
/// each capsule carries one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PublisherKey(pub(crate) Secret);

impl PublisherKey {
    /// Runs have random ids, so no restart or restored backup repeats a key and nonce.
    pub fn for_run(&self, run: RunId, transforms: &Transforms) -> ChunkCipher {
        let key = self.0.derive("sealbus/v1/run-key", &[run.as_bytes(), transforms.stack.as_bytes()]);
        ChunkCipher { key, transforms: transforms.clone(), span: None, layers: Vec::new() }
    }
}

/// A stack's transforms, keyed for one run in one version of one view.
pub struct ChunkCipher {
    key: Secret,
    transforms: Transforms,
    span: Option<u64>,
    layers: Vec<Box<dyn KeyedTransform>>,
}

impl ChunkCipher {
    /// `first` is the chunk's first sequence number. It is the nonce, so it must not repeat.
    pub fn seal(&mut self, first: u64, context: &[u8], data: &mut Vec<u8>) -> Result<(), Failure> {
        self.layers_for(first).iter_mut().try_for_each(|layer| layer.forward(first, context, data))
    }

    pub fn open(&mut self, first: u64, context: &[u8], data: &mut Vec<u8>) -> Result<(), Failure> {
        self.layers_for(first).iter_mut().rev().try_for_each(|layer| layer.reverse(first, context, data))
    }

    fn layers_for(&mut self, first: u64) -> &mut [Box<dyn KeyedTransform>] {
        let span = first >> SEQUENCE_BITS_PER_KEY;
        if self.span.replace(span) != Some(span) {
            let key = |layer: u8| self.key.derive("sealbus/v1/chunk-key", &[&span.to_be_bytes(), &[layer]]);
            self.layers =
                (0..).zip(&self.transforms.modules).map(|(layer, module)| module.with_key(&key(layer))).collect();
        }
        &mut self.layers
    }
}

/// The seed of a node's private key for every authenticator.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SigningKeys(Secret);

impl SigningKeys {
    pub fn generate(entropy: &mut dyn Entropy) -> Self {
        Self(Secret::generate(entropy))
    }

    /// Those of the built-in authenticators.
    pub fn public(&self) -> PublicKeys {
        let key = |algorithm: Signature| algorithm.signer(&self.built_in_seed(algorithm.name())).public_key();
        let built_in = Signature::ALL.map(|algorithm| (algorithm.name().to_owned(), key(algorithm).into()));
        PublicKeys { built_in: built_in.into(), added: BTreeMap::new() }
    }

    /// Under `pairwise-mac` a publisher adds a tag for itself, by which it later knows its own batches.
    pub fn own_pair_key(&self) -> PairKey {
        PairKey(self.built_in_seed(pairwise::NAME))
    }

    /// An added module may give subscribers the signing key itself, so it gets another for each stream.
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
    pub built_in: BTreeMap<String, Bytes>,
    /// By [`PublicKeys::name_of_added`].
    pub added: BTreeMap<Digest, Bytes>,
}

impl PublicKeys {
    /// Parameters are part of it, since a key generator sees them.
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
