//! Adding up a member's grants on one stream.

use std::borrow::Cow;
use std::collections::BTreeMap;

use sealbus_crypto::digest;
use sealbus_model::{Action, FixedBytes, Grant, Principal, Scope, StreamName, Time, View};

use super::tables::{GrantTag, Stream, StreamSettings, own_view};
use crate::state::{Member, State};

/// The grants for one action on one stream: this domain's, and any that partners have made.
pub(super) struct StreamGrants<'a> {
    state: &'a State,
    stream: &'a StreamName,
    action: Action,
    now: Time,
    subgrants: BTreeMap<&'a Principal, Vec<&'a Grant>>,
}

/// What one member's grants on a stream add up to.
pub(super) struct EffectiveAccess<'a> {
    pub(super) view: View,
    /// When the view next narrows because a grant expires, if one does.
    pub(super) until: Option<Time>,
    /// A template is owned, and is filled in.
    pub(super) grants: Vec<Cow<'a, Grant>>,
}

impl EffectiveAccess<'_> {
    /// The view of each template alone, and in a partitioned stream of each grant.
    pub(super) fn own_views(&self, settings: &StreamSettings) -> impl Iterator<Item = View> {
        self.grants
            .iter()
            .filter(|grant| matches!(grant, Cow::Owned(_)) || settings.partition_by.is_some())
            .map(|grant| own_view(grant))
    }
}

impl<'a> StreamGrants<'a> {
    /// `subgrants` has partners' grants on the stream.
    pub(super) fn new(
        state: &'a State,
        subgrants: &'a [Grant],
        stream: &'a StreamName,
        action: Action,
        now: Time,
    ) -> Self {
        let mut by_holder = BTreeMap::<_, Vec<_>>::new();
        for grant in subgrants.iter().filter(|grant| grant.action == action) {
            by_holder.entry(&grant.who).or_default().push(grant);
        }
        Self { state, stream, action, now, subgrants: by_holder }
    }

    pub(super) fn subgrants(&self) -> impl Iterator<Item = &'a Grant> {
        self.subgrants.values().flatten().copied()
    }

    /// What the member's grants add up to. `None` if it holds none.
    pub(super) fn access(&self, node: Member<'_>) -> Option<EffectiveAccess<'a>> {
        if node.is_admin {
            return Some(EffectiveAccess { view: View::full(), until: None, grants: Vec::new() });
        }
        let named = |holder: Principal| {
            let own = self.state.grants_between(&holder, self.stream, self.now);
            own.chain(self.subgrants.get(&holder).into_iter().flatten().copied())
        };
        let grants: Vec<Cow<'a, Grant>> = node
            .principals()
            .flat_map(named)
            .filter(|grant| grant.action == self.action)
            .filter_map(|grant| self.state.as_held_by(node, grant).map(renumbered))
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

/// Gives a template that has been filled in a number that follows from its values. So a change of attribute counts as
/// the end of one grant and the start of another.
fn renumbered(mut grant: Cow<'_, Grant>) -> Cow<'_, Grant> {
    if let Cow::Owned(Grant { id, scope, .. }) = &mut grant {
        let hash = digest(&[&id.to_be_bytes(), scope.to_string().as_bytes()]);
        *id = u64::from_be_bytes(*hash.0.first_chunk().expect("a digest has 32 bytes"));
    }
    grant
}

/// The view that is sealed for a grant to subscribe, whoever holds it. A template has one only if its values go wholly
/// into prefixes.
pub(super) fn standing_view(settings: &StreamSettings, grant: &Grant) -> Option<View> {
    (grant.action == Action::Subscribe).then_some(())?;
    if !grant.scope.is_template() {
        return Some(settings.sealed_view(&own_view(grant)));
    }
    let fields = settings.partition_by.as_ref()?;
    let [one, other] = ["a", "b"].map(|value| fields.split(&View::new([filled_with(&grant.scope, value)])).view);
    (one == other).then_some(one)
}

/// The scope with this value in place of each of its templates.
pub(super) fn filled_with(scope: &Scope, value: &str) -> Scope {
    let filled = scope.filter.as_ref().and_then(|filter| filter.filled(&|_| Some(value.into())));
    Scope { filter: filled.or_else(|| scope.filter.clone()), ..scope.clone() }
}

/// This domain's grants on a stream, of which those without a standing view of their own may be left out.
pub(super) fn distinct_grants<'a>(state: &'a State, Stream { name: stream, settings, .. }: &Stream) -> Vec<&'a Grant> {
    if settings.partition_by.is_some() {
        return state.grants_on(stream, Time::MIN).collect();
    }
    let [first, last] = [0, u8::MAX].map(|byte| GrantTag::Shows((stream.clone(), FixedBytes([byte; 32])).into()));
    let mut grants: Vec<&Grant> = state.grants.one_of_each(first..=last).into_iter().map(|(_, grant)| grant).collect();
    grants.sort_by_key(|grant| grant.id);
    grants
}

/// The members that these grants name, each once, with this domain's own first.
pub(super) fn holders_of<'a, 'g>(state: &'a State, grants: impl Iterator<Item = &'g Grant>) -> Vec<Member<'a>> {
    let named: std::collections::BTreeSet<&Principal> = grants.map(|grant| &grant.who).collect();
    in_order(state, named.into_iter().flat_map(|who| state.members_with(who)))
}

/// The members in the order of [`State::everyone`], each once.
pub(super) fn in_order<'a>(state: &State, members: impl Iterator<Item = Member<'a>>) -> Vec<Member<'a>> {
    let mut members: Vec<Member<'_>> = members.collect();
    members.sort_by_key(|member| (member.name.domain() != state.domain(), member.id));
    members.dedup_by_key(|member| member.id);
    members
}
