//! Ending one foreign member's access. Its roles and its domain's grants are not this domain's to change, so the member
//! is excluded from them by name.

use std::collections::BTreeSet;

use sealbus_model::{Domain, Grant, NodeName, Principal, StreamName};

use super::change::Change;
use super::delegation::is_subgrant;
use super::draft::Draft;
use super::refused::PolicyError;
use super::state::State;
use sealbus_proto::wire::partner::{FederationUpdate, SharedMember};

/// The streams from which a member is excluded. `None` is all of them.
pub type Exclusions = BTreeSet<Option<StreamName>>;

/// A grant that this domain makes to the member by name still holds.
pub(super) fn excludes(exclusions: &Exclusions, grant: &Grant) -> bool {
    let is_direct = matches!(grant.who, Principal::Member(_)) && !is_subgrant(grant);
    !is_direct && exclusions.iter().any(|stream| stream.as_ref().is_none_or(|stream| *stream == grant.stream))
}

impl State {
    /// The foreign members that get nothing through a role, or through a grant that their own domain has made.
    pub fn exclusions(&self) -> impl Iterator<Item = (&NodeName, &Exclusions)> {
        self.partners().flat_map(|partner| &partner.excluded)
    }

    /// Whether the one member that a partner's grant names is excluded from it.
    pub fn is_excluded_from(&self, grant: &Grant) -> bool {
        matches!(&grant.who, Principal::Member(name) if self.exclusions_of(name).is_some_and(|own| excludes(own, grant)))
    }

    pub(super) fn exclusions_of(&self, name: &NodeName) -> Option<&Exclusions> {
        self.partner(name.domain())?.excluded.get(name)
    }
}

impl Draft<'_> {
    /// Lets a foreign member hold its roles' and its domain's grants again.
    pub fn readmit(&mut self, name: &NodeName) -> Result<(), PolicyError> {
        let partner = self.state.partner(name.domain()).filter(|partner| partner.excluded.contains_key(name));
        let mut partner = partner.ok_or_else(|| PolicyError::NotExcluded(name.clone()))?.clone();
        partner.excluded.remove(name);
        self.put_partner(partner);
        self.changes.push(Change::Readmitted { name: name.clone() });
        self.require_room_for_access()
    }

    /// Excludes the member if a role or its domain could give it access, and returns whether it did.
    /// `had_grants` shows that the name is not mistyped.
    pub(super) fn exclude_if_needed(&mut self, name: &NodeName, stream: Option<&StreamName>, had_grants: bool) -> bool {
        let (state, who) = (&self.state, Principal::Member(name.clone()));
        let is_known = had_grants
            || state.everyone().any(|member| member.name == name)
            || state.federation_updates().flat_map(|heard| &heard.subgrants).any(|grant| grant.who == who);
        let has_other_ways = state.grants(self.now).any(|grant| {
            let is_shared = matches!(grant.who, Principal::Role(_)) || grant.who.domain() == state.domain();
            is_shared
                && state.foreign_domain(&grant.who) == Some(name.domain())
                && stream.is_none_or(|stream| grant.stream == *stream)
        });
        is_known && has_other_ways && self.exclude(name, stream.cloned())
    }

    /// Returns whether the member's domain is a partner.
    pub(super) fn exclude(&mut self, name: &NodeName, stream: Option<StreamName>) -> bool {
        let Some(mut partner) = self.state.partner(name.domain()).cloned() else { return false };
        if partner.excluded.entry(name.clone()).or_default().insert(stream.clone()) {
            self.changes.push(Change::Excluded { name: name.clone(), stream });
            self.put_partner(partner);
        }
        true
    }

    /// Ends the grants that name a guest who has left its domain, so that they do not pass to the next of that name.
    pub(super) fn end_grants_of_departed(&mut self, domain: &Domain, said: &FederationUpdate) {
        let has_left = |known: &SharedMember| {
            said.vacant.contains(&known.name)
                || said.members.iter().any(|one| one.name == known.name && one.id != known.id)
        };
        let guests = self.state.guests.values().filter(|guest| guest.is_present).map(|guest| &guest.shared);
        let departed = guests.filter(|known| known.name.domain() == domain && has_left(known));
        let departed: BTreeSet<Principal> = departed.map(|known| Principal::Member(known.name.clone())).collect();
        self.revoke_grants(|grant| departed.contains(&grant.who));
    }
}
