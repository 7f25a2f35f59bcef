//! Read-only lookups of the grants that this domain has made. Each gives those that have not expired, by their numbers.

use std::ops::Range;
use std::sync::Arc;

use sealbus_model::{Grant, Principal, StreamName, Time};

use super::domain::State;
use crate::policy::tables::GrantTag;

impl State {
    pub fn grants(&self, now: Time) -> impl Iterator<Item = &Grant> {
        self.grants.values().map(Arc::as_ref).filter(move |grant| is_in_force(grant, now))
    }

    pub fn grants_on(&self, stream: &StreamName, now: Time) -> impl Iterator<Item = &Grant> + use<'_> {
        self.grants_tagged(GrantTag::On(stream.clone()), now)
    }

    /// The grants that name exactly this member or role.
    pub fn grants_to(&self, who: &Principal, now: Time) -> impl Iterator<Item = &Grant> + use<'_> {
        self.grants_tagged(GrantTag::To(who.clone()), now)
    }

    /// The grants on one stream that name exactly this member or role.
    pub fn grants_between(
        &self,
        who: &Principal,
        stream: &StreamName,
        now: Time,
    ) -> impl Iterator<Item = &Grant> + use<'_> {
        self.grants_tagged(GrantTag::Between(Arc::new((who.clone(), stream.clone()))), now)
    }

    /// The grants that are not as they were in `before`, with whether each is new. The rest have ended.
    pub fn grant_changes<'a>(&'a self, before: &'a Self) -> impl Iterator<Item = (&'a Grant, bool)> {
        let changes = self.grants.changes_since(&before.grants);
        changes.flat_map(|(_, old, new)| old.map(|old| (old, false)).into_iter().chain(new.map(|new| (new, true))))
    }

    /// The grants whose holder and stream are of different domains.
    pub(crate) fn grants_across(&self, now: Time) -> impl Iterator<Item = &Grant> {
        self.grants_tagged(GrantTag::Across, now)
    }

    /// The grants on one of this domain's streams to another domain, or to its members or roles.
    pub(crate) fn foreign_grants_on<'a>(&'a self, stream: &StreamName, now: Time) -> Vec<&'a Grant> {
        let to_partner =
            |name: &sealbus_model::NodeName| self.grants_between(&Principal::Member(name.clone()), stream, now);
        let mut all: Vec<&Grant> = self.grants_tagged(GrantTag::AcrossOn(stream.clone()), now).collect();
        all.extend(self.partners().flat_map(|partner| to_partner(&partner.name)));
        all.sort_by_key(|grant| grant.id);
        all
    }

    /// The number of the latest grant.
    pub(crate) fn grants_made(&self) -> u64 {
        self.grant_count.0.max(self.settings.grants_made)
    }

    /// The unbroken ranges of the grants' numbers, the highest first.
    pub(crate) fn grant_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.grant_ranges.iter().rev().map(|(start, end)| *start..*end)
    }

    fn grants_tagged(&self, tag: GrantTag, now: Time) -> impl Iterator<Item = &Grant> {
        self.grants.tagged(tag).map(|(_, grant)| grant).filter(move |grant| is_in_force(grant, now))
    }
}

fn is_in_force(grant: &Grant, now: Time) -> bool {
    grant.until.is_none_or(|until| now < until)
}
