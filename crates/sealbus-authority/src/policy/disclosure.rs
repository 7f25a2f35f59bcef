//! Keeping readers' filters and pseudonym keys from other domains' publishers.
//!
//! Without a broker, a publisher applies each view that its events can reach, and so must be told it.

use std::collections::{BTreeMap, BTreeSet};

use sealbus_model::{Action, Domain, Grant, Partitioning, Principal, Scope, StreamName, Time, View};

use super::access::{filled_with, standing_view};
use super::tables::{Stream, StreamSettings, is_subgrant};
use crate::state::{Draft, PolicyError, State};

/// Refuses the steps so far if they tell another domain's publisher a secret of a grant on this stream.
pub(super) fn require_no_new_disclosure(draft: &Draft<'_>, name: &StreamName) -> Result<(), PolicyError> {
    let mut disclosures = find_disclosures(&draft.state, name, draft.now);
    if !disclosures.is_empty() {
        let earlier = find_disclosures(&draft.before, name, draft.now);
        disclosures.retain(|pair, _| !earlier.contains_key(pair));
    }
    disclosures.into_values().next().map_or(Ok(()), Err)
}

/// The streams on which `partner` may add no filter to a grant, since a third domain's publishers would be told it.
pub(crate) fn streams_closed_to_filters(state: &State, partner: &Domain, now: Time) -> BTreeSet<StreamName> {
    let whole = state.partner(partner).map(|partner| Principal::Member(partner.name.clone()));
    let delegated =
        whole.iter().flat_map(|whole| state.grants_to(whole, now)).filter(|grant| grant.action == Action::Subscribe);
    let is_closed = |stream: &&Stream| untrusted_publishers(state, stream, now).keys().any(|domain| *domain != partner);
    delegated
        .filter_map(|grant| state.stream_named(&grant.stream))
        .filter(is_closed)
        .map(|one| one.name.clone())
        .collect()
}

/// An error for each pair of grants by which a foreign publisher learns a reader's secret. The key has the numbers of
/// the grant to subscribe and the grant to publish.
fn find_disclosures(state: &State, name: &StreamName, now: Time) -> BTreeMap<(u64, u64), PolicyError> {
    let publishers =
        state.stream_named(name).map(|stream| untrusted_publishers(state, stream, now)).unwrap_or_default();
    let subgrants = if publishers.is_empty() { Vec::new() } else { state.subgrants_on(name, now) };
    let mut found = BTreeMap::new();
    for (domain, grants) in publishers {
        // One member may hold all of its domain's grants, and a template may come to allow any event.
        let widest =
            |scope: &Scope| Scope { filter: scope.filter.clone().filter(|_| !scope.is_template()), ..scope.clone() };
        let allowed = View::new(grants.iter().map(|grant| widest(&grant.scope)));
        // A publisher of whole partitions learns nothing of any other prefix, even by guessing its tag.
        let is_narrow = |settings: &&StreamSettings| {
            let filled = View::new(grants.iter().map(|grant| filled_with(&grant.scope, "a")));
            let is_whole =
                |fields: &Partitioning| fields.split(&filled).prefixes.iter().all(|one| one.depth() == fields.depth());
            settings.partition_by.as_ref().is_some_and(is_whole)
        };
        let narrow = state.stream_named(name).map(|stream| &stream.settings).filter(is_narrow);
        let is_told = |reader: &&Grant| {
            let told = narrow.and_then(|settings| standing_view(settings, reader));
            (reader.action, &reader.stream) == (Action::Subscribe, name)
                && !(is_subgrant(reader) && reader.who.domain() == domain)
                && told.unwrap_or_else(|| View::new([reader.scope.clone()])).leaks_secrets_to(&allowed)
        };
        for reader in state.grants_on(name, now).chain(&subgrants).filter(is_told) {
            let refused = PolicyError::WouldDisclose {
                stream: name.clone(),
                reader: reader.who.seen_from(state.domain()),
                publishers: domain.clone(),
                has_pseudonyms: reader.scope.pseudonyms.is_some(),
            };
            found.extend(grants.iter().map(|publisher| ((reader.id, publisher.id), refused.clone())));
        }
    }
    found
}

/// Each other domain's grants to publish, unless its publishers are trusted or apply no view.
fn untrusted_publishers<'a>(state: &'a State, stream: &Stream, now: Time) -> BTreeMap<&'a Domain, Vec<&'a Grant>> {
    let mut by_domain = BTreeMap::<_, Vec<_>>::new();
    let is_guarded = !stream.settings.trusts_foreign_publishers && stream.settings.broker.is_none();
    for grant in
        state.foreign_grants_on(&stream.name, now).into_iter().filter(|one| is_guarded && one.action == Action::Publish)
    {
        state
            .foreign_domain(&grant.who)
            .into_iter()
            .for_each(|domain| by_domain.entry(domain).or_default().push(grant));
    }
    by_domain
}
