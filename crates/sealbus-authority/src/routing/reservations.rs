//! Reservations: the subscriptions that need more than the default route.

use std::collections::BTreeSet;

use sealbus_model::{NodeId, StreamId, Time};
use sealbus_proto::wire::partner::Reservation;
use sealbus_proto::wire::routing::{MAX_PATHS, RouteRequirements};

use super::tables::{OWNER, Reservations};
use crate::state::{Draft, State};

/// The most different needs that one member can have on all streams together. Past it, the oldest unused one is
/// forgotten.
const MAX_RESERVATIONS: usize = 256;

/// The needs that a reader has told of, each with whether it is in use.
pub(super) fn needs_of(
    state: &State,
    member: NodeId,
    stream: StreamId,
) -> impl Iterator<Item = (RouteRequirements, bool)> {
    let all = state.reservations.get(&member).into_iter().flat_map(|reservations| &reservations.0);
    all.filter(move |((id, _), _)| *id == stream).map(|((_, need), given_up)| (*need, given_up.is_none()))
}

/// The reservations that this domain's own members are using.
pub(crate) fn reservations_in_use(state: &State) -> BTreeSet<Reservation> {
    let own = state.reservations.iter().filter(|(member, _)| state.nodes.contains_key(*member));
    let each = own.flat_map(|(member, all)| all.0.iter().map(move |(key, given_up)| (*member, *key, given_up)));
    each.filter(|(.., given_up)| given_up.is_none())
        .map(|(member, (stream, need), _)| Reservation { member, stream, need })
        .collect()
}

/// Whether the member reads the stream, and the need is valid and more than the default.
pub(crate) fn may_reserve(state: &State, Reservation { member, stream, need }: &Reservation) -> bool {
    let is_reader = match state.stream(*stream) {
        Some(stream) => stream.readers.contains_key(member),
        None => state.imports(*member).any(|export| export.stream.id == *stream),
    };
    is_reader
        && *need != RouteRequirements::default()
        && need.paths.is_none_or(|paths| (1..=MAX_PATHS).contains(&paths))
}

/// Makes these the reservations in use among the members for which `is_covered` holds.
pub(crate) fn set_reservations(
    draft: &mut Draft<'_>,
    in_use: &BTreeSet<Reservation>,
    is_covered: impl Fn(&State, NodeId) -> bool,
) {
    let allowed: Vec<&Reservation> =
        in_use.iter().filter(|one| is_covered(&draft.state, one.member) && may_reserve(&draft.state, one)).collect();
    let covered: Vec<NodeId> =
        draft.state.reservations.keys().copied().filter(|id| is_covered(&draft.state, *id)).collect();
    let (table, now) = (draft.state.reservations.edit(OWNER), draft.now);
    for member in covered {
        table.update(&member, |all| all.0.values_mut().for_each(|given_up| _ = given_up.get_or_insert(now)));
    }
    for Reservation { member, stream, need } in allowed {
        table.update_or_default(*member, |Reservations(all)| {
            all.insert((*stream, *need), None);
            if all.len() > MAX_RESERVATIONS {
                let oldest = all.iter().min_by_key(|(_, given_up)| given_up.unwrap_or(Time::MAX)).map(|(key, _)| *key);
                all.retain(|key, _| Some(*key) != oldest);
            }
        });
    }
}

/// Forgets reservations and retired routes that have been unused for a lease. Until then an unused reservation keeps
/// its routes, so that its subscriber can start again without the authority.
pub(crate) fn forget_old_routes(draft: &mut Draft<'_>) {
    let (state, now) = (draft.state.clone(), draft.now);
    let lease = |id: StreamId| {
        let own = state.stream(id).map(|stream| stream.facts().longest_lease());
        own.or_else(|| state.imported(id).map(|facts| facts.longest_lease()))
    };
    let is_recent = |id: StreamId, at: Time| lease(id).is_some_and(|lease| now < at + lease);
    let reservations = draft.state.reservations.edit(OWNER);
    reservations.update_where(
        |_| true,
        |_, all| {
            all.0.retain(|(stream, _), given_up| given_up.is_none_or(|at| is_recent(*stream, at)));
        },
    );
    reservations.retain(|_, all| !all.0.is_empty());
    draft.state.routing.edit(OWNER).update_where(
        |routing| !routing.retired.is_empty(),
        |id, routing| routing.retired.retain(|_, at| is_recent(*id, *at)),
    );
}
