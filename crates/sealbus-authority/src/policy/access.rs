//! Adding up a member's grants on one stream.

use std::collections::BTreeMap;

use sealbus_model::{Action, Grant, Principal, Scope, Time, View};

use super::tables::Stream;
use crate::state::{Member, State};

/// One stream's grants for one action, by holder.
pub(super) struct GrantsByHolder<'a>(BTreeMap<&'a Principal, Vec<&'a Grant>>);

/// What one member's grants on a stream add up to.
pub(super) struct EffectiveAccess<'a> {
    pub(super) view: View,
    /// When the view next narrows because a grant expires, if one does.
    pub(super) until: Option<Time>,
    pub(super) grants: Vec<&'a Grant>,
}

impl<'a> GrantsByHolder<'a> {
    /// Collects this domain's grants on the stream, and those among `subgrants`, which partners have made.
    pub(super) fn on(state: &'a State, subgrants: &'a [Grant], stream: &Stream, action: Action, now: Time) -> Self {
        let mut by_holder = BTreeMap::<_, Vec<_>>::new();
        for grant in
            state.grants(now).chain(subgrants).filter(|grant| grant.action == action && grant.stream == stream.name)
        {
            by_holder.entry(&grant.who).or_default().push(grant);
        }
        Self(by_holder)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &'a Grant> {
        self.0.values().flatten().copied()
    }

    /// What the member's grants add up to. `None` if it holds none.
    pub(super) fn access(&self, node: Member<'_>) -> Option<EffectiveAccess<'a>> {
        if node.is_admin {
            return Some(EffectiveAccess { view: View::full(), until: None, grants: Vec::new() });
        }
        let holders = node.roles.iter().cloned().map(Principal::Role).chain([Principal::Member(node.name.clone())]);
        let grants: Vec<&Grant> = holders
            .filter_map(|holder| self.0.get(&holder))
            .flatten()
            .copied()
            .filter(|grant| node.holds(grant))
            .collect();
        let view = View::new(grants.iter().map(|grant| grant.scope.clone()));
        // The view lasts until the first of its scopes has no grant left behind it.
        let lasts = |scope: &Scope| {
            grants.iter().filter(|grant| grant.scope == *scope).map(|grant| grant.until.unwrap_or(Time::MAX)).max()
        };
        let until = view.scopes().iter().filter_map(lasts).min()?;
        Some(EffectiveAccess { until: (until < Time::MAX).then_some(until), view, grants })
    }
}

/// The view of this grant alone.
pub(super) fn own_view(grant: &Grant) -> View {
    View::new([grant.scope.clone()])
}
