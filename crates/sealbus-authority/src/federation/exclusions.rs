//! Ending one foreign member's access. Its roles and its domain's grants are not this domain's to change, so the member
//! is excluded from them by name.

use sealbus_model::{NodeName, Principal, StreamName};

use crate::policy::require_room_for_member;
use crate::state::{Change, Draft, PolicyError};

impl Draft<'_> {
    /// Lets a foreign member hold its roles' and its domain's grants again.
    pub fn readmit(&mut self, name: &NodeName) -> Result<(), PolicyError> {
        let partner = self.state.partner(name.domain()).filter(|partner| partner.excluded.contains_key(name));
        let mut partner = partner.ok_or_else(|| PolicyError::NotExcluded(name.clone()))?.clone();
        partner.excluded.remove(name);
        self.state.partners.put(partner);
        self.changes.push(Change::Readmitted { name: name.clone() });
        let member = self.state.members_with(&Principal::Member(name.clone())).next().map(|member| member.id);
        member.map_or(Ok(()), |id| require_room_for_member(self, id))
    }
}

/// Excludes the member if a role or its domain could give it access, and returns whether it did.
/// `had_grants` shows that the name is not mistyped.
pub(crate) fn exclude_if_needed(
    draft: &mut Draft<'_>,
    name: &NodeName,
    stream: Option<&StreamName>,
    had_grants: bool,
) -> bool {
    let (state, who) = (&draft.state, Principal::Member(name.clone()));
    let is_known = had_grants
        || state.members_with(&who).next().is_some()
        || state.federation_updates().flat_map(|update| &update.subgrants).any(|grant| grant.who == who);
    let whole = state.partner(name.domain()).map(|partner| Principal::Member(partner.name.clone()));
    let to_whole = whole.iter().flat_map(|whole| state.grants_to(whole, draft.now));
    let has_other_ways = state.grants_across(draft.now).chain(to_whole).any(|grant| {
        let is_shared = matches!(grant.who, Principal::Role(_)) || grant.who.domain() == state.domain();
        is_shared
            && state.foreign_domain(&grant.who) == Some(name.domain())
            && stream.is_none_or(|stream| grant.stream == *stream)
    });
    is_known && has_other_ways && exclude_member(draft, name, stream.cloned())
}

/// Excludes a member on one stream or on all, and returns whether its domain is a partner.
pub(crate) fn exclude_member(draft: &mut Draft<'_>, name: &NodeName, stream: Option<StreamName>) -> bool {
    let Some(mut partner) = draft.state.partner(name.domain()).cloned() else { return false };
    if partner.excluded.entry(name.clone()).or_default().insert(stream.clone()) {
        draft.changes.push(Change::Excluded { name: name.clone(), stream });
        draft.state.partners.put(partner);
    }
    true
}
