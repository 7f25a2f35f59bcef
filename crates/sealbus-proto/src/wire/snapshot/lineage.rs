//! The narrowings that a stream's policy includes.

use serde::{Deserialize, Serialize};

/// How many narrowings a lineage names.
const MAX_NAMED: usize = 16;

/// The latest narrowings and rotations of a stream, each under a random id.
///
/// An authority that was rolled back uses policy versions again. So a higher version does not show that a policy
/// includes an earlier one's narrowings, and this does.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lineage {
    count: u64,
    latest: Vec<u64>,
}

impl Lineage {
    pub fn push(&mut self, id: u64) {
        self.count += 1;
        self.latest.push(id);
        self.latest.drain(..self.latest.len().saturating_sub(MAX_NAMED));
    }

    /// The id of the latest. `None` if there has been none.
    pub fn last(&self) -> Option<u64> {
        self.latest.last().copied()
    }

    /// Whether it has all of `earlier`'s narrowings. One that has had too many since to tell is taken to.
    pub(crate) fn includes(&self, earlier: &Self) -> bool {
        let has_forgotten = self.count.saturating_sub(earlier.count) >= MAX_NAMED as u64;
        has_forgotten || earlier.last().is_none_or(|id| self.latest.contains(&id))
    }
}
