//! Limits on how many views and readers a stream can have.

use std::collections::BTreeSet;

use sealbus_crypto::builtin::pairwise::MAX_READERS;
use sealbus_model::{Action, Grant, NodeId, Principal, StreamId, Time, View};

use super::access::{StreamGrants, distinct_grants, holders_of, standing_view};
use super::partitions::require_few_wide_publishers;
use super::tables::Stream;
use crate::state::{Draft, Member, PolicyError, State, require};

/// Refuses a new grant if its stream could not serve all its readers. Only steps that give access check this: taking
/// access away is never refused.
pub(super) fn require_room_for_grant(draft: &mut Draft<'_>, grant: &Grant) -> Result<(), PolicyError> {
    let state = draft.state.clone();
    let Some(stream) = state.stream_named(&grant.stream) else { return Ok(()) };
    let members = state.members_with(&grant.who);
    match grant.action {
        Action::Subscribe => require_room(draft, stream, standing_view(&stream.settings, grant), members),
        Action::Publish => require_few_wide_publishers(draft, stream, members),
    }
}

/// The same for each stream that a member may now read or publish.
pub(crate) fn require_room_for_member(draft: &mut Draft<'_>, member: NodeId) -> Result<(), PolicyError> {
    let state = draft.state.clone();
    let Some(member) = state.present_member(member) else { return Ok(()) };
    let whole = state.partner(member.name.domain()).map(|partner| Principal::Member(partner.name.clone()));
    let grants = member.principals().chain(whole).flat_map(|who| state.grants_to(&who, draft.now));
    let streams: BTreeSet<_> = grants.map(|one| (&one.stream, one.action == Action::Subscribe)).collect();
    let mut streams = streams.into_iter().filter_map(|(name, reads)| Some((state.stream_named(name)?, reads)));
    streams.try_for_each(|(stream, reads)| match reads {
        true => require_room(draft, stream, None, [member].into_iter()),
        false => require_few_wide_publishers(draft, stream, [member].into_iter()),
    })
}

/// Notes a step that takes access away or changes a mode, after which a stream may need views that it did not before.
pub(super) fn recount_views(draft: &mut Draft<'_>, stream: StreamId) {
    draft.views_needed.insert(stream, None);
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
    require(!draft.state.grants_on(&stream.name, draft.now).any(|one| one.history), PolicyError::HistoryUnderPairwise)?;
    // Another domain can take the count past the limit. That must not stop steps which add no reader.
    let earlier = draft.before.stream(stream.id).filter(|earlier| earlier.settings.stack.is_pairwise());
    let limit = earlier.map_or(0, |earlier| readers_wanted(&draft.before, earlier, draft.now)).max(MAX_READERS);
    match readers_wanted(&draft.state, stream, draft.now) > limit {
        true => Err(PolicyError::TooManyReaders(stream.name.clone())),
        false => Ok(()),
    }
}

/// Checks a stream after a step that may have given it the view `added`, and other views to these members.
///
/// The views that it had, with those that the steps have added, are at least the ones that it needs. So all its members
/// are looked at only when those are too many.
fn require_room<'a>(
    draft: &mut Draft<'_>,
    stream: &Stream,
    added: Option<View>,
    members: impl Iterator<Item = Member<'a>>,
) -> Result<(), PolicyError> {
    require_fit_for_pairwise(draft, stream)?;
    let (state, now, most) = (&draft.state, draft.now, stream.settings.max_views());
    if most == usize::MAX {
        return Ok(());
    }
    let text = |view: View| stream.settings.sealed_view(&view).to_string();
    let grants = StreamGrants::new(state, &[], &stream.name, Action::Subscribe, now);
    let views_of = |member: Member<'_>| {
        let access = grants.access(member).filter(|_| member.name.domain() == state.domain());
        access.map_or(Vec::new(), |access| access.own_views(&stream.settings).chain([access.view.clone()]).collect())
    };
    let live =
        || Some(stream.live().map(|(_, record, _)| record.view.to_string()).chain([text(View::full())]).collect());
    let needed = draft.views_needed.entry(stream.id).or_insert_with(live);
    needed.iter_mut().for_each(|needed| needed.extend(added.as_ref().map(View::to_string)));
    if let Some(needed) = needed {
        needed.extend(members.flat_map(views_of).map(text));
    }
    if needed.as_ref().is_none_or(|needed| needed.len() > most) {
        let of_grants =
            distinct_grants(state, stream).into_iter().filter_map(|grant| standing_view(&stream.settings, grant));
        let of_members = holders_of(state, state.grants_on(&stream.name, now)).into_iter().flat_map(views_of);
        *needed =
            Some(of_members.chain([View::full()]).map(text).chain(of_grants.map(|view| view.to_string())).collect());
    }
    require(needed.iter().all(|needed| needed.len() <= most), PolicyError::TooManyViews(stream.name.clone()))
}

/// How many members, of any domain, hold a grant to read the stream. `admin` is one.
fn readers_wanted(state: &State, stream: &Stream, now: Time) -> usize {
    let subgrants = state.subgrants_on(&stream.name, now);
    let grants = StreamGrants::new(state, &subgrants, &stream.name, Action::Subscribe, now);
    let named = holders_of(state, state.grants_on(&stream.name, now).chain(&subgrants));
    1 + named.into_iter().filter(|member| !member.is_admin && grants.access(*member).is_some()).count()
}
