//! The keys of a stream: view key, to publisher key, to the key that seals a chunk. Also a node's signing keys.

use std::collections::BTreeMap;

use bytes::Bytes;
use sealbus_model::{NodeId, RunId};
use serde::{Deserialize, Serialize};

use crate::stack::{AUTHENTICATORS, KeyedTransform, Signer};
use crate::{Entropy, NotAuthentic, Secret, Stack};

/// A chunk key serves 2^16 sequence numbers, which keeps it within AES-GCM's limits whatever the size of events.
const SEQUENCE_BITS_PER_KEY: u32 = 16;

/// One version of one view's key. Subscribers hold it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ViewKey(Secret);

impl ViewKey {
    pub fn generate(entropy: &mut dyn Entropy) -> Self {
        Self(Secret::generate(entropy))
    }

    pub fn for_publisher(&self, publisher: NodeId) -> PublisherKey {
        PublisherKey(self.0.derive("sealbus/v1/publisher-key", &[publisher.as_bytes()]))
    }
}

/// What one publisher holds of a view's key. It opens nothing that another publisher sealed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PublisherKey(Secret);

impl PublisherKey {
    /// Runs have random ids, so no restart or restored backup repeats a key and nonce.
    pub fn for_run(&self, run: RunId, stack: &Stack) -> ChunkCipher {
        let key = self.0.derive("sealbus/v1/run-key", &[run.as_bytes(), stack.to_string().as_bytes()]);
        ChunkCipher { key, stack: stack.clone(), span: None, layers: Vec::new() }
    }
}

/// A stack's transforms, keyed for one run in one version of one view.
pub struct ChunkCipher {
    key: Secret,
    stack: Stack,
    span: Option<u64>,
    layers: Vec<Box<dyn KeyedTransform>>,
}

impl ChunkCipher {
    /// `first` is the chunk's first sequence number. It is the nonce, so it must not repeat.
    pub(crate) fn seal(&mut self, first: u64, context: &[u8], data: &mut Vec<u8>) {
        self.layers_for(first).iter().for_each(|layer| layer.forward(first, context, data));
    }

    pub(crate) fn open(&mut self, first: u64, context: &[u8], data: &mut Vec<u8>) -> Result<(), NotAuthentic> {
        self.layers_for(first).iter().rev().try_for_each(|layer| layer.reverse(first, context, data))
    }

    fn layers_for(&mut self, first: u64) -> &[Box<dyn KeyedTransform>] {
        let span = first >> SEQUENCE_BITS_PER_KEY;
        if self.span.replace(span) != Some(span) {
            let key = |layer: u8| self.key.derive("sealbus/v1/chunk-key", &[&span.to_be_bytes(), &[layer]]);
            self.layers =
                (0..).zip(&self.stack.transforms).map(|(layer, module)| module.with_key(&key(layer))).collect();
        }
        &self.layers
    }
}

/// A node's private key for each built-in authenticator, all from one seed.
pub struct SigningKeys(BTreeMap<u16, Box<dyn Signer>>);

impl SigningKeys {
    pub fn from_seed(seed: &Secret) -> Self {
        let seed_for = |name: &str| seed.derive("sealbus/v1/signing-key", &[name.as_bytes()]);
        Self(AUTHENTICATORS.iter().map(|module| (module.code(), module.with_seed(&seed_for(module.name())))).collect())
    }

    pub fn public(&self) -> PublicKeys {
        PublicKeys(self.0.iter().map(|(code, signer)| (*code, signer.public_key().into())).collect())
    }

    pub(crate) fn sign(&self, code: u16, statement: &[u8]) -> Bytes {
        self.0[&code].sign(statement).into()
    }
}

/// A node's public key for each authenticator, by the authenticator's code.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PublicKeys(pub(crate) BTreeMap<u16, Bytes>);
