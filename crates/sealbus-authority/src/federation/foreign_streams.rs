//! What this authority passes on to its own nodes about other domains' streams.

use std::collections::BTreeMap;

use sealbus_model::{Domain, NodeId, Time};
use sealbus_proto::wire;
use sealbus_proto::wire::management::MAX_MESSAGE_BYTES;
use sealbus_proto::wire::partner::Export;
use sealbus_proto::wire::routing::Neighbour;
use sealbus_proto::wire::snapshot::{Path, RelayAssignment, Roots, StreamInfo};
use serde::Serialize;

use crate::identity::tables::Node;
use crate::routing::path_to_relay;
use crate::state::State;

/// The most that other domains' streams may take in one node's snapshot. A snapshot too large to send would hold up
/// this domain's revocations.
const MAX_FOREIGN_BYTES: usize = MAX_MESSAGE_BYTES / 2;

/// A member's rights on other domains' streams. It dials only its own domain's relays, at the addresses that are known
/// here.
pub(crate) fn imports_for(state: &State, node: &Node, now: Time) -> Vec<Export> {
    let localise = |export: &Export| {
        let mut export = Export { stream: with_lease(state, &export.stream), ..export.clone() };
        let is_local = |path: &mut Path| path_to_relay(state, path.relay()).map(|own| *path = own).is_some();
        export.paths.retain_mut(is_local);
        // A subscriber tells a broker its filters, so the other domain must not have it dial anything less.
        export.paths.retain(|path| state.attested(path.relay()).is_some() == export.stream.broker.is_some());
        export.plans.iter_mut().for_each(|plan| plan.routes.retain_mut(|route| is_local(&mut route.path)));
        export
    };
    let allowed = state.imports(node.id).filter(|export| may_import(state, node, &export.stream, now));
    fair_share(allowed.map(localise), |export| &export.stream)
}

/// What a relay is to carry of other domains' streams.
pub(crate) fn assignments_for(state: &State, relay: NodeId, now: Time) -> Vec<RelayAssignment> {
    let own = state.federation_updates().flat_map(|update| &update.carried).filter(move |(id, _)| *id == relay);
    let localised = own.map(|(_, assignment)| {
        let is_allowed =
            |id: NodeId| state.node(id).is_some_and(|node| may_import(state, node, &assignment.stream, now));
        let mut assignment =
            RelayAssignment { stream: with_lease(state, &assignment.stream), bridge: None, ..assignment.clone() };
        assignment.publishers.retain(|publisher| is_allowed(publisher.id));
        assignment.readers.retain(|reader| is_allowed(reader.id));
        // The other domain must not have a relay dial anything but this one's relays.
        assignment.copying.sources.iter_mut().for_each(|source| source.path = path_to_relay(state, source.id));
        assignment.copying.sources.retain(|source| source.path.is_some());
        assignment
    });
    fair_share(localised, |assignment| &assignment.stream)
}

/// Whether some grant still gives the node a part in the stream. A grant that this domain made, and has revoked, ends
/// here at once, whether or not the stream's owner has heard.
fn may_import(state: &State, node: &Node, stream: &StreamInfo, now: Time) -> bool {
    let member = node.as_member();
    let mut sought = state
        .partner(stream.name.domain())
        .into_iter()
        .flat_map(|partner| &partner.last_update)
        .flat_map(|update| &update.sought);
    node.revoked_at.is_none()
        && (sought.any(|(who, name)| *name == stream.name && member.is(who))
            || member.principals().any(|who| state.grants_between(&who, &stream.name, now).next().is_some()))
}

/// The roots of the other domains that these neighbours are in.
pub(crate) fn neighbour_roots(state: &State, neighbours: &[Neighbour]) -> BTreeMap<Domain, Roots> {
    let linked = state
        .partners()
        .filter(|partner| neighbours.iter().any(|neighbour| *neighbour.name.domain() == partner.domain));
    linked.filter_map(|partner| Some((partner.domain.clone(), partner.last_update.as_ref()?.roots.clone()))).collect()
}

/// The stream's facts, with a lease that counts from when its owner was last in contact.
fn with_lease(state: &State, stream: &StreamInfo) -> StreamInfo {
    StreamInfo { leased_at: Some(state.last_contact_with(stream.name.domain()).unwrap_or(Time::MIN)), ..stream.clone() }
}

/// As many of the items as fit in a snapshot, in the order of their streams. Whichever domain has taken the most loses
/// its last ones first.
fn fair_share<T: Serialize>(items: impl Iterator<Item = T>, stream: fn(&T) -> &StreamInfo) -> Vec<T> {
    let mut taken = BTreeMap::<Domain, usize>::new();
    let measure = |item: T| {
        let (bytes, so_far) =
            (wire::encode(&item).len(), taken.entry(stream(&item).name.domain().clone()).or_default());
        *so_far += bytes;
        (*so_far, bytes, item)
    };
    let mut measured: Vec<_> = items.map(measure).collect();
    measured.sort_by_key(|(so_far, ..)| *so_far);
    let mut room = MAX_FOREIGN_BYTES;
    measured.retain(|(_, bytes, _)| room.checked_sub(*bytes).map(|left| room = left).is_some());
    let kept: BTreeMap<_, _> = measured.into_iter().rev().map(|(.., item)| (stream(&item).id, item)).collect();
    kept.into_values().collect()
}
