//! Safe types over blst. This is the crate's only `unsafe` code.
//!
//! Every call passes references to live, initialised values of the types that blst declares, or a slice with its own
//! length, and blst keeps no pointer. Its functions allow an output to be one of their inputs.

#![expect(unsafe_code, reason = "blst's Rust API has no group arithmetic")]

use blst::{BLST_ERROR, blst_fp12, blst_p1, blst_p1_affine, blst_p2, blst_p2_affine, blst_scalar};
use sealbus_model::FixedBytes;
use subtle::{ConditionallySelectable, ConstantTimeEq};
use zeroize::{Zeroize, Zeroizing};

use super::encoded::{G1Bytes, G2Bytes, GtBytes};
use crate::secret::expand;
use crate::{Entropy, Secret};

const SCALAR_BITS: usize = 255;
const FIELD_BYTES: usize = 48;
const WINDOW_BITS: usize = 4;

/// An integer modulo the groups' order. It is wiped on drop.
#[derive(Clone)]
pub(super) struct Scalar(blst_scalar);

impl Scalar {
    /// Derives a scalar from key material. Reducing 48 bytes leaves a negligible bias (RFC 9380, 5.1), and zero has a
    /// chance of 2^-255.
    pub(super) fn derive(material: &[u8], label: &str, context: &[&[u8]]) -> Self {
        let (mut wide, mut scalar) = (Zeroizing::new([0; 48]), blst_scalar::default());
        expand(material, label, context, &mut *wide);
        // SAFETY: it reads `wide.len()` bytes.
        unsafe { blst::blst_scalar_from_be_bytes(&mut scalar, wide.as_ptr(), wide.len()) };
        Self(scalar)
    }

    pub(super) fn random(entropy: &mut dyn Entropy) -> Self {
        Self::derive(Secret::generate(entropy).expose(), "sealbus/v1/mesh/scalar", &[])
    }

    pub(super) fn plus(&self, other: &Self) -> Self {
        let mut sum = blst_scalar::default();
        // SAFETY: three scalars.
        unsafe { blst::blst_sk_add_n_check(&mut sum, &self.0, &other.0) };
        Self(sum)
    }

    pub(super) fn minus(&self, other: &Self) -> Self {
        let mut difference = blst_scalar::default();
        // SAFETY: three scalars.
        unsafe { blst::blst_sk_sub_n_check(&mut difference, &self.0, &other.0) };
        Self(difference)
    }

    pub(super) fn inverse(&self) -> Self {
        let mut inverse = blst_scalar::default();
        // SAFETY: two scalars.
        unsafe { blst::blst_sk_inverse(&mut inverse, &self.0) };
        Self(inverse)
    }
}

macro_rules! group {
    ($name:ident, $point:ident, $affine:ident, $bytes:ident, $generator:ident, $multiply:ident, $to_affine:ident,
     $from_affine:ident, $compress:ident, $uncompress:ident, $in_group:ident, $is_identity:ident) => {
        /// A point in one of the pairing's two source groups.
        #[derive(Clone, Copy)]
        pub(super) struct $name($point);

        impl $name {
            pub(super) fn generator() -> Self {
                // SAFETY: blst returns a pointer to a constant.
                Self::from_affine(unsafe { &*blst::$generator() })
            }

            /// Multiplies by a scalar, in constant time.
            pub(super) fn times(&self, scalar: &Scalar) -> Self {
                let mut product = $point::default();
                // SAFETY: it reads 255 bits of the scalar's 32 bytes.
                unsafe { blst::$multiply(&mut product, &self.0, scalar.0.b.as_ptr(), SCALAR_BITS) };
                Self(product)
            }

            pub(super) fn encode(&self) -> $bytes {
                let mut bytes: $bytes = FixedBytes([0; _]);
                // SAFETY: it writes one compressed point, for which `bytes` has the size.
                unsafe { blst::$compress(bytes.0.as_mut_ptr(), &self.affine()) };
                bytes
            }

            /// Refuses the identity, and any point outside the group.
            pub(super) fn decode(bytes: &$bytes) -> Option<Self> {
                let mut point = $affine::default();
                // SAFETY: it reads one compressed point, for which `bytes` has the size.
                let is_valid = unsafe {
                    blst::$uncompress(&mut point, bytes.0.as_ptr()) == BLST_ERROR::BLST_SUCCESS
                        && !blst::$is_identity(&point)
                        && blst::$in_group(&point)
                };
                is_valid.then(|| Self::from_affine(&point))
            }

            fn affine(&self) -> $affine {
                let mut affine = $affine::default();
                // SAFETY: two points.
                unsafe { blst::$to_affine(&mut affine, &self.0) };
                affine
            }

            fn from_affine(affine: &$affine) -> Self {
                let mut point = $point::default();
                // SAFETY: two points.
                unsafe { blst::$from_affine(&mut point, affine) };
                Self(point)
            }
        }
    };
}

group! {
    G1, blst_p1, blst_p1_affine, G1Bytes, blst_p1_affine_generator, blst_p1_mult, blst_p1_to_affine,
    blst_p1_from_affine, blst_p1_affine_compress, blst_p1_uncompress, blst_p1_affine_in_g1, blst_p1_affine_is_inf
}
group! {
    G2, blst_p2, blst_p2_affine, G2Bytes, blst_p2_affine_generator, blst_p2_mult, blst_p2_to_affine,
    blst_p2_from_affine, blst_p2_affine_compress, blst_p2_uncompress, blst_p2_affine_in_g2, blst_p2_affine_is_inf
}

impl G1 {
    /// Hashes to the curve by RFC 9380, with the suite BLS12381G1_XMD:SHA-256_SSWU_RO_.
    pub(super) fn hash(domain: &str, message: &[u8]) -> Self {
        let (mut point, no_prefix) = (blst_p1::default(), std::ptr::null());
        let (message, length) = (message.as_ptr(), message.len());
        // SAFETY: two slices with their lengths, and a null pointer with a length of 0.
        unsafe { blst::blst_hash_to_g1(&mut point, message, length, domain.as_ptr(), domain.len(), no_prefix, 0) };
        Self(point)
    }

    pub(super) fn plus(&self, other: &Self) -> Self {
        let mut sum = blst_p1::default();
        // SAFETY: three points.
        unsafe { blst::blst_p1_add_or_double(&mut sum, &self.0, &other.0) };
        Self(sum)
    }

    pub(super) fn negated(mut self) -> Self {
        // SAFETY: one point.
        unsafe { blst::blst_p1_cneg(&mut self.0, true) };
        self
    }
}

impl Zeroize for G1 {
    fn zeroize(&mut self) {
        [&mut self.0.x, &mut self.0.y, &mut self.0.z].into_iter().for_each(|coordinate| coordinate.l.zeroize());
    }
}

/// An element of the pairing's target group. The default is the identity.
#[derive(Clone, Copy, Default)]
pub(super) struct Gt(blst_fp12);

impl Gt {
    /// The product of the pairings, with one final exponentiation.
    pub(super) fn pair<const N: usize>(pairs: [(&G1, &G2); N]) -> Self {
        let (ones, twos) = (pairs.map(|(one, _)| one.affine()), pairs.map(|(_, two)| two.affine()));
        Self(blst_fp12::miller_loop_n(&twos, &ones).final_exp())
    }

    pub(super) fn times(&self, other: &Self) -> Self {
        Self(self.0 * other.0)
    }

    /// Raises to a power in constant time, for which blst has no function. It uses fixed windows, and reads every entry
    /// of the table for each.
    pub(super) fn power(&self, exponent: &Scalar) -> Self {
        let mut table = [Self::default(); 1 << WINDOW_BITS];
        (1..table.len()).for_each(|index| table[index] = table[index - 1].times(self));
        let mut result = Self::default();
        for window in exponent.0.b.iter().rev().flat_map(|byte| [byte >> WINDOW_BITS, byte & 0xf]) {
            for _ in 0..WINDOW_BITS {
                let base = result.0;
                // SAFETY: two elements. The result is right because every `Gt` is in the cyclotomic subgroup.
                unsafe { blst::blst_fp12_cyclotomic_sqr(&mut result.0, &base) };
            }
            let mut factor = Self::default();
            (0u8..).zip(&table).for_each(|(index, entry)| factor.assign_if(entry, index.ct_eq(&window)));
            result = result.times(&factor);
        }
        result
    }

    pub(super) fn encode(&self) -> Zeroizing<[u8; 576]> {
        Zeroizing::new(self.0.to_bendian())
    }

    /// Refuses the identity, and any element outside the group.
    pub(super) fn decode(bytes: &GtBytes) -> Option<Self> {
        let mut element = blst_fp12::default();
        for (index, bytes) in bytes.0.as_chunks::<FIELD_BYTES>().0.iter().enumerate() {
            // SAFETY: it reads 48 bytes. The order is that of `blst_bendian_from_fp12`.
            unsafe {
                blst::blst_fp_from_bendian(&mut element.fp6[index / 2 % 2].fp2[index / 4].fp[index % 2], bytes.as_ptr())
            };
        }
        (element != blst_fp12::default() && element.in_group()).then_some(Self(element))
    }

    fn assign_if(&mut self, other: &Self, choice: subtle::Choice) {
        for index in 0..12 {
            let (half, third, part) = (index / 6, index / 2 % 3, index % 2);
            let (own, theirs) = (&mut self.0.fp6[half].fp2[third].fp[part], &other.0.fp6[half].fp2[third].fp[part]);
            own.l.iter_mut().zip(&theirs.l).for_each(|(own, theirs)| own.conditional_assign(theirs, choice));
        }
    }
}
