//! blst's own functions, called directly and timed.

use std::hint::black_box;
use std::time::Instant;

use blst::{blst_fp12, blst_p1, blst_p1_affine, blst_p2, blst_p2_affine};

/// A number for each of blst's primitives: how many an operation needs, or the microseconds that one takes.
#[derive(Debug, Clone, Copy, Default)]
pub struct Primitives {
    pub hashes: f64,
    pub g1_products: f64,
    pub g2_products: f64,
    /// Decompressing a point, and checking that it is in the group.
    pub g1_decodings: f64,
    pub g2_decodings: f64,
    pub pairings: f64,
    /// Three Miller loops, and one final exponentiation.
    pub triple_pairings: f64,
    /// 256 cyclotomic squarings and 64 products.
    pub powers: f64,
    /// One product in the target group, and its encoding.
    pub candidates: f64,
}

impl Primitives {
    pub fn time() -> Self {
        let (scalar, message) = ([0x5b; 32], [7; 40]);
        let (mut one, mut two) = (blst_p1::default(), blst_p2::default());
        let (mut p, mut q) = (blst_p1_affine::default(), blst_p2_affine::default());
        let (mut p_bytes, mut q_bytes) = ([0; 48], [0; 96]);
        // SAFETY: every pointer is to a live value of the type and size that blst declares, and it keeps none.
        unsafe {
            let (g1, g2) = (blst::blst_p1_generator(), blst::blst_p2_generator());
            let (text, length) = (message.as_ptr(), message.len());
            let hashes = micros(8, || blst::blst_hash_to_g1(&mut one, text, length, text, length, text, 0));
            let g1_products = micros(8, || blst::blst_p1_mult(&mut one, g1, scalar.as_ptr(), 255));
            let g2_products = micros(4, || blst::blst_p2_mult(&mut two, g2, scalar.as_ptr(), 255));
            blst::blst_p1_compress(p_bytes.as_mut_ptr(), &one);
            blst::blst_p2_compress(q_bytes.as_mut_ptr(), &two);
            let g1_decodings =
                micros(8, || (blst::blst_p1_uncompress(&mut p, p_bytes.as_ptr()), blst::blst_p1_affine_in_g1(&p)));
            let g2_decodings =
                micros(8, || (blst::blst_p2_uncompress(&mut q, q_bytes.as_ptr()), blst::blst_p2_affine_in_g2(&q)));
            let base = blst_fp12::miller_loop(&q, &p).final_exp();
            let power = || {
                (0..256).fold(base, |mut result, bit| {
                    let before = result;
                    blst::blst_fp12_cyclotomic_sqr(&mut result, &before);
                    if bit % 4 == 3 { result * base } else { result }
                })
            };
            Self {
                hashes,
                g1_products,
                g2_products,
                g1_decodings,
                g2_decodings,
                pairings: micros(2, || blst_fp12::miller_loop(&q, &p).final_exp()),
                triple_pairings: micros(2, || blst_fp12::miller_loop_n(&[q; 3], &[p; 3]).final_exp()),
                powers: micros(2, power),
                candidates: micros(64, || (black_box(base) * base).to_bendian()),
            }
        }
    }

    pub fn total(&self, costs: &Self) -> f64 {
        self.each().iter().zip(costs.each()).map(|(count, cost)| count * cost).sum()
    }

    fn each(&self) -> [f64; 9] {
        let Self {
            hashes,
            g1_products,
            g2_products,
            g1_decodings,
            g2_decodings,
            pairings,
            triple_pairings,
            powers,
            candidates,
        } = *self;
        [hashes, g1_products, g2_products, g1_decodings, g2_decodings, pairings, triple_pairings, powers, candidates]
    }
}

pub fn micros<T>(times: u32, mut work: impl FnMut() -> T) -> f64 {
    let started = Instant::now();
    (0..times).for_each(|_| _ = black_box(work()));
    started.elapsed().as_secs_f64() * 1e6 / f64::from(times)
}
