//! Grants that a partner makes on this domain's streams, within a grant to the partner as a whole.

use std::collections::BTreeSet;

use sealbus_model::{Grant, Principal, Time};

use super::disclosure::adds_filter_on;
use super::refused::PolicyError;
use super::state::State;

/// Different scopes that one partner's grants can have on one stream, since each makes a view.
const MAX_SCOPES: usize = 32;

/// Set in the id of a grant that a partner made, and in none that this domain gives out.
const SUBGRANT: u64 = 1 << 63;

pub fn is_subgrant(grant: &Grant) -> bool {
    grant.id & SUBGRANT != 0
}

/// What `inner` allows, if that lies within `outer`.
fn narrowed(outer: &Grant, inner: &Grant) -> Option<Grant> {
    let fits = (outer.action, &outer.stream) == (inner.action, &inner.stream) && (outer.history || !inner.history);
    Some(Grant {
        id: SUBGRANT | outer.id << 32 | inner.id & u64::from(u32::MAX),
        scope: outer.scope.narrowed_by(&inner.scope).filter(|_| fits)?,
        until: outer.until.into_iter().chain(inner.until).min(),
        ..inner.clone()
    })
}

impl State {
    /// Partners' grants on this domain's streams, as far as they hold. The partner is not trusted to have checked.
    pub fn subgrants(&self, now: Time) -> Vec<Grant> {
        let mut all = Vec::new();
        for (partner, heard) in self.partners().filter_map(|partner| Some((partner, partner.heard.as_ref()?))) {
            let whole = Principal::Member(partner.name.clone());
            for outer in self.grants(now).filter(|grant| grant.who == whole) {
                let mut scopes = BTreeSet::new();
                for grant in heard.subgrants.iter().filter_map(|inner| narrowed(outer, inner)) {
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

    /// For a grant here on another domain's stream.
    pub(super) fn require_delegated(&self, grant: &Grant, now: Time) -> Result<(), PolicyError> {
        let heard = self.heard_from(grant.stream.domain())?;
        if adds_filter_on(grant, &heard.closed_to_filters) {
            return Err(PolicyError::ClosedToFilters(grant.stream.clone()));
        }
        let delegated = heard.delegated.iter();
        let outers: Vec<&Grant> =
            delegated.filter(|outer| (outer.action, &outer.stream) == (grant.action, &grant.stream)).collect();
        let siblings = self.grants(now).filter(|other| (other.action, &other.stream) == (grant.action, &grant.stream));
        if siblings.chain([grant]).map(|other| other.scope.to_string()).collect::<BTreeSet<_>>().len() > MAX_SCOPES {
            return Err(PolicyError::Invalid("grants on another domain's stream can have at most 32 different limits"));
        }
        if outers.iter().any(|outer| narrowed(outer, grant).is_some()) {
            return Ok(());
        }
        let allowed =
            outers.iter().map(|outer| format!("{}{}", outer.scope, if outer.history { ", with history" } else { "" }));
        Err(PolicyError::NotDelegated {
            stream: grant.stream.clone(),
            action: grant.action,
            allowed: allowed.collect(),
        })
    }
}
