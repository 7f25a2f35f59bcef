//! Which members a change can concern. Relays, brokers and partners are few, and are looked at after every change.

use std::collections::BTreeSet;

use sealbus_model::{Domain, NodeId};

use crate::policy::tables::concerned_members;
use crate::routing::tables::Routing;
use crate::state::State;

/// The members whose snapshots may differ between two states in a way that they must hear of at once, or `None` for
/// all. It may leave out those that are not `connected`, and goes through whichever list is shorter.
pub(super) fn audience<'a>(
    before: &State,
    state: &State,
    connected: impl ExactSizeIterator<Item = &'a NodeId> + Clone,
) -> Option<BTreeSet<NodeId>> {
    (before.shared_revision() == state.shared_revision()).then_some(())?;
    let mut members = state.changed_nodes(before);
    members.extend(state.reservations.changes_since(&before.reservations).map(|(id, ..)| *id));
    for id in state.changed_streams(before) {
        let routes = [before, state].map(|state| state.routing(id).map(Routing::as_told));
        let both = before.stream(id).zip(state.stream(id)).filter(|_| routes[0] == routes[1]);
        if let Some(concerned) = both.and_then(|(old, new)| concerned_members(old, new)) {
            members.extend(concerned);
            continue;
        }
        for stream in [before.stream(id), state.stream(id)].into_iter().flatten() {
            match stream.readers.len() + stream.publishers.len() > connected.len() {
                true => members.extend(connected.clone().filter(|id| stream.has_member(**id))),
                false => members.extend(stream.members()),
            }
        }
    }
    // What a member has of another domain's streams follows from that domain's update, and from the grants made here.
    let updated = state.partners.changes_since(&before.partners).filter_map(|(domain, old, new)| {
        (old.map(|one| &one.last_update) != new.map(|one| &one.last_update)).then_some(domain)
    });
    let regranted = state.grant_changes(before).map(|(grant, _)| grant.stream.domain());
    for domain in updated.chain(regranted).collect::<BTreeSet<&Domain>>() {
        let updates = [before, state].into_iter().filter_map(|state| state.last_update_from(domain).ok());
        members.extend(updates.flat_map(|update| &update.exports).map(|export| export.member));
    }
    Some(members)
}
