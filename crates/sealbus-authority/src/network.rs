//! The relays of this domain and of its partners, the links between them, and where members attach.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use sealbus_model::{Bandwidth, Domain, NodeId, NodeName};

use super::change::Change;
use super::draft::Draft;
use super::partners::Partner;
use super::records::Node;
use super::refused::{PolicyError, require};
use super::state::State;
use crate::plan::{Network, Relay};
use sealbus_proto::relay::MIN_BANDWIDTH;
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::partner::{RelayHealth, SharedRelay};
use sealbus_proto::wire::routing::{Link, MAX_PATHS, Neighbour};
use sealbus_proto::wire::snapshot::Path;

pub(super) const MAX_LINKS: usize = 8192;

impl State {
    /// Those that have joined and can run.
    pub fn relays(&self) -> impl Iterator<Item = &Node> {
        let exists = |node: &&Node| self.settings.has_relay || !node.is_built_in_relay();
        self.linked_nodes().filter(|node| node.kind == NodeKind::Relay).filter(exists)
    }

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
        for link in interior.chain(self.partners().flat_map(|partner| self.links_with(partner))) {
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

    /// The partner's own links, and those between its relays and ours.
    fn links_with(&self, partner: &Partner) -> Vec<Link> {
        let Some(heard) = &partner.heard else { return Vec::new() };
        let theirs: BTreeMap<NodeId, &SharedRelay> = heard.relays.iter().map(|relay| (relay.id, relay)).collect();
        let crosses = |link: &&Link| {
            let leads =
                |own, other| self.is_open_to(partner, own) && theirs.get(&other).is_some_and(|relay| relay.is_open);
            leads(link.ends[0], link.ends[1]) || leads(link.ends[1], link.ends[0])
        };
        let mut links: Vec<Link> = self.settings.links.iter().chain(&heard.links).filter(crosses).copied().collect();
        if links.is_empty() {
            let gateways = || heard.relays.iter().filter(|relay| relay.is_open && relay.gateway_rank.is_some()).take(2);
            links.extend(
                self.gateways(partner)
                    .into_iter()
                    .flat_map(|own| gateways().map(move |other| Link::between(own, other.id))),
            );
        }
        links.extend(heard.links.iter().filter(|link| link.ends.iter().all(|end| theirs.contains_key(end))));
        links
    }

    pub(super) fn is_open_to(&self, partner: &Partner, relay: NodeId) -> bool {
        self.node(relay).is_some_and(|node| node.kind == NodeKind::Relay && node.revoked_at.is_none())
            && (partner.open_relays.is_empty() || partner.open_relays.contains(&relay))
    }

    /// The relay that new streams get, and the built-in one, as far as they are open to the partner.
    pub(super) fn gateways(&self, partner: &Partner) -> Vec<NodeId> {
        let open = || self.relays().filter(|node| node.listens() && self.is_open_to(partner, node.id));
        let separate = open().filter(|node| !node.is_built_in_relay()).min_by_key(|node| &node.name);
        separate.into_iter().chain(open().filter(|node| node.is_built_in_relay())).map(|node| node.id).collect()
    }

    pub(super) fn foreign_relays(&self) -> impl Iterator<Item = &SharedRelay> {
        self.partners().flat_map(|partner| &partner.heard).flat_map(|heard| &heard.relays)
    }

    /// How a node of this domain dials one of its relays.
    pub(super) fn path_to(&self, relay: NodeId) -> Option<Path> {
        let node = self.node(relay).filter(|node| node.revoked_at.is_none() && node.listens())?;
        let is_at_one_of_several = node.is_built_in_relay() && !self.settings.other_servers.is_empty();
        Some(Path::Relay {
            id: node.id,
            name: node.name.clone(),
            address: node.address.clone().or_else(|| is_at_one_of_several.then(|| self.settings.address().into())),
            process: self.shared_broker(node).map(|broker| broker.process()),
        })
    }

    pub(super) fn neighbours(&self, relay: NodeId) -> Vec<Neighbour> {
        let network = self.network();
        let neighbour = |(link, _): &(Link, bool)| {
            let id = link.other_end(relay)?;
            let name = network.relays[&id].name.clone();
            let foreign = || {
                let address = self.foreign_relays().find(|relay| relay.id == id)?.address.clone()?;
                Some(Path::Relay { id, name: name.clone(), address: Some(address), process: None })
            };
            Some(Neighbour { id, path: self.path_to(id).or_else(foreign), name, bandwidth: link.bandwidth })
        };
        network.links.values().filter_map(neighbour).collect()
    }

    /// The relays at which a member attaches. Empty if it was given none, or all have been revoked.
    pub(crate) fn attachments(&self, at: &BTreeSet<NodeId>, network: &Network) -> BTreeSet<NodeId> {
        let exists = |id: &&NodeId| {
            network.relays.contains_key(id) || self.node(**id).is_some_and(|node| node.revoked_at.is_none())
        };
        at.iter().filter(exists).copied().collect()
    }

    pub(super) fn gateway_of(&self, domain: &Domain) -> Option<NodeId> {
        let relays = self.partner(domain)?.heard.as_ref()?.relays.iter();
        relays.filter_map(|relay| Some((relay.gateway_rank?, relay.id))).min().map(|(_, id)| id)
    }
}

impl Draft<'_> {
    /// Declaring a link again changes the figures that are given, and keeps the others. A bandwidth of zero is none.
    pub fn add_link(
        &mut self,
        ends: [&NodeName; 2],
        latency: Option<Duration>,
        bandwidth: Option<Bandwidth>,
    ) -> Result<Link, PolicyError> {
        let mut link = self.link_between(ends)?;
        let own = self.state.domain();
        require(ends.iter().any(|end| end.domain() == own), "one end of a link must be a relay of this domain")?;
        for (name, other) in [(ends[0], ends[1]), (ends[1], ends[0])] {
            let Some(partner) = self.state.partner(name.domain()) else { continue };
            let open = partner.heard.iter().flat_map(|heard| &heard.relays).filter(|relay| relay.is_open);
            let open: Vec<NodeName> = open.map(|relay| relay.name.clone()).collect();
            if !open.contains(name) {
                return Err(PolicyError::RelayNotOpen { name: name.clone(), open });
            }
            if !self.state.is_open_to(partner, self.own_relay(other)?) {
                return Err(PolicyError::RelayClosed { relay: other.clone(), partner: partner.name.clone() });
            }
        }
        let links = &mut Arc::make_mut(&mut self.state.settings).links;
        link = links.extract_if(.., |known| known.ends == link.ends).last().unwrap_or(link);
        link.latency = latency.unwrap_or(link.latency);
        link.bandwidth = bandwidth.or(link.bandwidth).filter(|bandwidth| bandwidth.0 > 0);
        require(link.latency <= Link::MAX_LATENCY, "a link's latency is at most 60s")?;
        require(link.bandwidth.is_none_or(|bandwidth| bandwidth >= MIN_BANDWIDTH), "a bandwidth is at least 1kbit/s")?;
        require(links.len() < MAX_LINKS, "a domain has at most 8192 links")?;
        links.push(link);
        self.changes.push(Change::Linked {
            ends: ends.map(Clone::clone),
            latency: link.latency,
            bandwidth: link.bandwidth,
        });
        Ok(link)
    }

    pub fn remove_link(&mut self, ends: [&NodeName; 2]) -> Result<(), PolicyError> {
        let link = self.link_between(ends)?;
        let removed =
            Arc::make_mut(&mut self.state.settings).links.extract_if(.., |known| known.ends == link.ends).count();
        self.changes.push(Change::Unlinked { ends: ends.map(Clone::clone) });
        if removed > 0 { Ok(()) } else { Err(PolicyError::NoSuchLink(ends.map(Clone::clone))) }
    }

    /// For a member, the relays that it dials; for a partner, those that its links may end at. None means any.
    pub fn attach(&mut self, name: &NodeName, relays: &[NodeName]) -> Result<(), PolicyError> {
        let at = relays.iter().map(|relay| self.own_relay(relay)).collect::<Result<BTreeSet<_>, _>>()?;
        if let Some(partner) = self.state.partner_named(name).cloned() {
            self.put_partner(Partner { open_relays: at, ..partner });
        } else {
            self.require_local(name.domain())?;
            let node = self.state.node_named(name).ok_or_else(|| PolicyError::NoSuchMember(name.clone()))?;
            require(node.kind == NodeKind::Member, "a relay is not attached, but linked to other relays")?;
            require(at.len() <= MAX_PATHS.into(), "a member attaches at up to 8 relays")?;
            self.state.nodes.insert(node.id, Node { at, ..node.clone() }.into());
        }
        self.changes.push(Change::Attached { name: name.clone(), at: relays.to_vec() });
        Ok(())
    }

    pub(super) fn note_health(&mut self, relay: NodeId, health: &RelayHealth) -> Option<()> {
        let node = self.state.node(relay).filter(|node| node.kind == NodeKind::Relay && node.health != *health)?;
        self.is_unsettled = true;
        self.state.nodes.insert(relay, Node { health: health.clone(), ..node.clone() }.into()).map(drop)
    }

    fn link_between(&self, ends: [&NodeName; 2]) -> Result<Link, PolicyError> {
        let find = |name: &NodeName| {
            if name.domain() == self.state.domain() {
                return self.own_relay(name);
            }
            let heard = self.state.heard_from(name.domain())?;
            let open = || heard.relays.iter().filter(|relay| relay.is_open).map(|relay| relay.name.clone()).collect();
            let relay = heard.relays.iter().find(|relay| relay.name == *name);
            relay.map(|relay| relay.id).ok_or_else(|| PolicyError::RelayNotOpen { name: name.clone(), open: open() })
        };
        require(ends[0] != ends[1], "a link joins two different relays")?;
        Ok(Link::between(find(ends[0])?, find(ends[1])?))
    }

    fn own_relay(&self, name: &NodeName) -> Result<NodeId, PolicyError> {
        require(
            name.domain() == self.state.domain(),
            "members attach only at their own domain's relays; a link reaches the other's",
        )?;
        let node = self.state.node_named(name).filter(|node| node.kind == NodeKind::Relay);
        node.map(|node| node.id).ok_or_else(|| PolicyError::NoSuchRelay(name.clone()))
    }
}
