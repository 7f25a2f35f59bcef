//! A set of ranges that finds those which overlap a given one.
//!
//! Ranges are grouped by width, to within a factor of two, and sorted by their start. All that can contain a point then
//! lie in one stretch of each group, and about half of those in that stretch do contain it.

use std::collections::{BTreeMap, BTreeSet};

/// An axis on which ranges lie. Each attribute has two: one for its numbers, and one for its texts.
pub(super) type Dimension = u32;

/// The group for ranges with no lower end. They are stored mirrored, so that they have no upper one.
const MIRRORED: u8 = u8::MAX;

/// A range on one dimension, with both ends included.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Span {
    pub(super) dimension: Dimension,
    pub(super) low: u64,
    pub(super) high: u64,
}

/// A stored range: its start, its end, its filter's slot and its term's number.
type RangeEntry = (u64, u64, u32, u16);

/// A set of ranges, grouped by dimension and by the bit length of their width.
#[derive(Default)]
pub(super) struct Ranges(BTreeMap<(Dimension, u8), BTreeSet<RangeEntry>>);

impl Span {
    /// The range that the two have in common. `None` if they do not overlap.
    pub(super) fn intersection(&self, other: &Self) -> Option<Self> {
        let overlap = Self { low: self.low.max(other.low), high: self.high.min(other.high), ..*self };
        (self.dimension == other.dimension && overlap.low <= overlap.high).then_some(overlap)
    }

    /// The range's group, and its start and end as that group stores them.
    fn stored_form(self) -> ((Dimension, u8), u64, u64) {
        match self {
            Self { dimension, low: 0, high } => ((dimension, MIRRORED), !high, u64::MAX),
            Self { dimension, low, high: u64::MAX } => ((dimension, 64), low, u64::MAX),
            Self { dimension, low, high } => ((dimension, 64 - (high - low).leading_zeros() as u8), low, high),
        }
    }
}

impl Ranges {
    pub(super) fn insert(&mut self, span: Span, slot: u32, term: u16) {
        let (group, start, end) = span.stored_form();
        self.0.entry(group).or_default().insert((start, end, slot, term));
    }

    pub(super) fn remove(&mut self, span: Span, slot: u32, term: u16) {
        let (group, start, end) = span.stored_form();
        if self.0.get_mut(&group).is_some_and(|all| all.remove(&(start, end, slot, term)) && all.is_empty()) {
            self.0.remove(&group);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds to `slots` the slot of each range that overlaps `wanted`.
    pub(super) fn find(&self, wanted: &Span, slots: &mut Vec<u32>) {
        for ((_, width), group) in self.0.range((wanted.dimension, 0)..=(wanted.dimension, MIRRORED)) {
            let (low, high) = if *width == MIRRORED { (!wanted.high, !wanted.low) } else { (wanted.low, wanted.high) };
            let first = 1_u64.checked_shl((*width).into()).map_or(0, |widest| low.saturating_sub(widest));
            let near = group.range((first, 0, 0, 0)..=(high, u64::MAX, u32::MAX, u16::MAX));
            slots.extend(near.filter(|(_, end, ..)| *end >= low).map(|(_, _, slot, _)| slot));
        }
    }
}
