//! The relays of this domain and of its partners, and the links between them, as a graph.

use std::collections::{BTreeMap, BTreeSet};

use sealbus_model::{Domain, NodeId};
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::partner::{RelayHealth, SharedRelay};
use sealbus_proto::wire::routing::{Link, Neighbour};
use sealbus_proto::wire::snapshot::Path;

use super::plan::{Network, Relay};
use crate::federation::tables::Partner;
use crate::modes::shared_broker;
use crate::state::{Member, State};

impl State {
    /// The relays and links over which routes are planned.
    pub fn network(&self) -> Network {
        let own = self.relays().map(|node| (node.id, &node.name, node.listens(), &node.health));
        let foreign = self.foreign_relays().map(|relay| (relay.id, &relay.name, relay.listens, &relay.health));
        let (mut network, mut healths) = (Network::default(), BTreeMap::new());
        for (id, name, listens, health) in own.chain(foreign) {
            network.relays.insert(id, Relay { name: name.clone(), listens, is_up: !health.is_away });
            healths.insert(id, health);
        }
        let is_interior = |link: &&Link| link.ends.iter().all(|end| self.nodes.contains_key(end));
        let interior = self.settings.links.iter().filter(is_interior).copied();
        for link in interior.chain(self.partners().flat_map(|partner| links_with(self, partner))) {
            let [Some(one), Some(other)] = link.ends.map(|end| healths.get(&end)) else { continue };
            let is_cut = |health: &RelayHealth, end| !health.is_away && health.unreachable.contains(end);
            let is_up = !is_cut(one, &link.ends[1]) && !is_cut(other, &link.ends[0]);
            // Where both domains have declared a link, the more cautious figures count.
            let (known, _) = network.links.entry(link.ends).or_insert((link, is_up));
            known.latency = known.latency.max(link.latency);
            known.bandwidth = known.bandwidth.into_iter().chain(link.bandwidth).min();
        }
        network
    }
}

/// The partner's own links, and those between its relays and ours.
fn links_with(state: &State, partner: &Partner) -> Vec<Link> {
    let Some(update) = &partner.last_update else { return Vec::new() };
    let theirs: BTreeMap<NodeId, &SharedRelay> = update.relays.iter().map(|relay| (relay.id, relay)).collect();
    let crosses = |link: &&Link| {
        let leads =
            |own, other| is_open_to(state, partner, own) && theirs.get(&other).is_some_and(|relay| relay.is_open);
        leads(link.ends[0], link.ends[1]) || leads(link.ends[1], link.ends[0])
    };
    let mut links: Vec<Link> = state.settings.links.iter().chain(&update.links).filter(crosses).copied().collect();
    if links.is_empty() {
        let gateways = || update.relays.iter().filter(|relay| relay.is_open && relay.gateway_rank.is_some()).take(2);
        links.extend(
            gateway_relays(state, partner)
                .into_iter()
                .flat_map(|own| gateways().map(move |other| Link::between(own, other.id))),
        );
    }
    links.extend(update.links.iter().filter(|link| link.ends.iter().all(|end| theirs.contains_key(end))));
    links
}

/// Whether the partner's links may end at this relay of ours.
pub(crate) fn is_open_to(state: &State, partner: &Partner, relay: NodeId) -> bool {
    state.node(relay).is_some_and(|node| node.kind == NodeKind::Relay && node.revoked_at.is_none())
        && (partner.open_relays.is_empty() || partner.open_relays.contains(&relay))
}

/// The relays that are linked to a partner when no link has been declared: the one that new streams get, and the
/// built-in one, as far as they are open to the partner. A drained relay's successor stands in for it.
pub(crate) fn gateway_relays(state: &State, partner: &Partner) -> Vec<NodeId> {
    let open = || state.relays().filter(|node| node.listens() && is_open_to(state, partner, node.id));
    let separate = open().filter(|node| !node.is_built_in_relay()).min_by_key(|node| &node.name);
    let chosen = separate.into_iter().chain(open().filter(|node| node.is_built_in_relay())).map(|node| node.id);
    let mut gateways: Vec<NodeId> = chosen
        .map(|id| state.successor_of(id).filter(|next| is_open_to(state, partner, *next)).unwrap_or(id))
        .collect();
    gateways.dedup();
    gateways
}

/// The first of a partner's gateway relays.
pub(super) fn gateway_of(state: &State, domain: &Domain) -> Option<NodeId> {
    let relays = state.partner(domain)?.last_update.as_ref()?.relays.iter();
    relays.filter_map(|relay| Some((relay.gateway_rank?, relay.id))).min().map(|(_, id)| id)
}

/// How a node of this domain dials one of its relays or brokers. `None` if that is revoked or does not listen.
pub(crate) fn path_to_relay(state: &State, relay: NodeId) -> Option<Path> {
    let node = state.node(relay).filter(|node| node.revoked_at.is_none() && node.listens())?;
    let is_at_one_of_several = node.is_built_in_relay() && !state.settings.other_servers.is_empty();
    Some(Path::Relay {
        id: node.id,
        name: node.name.clone(),
        address: node.address.clone().or_else(|| is_at_one_of_several.then(|| state.settings.address().into())),
        process: shared_broker(state, node).map(|broker| broker.process()),
    })
}

/// The relays to which this one is linked.
pub(crate) fn relay_neighbours(state: &State, relay: NodeId) -> Vec<Neighbour> {
    let network = state.network();
    let neighbour = |(link, _): &(Link, bool)| {
        let id = link.other_end(relay)?;
        let name = network.relays[&id].name.clone();
        let foreign = || {
            let address = state.foreign_relays().find(|relay| relay.id == id)?.address.clone()?;
            Some(Path::Relay { id, name: name.clone(), address: Some(address), process: None })
        };
        Some(Neighbour { id, path: path_to_relay(state, id).or_else(foreign), name, bandwidth: link.bandwidth })
    };
    network.links.values().filter_map(neighbour).collect()
}

/// The relays among `at` that still exist. Empty if the member was given none, or all have been revoked.
pub(super) fn attachments(state: &State, at: &BTreeSet<NodeId>) -> BTreeSet<NodeId> {
    let exists = |id: &&NodeId| match state.node(**id) {
        Some(node) => node.revoked_at.is_none(),
        None => state.foreign_relays().any(|relay| relay.id == **id),
    };
    at.iter().filter(exists).copied().collect()
}

/// The relays that a member can dial. One that attaches nowhere may dial any of its domain's.
pub(super) fn dialable_relays(state: &State, member: Member<'_>) -> BTreeSet<NodeId> {
    let (at, home) = (attachments(state, member.at), member.name.domain());
    let own = state.relays().filter(|node| home == state.domain() && node.listens()).map(|node| node.id);
    let foreign = state.foreign_relays().filter(|relay| relay.name.domain() == home && relay.listens);
    own.chain(foreign.map(|relay| relay.id)).filter(|id| at.is_empty() || at.contains(id)).collect()
}

/// What each member can dial, worked out once for all members that have the same domain and attachments.
pub(super) struct DialableRelays<'a> {
    state: &'a State,
    known: BTreeMap<(&'a Domain, &'a BTreeSet<NodeId>), BTreeSet<NodeId>>,
}

impl<'a> DialableRelays<'a> {
    pub(super) fn new(state: &'a State) -> Self {
        Self { state, known: BTreeMap::new() }
    }

    pub(super) fn of(&mut self, member: NodeId) -> Option<&BTreeSet<NodeId>> {
        let member = self.state.member(member)?;
        Some(self.known.entry((member.name.domain(), member.at)).or_insert_with(|| dialable_relays(self.state, member)))
    }
}
