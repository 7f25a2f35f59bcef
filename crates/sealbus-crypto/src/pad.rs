//! The pre-loaded secret that anchors one management link.
//!
//! A pad is cut into slices, one for each generation of the link. No two uses share a byte of a slice, so breaking one
//! algorithm uncovers only the bytes that it was given.

use std::fmt;
use std::ops::{Range, RangeInclusive};

use aws_lc_rs::{constant_time, hmac};
use poly1305::Poly1305;
use poly1305::universal_hash::KeyInit;
use sealbus_model::FixedBytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use zeroize::Zeroizing;

use crate::secret::expand;
use crate::{Entropy, Secret};

const SLICE_BYTES: usize = 256;
/// The bytes of a slice from which the handshake's key and the switch key are derived.
const ROOT: Range<usize> = 0..32;
const ONE_TIME_KEY: Range<usize> = 32..64;
const VOUCHER: Range<usize> = 64..96;
const MODULE_MATERIAL: Range<usize> = 96..SLICE_BYTES;

/// An HMAC-SHA-256 tag.
pub type Mac = FixedBytes<32>;
/// A Poly1305 tag under a key that is used once.
pub type OneTimeTag = FixedBytes<16>;

/// Random bytes that a node shares with its authority.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pad {
    /// The generation of the first slice. Those before it have been erased.
    generation: u32,
    slices: Slices,
}

impl Pad {
    pub const DEFAULT_BYTES: usize = 16 << 10;
    pub const SIZES: RangeInclusive<usize> = (4 << 10)..=(1 << 20);

    /// Makes a random pad of `bytes`, rounded up to whole slices.
    pub fn generate(bytes: usize, entropy: &mut dyn Entropy) -> Self {
        let mut slices = Zeroizing::new(vec![0; bytes.max(2 * SLICE_BYTES).next_multiple_of(SLICE_BYTES)]);
        entropy.fill(&mut slices);
        Self { generation: 0, slices: Slices(slices) }
    }

    /// Makes the smallest pad from a secret, for a link whose pad never moves on.
    pub fn derive(secret: &Secret) -> Self {
        Self { generation: 0, slices: Slices(secret.stretch("sealbus/v1/derived-pad", 2 * SLICE_BYTES)) }
    }

    /// The generation of the first slice that has not been erased.
    pub fn generation(&self) -> u32 {
        self.generation
    }

    /// The last generation that can key a link. The slice after it serves only for that generation's voucher.
    pub fn last_generation(&self) -> u32 {
        self.generation.saturating_add((self.slices.0.len() / SLICE_BYTES - 2) as u32)
    }

    /// This pad without the slices before `generation`, or `None` if it cannot key that generation.
    pub fn advanced_to(&self, generation: u32) -> Option<Self> {
        let start = self.offset(generation).filter(|_| generation <= self.last_generation())?;
        Some(Self { generation, slices: Slices(Zeroizing::new(self.slices.0[start..].to_vec())) })
    }

    /// The last two slices. No switch erases them, so every copy of this pad has them, however old it is.
    pub fn tail(&self) -> Self {
        self.advanced_to(self.last_generation()).expect("a pad can key its last generation")
    }

    /// A new pad for the `generations`, from the result of a key exchange and this pad's slice `salt`. It is secret if
    /// either of those is. `None` if that slice is missing, or no pad may have that size.
    pub fn refilled(&self, salt: u32, shared: &Secret, generations: RangeInclusive<u32>) -> Option<Self> {
        let count = (generations.end().checked_sub(*generations.start())? as usize).checked_add(2)?;
        let bytes = count.checked_mul(SLICE_BYTES).filter(|bytes| bytes <= Self::SIZES.end())?;
        let material = Zeroizing::new([shared.expose(), &self.slice(salt)?[MODULE_MATERIAL]].concat());
        let seed = Secret::from_material(&material, "sealbus/v1/pad-refill", &[&generations.start().to_be_bytes()]);
        let blank = Self { generation: *generations.start(), slices: Slices(Zeroizing::new(vec![0; bytes])) };
        Some(blank.mixed_with(&seed))
    }

    /// The key for the link's handshake.
    pub fn link_key(&self, module: &str) -> Secret {
        Secret::from_material(&self.slices.0[ROOT], "sealbus/v1/link-key", &[module.as_bytes()])
    }

    /// The secret from which the keys of the link's module are derived.
    pub fn module_key(&self) -> Secret {
        Secret::from_material(&self.slices.0[MODULE_MATERIAL], "sealbus/v1/link-module", &[])
    }

    /// The secret that proves possession of the pad beyond `generation`. It comes from the next slice, so someone who
    /// has learnt all of that generation's own slice still lacks it.
    pub fn voucher(&self, generation: u32) -> Option<Secret> {
        let slice = self.slice(generation.checked_add(1).filter(|_| generation >= self.generation)?)?;
        Some(Secret::from_material(&slice[VOUCHER], "sealbus/v1/voucher", &[]))
    }

    /// The key for the messages of the offer that spends the slice of `generation`.
    pub fn switch_key(&self, generation: u32) -> Option<MacKey> {
        let root = &self.slice(generation)?[ROOT];
        Some(MacKey::new(&Secret::from_material(root, "sealbus/v1/switch-key", &[])))
    }

    /// The Poly1305 tag of `body` under raw bytes of the pad, which is secure with no computational assumption. At most
    /// one body may be tagged for each generation.
    pub fn one_time_tag(&self, generation: u32, body: &[u8]) -> Option<OneTimeTag> {
        let key = Poly1305::new_from_slice(&self.slice(generation)?[ONE_TIME_KEY]).expect("the key has 32 bytes");
        Some(FixedBytes(key.compute_unpadded(body).into()))
    }

    pub fn is_one_time_tag(&self, generation: u32, body: &[u8], tag: &OneTimeTag) -> bool {
        self.one_time_tag(generation, body)
            .is_some_and(|own| constant_time::verify_slices_are_equal(&own.0, &tag.0).is_ok())
    }

    /// This pad XOR a keystream from `shared`. Mixing makes a copy of the invite worthless to anyone who lacks
    /// `shared`.
    pub fn mixed_with(&self, shared: &Secret) -> Self {
        let mut mixed = self.clone();
        let mut keystream = Zeroizing::new([0; SLICE_BYTES]);
        for (index, slice) in (0_u32..).zip(mixed.slices.0.chunks_exact_mut(SLICE_BYTES)) {
            expand(shared.expose(), "sealbus/v1/pad-mix", &[&index.to_be_bytes()], &mut *keystream);
            slice.iter_mut().zip(keystream.iter()).for_each(|(byte, mask)| *byte ^= mask);
        }
        mixed
    }

    fn slice(&self, generation: u32) -> Option<&[u8]> {
        self.slices.0.get(self.offset(generation)?..)?.get(..SLICE_BYTES)
    }

    fn offset(&self, generation: u32) -> Option<usize> {
        (generation.checked_sub(self.generation)? as usize).checked_mul(SLICE_BYTES)
    }
}

impl fmt::Debug for Pad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pad({}..={})", self.generation, self.last_generation())
    }
}

/// A key for HMAC-SHA-256 over a list of parts, each prefixed with its length.
pub struct MacKey(hmac::Key);

impl MacKey {
    pub fn new(key: &Secret) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, key.expose()))
    }

    pub fn sign(&self, parts: &[&[u8]]) -> Mac {
        let mut context = hmac::Context::with_key(&self.0);
        for part in parts {
            context.update(&(part.len() as u32).to_be_bytes());
            context.update(part);
        }
        FixedBytes(context.sign().as_ref().try_into().expect("SHA-256 gives 32 bytes"))
    }

    pub fn verifies(&self, parts: &[&[u8]], mac: &[u8]) -> bool {
        constant_time::verify_slices_are_equal(&self.sign(parts).0, mac).is_ok()
    }
}

/// A pad's bytes: two or more whole slices, wiped on drop.
#[derive(Clone, PartialEq, Eq)]
struct Slices(Zeroizing<Vec<u8>>);

impl std::hash::Hash for Slices {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        self.0.len().hash(hasher);
    }
}

impl Serialize for Slices {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for Slices {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = Zeroizing::new(Vec::from(bytes::Bytes::deserialize(deserializer)?));
        if bytes.len() < 2 * SLICE_BYTES || !bytes.len().is_multiple_of(SLICE_BYTES) {
            return Err(de::Error::custom("a pad is two or more whole slices"));
        }
        Ok(Self(bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SystemEntropy;

    #[test]
    fn mixing_changes_every_generations_key() {
        let pad = Pad::generate(Pad::DEFAULT_BYTES, &mut SystemEntropy);
        let mixed = pad.mixed_with(&Secret::generate(&mut SystemEntropy));
        let key = |pad: &Pad, generation| pad.advanced_to(generation).unwrap().link_key("");
        assert!((0..=62).all(|generation| key(&pad, generation) != key(&mixed, generation)));
        assert_eq!(pad.advanced_to(63), None);
    }

    #[test]
    fn advancing_leaves_nothing_of_earlier_generations() {
        let pad = Pad::generate(Pad::DEFAULT_BYTES, &mut SystemEntropy);
        let later = pad.advanced_to(2).unwrap();
        assert_eq!(*later.slices.0, pad.slices.0[2 * SLICE_BYTES..]);
        assert_eq!((later.advanced_to(1), later.voucher(1), later.one_time_tag(1, b"")), (None, None, None));
        assert_eq!((later.voucher(2), later.voucher(u32::MAX)), (pad.voucher(2), None));
    }

    #[test]
    fn a_refill_takes_both_the_exchange_and_the_old_pad() {
        let [pad, other_pad] = [(); 2].map(|()| Pad::generate(4096, &mut SystemEntropy));
        let [shared, other_shared] = [(); 2].map(|()| Secret::generate(&mut SystemEntropy));
        let new = pad.refilled(3, &shared, 16..=30).unwrap();
        assert_eq!((new.generation(), new.last_generation()), (16, 30));
        assert_eq!(pad.advanced_to(2).unwrap().refilled(3, &shared, 16..=30).unwrap(), new);
        for other in [other_pad.refilled(3, &shared, 16..=30), pad.refilled(3, &other_shared, 16..=30)] {
            assert!((16..=30).all(|generation| other.as_ref().unwrap().voucher(generation) != new.voucher(generation)));
        }
        assert_eq!((pad.refilled(16, &shared, 17..=31), pad.refilled(3, &shared, 16..=u32::MAX)), (None, None));
    }

    /// RFC 8439, section 2.5.2.
    #[test]
    fn the_one_time_tag_is_poly1305_under_the_pads_own_bytes() {
        let mut pad = Pad::generate(0, &mut SystemEntropy);
        let key = hex::decode("85d6be7857556d337f4452fe42d506a80103808afb0db2fd4abff6af4149f51b").unwrap();
        pad.slices.0[ONE_TIME_KEY].copy_from_slice(&key);
        let tag = pad.one_time_tag(0, b"Cryptographic Forum Research Group").unwrap();
        assert_eq!(tag.to_string(), "a8061dc1305136c6c22b8baf0c0127a9");
    }
}
