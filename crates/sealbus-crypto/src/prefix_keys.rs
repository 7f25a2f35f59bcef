//! The tags and keys of a partitioned stream, which form trees along its prefixes.
//!
//! They derive by keyed BLAKE3, since a publisher derives several for every chunk.

use sealbus_model::{FixedBytes, NodeId, RunId, Tag, ViewId};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::keys::span_of;
use crate::stack::Transforms;
use crate::{ChunkCipher, Secret, ViewKey};

/// The secret that gives the tags below one prefix of one view.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct TagKey(Secret);

/// The key of one generation of one prefix: either as its readers hold it, or under one publisher.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PrefixKey(Secret);

impl TagKey {
    /// The key of a view's empty prefix. The stream's `seed` outlives every rotation, which keeps tags stable.
    pub fn of_view(seed: &Secret, view: ViewId) -> Self {
        Self(seed.derive("sealbus/v1/tag-key", &[&view.0.to_be_bytes()]))
    }

    /// The key and the tag of the prefix that has one more value.
    pub fn child(&self, value: &str) -> (Self, Tag) {
        let (mut key, mut tag) = (Zeroizing::new([0; 48]), [0; 16]);
        keyed(&self.0, &[b"sealbus/v1/tag", value.as_bytes()]).fill(&mut key[..]);
        tag.copy_from_slice(&key[32..]);
        (Self(Secret::from_bytes(key.first_chunk().expect("it is longer"))), FixedBytes(tag))
    }
}

impl ViewKey {
    /// The key of the view's empty prefix.
    pub fn prefix_key(&self) -> PrefixKey {
        PrefixKey(self.0.derive("sealbus/v1/prefix-key", &[]))
    }
}

impl PrefixKey {
    /// The key of a prefix below, given the tag and the generation of each level on the way.
    #[must_use]
    pub fn descend(&self, levels: impl IntoIterator<Item = (Tag, u64)>) -> Self {
        let step = |key: Self, (tag, generation): (Tag, u64)| {
            key.derive(&[b"sealbus/v1/descend", &tag.0, &generation.to_be_bytes()])
        };
        levels.into_iter().fold(self.clone(), step)
    }

    /// The key of a publisher that is limited to this prefix. It opens nothing that another sealed.
    #[must_use]
    pub fn for_publisher(&self, publisher: NodeId) -> Self {
        self.derive(&[b"sealbus/v1/publisher", publisher.as_bytes()])
    }

    /// The cipher for the chunk of a run that begins at `first`, from a publisher's key for its partition.
    pub fn cipher(&self, run: RunId, first: u64, transforms: &Transforms) -> ChunkCipher {
        let span = span_of(first).to_be_bytes();
        let mut keys = keyed(&self.0, &[b"sealbus/v1/chunk", run.as_bytes(), &span, &transforms.stack_hash.0]);
        let mut key = Zeroizing::new([0; 64]);
        let layers = transforms.modules.iter().enumerate().map(|(layer, module)| {
            (layer % 2 == 0).then(|| keys.fill(&mut key[..]));
            module.with_key(&Secret::from_bytes(&key.as_chunks().0[layer % 2]))
        });
        ChunkCipher::for_one_span(layers.collect())
    }

    fn derive(&self, parts: &[&[u8]]) -> Self {
        let mut key = Zeroizing::new([0; 32]);
        keyed(&self.0, parts).fill(&mut key[..]);
        Self(Secret::from_bytes(&key))
    }
}

/// Keyed BLAKE3 of the parts. No label begins another, and only a last part varies in length.
fn keyed(key: &Secret, parts: &[&[u8]]) -> blake3::OutputReader {
    let mut hasher = blake3::Hasher::new_keyed(key.expose());
    parts.iter().for_each(|part| _ = hasher.update(part));
    hasher.finalize_xof()
}
