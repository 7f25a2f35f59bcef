//! Putting streams and grants back after a restore. `recovery/` decides which.

use std::sync::Arc;

use sealbus_model::{Grant, Time};

use super::tables::{OWNER, RecentRuns, Stream};
use crate::state::{Change, Draft, State};

/// Raises the counters of grants, policies, keys and views by `margin`, past any that the backup does not know of.
pub(crate) fn skip_all_numbers(state: &mut State, margin: u32) {
    // A grant's number keys its pseudonyms.
    *state.settings.edit_grants_made(OWNER) += u64::from(margin);
    state.streams.edit(OWNER).values_mut().for_each(|stream| skip_numbers(Arc::make_mut(stream), margin));
}

/// Makes sure that later grants are numbered above `made`.
pub(crate) fn skip_grant_numbers_to(state: &mut State, made: u64) {
    let own = state.settings.edit_grants_made(OWNER);
    *own = made.max(*own);
}

/// Puts back a grant under its own number, unless that is in use.
pub(crate) fn restore_grant(draft: &mut Draft<'_>, grant: &Grant) {
    if !draft.state.grants.contains_key(&grant.id) {
        draft.state.grants.edit(OWNER).insert(grant.id, grant.clone().into());
        draft.changes.push(Change::Granted(grant.clone()));
    }
}

/// Replaces a stream with its record from a recovery copy that was made at `made_at`, and raises its counters by
/// `margin`. The copy's runs are merged with those that are listed here.
pub(crate) fn restore_stream(draft: &mut Draft<'_>, stream: &Stream, mut runs: RecentRuns, made_at: Time, margin: u32) {
    let state = &mut draft.state;
    if state.stream(stream.id).is_none_or(|old| old.settings != stream.settings) {
        draft.changes.push(Change::StreamSet { name: stream.name.clone(), settings: stream.settings.clone() });
    }
    let mut stream = stream.clone();
    stream.publishers.retain(|id, _| state.member(*id).is_some_and(|member| member.keys.is_some()));
    skip_numbers(&mut stream, margin);
    let reported = state.runs.get(&stream.id).map(|runs| runs.listed.clone()).unwrap_or_default();
    runs.listed.retain(|run| run.end_sealed_at.is_some() || reported.iter().all(|own| own.run != run.run));
    runs.listed.iter_mut().for_each(|run| _ = run.ended_at.get_or_insert(made_at));
    let later: Vec<_> = reported.into_iter().filter(|own| runs.listed.iter().all(|run| own.run != run.run)).collect();
    runs.listed.extend(later);
    state.runs.edit(OWNER).insert(stream.id, runs.into());
    state.streams.edit(OWNER).insert(stream.id, stream.into());
}

fn skip_numbers(stream: &mut Stream, margin: u32) {
    let keys = stream.views.values().flat_map(|record| &record.keys).map(|key| key.version);
    let generations = stream.key_server.iter().flat_map(|server| server.generations()).map(|one| one.public.number);
    stream.least_version = keys.chain(generations).max().unwrap_or(0) + margin;
    (stream.policy, stream.views_made) = (stream.policy + u64::from(margin), stream.views_made + margin);
}
