//! Sets of cells that one key can stand for.

use std::ops::Range;

use super::attribute::AttributeKind;
use super::cell::{Cell, Coordinate, Label, exact_label, prefix_label};
use super::schema::Schema;

/// The most regions, and so keys, that one grant can need.
pub const MAX_REGIONS: usize = 16;

/// A set of cells that one key stands for: a bound on each attribute, or `None` where any value will do.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Region(pub(super) Vec<Option<Bound>>);

/// A set of coordinates of one attribute, which is never empty. Its bytes are as a coordinate has them, so a suffix is
/// reversed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Bound {
    Cells(Range<u32>),
    Exact(Vec<u8>),
    StartsWith(Vec<u8>),
}

impl Schema {
    /// The labels that a key for the region tests, as one clause for each bounded attribute. The key opens a capsule
    /// that has one label of every clause. No two labels of a clause can hold at once.
    pub fn clauses(&self, region: &Region) -> Vec<Vec<Label>> {
        let clause = |(position, bound): (usize, &Option<Bound>)| {
            let kind = &self.attributes[position].kind;
            let at = |level: usize, value| Label { slot: self.first_slot(position) + level - 1, value };
            Some(match (kind, bound.as_ref()?) {
                (AttributeKind::Number(axis), Bound::Cells(cells)) => {
                    axis.cover(cells, axis.bits()).iter().map(|path| at(path.len(), prefix_label(path))).collect()
                }
                (_, Bound::Exact(text)) => vec![at(kind.levels().into(), exact_label(text))],
                (_, Bound::StartsWith(text)) => vec![at(text.len(), prefix_label(text))],
                (_, Bound::Cells(_)) => Vec::new(),
            })
        };
        region.0.iter().enumerate().filter_map(clause).collect()
    }

    /// The region that holds every cell.
    pub(super) fn everything(&self) -> Region {
        Region(vec![None; self.attributes.len()])
    }
}

impl Region {
    pub fn contains(&self, cell: &Cell) -> bool {
        self.0.iter().zip(&cell.0).all(|pair| match pair {
            (None, _) => true,
            (Some(Bound::Cells(cells)), Coordinate::Number(cell)) => cells.contains(cell),
            (Some(Bound::Exact(whole)), Coordinate::Text(text)) => text == whole,
            (Some(Bound::StartsWith(start)), Coordinate::Text(text)) => text.starts_with(start),
            _ => false,
        })
    }

    pub(super) fn is_everything(&self) -> bool {
        self.0.iter().all(Option::is_none)
    }

    /// The cells that are in both. `None` if there are none.
    pub(super) fn intersection(&self, other: &Self) -> Option<Self> {
        let both = |pair: (&Option<Bound>, &Option<Bound>)| match pair {
            (Some(one), Some(other)) => one.intersection(other).map(Some),
            (one, other) => Some(one.clone().or(other.clone())),
        };
        self.0.iter().zip(&other.0).map(both).collect::<Option<_>>().map(Self)
    }

    /// Regions that hold the same cells, without those that others include, and with neighbours joined.
    pub(super) fn union(regions: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut kept: Vec<Self> = Vec::new();
        for mut region in regions {
            while let Some((position, joined)) =
                kept.iter().enumerate().find_map(|(position, other)| Some((position, other.joined(&region)?)))
            {
                kept.remove(position);
                region = joined;
            }
            kept.push(region);
        }
        kept
    }

    pub(super) fn includes(&self, other: &Self) -> bool {
        self.intersection(other).as_ref() == Some(other)
    }

    /// The union of both as one region. `None` if it is not one.
    fn joined(&self, other: &Self) -> Option<Self> {
        if let Some(wider) = [self, other].into_iter().find(|one| one.includes(self) && one.includes(other)) {
            return Some(wider.clone());
        }
        let mut differing = (0..self.0.len()).filter(|position| self.0[*position] != other.0[*position]);
        let (position, None) = (differing.next()?, differing.next()) else { return None };
        let (Some(Bound::Cells(one)), Some(Bound::Cells(two))) = (&self.0[position], &other.0[position]) else {
            return None;
        };
        let mut joined = (one.start <= two.end && two.start <= one.end).then(|| self.clone())?;
        joined.0[position] = Some(Bound::Cells(one.start.min(two.start)..one.end.max(two.end)));
        Some(joined)
    }
}

impl Bound {
    fn intersection(&self, other: &Self) -> Option<Self> {
        match (self, other) {
            (Self::Cells(one), Self::Cells(two)) => {
                Some(one.start.max(two.start)..one.end.min(two.end)).filter(|both| !both.is_empty()).map(Self::Cells)
            }
            (Self::Exact(text) | Self::StartsWith(text), Self::StartsWith(start)) if text.starts_with(start) => {
                Some(self.clone())
            }
            (Self::StartsWith(start), Self::Exact(text) | Self::StartsWith(text)) if text.starts_with(start) => {
                Some(other.clone())
            }
            _ => (self == other).then(|| self.clone()),
        }
    }
}
