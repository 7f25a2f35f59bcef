//! The pre-loaded secret that anchors one management link.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use zeroize::Zeroizing;

use crate::secret::expand;
use crate::{Entropy, Secret};

const SLICE_BYTES: usize = 256;
const DEFAULT_BYTES: usize = 16 << 10;

/// Random bytes that a node shares with its authority, in slices of 256, one for each generation of the link's key.
#[derive(Clone, PartialEq, Eq)]
pub struct Pad(Zeroizing<Vec<u8>>);

impl Pad {
    pub fn generate(entropy: &mut dyn Entropy) -> Self {
        let mut bytes = Zeroizing::new(vec![0; DEFAULT_BYTES]);
        entropy.fill(&mut bytes);
        Self(bytes)
    }

    /// The key for the link's handshake, if the pad reaches that generation.
    pub fn link_key(&self, generation: u32) -> Option<Secret> {
        // The rest of a slice is set aside for one-time tags and the link's module.
        let root = &self.0.chunks_exact(SLICE_BYTES).nth(generation as usize)?[..32];
        Some(Secret::from_material(root, "sealbus/v1/link-key", &[&generation.to_be_bytes()]))
    }

    /// This pad XOR a keystream, which makes a copy of the invite worthless to whoever lacks `shared`.
    pub fn mixed_with(&self, shared: &Secret) -> Self {
        let mut mixed = self.clone();
        let mut keystream = Zeroizing::new([0; SLICE_BYTES]);
        for (index, slice) in (0_u32..).zip(mixed.0.chunks_exact_mut(SLICE_BYTES)) {
            expand(shared.expose(), "sealbus/v1/pad-mix", &[&index.to_be_bytes()], &mut *keystream);
            slice.iter_mut().zip(keystream.iter()).for_each(|(byte, mask)| *byte ^= mask);
        }
        mixed
    }
}

impl Serialize for Pad {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for Pad {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = Zeroizing::new(Vec::from(bytes::Bytes::deserialize(deserializer)?));
        if bytes.is_empty() || !bytes.len().is_multiple_of(SLICE_BYTES) {
            return Err(de::Error::custom("a pad is a whole number of slices"));
        }
        Ok(Self(bytes))
    }
}

impl fmt::Debug for Pad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pad({} bytes)", self.0.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SystemEntropy;

    #[test]
    fn mixing_changes_every_generations_key() {
        let pad = Pad::generate(&mut SystemEntropy);
        let mixed = pad.mixed_with(&Secret::generate(&mut SystemEntropy));
        assert!((0..64).all(|generation| pad.link_key(generation) != mixed.link_key(generation)));
        assert_eq!(pad.link_key(64), None);
    }
}
