//! A stream's chain of encryption keys: a view key gives a publisher key, which gives the keys that seal chunks.

use sealbus_model::{NodeId, RunId};
use serde::{Deserialize, Serialize};

use crate::module::{Failure, KeyedTransform};
use crate::stack::Transforms;
use crate::{Entropy, Secret};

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

/// The key that a view key gives for one publisher. It opens nothing that another publisher sealed. In a mesh, each
/// capsule carries one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PublisherKey(pub(crate) Secret);

impl PublisherKey {
    /// The cipher for one run. Runs have random ids, so no restart or restored backup repeats a key and nonce.
    pub fn for_run(&self, run: RunId, transforms: &Transforms) -> ChunkCipher {
        let key = self.0.derive("sealbus/v1/run-key", &[run.as_bytes(), transforms.stack.as_bytes()]);
        ChunkCipher { source: Some((key, transforms.clone())), span: None, layers: Vec::new() }
    }
}

/// A stack's transforms, keyed for one run in one version of one view.
pub struct ChunkCipher {
    /// What the layers are keyed from. `None` if they serve one range only.
    source: Option<(Secret, Transforms)>,
    /// The range of sequence numbers that `layers` are keyed for, or `None` before the first chunk.
    span: Option<u64>,
    layers: Vec<Box<dyn KeyedTransform>>,
}

impl ChunkCipher {
    pub(crate) fn for_one_span(layers: Vec<Box<dyn KeyedTransform>>) -> Self {
        Self { source: None, span: None, layers }
    }

    /// Applies the transforms to `data`. `first` is the chunk's first sequence number, which serves as the nonce and so
    /// must not repeat.
    pub fn seal(&mut self, first: u64, context: &[u8], data: &mut Vec<u8>) -> Result<(), Failure> {
        self.layers_for(first).iter_mut().try_for_each(|layer| layer.forward(first, context, data))
    }

    /// Undoes [`Self::seal`].
    pub fn open(&mut self, first: u64, context: &[u8], data: &mut Vec<u8>) -> Result<(), Failure> {
        self.layers_for(first).iter_mut().rev().try_for_each(|layer| layer.reverse(first, context, data))
    }

    fn layers_for(&mut self, first: u64) -> &mut [Box<dyn KeyedTransform>] {
        let span = span_of(first);
        if let Some((key, transforms)) = self.source.as_ref().filter(|_| self.span.replace(span) != Some(span)) {
            let key = |layer: u8| key.derive("sealbus/v1/chunk-key", &[&span.to_be_bytes(), &[layer]]);
            self.layers = (0..).zip(&transforms.modules).map(|(layer, module)| module.with_key(&key(layer))).collect();
        }
        &mut self.layers
    }
}

/// The number of the range of sequence numbers that one chunk key serves.
pub(crate) fn span_of(first: u64) -> u64 {
    first >> SEQUENCE_BITS_PER_KEY
}
