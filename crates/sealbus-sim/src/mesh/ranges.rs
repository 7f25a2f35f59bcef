//! The index of the overlay study: one attribute of 16 cells, all of which peers route on.

use std::ops::Range;

use sealbus_model::mesh::Credential;

pub(super) const INDEX: &str = "x=int:0..16/1";
pub(super) const LEVELS: usize = 4;
pub(super) const CELLS: u32 = 1 << LEVELS;

/// A set of the index's credentials, with a bit for each. The root's is bit 1, and the halves of bit `n` are bits `2n`
/// and `2n + 1`.
pub(super) type Credentials = u32;

pub(super) const ANY: Credentials = !1;

pub(super) fn filter_of(range: &Range<u32>) -> String {
    format!("x >= {} AND x < {}", range.start, range.end)
}

/// All the index's credentials, in the order of their bits.
pub(super) fn all_credentials() -> impl Iterator<Item = Credential> {
    let path = |bit: u32| (0..bit.ilog2()).rev().map(|place| (bit >> place & 1) as u8).collect();
    (1..2 * CELLS).map(move |bit| Credential { tree: 0, path: path(bit) })
}

pub(super) fn cells_of(credential: &Credential) -> Range<u32> {
    let (bit, height) = (only(credential).ilog2(), LEVELS - credential.path.len());
    (bit << height) - CELLS..((bit + 1) << height) - CELLS
}

/// The set of one credential.
pub(super) fn only(credential: &Credential) -> Credentials {
    1 << credential.path.iter().fold(1, |bit, step| bit << 1 | u32::from(*step))
}

/// The credentials that cover at least one of the set.
pub(super) fn covering(set: Credentials) -> Credentials {
    (2..2 * CELLS).rev().fold(set, |set, bit| set | (set >> bit & 1) << (bit / 2))
}

/// The credentials that lie within at least one of the set.
pub(super) fn within(set: Credentials) -> Credentials {
    (2..2 * CELLS).fold(set, |set, bit| set | (set >> (bit / 2) & 1) << bit)
}

/// The credentials that match at least one of these cells, which have a bit each.
pub(super) fn matching(cells: u32) -> Credentials {
    covering(cells << CELLS)
}

pub(super) fn share(part: usize, whole: usize) -> f64 {
    part as f64 / whole.max(1) as f64
}
