//! The federation update that this authority sends a partner.

use std::collections::{BTreeMap, BTreeSet};

use sealbus_crypto::KeyId;
use sealbus_model::{Grant, NodeId, NodeName, Principal, Time};
use sealbus_proto::wire;
use sealbus_proto::wire::enrol::{KeySuccession, NodeKind};
use sealbus_proto::wire::partner::{Export, FederationState, FederationUpdate, SharedMember, SharedRelay};
use sealbus_proto::wire::snapshot::Path;

use super::inheritance::inheritance_for;
use super::tables::{Partner, Relation};
use crate::identity::tables::Node;
use crate::identity::trusted_roots;
use crate::modes::shared_brokers;
use crate::policy::{Lists, streams_closed_to_filters};
use crate::routing::{gateway_relays, is_open_to, relay_assignment, reservations_in_use, stream_access, streams_at};
use crate::state::State;

/// The most successions in one update. Each takes 11 KB, and the rest follow once those have been taken.
const MAX_SHARED_SUCCESSIONS: usize = 256;

impl State {
    /// All that a partner is to be told: relays, brokers, links, grants, members and their rights.
    pub fn federation_update(&self, partner: &Partner, now: Time) -> FederationUpdate {
        if partner.ended_at.is_some() {
            return FederationUpdate { has_ended: true, ..FederationUpdate::default() };
        }
        let (domain, whole) = (&partner.domain, Principal::Member(partner.name.clone()));
        let theirs: BTreeSet<NodeId> =
            partner.last_update.iter().flat_map(|update| &update.relays).map(|relay| relay.id).collect();
        let is_between_us = |end: &NodeId| self.nodes.contains_key(end) || theirs.contains(end);
        let grants = || self.grants_across(now);
        let subgrants: Vec<Grant> = grants().filter(|grant| grant.stream.domain() == domain).cloned().collect();
        let is_theirs = |stream| self.imported(stream).is_some_and(|facts| facts.name.domain() == domain);
        let carried = theirs.iter().flat_map(|relay| {
            streams_at(self, *relay)
                .filter_map(|stream| Some((*relay, relay_assignment(self, stream, *relay, Lists::Whole)?)))
        });
        let held = self
            .modules()
            .map(|(hash, _)| hash)
            .filter(|hash| partner.relation == Relation::Parent && self.is_approved(hash));
        let members = shared_members(self, partner, &subgrants);
        let behind = self.foreign_members.values().filter(|foreign| foreign.is_present && foreign.has_later_keys);
        let behind = behind.map(|foreign| &foreign.shared).filter(|member| member.name.domain() == domain);
        FederationUpdate {
            has_ended: false,
            roots: trusted_roots(self),
            relays: shared_relays(self, partner),
            brokers: shared_brokers(self, partner),
            links: self.settings.links.iter().filter(|link| link.ends.iter().all(is_between_us)).copied().collect(),
            sought: grants()
                .filter(|grant| grant.who.domain() == domain)
                .map(|grant| (grant.who.clone(), grant.stream.clone()))
                .collect(),
            delegated: self.grants_to(&whole, now).cloned().collect(),
            closed_to_filters: streams_closed_to_filters(self, domain, now),
            exports: exported_rights(self, partner),
            carried: carried.collect(),
            removed: (self.settings.removed_streams.iter())
                .filter(|removed| removed.partners.contains(domain))
                .map(|removed| (removed.id, removed.name.clone()))
                .collect(),
            earlier_keys: earlier_keys(self, &members),
            wanted_successions: behind.filter_map(|member| Some((member.id, member.keys.as_ref()?.id()))).collect(),
            key_successions: wanted_successions(self, partner, &members),
            members,
            vacant: vacant_names(self, partner),
            subgrants,
            reservations: reservations_in_use(self).into_iter().filter(|one| is_theirs(one.stream)).collect(),
            stream_report: partner.unsent.clone(),
            reports_received: partner.reports_received,
            inheritance: (partner.relation == Relation::Child).then(|| inheritance_for(self, partner)),
            modules_held: held.collect(),
        }
    }
}

/// The part of a node's snapshot that is for a partner's authority. `None` for any other node.
pub(crate) fn federation_state(state: &State, node: &Node, now: Time) -> Option<FederationState> {
    let Some(partner) = state.partner_on(node.id) else {
        // A partner's node has no record only if a later partner of the same name has taken its place.
        let federation_update = FederationUpdate { has_ended: true, ..FederationUpdate::default() }.into();
        return node.kind.is_partner().then_some(FederationState {
            federation_update,
            heard: None,
            shortest_lease: None,
        });
    };
    let federation_update = state.federation_update(partner, now);
    let shared = federation_update.streams().chain(partner.last_update.iter().flat_map(|update| update.streams()));
    let shortest_lease = shared.map(|facts| facts.lease).min();
    Some(FederationState {
        federation_update: federation_update.into(),
        heard: partner.last_update_hash,
        shortest_lease,
    })
}

fn shared_relays(state: &State, partner: &Partner) -> Vec<SharedRelay> {
    let gateways = gateway_relays(state, partner);
    let share = |node: &Node| {
        let is_open = is_open_to(state, partner, node.id);
        let address =
            node.address.clone().or_else(|| node.is_built_in_relay().then(|| state.settings.relay_addresses()));
        SharedRelay {
            id: node.id,
            name: node.name.clone(),
            listens: node.listens(),
            is_open,
            address: address.filter(|_| is_open && !partner.is_uplink),
            gateway_rank: (0..).zip(&gateways).find(|(_, id)| **id == node.id).map(|(rank, _)| rank),
            successor: state.successor_of(node.id),
            health: node.health.clone(),
        }
    };
    state.relays().map(share).collect()
}

/// This domain's members that a grant on the partner's streams names, each with only the roles that are named.
fn shared_members(state: &State, partner: &Partner, subgrants: &[Grant]) -> Vec<SharedMember> {
    let sought = partner.last_update.iter().flat_map(|update| &update.sought).map(|(who, _)| who);
    let named: BTreeSet<&Principal> = sought.chain(subgrants.iter().map(|grant| &grant.who)).collect();
    let share = |node: &Node| {
        let roles: BTreeSet<_> =
            node.roles.iter().filter(|role| named.contains(&Principal::Role((*role).clone()))).cloned().collect();
        let is_named = !roles.is_empty() || named.contains(&Principal::Member(node.name.clone()));
        let Node { id, first_node, .. } = *node;
        (is_named && is_shared(node)).then(|| SharedMember {
            id,
            name: node.name.clone(),
            roles,
            keys: node.keys().cloned(),
            at: node.at.clone(),
            first_node,
        })
    };
    let ids: BTreeSet<NodeId> = named.iter().flat_map(|who| state.members_with(who)).map(|member| member.id).collect();
    ids.into_iter().filter_map(|id| state.node(id)).filter_map(share).collect()
}

/// For each of these members that has replaced its keys, the earlier ones from which successions lead.
fn earlier_keys(state: &State, members: &[SharedMember]) -> BTreeMap<NodeId, Vec<KeyId>> {
    let nodes = members.iter().filter_map(|member| state.node(member.id));
    let replaced = nodes.filter(|node| !node.key_history.successions.is_empty());
    replaced.map(|node| (node.id, node.key_history.successions.iter().map(|one| one.from.id()).collect())).collect()
}

/// The successions of these members that the partner has asked for.
fn wanted_successions(
    state: &State,
    partner: &Partner,
    members: &[SharedMember],
) -> BTreeMap<NodeId, Vec<KeySuccession>> {
    let wanted = members.iter().filter_map(|member| {
        let known = partner.last_update.as_ref()?.wanted_successions.get(&member.id)?;
        Some((member.id, KeySuccession::since(&state.node(member.id)?.key_history.successions, *known)?.to_vec()))
    });
    let mut room = MAX_SHARED_SUCCESSIONS;
    wanted.take_while(|(_, chain)| room.checked_sub(chain.len()).map(|left| room = left).is_some()).collect()
}

/// Whether partners are told of a node. They hear of a member once it has joined, or has a second node.
fn is_shared(node: &Node) -> bool {
    node.kind == NodeKind::Member && (node.has_joined() || node.first_node.is_some())
}

/// The names in the partner's grants that no such member here has.
fn vacant_names(state: &State, partner: &Partner) -> BTreeSet<NodeName> {
    let sought = partner.last_update.iter().flat_map(|update| &update.sought);
    let vacant = sought.filter_map(|(who, _)| match who {
        Principal::Member(name) if !state.nodes_named(name).any(is_shared) => Some(name.clone()),
        _ => None,
    });
    vacant.collect()
}

/// The rights of the partner's members on this domain's streams, each encrypted to its member.
fn exported_rights(state: &State, partner: &Partner) -> Vec<Export> {
    // The member's own authority knows the address.
    let path_to = |id| Some(Path::Relay { id, name: state.relay_name(id)?.clone(), address: None, process: None });
    let mut exports = Vec::new();
    for foreign in state
        .foreign_members
        .values()
        .filter(|foreign| foreign.is_present && *foreign.shared.name.domain() == partner.domain)
    {
        let (member, Some(wrapper)) = (foreign.shared.id, &foreign.wrapper) else { continue };
        for access in
            state.streams_of(member).filter_map(|stream| stream_access(state, stream, member, &path_to, Lists::Whole))
        {
            let context = Export::wrapping_context(member, &access.stream);
            let rights = wrapper.wrap(wire::encode(&(access.publish, access.read)), &context);
            exports.push(Export {
                member,
                stream: access.stream,
                paths: access.paths,
                plans: access.plans,
                broker: access.broker,
                rights,
            });
        }
    }
    exports
}
