//! The type of secret keys, key derivation, and sources of randomness.

use std::fmt;

use aws_lc_rs::{constant_time, hkdf};
use sealbus_model::FixedBytes;
use serde::{Deserialize, Serialize};
use zeroize::{Zeroize, Zeroizing};

/// A source of random bytes. State machines take one as an argument, so that the simulator can seed it.
pub trait Entropy {
    fn fill(&mut self, bytes: &mut [u8]);

    /// Returns 16 random bytes.
    fn id(&mut self) -> [u8; 16] {
        let mut bytes = [0; 16];
        self.fill(&mut bytes);
        bytes
    }
}

/// The cryptographic library's generator, seeded by the operating system.
#[derive(Debug, Clone, Copy)]
pub struct SystemEntropy;

impl Entropy for SystemEntropy {
    fn fill(&mut self, bytes: &mut [u8]) {
        aws_lc_rs::rand::fill(bytes).expect("there is no safe way on without randomness");
    }
}

/// 256 secret bits, wiped on drop and masked in `Debug`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Secret(FixedBytes<32>);

impl Secret {
    pub fn generate(entropy: &mut dyn Entropy) -> Self {
        let mut secret = Self(FixedBytes([0; 32]));
        entropy.fill(&mut secret.0.0);
        secret
    }

    pub(crate) fn from_bytes(bytes: &[u8; 32]) -> Self {
        Self(FixedBytes(*bytes))
    }

    pub fn expose(&self) -> &[u8; 32] {
        &self.0.0
    }

    /// Derives an independent secret for the purpose that `label` names.
    pub fn derive(&self, label: &str, context: &[&[u8]]) -> Self {
        Self::from_material(self.expose(), label, context)
    }

    /// Derives up to 8,160 bytes for the purpose that `label` names.
    pub fn stretch(&self, label: &str, length: usize) -> Zeroizing<Vec<u8>> {
        let mut bytes = Zeroizing::new(vec![0; length]);
        expand(self.expose(), label, &[], &mut bytes);
        bytes
    }

    pub(crate) fn from_material(material: &[u8], label: &str, context: &[&[u8]]) -> Self {
        let mut secret = Self(FixedBytes([0; 32]));
        expand(material, label, context, &mut secret.0.0);
        secret
    }
}

/// HKDF-SHA-256, with the label as salt and the length-prefixed context as info. `out` is at most 8,160 bytes.
pub(crate) fn expand(material: &[u8], label: &str, context: &[&[u8]], out: &mut [u8]) {
    /// The length of an output, in the form that `hkdf` takes.
    struct Length(usize);

    impl hkdf::KeyType for Length {
        fn len(&self) -> usize {
            self.0
        }
    }

    let mut info = Vec::new();
    for part in context {
        info.extend((part.len() as u32).to_be_bytes());
        info.extend_from_slice(part);
    }
    hkdf::Salt::new(hkdf::HKDF_SHA256, label.as_bytes())
        .extract(material)
        .expand(&[&info], Length(out.len()))
        .and_then(|key| key.fill(out))
        .expect("the length is within HKDF's limit");
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        constant_time::verify_slices_are_equal(self.expose(), other.expose()).is_ok()
    }
}

impl Eq for Secret {}

impl Drop for Secret {
    fn drop(&mut self) {
        self.0.0.zeroize();
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
