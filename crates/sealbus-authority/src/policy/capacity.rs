//! Limits on how many views and readers a stream can have.

use std::collections::BTreeSet;

use sealbus_crypto::builtin::pairwise::MAX_READERS;
use sealbus_model::{Action, Grant, Time};

use super::access::{GrantsByHolder, own_view};
use super::tables::{MAX_VIEWS, Stream};
use crate::state::{Draft, PolicyError, State, require};

/// Refuses the steps so far if some stream could not serve all its readers. Only steps that give access check this:
/// taking access away is never refused.
pub(crate) fn require_room_for_access(draft: &Draft<'_>) -> Result<(), PolicyError> {
    draft.state.streams().try_for_each(|stream| require_fit_for_pairwise(draft, stream))?;
    match draft.state.streams().find(|stream| views_needed(&draft.state, stream, draft.now) > MAX_VIEWS) {
        Some(stream) => Err(PolicyError::TooManyViews(stream.name.clone())),
        None => Ok(()),
    }
}

/// Refuses a mode, a grant or a number of readers that `pairwise-mac` cannot serve, if the stream's stack has it. Only
/// steps that give access, or change a stream, check this.
pub(super) fn require_fit_for_pairwise(draft: &Draft<'_>, stream: &Stream) -> Result<(), PolicyError> {
    if !stream.settings.stack.is_pairwise() {
        return Ok(());
    }
    require(
        stream.settings.is_relayed(),
        "pairwise-mac is for streams on relays: a broker, a mesh and a carrier each need a signature",
    )?;
    let has_history = |grant: &Grant| grant.history && grant.stream == stream.name;
    require(!draft.state.grants(draft.now).any(has_history), PolicyError::HistoryUnderPairwise)?;
    // Another domain can take the count past the limit. That must not stop steps which add no reader.
    let earlier = draft.before.stream(stream.id).filter(|earlier| earlier.settings.stack.is_pairwise());
    let limit = earlier.map_or(0, |earlier| readers_wanted(&draft.before, earlier, draft.now)).max(MAX_READERS);
    match readers_wanted(&draft.state, stream, draft.now) > limit {
        true => Err(PolicyError::TooManyReaders(stream.name.clone())),
        false => Ok(()),
    }
}

/// How many views this domain's own grants and members need.
fn views_needed(state: &State, stream: &Stream, now: Time) -> usize {
    let grants = GrantsByHolder::on(state, &[], stream, Action::Subscribe, now);
    let of_members = state.members().filter_map(|node| grants.access(node.as_member())).map(|access| access.view);
    grants
        .all()
        .map(own_view)
        .chain(of_members)
        .map(|view| stream.settings.sealed_view(&view).to_string())
        .collect::<BTreeSet<_>>()
        .len()
}

/// How many members, of any domain, hold a grant to read the stream.
fn readers_wanted(state: &State, stream: &Stream, now: Time) -> usize {
    let subgrants = state.subgrants(now);
    let grants = GrantsByHolder::on(state, &subgrants, stream, Action::Subscribe, now);
    state.everyone().filter(|member| grants.access(*member).is_some()).count()
}
