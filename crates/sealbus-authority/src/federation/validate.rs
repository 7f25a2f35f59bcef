//! Cutting a partner's federation update down to what it is entitled to say. A partner speaks only for its own domain.

use std::collections::BTreeSet;

use sealbus_model::{Grant, NodeId, Time};
use sealbus_proto::relay::MIN_BANDWIDTH;
use sealbus_proto::wire;
use sealbus_proto::wire::is_address;
use sealbus_proto::wire::partner::FederationUpdate;
use sealbus_proto::wire::routing::{Link, MAX_HOPS, MAX_PATHS, MAX_ROUTES};
use sealbus_proto::wire::snapshot::{RelayAssignment, StreamInfo};

use super::tables::Partner;
use crate::modes::MAX_SHARED_BROKERS;
use crate::policy::{
    MAX_LEASE, MAX_REMOVED_STREAMS, MAX_RETENTION, MAX_SUBGRANTS, MIN_LEASE, adds_filter_on, stream_id,
    streams_closed_to_filters,
};
use crate::routing::MAX_LINKS;
use crate::state::State;

const MAX_RELAYS: usize = 1024;
const MAX_STREAMS: usize = 4096;
/// The largest that a partner's roots may be. Relays are sent them, and two post-quantum ones take a third of this.
const MAX_ROOTS_BYTES: usize = 32 << 10;
/// The most pairs of a holder here and a stream there that a partner's grants may name.
const MAX_SOUGHT: usize = 65_536;

/// The part of an update that is stored: what concerns the partner's own domain, is well formed and is within the
/// limits.
pub(super) fn entitled_part(
    state: &State,
    partner: &Partner,
    received: &FederationUpdate,
    now: Time,
) -> FederationUpdate {
    let (own, domain) = (state.domain(), &partner.domain);
    let others =
        || state.partners().filter(|other| other.domain != *domain).filter_map(|other| other.last_update.as_deref());
    let mut taken: BTreeSet<NodeId> = others().flat_map(FederationUpdate::servers).collect();
    let mut take = |id: NodeId| state.member(id).is_none() && taken.insert(id);
    let relays = received.relays.iter().filter(|relay| relay.name.domain() == domain && take(relay.id));
    let mut relays: Vec<_> = relays.take(MAX_RELAYS).cloned().collect();
    let brokers = received.brokers.iter().filter(|broker| broker.name.domain() == domain && take(broker.id));
    let mut brokers: Vec<_> = brokers.take(MAX_SHARED_BROKERS).cloned().collect();
    // Only the side that joined dials, so a partner cannot have the other's relays call where it pleases.
    let addresses =
        relays.iter_mut().map(|relay| &mut relay.address).chain(brokers.iter_mut().map(|one| &mut one.address));
    addresses.for_each(|address| _ = address.take_if(|address| !partner.is_uplink || !is_address(address)));

    let theirs: BTreeSet<NodeId> = relays.iter().map(|relay| relay.id).collect();
    relays.iter_mut().for_each(|relay| _ = relay.successor.take_if(|id| !theirs.contains(id)));
    let reachable: BTreeSet<NodeId> =
        relays.iter().map(|relay| relay.id).chain(state.relays().map(|node| node.id)).collect();
    let mut streams = BTreeSet::new();
    let mut is_theirs = |facts: &StreamInfo| {
        let has_room = streams.len() < MAX_STREAMS && (streams.insert(facts.id), true).1 || streams.contains(&facts.id);
        facts.name.domain() == domain && are_valid_facts(facts) && has_room
    };
    let mut exports: Vec<_> = received.exports.iter().filter(|export| is_theirs(&export.stream)).cloned().collect();
    exports.retain(|export| {
        let routes = || export.plans.iter().flat_map(|plan| &plan.routes);
        state.nodes.contains_key(&export.member)
            && export.paths.len() <= MAX_PATHS.into()
            && export.plans.iter().all(|plan| plan.routes.len() <= MAX_ROUTES)
            && routes().all(|route| route.upstream.len() < MAX_HOPS)
    });
    exports.sort_by_key(|export| export.member);
    let stays_between_us = |assignment: &RelayAssignment| {
        let mut next_hops = assignment
            .feeds
            .iter()
            .flat_map(|feed| feed.upstream.last().into_iter().chain(feed.downstream.iter().map(|(id, _)| id)));
        next_hops.all(|id| reachable.contains(id)) && assignment.feeds.iter().all(|feed| feed.upstream.len() < MAX_HOPS)
    };
    let carried =
        received.carried.iter().filter(|(_, assignment)| is_theirs(&assignment.stream) && stays_between_us(assignment));
    let is_link = |link: &&Link| {
        link.ends[0] < link.ends[1]
            && link.latency <= Link::MAX_LATENCY
            && link.bandwidth.is_none_or(|bandwidth| bandwidth >= MIN_BANDWIDTH)
    };
    let closed = streams_closed_to_filters(state, domain, now);
    let would_disclose = |grant: &Grant| {
        adds_filter_on(grant, &closed) && !partner.last_update.iter().any(|update| update.subgrants.contains(grant))
    };
    let subgrants = (received.subgrants.iter())
        .filter(|grant| grant.who.domain() == domain && grant.stream.domain() == own && !would_disclose(grant));
    FederationUpdate {
        roots: Some(&received.roots)
            .filter(|roots| wire::encode(roots).len() <= MAX_ROOTS_BYTES)
            .cloned()
            .unwrap_or_default(),
        links: received.links.iter().filter(is_link).take(MAX_LINKS).copied().collect(),
        sought: received
            .sought
            .iter()
            .filter(|(who, stream)| who.domain() == own && stream.domain() == domain)
            .take(MAX_SOUGHT)
            .cloned()
            .collect(),
        delegated: received
            .delegated
            .iter()
            .filter(|grant| grant.stream.domain() == domain)
            .take(MAX_SUBGRANTS)
            .cloned()
            .collect(),
        closed_to_filters: (received.closed_to_filters.iter())
            .filter(|stream| stream.domain() == domain)
            .take(MAX_STREAMS)
            .cloned()
            .collect(),
        carried: carried.cloned().collect(),
        removed: (received.removed.iter())
            .filter(|(id, name)| name.domain() == domain && *id == stream_id(name, *id.as_bytes()))
            .take(MAX_REMOVED_STREAMS)
            .cloned()
            .collect(),
        subgrants: subgrants.take(MAX_SUBGRANTS).cloned().collect(),
        wanted_successions: (received.wanted_successions.iter())
            .filter(|(id, _)| state.nodes.contains_key(*id))
            .map(|(id, keys)| (*id, *keys))
            .collect(),
        modules_held: received.modules_held.clone(),
        exports,
        relays,
        brokers,
        ..FederationUpdate::default()
    }
}

/// Whether a foreign stream has the id of its name, and settings that this authority would allow for its own.
fn are_valid_facts(facts: &StreamInfo) -> bool {
    facts.id == stream_id(&facts.name, *facts.id.as_bytes())
        && facts.lease >= MIN_LEASE
        && facts.longest_lease() <= MAX_LEASE
        && facts.retention.time <= MAX_RETENTION
        && facts.bandwidth.is_none_or(|bandwidth| bandwidth >= MIN_BANDWIDTH)
}
