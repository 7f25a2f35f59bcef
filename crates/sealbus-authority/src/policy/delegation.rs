//! Subgrants: grants that a partner makes on a domain's streams, within a grant to the partner as a whole.

use std::collections::BTreeSet;

use sealbus_model::{Action, Grant, Principal, StreamName, Time};

use super::partitions::require_no_hidden_field;
use super::tables::SUBGRANT;
use crate::state::{PolicyError, State};

/// The most grants that one domain can make on one other domain's streams.
pub(crate) const MAX_SUBGRANTS: usize = 4096;
/// The most different scopes that one partner's grants can have on one stream, since each makes a view.
const MAX_SCOPES: usize = 32;

impl State {
    /// Partners' grants on this domain's streams, as far as they hold. The partner is not trusted to have checked.
    pub fn subgrants(&self, now: Time) -> Vec<Grant> {
        self.subgrants_within(now, |whole| self.grants_to(whole, now).collect())
    }

    /// Those of them that are on one stream.
    pub fn subgrants_on(&self, stream: &StreamName, now: Time) -> Vec<Grant> {
        self.subgrants_within(now, |whole| self.grants_between(whole, stream, now).collect())
    }

    /// `outers` gives the grants to a partner as a whole that count.
    fn subgrants_within<'a>(&'a self, now: Time, outers: impl Fn(&Principal) -> Vec<&'a Grant>) -> Vec<Grant> {
        let mut all = Vec::new();
        for (partner, update) in self.partners().filter_map(|partner| Some((partner, partner.last_update.as_ref()?))) {
            for outer in outers(&Principal::Member(partner.name.clone())) {
                let mut scopes = BTreeSet::new();
                let settings = self.stream_named(&outer.stream).map(|stream| &stream.settings);
                let fits =
                    |grant: &Grant| settings.is_none_or(|settings| require_no_hidden_field(settings, grant).is_ok());
                for grant in update.subgrants.iter().filter_map(|inner| narrowed(outer, inner)).filter(fits) {
                    let scope = grant.scope.to_string();
                    if grant.until.is_none_or(|until| now < until)
                        && (scopes.len() < MAX_SCOPES || scopes.contains(&scope))
                    {
                        scopes.insert(scope);
                        all.push(grant);
                    }
                }
            }
        }
        all
    }
}

/// Refuses a grant on another domain's stream unless it lies within what that domain has delegated.
pub(super) fn require_delegated(state: &State, grant: &Grant, now: Time) -> Result<(), PolicyError> {
    let update = state.last_update_from(grant.stream.domain())?;
    if adds_filter_on(grant, &update.closed_to_filters) {
        return Err(PolicyError::ClosedToFilters(grant.stream.clone()));
    }
    let delegated = update.delegated.iter();
    let outers: Vec<&Grant> =
        delegated.filter(|outer| (outer.action, &outer.stream) == (grant.action, &grant.stream)).collect();
    let siblings = state.grants_on(&grant.stream, now).filter(|other| other.action == grant.action);
    if siblings.chain([grant]).map(|other| other.scope.to_string()).collect::<BTreeSet<_>>().len() > MAX_SCOPES {
        return Err(PolicyError::Invalid("grants on another domain's stream can have at most 32 different limits"));
    }
    if outers.iter().any(|outer| narrowed(outer, grant).is_some()) {
        return Ok(());
    }
    let allowed =
        outers.iter().map(|outer| format!("{}{}", outer.scope, if outer.history { ", with history" } else { "" }));
    Err(PolicyError::NotDelegated { stream: grant.stream.clone(), action: grant.action, allowed: allowed.collect() })
}

/// What `inner` allows, if that lies within `outer`.
fn narrowed(outer: &Grant, inner: &Grant) -> Option<Grant> {
    let fits = (outer.action, &outer.stream) == (inner.action, &inner.stream) && (outer.history || !inner.history);
    fits.then_some(())?;
    Some(Grant {
        id: SUBGRANT | outer.id << 32 | inner.id & u64::from(u32::MAX),
        scope: outer.scope.narrowed_by(&inner.scope)?,
        until: outer.until.into_iter().chain(inner.until).min(),
        ..inner.clone()
    })
}

/// Whether the grant is to subscribe to one of these streams, and has a filter of its own.
pub(crate) fn adds_filter_on(grant: &Grant, streams: &BTreeSet<StreamName>) -> bool {
    grant.action == Action::Subscribe && grant.scope.filter.is_some() && streams.contains(&grant.stream)
}
