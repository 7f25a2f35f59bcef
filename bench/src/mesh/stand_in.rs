//! A stand-in for the curve, with which a thousand simulated peers need minutes and not hours.
//!
//! Each element of a group is kept as its discrete logarithm, so that a pairing is one multiplication. Every equation
//! holds as on the real curve, and nothing is secret. The stand-in adds up the time that the real operations would
//! have taken.
//!
//! The library has no switch for this. `build.rs` has the linker wrap these functions of blst in the benchmark's own
//! executable, and each wrapper calls the real function unless its thread is in [`with`].

#![cfg_attr(not(target_os = "linux"), allow(unused, reason = "only Linux's linkers can wrap a function"))]

use std::cell::Cell;
use std::slice;
use std::time::Duration;

use blst::{BLST_ERROR, blst_fp12, blst_fr, blst_p1, blst_p1_affine, blst_p2, blst_p2_affine, blst_scalar};
use sealbus_crypto::digest;

use super::primitives::Primitives;

thread_local! {
    /// The cost of each real operation. `None` while this thread uses the real curve.
    static COSTS: Cell<Option<Primitives>> = const { Cell::new(None) };
    /// The microseconds that the real operations would have taken.
    static SPENT: Cell<f64> = const { Cell::new(0.0) };
}

/// The generator of both source groups, with room for the larger. Any logarithm but zero will do.
static GENERATOR: [u64; 24] = {
    let mut limbs = [0; 24];
    limbs[0] = 1;
    limbs
};

/// Runs `work` on the stand-in. No element of a group may pass into it or out of it.
pub fn with<T>(costs: Primitives, work: impl FnOnce() -> T) -> T {
    COSTS.set(Some(costs));
    let result = work();
    COSTS.set(None);
    result
}

/// Returns how long the real curve would have taken over this thread's operations since the last call.
pub fn take_time() -> Duration {
    Duration::from_secs_f64(SPENT.take() / 1e6)
}

/// Defines a wrapper for each function, with the cost of a call and what stands in for it.
macro_rules! wrap {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?, $cost:expr, $body:expr;)*) => {$(
        #[cfg(target_os = "linux")]
        const _: () = {
            unsafe extern "C" {
                #[link_name = concat!("__real_", stringify!($name))]
                fn real($($argument: $type),*) $(-> $result)?;
            }

            #[unsafe(export_name = concat!("__wrap_", stringify!($name)))]
            unsafe extern "C" fn wrapper($($argument: $type),*) $(-> $result)? {
                // SAFETY: the caller keeps blst's contract, so each pointer is to a live value of its type. A stand-in
                // touches no more than the real function does, and reads its inputs before it writes.
                unsafe {
                    let Some(costs) = COSTS.get() else { return real($($argument),*) };
                    let cost: fn(Primitives) -> f64 = $cost;
                    SPENT.set(SPENT.get() + cost(costs));
                    $body
                }
            }
        };
    )*};
}

wrap! {
    fn blst_p1_affine_generator() -> *const blst_p1_affine, |_| 0.0, GENERATOR.as_ptr().cast();
    fn blst_p2_affine_generator() -> *const blst_p2_affine, |_| 0.0, GENERATOR.as_ptr().cast();
    fn blst_p1_to_affine(out: *mut blst_p1_affine, point: *const blst_p1), |_| 0.0, put(out, get(point));
    fn blst_p2_to_affine(out: *mut blst_p2_affine, point: *const blst_p2), |_| 0.0, put(out, get(point));
    fn blst_p1_from_affine(out: *mut blst_p1, point: *const blst_p1_affine), |_| 0.0, put(out, get(point));
    fn blst_p2_from_affine(out: *mut blst_p2, point: *const blst_p2_affine), |_| 0.0, put(out, get(point));
    fn blst_p1_affine_compress(out: *mut [u8; 48], point: *const blst_p1_affine), |_| 0.0, put(out, get(point));
    fn blst_p2_affine_compress(out: *mut [u8; 96], point: *const blst_p2_affine), |_| 0.0, put(out, get(point));
    fn blst_p1_uncompress(out: *mut blst_p1_affine, bytes: *const u8) -> BLST_ERROR, |costs| costs.g1_decodings, {
        put(out, get(bytes));
        BLST_ERROR::BLST_SUCCESS
    };
    fn blst_p2_uncompress(out: *mut blst_p2_affine, bytes: *const u8) -> BLST_ERROR, |costs| costs.g2_decodings, {
        put(out, get(bytes));
        BLST_ERROR::BLST_SUCCESS
    };
    fn blst_p1_affine_in_g1(point: *const blst_p1_affine) -> bool, |_| 0.0, true;
    fn blst_p2_affine_in_g2(point: *const blst_p2_affine) -> bool, |_| 0.0, true;
    fn blst_p1_mult(out: *mut blst_p1, point: *const blst_p1, scalar: *const u8, bits: usize),
        |costs| costs.g1_products,
        put(out, product(get(point), reduce(slice::from_raw_parts(scalar, bits.div_ceil(8)))));
    fn blst_p2_mult(out: *mut blst_p2, point: *const blst_p2, scalar: *const u8, bits: usize),
        |costs| costs.g2_products,
        put(out, product(get(point), reduce(slice::from_raw_parts(scalar, bits.div_ceil(8)))));
    fn blst_p1_add_or_double(out: *mut blst_p1, one: *const blst_p1, other: *const blst_p1), |_| 0.0,
        put(out, sum(get(one), get(other)));
    fn blst_p1_cneg(point: *mut blst_p1, negates: bool), |_| 0.0,
        blst::blst_fr_cneg(point.cast(), &get(point), negates);
    fn blst_hash_to_g1(
        out: *mut blst_p1, text: *const u8, length: usize, domain: *const u8, domain_length: usize, prefix: *const u8,
        prefix_length: usize
    ), |costs| costs.hashes, {
        let parts = [slice::from_raw_parts(domain, domain_length), slice::from_raw_parts(text, length)];
        put(out, reduce(&digest(&parts).0));
    };
    fn blst_miller_loop_n(
        out: *mut blst_fp12, twos: *const *const blst_p2_affine, ones: *const *const blst_p1_affine, count: usize
    ), |_| 0.0, {
        let costs = COSTS.get().unwrap_or_default();
        SPENT.set(SPENT.get() + if count == 1 { costs.pairings } else { costs.triple_pairings });
        let products = (0..count).map(|place| product(get((*ones).add(place)), get((*twos).add(place))));
        *out = element(products.fold(blst_fr::default(), sum));
    };
    fn blst_final_exp(out: *mut blst_fp12, value: *const blst_fp12), |_| 0.0, *out = *value;
    fn blst_fp12_mul(out: *mut blst_fp12, one: *const blst_fp12, other: *const blst_fp12), |_| 0.0,
        *out = element(sum(logarithm(*one), logarithm(*other)));
    fn blst_fp12_cyclotomic_sqr(out: *mut blst_fp12, value: *const blst_fp12), |costs| costs.powers / 256.0,
        *out = element(sum(logarithm(*value), logarithm(*value)));
    fn blst_fp12_in_group(value: *const blst_fp12) -> bool, |_| 0.0, true;
}

/// Reads the logarithm from the first 32 bytes of a point or of its encoding.
unsafe fn get<T>(point: *const T) -> blst_fr {
    // SAFETY: every point and encoding has at least 48 bytes.
    unsafe { point.cast::<blst_fr>().read_unaligned() }
}

/// Writes a point or an encoding as its logarithm, and then zeros.
unsafe fn put<T>(out: *mut T, logarithm: blst_fr) {
    // SAFETY: every point and encoding has at least 48 bytes, and may hold any.
    unsafe {
        out.write_bytes(0, 1);
        out.cast::<blst_fr>().write_unaligned(logarithm);
    }
}

/// An element of the target group. Its logarithm is where blst's identity has zeros, so that the identity is the same.
fn element(logarithm: blst_fr) -> blst_fp12 {
    let mut element = blst_fp12::default();
    element.fp6[1].fp2[0].fp[0].l[..4].copy_from_slice(&logarithm.l);
    element
}

fn logarithm(element: blst_fp12) -> blst_fr {
    blst_fr { l: std::array::from_fn(|limb| element.fp6[1].fp2[0].fp[0].l[limb]) }
}

/// A little-endian number, modulo the groups' order.
fn reduce(bytes: &[u8]) -> blst_fr {
    let (mut scalar, mut out) = (blst_scalar::default(), blst_fr::default());
    // SAFETY: a slice with its length, and live values.
    unsafe {
        blst::blst_scalar_from_le_bytes(&mut scalar, bytes.as_ptr(), bytes.len());
        blst::blst_fr_from_scalar(&mut out, &scalar);
    }
    out
}

fn sum(mut one: blst_fr, other: blst_fr) -> blst_fr {
    // SAFETY: live values. The output may be an input.
    unsafe { blst::blst_fr_add(&raw mut one, &raw const one, &other) };
    one
}

fn product(mut one: blst_fr, other: blst_fr) -> blst_fr {
    // SAFETY: live values. The output may be an input.
    unsafe { blst::blst_fr_mul(&raw mut one, &raw const one, &other) };
    one
}
