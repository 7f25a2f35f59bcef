//! Sets of cells that one key can stand for.

use std::ops::Range;

use super::cell::{Coordinate, begins, is};
use super::{Attribute, Cell, Kind, Label, Schema};
use crate::filter::cells::{Rounding, inexact_test, regions_of, to_filter};
use crate::{Filter, FilterError, View};

/// Keys that one grant can need.
pub const MAX_REGIONS: usize = 16;
/// A key's holder cannot see which of its nodes a capsule matches, and tries every combination.
pub const MAX_CANDIDATES: usize = 4096;

/// A conjunction: for each attribute, what it must be, if anything.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Region(pub(crate) Vec<Option<Bound>>);

/// Never empty. Its bytes are as a coordinate has them.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Bound {
    Cells(Range<u32>),
    Is(Vec<u8>),
    Begins(Vec<u8>),
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Inexpressible {
    /// Without `narrower` nothing is within the filter, and without `wider` only everything is around it.
    #[error("the stream's index cannot express {test} exactly, and a grant is never widened to fit")]
    Inexact { test: String, index: Vec<Attribute>, narrower: Option<Filter>, wider: Option<Filter> },
    #[error("that filter has more than the {MAX_REGIONS} alternatives that one grant on a mesh can have")]
    TooManyAlternatives,
    #[error(
        "the ranges in that filter make more than {MAX_CANDIDATES} combinations of dyadic pieces, each of which \
         would be tried on every capsule"
    )]
    TooManyCandidates,
}

impl Schema {
    /// Refuses a filter that compares an indexed attribute with a literal of another type.
    pub fn check_types(&self, filter: &Filter) -> Result<(), FilterError> {
        filter.check_against(self)
    }

    /// The regions that together hold exactly the events that a grant's filter accepts.
    pub fn exactly(&self, filter: Option<&Filter>) -> Result<Vec<Region>, Inexpressible> {
        let Some(filter) = filter else { return Ok(vec![self.everything()]) };
        let rounded = |rounding| regions_of(self, filter, rounding).ok_or(Inexpressible::TooManyAlternatives);
        let (inner, outer) = (rounded(Rounding::Inward)?, rounded(Rounding::Outward)?);
        if !outer.iter().all(|region| inner.iter().any(|other| other.includes(region))) {
            let (narrower, wider) = (to_filter(self, &inner), to_filter(self, &outer));
            let test = inexact_test(self, filter).unwrap_or_else(|| filter.to_string());
            return Err(Inexpressible::Inexact { test, index: self.attributes.clone(), narrower, wider });
        }
        let candidates = |region| self.clauses(region).iter().map(Vec::len).fold(1, usize::saturating_mul);
        let is_searchable = inner.iter().all(|region| candidates(region) <= MAX_CANDIDATES);
        is_searchable.then_some(inner).ok_or(Inexpressible::TooManyCandidates)
    }

    /// What a set of grants comes to. One that the index cannot express gives nothing.
    pub fn granted(&self, view: &View) -> Vec<Region> {
        Region::union(view.scopes().iter().flat_map(|scope| self.exactly(scope.filter.as_ref()).unwrap_or_default()))
    }

    /// Regions that hold at least the events that any of the filters accepts. With no filter, that is all of them.
    pub fn around(&self, filters: &[Filter]) -> Vec<Region> {
        let each = filters.iter().map(|filter| regions_of(self, filter, Rounding::Outward));
        let all = each.collect::<Option<Vec<_>>>().filter(|all| !all.is_empty());
        all.map_or_else(|| vec![self.everything()], |all| Region::union(all.into_iter().flatten()))
    }

    /// A key for the region opens a capsule that has one label of every clause. No two of a clause can hold at once.
    pub fn clauses(&self, region: &Region) -> Vec<Vec<Label>> {
        let clause = |(place, bound): (usize, &Option<Bound>)| {
            let kind = &self.attributes[place].kind;
            let at = |level: usize, value| Label { slot: self.first_slot(place) + level - 1, value };
            Some(match (kind, bound.as_ref()?) {
                (Kind::Number(axis), Bound::Cells(cells)) => {
                    axis.cover(cells, axis.bits()).iter().map(|path| at(path.len(), begins(path))).collect()
                }
                (_, Bound::Is(text)) => vec![at(kind.levels().into(), is(text))],
                (_, Bound::Begins(text)) => vec![at(text.len(), begins(text))],
                (_, Bound::Cells(_)) => Vec::new(),
            })
        };
        region.0.iter().enumerate().filter_map(clause).collect()
    }

    pub(crate) fn everything(&self) -> Region {
        Region(vec![None; self.attributes.len()])
    }
}

impl Region {
    pub fn contains(&self, cell: &Cell) -> bool {
        self.0.iter().zip(&cell.0).all(|pair| match pair {
            (None, _) => true,
            (Some(Bound::Cells(cells)), Coordinate::Number(cell)) => cells.contains(cell),
            (Some(Bound::Is(whole)), Coordinate::Text(text)) => text == whole,
            (Some(Bound::Begins(start)), Coordinate::Text(text)) => text.starts_with(start),
            _ => false,
        })
    }

    pub(crate) fn is_everything(&self) -> bool {
        self.0.iter().all(Option::is_none)
    }

    pub(crate) fn intersection(&self, other: &Self) -> Option<Self> {
        let both = |pair: (&Option<Bound>, &Option<Bound>)| match pair {
            (Some(one), Some(other)) => one.intersection(other).map(Some),
            (one, other) => Some(one.clone().or(other.clone())),
        };
        self.0.iter().zip(&other.0).map(both).collect::<Option<_>>().map(Self)
    }

    /// The same cells, without regions that others include, and with neighbours joined.
    pub(crate) fn union(regions: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut kept: Vec<Self> = Vec::new();
        for mut region in regions {
            while let Some((place, joined)) =
                kept.iter().enumerate().find_map(|(place, other)| Some((place, other.joined(&region)?)))
            {
                kept.remove(place);
                region = joined;
            }
            kept.push(region);
        }
        kept
    }

    fn includes(&self, other: &Self) -> bool {
        self.intersection(other).as_ref() == Some(other)
    }

    /// Both as one region, if they make one.
    fn joined(&self, other: &Self) -> Option<Self> {
        if let Some(wider) = [self, other].into_iter().find(|one| one.includes(self) && one.includes(other)) {
            return Some(wider.clone());
        }
        let mut differing = (0..self.0.len()).filter(|place| self.0[*place] != other.0[*place]);
        let (place, None) = (differing.next()?, differing.next()) else { return None };
        let (Some(Bound::Cells(one)), Some(Bound::Cells(two))) = (&self.0[place], &other.0[place]) else { return None };
        let mut joined = (one.start <= two.end && two.start <= one.end).then(|| self.clone())?;
        joined.0[place] = Some(Bound::Cells(one.start.min(two.start)..one.end.max(two.end)));
        Some(joined)
    }
}

impl Bound {
    fn intersection(&self, other: &Self) -> Option<Self> {
        match (self, other) {
            (Self::Cells(one), Self::Cells(two)) => {
                Some(one.start.max(two.start)..one.end.min(two.end)).filter(|both| !both.is_empty()).map(Self::Cells)
            }
            (Self::Is(text) | Self::Begins(text), Self::Begins(start)) if text.starts_with(start) => Some(self.clone()),
            (Self::Begins(start), Self::Is(text) | Self::Begins(text)) if text.starts_with(start) => {
                Some(other.clone())
            }
            _ => (self == other).then(|| self.clone()),
        }
    }
}
