//! Making and revoking grants.

use std::time::Duration;

use sealbus_crypto::Digest;
use sealbus_model::{Action, Filter, Grant, Principal, Scope, StreamName, Time};

use super::capacity::{recount_views, require_room_for_grant};
use super::delegation::{MAX_SUBGRANTS, require_delegated};
use super::disclosure::require_no_new_disclosure;
use super::partitions::require_no_hidden_field;
use super::streams::own_stream;
use super::tables::{GrantTag, OWNER};
use crate::modes::{CARRIER_IS_FOR_ONE_DOMAIN, PIN_NEEDS_RELAYS, require_fit_for_mesh};
use crate::state::{Change, Draft, PolicyError, State, require};

/// A grant that an operator asks for, before it has a number.
#[derive(Debug, Clone)]
pub struct GrantRequest {
    pub who: Principal,
    pub action: Action,
    pub stream: StreamName,
    /// The filter, fields, rate and pseudonyms to which it is limited.
    pub scope: Scope,
    pub until: Option<Time>,
    /// Whether it also covers events that were published before it.
    pub history: bool,
    /// The fingerprint of the keys that the member must have, if any.
    pub pin: Option<Digest>,
    /// Whether it takes the place of the holder's other grants for this action on this stream.
    pub replace: bool,
}

impl GrantRequest {
    /// Whether `grant` is what this request asks for.
    pub fn is_met_by(&self, grant: &Grant) -> bool {
        let Self { who, action, stream, scope, until, history, pin, .. } = self.clone();
        *grant == numbered(&Grant { id: 0, who, action, stream, scope, until, history, pin }, grant.id)
    }
}

impl Draft<'_> {
    /// Makes a grant, and returns it. Making a grant that already exists changes nothing.
    pub fn grant(&mut self, request: GrantRequest) -> Result<Grant, PolicyError> {
        let GrantRequest { who, action, stream, scope, until, history, pin, replace } = request;
        self.state.require_recovered()?;
        require_grantee(&self.state, &who)?;
        require(until.is_none_or(|until| until > self.now), "the grant would already have expired")?;
        require(!history || action == Action::Subscribe, "only a grant to subscribe can include history")?;
        let asked = Grant { id: 0, who, action, stream, scope, until, history, pin };
        require_valid_grant(self, &asked)?;
        let mut grant = numbered(&asked, self.state.grants_made() + 1);
        let others: Vec<Grant> = self.state.grants_between(&asked.who, &asked.stream, self.now).cloned().collect();
        if let Some(same) = others.iter().find(|old| **old == numbered(&asked, old.id)) {
            grant = same.clone();
        } else {
            if let Some((level, right)) = asked.scope.filter.as_ref().and_then(Filter::misspelt_template) {
                return Err(PolicyError::MisspeltTemplate { level, right });
            }
            self.state.grant_count.edit(OWNER).0 = grant.id;
            self.state.grants.edit(OWNER).insert(grant.id, grant.clone());
            self.changes.push(Change::Granted(grant.clone()));
        }
        if replace {
            revoke_grants(self, |_| {
                others.iter().filter(|old| old.id != grant.id && old.action == action).map(|old| old.id).collect()
            });
        }
        require_no_new_disclosure(self, &grant.stream)?;
        require_room_for_grant(self, &grant).map(|()| grant)
    }

    /// Revokes the grant with this number, and returns it.
    pub fn revoke_grant(&mut self, id: u64) -> Result<Grant, PolicyError> {
        revoke_grants(self, |_| vec![id]).pop().ok_or(PolicyError::NoSuchGrant(id))
    }
}

/// Revokes the grants whose numbers `find` gives, and returns them.
pub(crate) fn revoke_grants(draft: &mut Draft<'_>, find: impl FnOnce(&State) -> Vec<u64>) -> Vec<Grant> {
    let ended = remove_grants(draft, find(&draft.state));
    draft.changes.extend(ended.iter().cloned().map(Change::GrantRevoked));
    ended
}

/// Revokes the grants for which `should` holds, and returns them. It looks at every grant.
pub(crate) fn revoke_grants_where(draft: &mut Draft<'_>, should: impl Fn(&Grant) -> bool) -> Vec<Grant> {
    revoke_grants(draft, |state| state.grants(Time::MIN).filter(|grant| should(grant)).map(|grant| grant.id).collect())
}

/// Removes the grants whose time is up.
pub(crate) fn expire_grants(draft: &mut Draft<'_>) {
    let [first, end] = [Time::MIN, draft.now + Duration::from_nanos(1)].map(GrantTag::Until);
    let expired = draft.state.grants.tagged_between(first, end).map(|(_, id, _)| *id).collect();
    let expired = remove_grants(draft, expired);
    draft.changes.extend(expired.into_iter().map(Change::GrantExpired));
}

fn remove_grants(draft: &mut Draft<'_>, mut numbers: Vec<u64>) -> Vec<Grant> {
    numbers.sort_unstable();
    let remove = |id| {
        let grant = Grant::clone(&*draft.state.grants.edit(OWNER).remove(&id)?);
        let stream = draft.state.stream_named(&grant.stream).map(|stream| stream.id);
        stream.into_iter().for_each(|stream| recount_views(draft, stream));
        Some(grant)
    };
    numbers.into_iter().filter_map(remove).collect()
}

/// Refuses a holder that cannot be given grants. Of another domain's member or role only the domain is checked, since
/// its members are not known here until a grant names them.
pub(crate) fn require_grantee(state: &State, who: &Principal) -> Result<(), PolicyError> {
    if who.domain() != state.domain() {
        return state.partner(who.domain()).map(drop).ok_or_else(|| PolicyError::UnknownDomain(who.domain().clone()));
    }
    let Principal::Member(name) = who else { return Ok(()) };
    match state.node_named(name) {
        None if state.partner_named(name).is_none() => Err(PolicyError::NoSuchMember(name.clone())),
        Some(node) if node.kind.is_server() => Err(PolicyError::IsRelay(name.clone())),
        Some(node) if node.is_admin() => Err(PolicyError::Reserved(name.clone())),
        _ => Ok(()),
    }
}

/// Refuses a grant whose terms do not fit its holder, its action or its stream.
fn require_valid_grant(draft: &Draft<'_>, grant: &Grant) -> Result<(), PolicyError> {
    let Grant { who, action, stream, scope, pin, .. } = grant;
    let is_partner = matches!(who, Principal::Member(name) if draft.state.partner_named(name).is_some());
    let is_one_member = matches!(who, Principal::Member(_)) && !is_partner;
    require(pin.is_none() || is_one_member, "only a grant to one member can be pinned")?;
    let is_for_reading = scope.rate.is_some() || scope.pseudonyms.is_some();
    require(
        !is_for_reading || *action == Action::Subscribe,
        "only a grant to subscribe can have a rate or pseudonyms",
    )?;
    require(
        scope.pseudonyms.iter().all(|list| !list.fields.has_special()),
        "$time and $topic cannot be given pseudonyms",
    )?;
    let mut keys = scope.filter.iter().flat_map(Filter::attribute_keys).filter(|key| *key != "domain");
    if let Some(key) = keys.next().filter(|_| is_partner || who.domain() != stream.domain()) {
        return Err(PolicyError::ForeignAttribute(key.into()));
    }
    if stream.domain() != draft.state.domain() {
        require(
            who.domain() == draft.state.domain() && !is_partner,
            "another domain's stream can be granted only to members of this one",
        )?;
        let foreign = draft.state.grants_across(draft.now).filter(|other| other.stream.domain() == stream.domain());
        require(foreign.count() < MAX_SUBGRANTS, "at most 4096 grants can be made on one other domain's streams")?;
        return require_delegated(&draft.state, grant, draft.now);
    }
    require_no_hidden_field(&own_stream(draft, stream)?.settings, grant)?;
    if let Some(mesh) = &own_stream(draft, stream)?.settings.mesh {
        require_fit_for_mesh(&draft.state, &mesh.schema, grant)?;
    }
    require(
        own_stream(draft, stream).map(|own| own.settings.carrier.is_none() || own.is_in_jetstream())?
            || !draft.state.is_foreign(who),
        CARRIER_IS_FOR_ONE_DOMAIN,
    )?;
    let is_brokered = own_stream(draft, stream)?.settings.broker.is_some();
    require(!is_brokered || pin.is_none() || who.domain() == stream.domain(), PIN_NEEDS_RELAYS)?;
    match (own_stream(draft, stream)?.settings.rate, scope.rate) {
        (None, Some(_)) => Err(PolicyError::NoRate(stream.clone())),
        (Some(declared), Some(granted)) if granted > declared => Err(PolicyError::RateTooHigh(declared)),
        _ => Ok(()),
    }
}

/// The grant under this number, which also keys its pseudonyms.
fn numbered(grant: &Grant, id: u64) -> Grant {
    let mut grant = Grant { id, ..grant.clone() };
    grant.scope.pseudonyms.iter_mut().for_each(|pseudonyms| pseudonyms.grant = id);
    grant
}
