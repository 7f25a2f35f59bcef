//! The regions that grants and subscribers' filters come to, and the checks that a grant fits a schema.

use super::attribute::{Attribute, AttributeSubject};
use super::convert::{Rounding, inexact_test, is_indexed_as_number, regions_of, to_filter};
use super::region::{MAX_REGIONS, Region};
use super::schema::Schema;
use crate::{Filter, FilterError, Scope, View};

/// The most combinations of labels in one key. A subscriber cannot see which of its labels a capsule has, and tries
/// every combination.
pub const MAX_CANDIDATES: usize = 4096;

/// The reason that a filter cannot be a grant on a mesh.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum InexpressibleFilter {
    /// The filter's `test` cuts through cells, or is on something that is not indexed. `narrower` and `wider` are the
    /// nearest filters that can be granted. Each is `None` where it would be nothing or everything.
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
        filter.check_types(&|subject| is_indexed_as_number(self, subject))
    }

    /// The regions that together hold exactly the events that a grant's filter accepts.
    pub fn exact_regions(&self, filter: Option<&Filter>) -> Result<Vec<Region>, InexpressibleFilter> {
        let Some(filter) = filter else { return Ok(vec![self.everything()]) };
        let rounded = |rounding| regions_of(self, filter, rounding).ok_or(InexpressibleFilter::TooManyAlternatives);
        let (inner, outer) = (rounded(Rounding::Inward)?, rounded(Rounding::Outward)?);
        if !outer.iter().all(|region| inner.iter().any(|other| other.includes(region))) {
            let (narrower, wider) = (to_filter(self, &inner), to_filter(self, &outer));
            let test = inexact_test(self, filter).unwrap_or_else(|| filter.to_string());
            return Err(InexpressibleFilter::Inexact { test, index: self.attributes.clone(), narrower, wider });
        }
        let candidates = |region| self.clauses(region).iter().map(Vec::len).fold(1, usize::saturating_mul);
        let is_searchable = inner.iter().all(|region| candidates(region) <= MAX_CANDIDATES);
        is_searchable.then_some(inner).ok_or(InexpressibleFilter::TooManyCandidates)
    }

    /// The regions of all the scopes of a view. A scope that the index cannot express gives none.
    pub fn granted_regions(&self, view: &View) -> Vec<Region> {
        Region::union(
            view.scopes().iter().flat_map(|scope| self.exact_regions(scope.filter.as_ref()).unwrap_or_default()),
        )
    }

    /// Regions that hold at least the events that any of the filters accepts. With no filter, that is all of them.
    pub fn covering_regions(&self, filters: &[Filter]) -> Vec<Region> {
        let each = filters.iter().map(|filter| regions_of(self, filter, Rounding::Outward));
        let all = each.collect::<Option<Vec<_>>>().filter(|all| !all.is_empty());
        all.map_or_else(|| vec![self.everything()], |all| Region::union(all.into_iter().flatten()))
    }

    /// The names of the attributes that a scope hides or replaces by pseudonyms. Opening a capsule would show their
    /// cells all the same.
    pub fn hidden_by(&self, scope: &Scope) -> Vec<String> {
        let is_shown = |subject: &AttributeSubject| match subject {
            AttributeSubject::Field(path) => scope.shows_unchanged(path.names()),
            AttributeSubject::Topic => scope.fields.as_ref().map_or(scope.pseudonyms.is_none(), |fields| fields.topic),
        };
        let subjects = self.attributes.iter().map(|attribute| &attribute.subject);
        let mut hidden: Vec<String> = subjects.filter(|subject| !is_shown(subject)).map(ToString::to_string).collect();
        hidden.dedup();
        hidden
    }
}
