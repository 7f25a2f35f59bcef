//! What this authority tells a partner, and what it passes on from partners to its own nodes.

use std::collections::{BTreeMap, BTreeSet};

use sealbus_model::{Domain, Grant, NodeId, NodeName, Principal, Time};
use serde::Serialize;

use super::partners::{Partner, Relation};
use super::records::Node;
use super::state::State;
use sealbus_proto::wire;
use sealbus_proto::wire::management::MAX_MESSAGE_BYTES;
use sealbus_proto::wire::partner::{Export, FederationState, FederationUpdate, SharedMember, SharedRelay};
use sealbus_proto::wire::snapshot::{Path, RelayAssignment, StreamFacts};

/// Other domains' streams in one node's snapshot. One that could not be sent would hold up this domain's revocations.
const MAX_FOREIGN_BYTES: usize = MAX_MESSAGE_BYTES / 2;

impl State {
    pub fn federation_update(&self, partner: &Partner, now: Time) -> FederationUpdate {
        if partner.ended_at.is_some() {
            return FederationUpdate { has_ended: true, ..FederationUpdate::default() };
        }
        let (domain, whole) = (&partner.domain, Principal::Member(partner.name.clone()));
        let theirs: BTreeSet<NodeId> =
            partner.heard.iter().flat_map(|heard| &heard.relays).map(|relay| relay.id).collect();
        let is_between_us = |end: &NodeId| self.nodes.contains_key(end) || theirs.contains(end);
        let grants = || self.grants(now);
        let subgrants: Vec<Grant> = grants().filter(|grant| grant.stream.domain() == domain).cloned().collect();
        let is_theirs = |stream| self.imported(stream).is_some_and(|facts| facts.name.domain() == domain);
        let carried = theirs
            .iter()
            .flat_map(|relay| self.streams().filter_map(|stream| Some((*relay, self.assignment(stream, *relay)?))));
        let held = self
            .modules()
            .map(|(hash, _)| hash)
            .filter(|hash| partner.relation == Relation::Parent && self.is_approved(hash));
        FederationUpdate {
            has_ended: false,
            roots: self.roots(),
            relays: self.shared_relays(partner),
            brokers: self.shared_brokers(partner),
            links: self.settings.links.iter().filter(|link| link.ends.iter().all(is_between_us)).copied().collect(),
            sought: grants()
                .filter(|grant| grant.who.domain() == domain)
                .map(|grant| (grant.who.clone(), grant.stream.clone()))
                .collect(),
            delegated: grants().filter(|grant| grant.who == whole).cloned().collect(),
            closed_to_filters: self.streams_closed_to_filters(domain, now),
            exports: self.exports(partner),
            carried: carried.collect(),
            members: self.shared_members(partner, &subgrants),
            vacant: self.vacant_names(partner),
            subgrants,
            reservations: self.reservations_in_use().into_iter().filter(|one| is_theirs(one.stream)).collect(),
            stream_report: partner.unsent.clone(),
            reports_received: partner.reports_received,
            inheritance: (partner.relation == Relation::Child).then(|| self.inheritance(partner)),
            modules_held: held.collect(),
        }
    }

    pub(super) fn federation(&self, node: &Node, now: Time) -> Option<FederationState> {
        let Some(partner) = self.partner_on(node.id) else {
            // A later partner of the same name has taken its place.
            let federation_update = FederationUpdate { has_ended: true, ..FederationUpdate::default() }.into();
            return node.kind.is_partner().then_some(FederationState {
                federation_update,
                heard: None,
                shortest_lease: None,
            });
        };
        let federation_update = self.federation_update(partner, now);
        let shared = federation_update.streams().chain(partner.heard.iter().flat_map(|heard| heard.streams()));
        let shortest_lease = shared.map(|facts| facts.lease).min();
        Some(FederationState { federation_update: federation_update.into(), heard: partner.heard_hash, shortest_lease })
    }

    fn shared_relays(&self, partner: &Partner) -> Vec<SharedRelay> {
        let gateways = self.gateways(partner);
        let share = |node: &Node| {
            let is_open = self.is_open_to(partner, node.id);
            let address =
                node.address.clone().or_else(|| node.is_built_in_relay().then(|| self.settings.address().into()));
            SharedRelay {
                id: node.id,
                name: node.name.clone(),
                listens: node.listens(),
                is_open,
                address: address.filter(|_| is_open && !partner.is_uplink),
                gateway_rank: (0..).zip(&gateways).find(|(_, id)| **id == node.id).map(|(rank, _)| rank),
                health: node.health.clone(),
            }
        };
        self.relays().map(share).collect()
    }

    fn shared_members(&self, partner: &Partner, subgrants: &[Grant]) -> Vec<SharedMember> {
        let sought = partner.heard.iter().flat_map(|heard| &heard.sought).map(|(who, _)| who);
        let named: BTreeSet<&Principal> = sought.chain(subgrants.iter().map(|grant| &grant.who)).collect();
        let share = |node: &Node| {
            let roles: BTreeSet<_> =
                node.roles.iter().filter(|role| named.contains(&Principal::Role((*role).clone()))).cloned().collect();
            let keys =
                node.keys().filter(|_| !roles.is_empty() || named.contains(&Principal::Member(node.name.clone())))?;
            Some(SharedMember { id: node.id, name: node.name.clone(), roles, keys: keys.clone(), at: node.at.clone() })
        };
        self.members().filter_map(share).collect()
    }

    fn vacant_names(&self, partner: &Partner) -> BTreeSet<NodeName> {
        let joined: BTreeSet<&NodeName> =
            self.members().filter(|node| node.has_joined()).map(|node| &node.name).collect();
        let sought = partner.heard.iter().flat_map(|heard| &heard.sought);
        let vacant = sought.filter_map(|(who, _)| match who {
            Principal::Member(name) if !joined.contains(name) => Some(name.clone()),
            _ => None,
        });
        vacant.collect()
    }

    fn exports(&self, partner: &Partner) -> Vec<Export> {
        // The member's own authority knows the address.
        let path_to = |id| Some(Path::Relay { id, name: self.relay_name(id)?.clone(), address: None, process: None });
        let mut exports = Vec::new();
        for guest in
            self.guests.values().filter(|guest| guest.is_present && *guest.shared.name.domain() == partner.domain)
        {
            let member = guest.shared.id;
            for access in self.streams().filter_map(|stream| self.stream_access(stream, member, &path_to)) {
                let context = Export::wrapping_context(member, &access.stream);
                let rights = guest.wrapper.wrap(wire::encode(&(access.publish, access.read)), &context);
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

    /// A grant that this domain made, and has revoked, ends here at once, whether or not the stream's owner has heard.
    fn may_import(&self, node: &Node, stream: &StreamFacts, now: Time) -> bool {
        let member = node.as_member();
        let mut sought = self
            .partner(stream.name.domain())
            .into_iter()
            .flat_map(|partner| &partner.heard)
            .flat_map(|heard| &heard.sought);
        node.revoked_at.is_none()
            && (sought.any(|(who, name)| *name == stream.name && member.is(who))
                || self.grants(now).any(|grant| grant.stream == stream.name && member.is(&grant.who)))
    }

    fn leased(&self, stream: &StreamFacts) -> StreamFacts {
        StreamFacts { leased_at: Some(self.heard_at(stream.name.domain()).unwrap_or(Time::MIN)), ..stream.clone() }
    }

    /// A member dials only its own domain's relays, at the addresses that are known here.
    pub(super) fn imports_for(&self, node: &Node, now: Time) -> Vec<Export> {
        let localise = |export: &Export| {
            let mut export = Export { stream: self.leased(&export.stream), ..export.clone() };
            let is_local = |path: &mut Path| self.path_to(path.relay()).map(|own| *path = own).is_some();
            export.paths.retain_mut(is_local);
            // A subscriber tells a broker its filters, so the other domain must not have it dial anything less.
            export.paths.retain(|path| self.attested(path.relay()).is_some() == export.stream.broker.is_some());
            export.plans.iter_mut().for_each(|plan| plan.routes.retain_mut(|route| is_local(&mut route.path)));
            export
        };
        let allowed = self.imports(node.id).filter(|export| self.may_import(node, &export.stream, now));
        fair_share(allowed.map(localise), |export| &export.stream)
    }

    pub(super) fn assignments_for(&self, relay: NodeId, now: Time) -> Vec<RelayAssignment> {
        let own = self.federation_updates().flat_map(|heard| &heard.carried).filter(move |(id, _)| *id == relay);
        let localised = own.map(|(_, assignment)| {
            let is_allowed =
                |id: NodeId| self.node(id).is_some_and(|node| self.may_import(node, &assignment.stream, now));
            let mut assignment = RelayAssignment { stream: self.leased(&assignment.stream), ..assignment.clone() };
            assignment.publishers.retain(|(id, _)| is_allowed(*id));
            assignment.readers.retain(|reader| is_allowed(reader.id));
            assignment
        });
        fair_share(localised, |assignment| &assignment.stream)
    }

    /// The other domains' streams in which one of this domain's relays has a part.
    pub fn foreign_streams_at(&self, relay: NodeId) -> impl Iterator<Item = &StreamFacts> {
        let own = self.federation_updates().flat_map(|heard| &heard.carried).filter(move |(id, _)| *id == relay);
        own.map(|(_, assignment)| &assignment.stream)
    }
}

/// As many as fit. Whichever domain has taken the most loses its last ones first.
fn fair_share<T: Serialize>(items: impl Iterator<Item = T>, stream: fn(&T) -> &StreamFacts) -> Vec<T> {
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
    measured.into_iter().map(|(.., item)| item).collect()
}
