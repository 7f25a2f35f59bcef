//! Putting streams and grants back after a restore. `recovery/` decides which.

use std::collections::BTreeSet;
use std::ops::Range;

use sealbus_model::{Grant, NodeId, Prefix, Time};

use super::erasure::repeat_erasure;
use super::tables::{OWNER, RecentRuns, Stream, StreamRuns};
use crate::state::{Change, Draft, State};

/// Raises the counters of grants, policies, keys and views to at least `heard`, and then by `margin`, past any that
/// lost history has used. Returns the grant numbers that it skips.
pub(crate) fn skip_all_numbers(state: &mut State, heard: u64, margin: u32) -> Range<u64> {
    let skip = |own: u64| own.max(heard) + u64::from(margin);
    let skip_small = |own: u32| u32::try_from(skip(own.into())).unwrap_or(u32::MAX).min(u32::MAX - (1 << 24)).max(own);
    state.streams.edit(OWNER).update_where(
        |_| true,
        |_, stream| {
            stream.least_version = skip_small(stream.highest_key_version());
            (stream.policy, stream.views_made) = (skip(stream.policy), skip_small(stream.views_made));
        },
    );
    // A grant's number keys its pseudonyms.
    let made = state.grants_made();
    skip_grant_numbers_to(state, skip(made));
    made + 1..skip(made) + 1
}

/// Makes sure that later grants are numbered above `made`.
pub(crate) fn skip_grant_numbers_to(state: &mut State, made: u64) {
    state.grant_count.edit(OWNER).0 = made.max(state.grants_made());
}

/// Puts back a grant under its own number, unless that is in use.
pub(crate) fn restore_grant(draft: &mut Draft<'_>, grant: &Grant) {
    if !draft.state.grants.contains_key(&grant.id) {
        draft.state.grants.edit(OWNER).insert(grant.id, grant.clone());
        draft.changes.push(Change::Granted(grant.clone()));
    }
}

/// Replaces a stream with its record from a recovery copy that was made at `made_at`. The copy's runs are merged
/// with those that are listed here.
pub(crate) fn restore_stream(draft: &mut Draft<'_>, stream: &Stream, mut runs: RecentRuns, made_at: Time) {
    let state = &mut draft.state;
    if state.stream(stream.id).is_none_or(|old| old.settings != stream.settings) {
        draft.changes.push(Change::StreamSet { name: stream.name.clone(), settings: stream.settings.clone() });
    }
    let mut stream = stream.clone();
    stream.publishers.retain(|id, _| state.member(*id).is_some_and(|member| member.keys.is_some()));
    let reported = state.runs.get(&stream.id).map(|runs| Vec::from_iter(runs.listed().cloned())).unwrap_or_default();
    runs.listed.retain(|run| run.end_sealed_at.is_some() || reported.iter().all(|own| own.run != run.run));
    runs.listed.iter_mut().for_each(|run| _ = run.ended_at.get_or_insert(made_at));
    let later: Vec<_> = reported.into_iter().filter(|own| runs.listed.iter().all(|run| own.run != run.run)).collect();
    runs.listed.extend(later);
    match StreamRuns::from(runs) {
        runs if runs.0.is_empty() => _ = state.runs.edit(OWNER).remove(&stream.id),
        runs => state.runs.edit(OWNER).insert(stream.id, runs),
    }
    // The copy may be from before an erasure that a head has brought.
    let erased = state.stream(stream.id).into_iter().flat_map(|old| old.erased_below(Prefix::empty()));
    let erased = Vec::from_iter(erased.filter_map(|one| Some((stream.id, one.prefix.clone(), one.erased?.policy))));
    state.streams.edit(OWNER).insert(stream.id, stream);
    erased.iter().for_each(|erasure| repeat_erasure(draft, erasure));
}

/// Dates to now the end of these publishers' last rights. They have been publishing on their leases, and nobody meant to
/// revoke them.
pub(crate) fn postpone_cutoffs(draft: &mut Draft<'_>, publishers: &BTreeSet<NodeId>) {
    draft.state.streams.edit(OWNER).update_where(
        |_| true,
        |_, stream| {
            for id in publishers {
                stream.publishers.update(id, |publisher| {
                    let last = publisher.former.last_mut().filter(|right| right.cutoff.is_none());
                    last.into_iter().for_each(|right| right.closed.at = draft.now);
                });
            }
        },
    );
}
