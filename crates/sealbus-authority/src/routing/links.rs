//! Declaring and removing links between relays.

use std::time::Duration;

use sealbus_model::{Bandwidth, NodeId, NodeName};
use sealbus_proto::relay::MIN_BANDWIDTH;
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::routing::Link;

use super::network::is_open_to;
use super::tables::OWNER;
use crate::state::{Change, Draft, PolicyError, State, require};

pub(crate) const MAX_LINKS: usize = 8192;

impl Draft<'_> {
    /// Declares a link between two relays. Declaring it again changes the figures that are given, and keeps the others.
    /// A bandwidth of zero is no limit.
    pub fn add_link(
        &mut self,
        ends: [&NodeName; 2],
        latency: Option<Duration>,
        bandwidth: Option<Bandwidth>,
    ) -> Result<Link, PolicyError> {
        let mut link = link_between(&self.state, ends)?;
        let own = self.state.domain();
        require(ends.iter().any(|end| end.domain() == own), "one end of a link must be a relay of this domain")?;
        for (name, other) in [(ends[0], ends[1]), (ends[1], ends[0])] {
            let Some(partner) = self.state.partner(name.domain()) else { continue };
            let open = partner.last_update.iter().flat_map(|update| &update.relays).filter(|relay| relay.is_open);
            let open: Vec<NodeName> = open.map(|relay| relay.name.clone()).collect();
            if !open.contains(name) {
                return Err(PolicyError::RelayNotOpen { name: name.clone(), open });
            }
            if !is_open_to(&self.state, partner, own_relay(&self.state, other)?) {
                return Err(PolicyError::RelayClosed { relay: other.clone(), partner: partner.name.clone() });
            }
        }
        let links = self.state.settings.edit_links(OWNER);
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

    /// Removes a link that this domain has declared.
    pub fn remove_link(&mut self, ends: [&NodeName; 2]) -> Result<(), PolicyError> {
        let link = link_between(&self.state, ends)?;
        let removed = self.state.settings.edit_links(OWNER).extract_if(.., |known| known.ends == link.ends).count();
        self.changes.push(Change::Unlinked { ends: ends.map(Clone::clone) });
        if removed > 0 { Ok(()) } else { Err(PolicyError::NoSuchLink(ends.map(Clone::clone))) }
    }
}

/// Removes the declared links that end at a relay which has gone. The caller records why it went.
pub(crate) fn remove_links_to(state: &mut State, is_gone: impl Fn(&NodeId) -> bool) {
    state.settings.edit_links(OWNER).retain(|link| !link.ends.iter().any(&is_gone));
}

/// Declares each of one relay's links for another too, whichever domain declared it. Returns whether there were any.
pub(crate) fn copy_links(state: &mut State, from: NodeId, to: NodeId) -> bool {
    let foreign = state.federation_updates().flat_map(|update| &update.links);
    let copy = |link: &Link| {
        Some(Link { ends: Link::between(link.other_end(from).filter(|other| *other != to)?, to).ends, ..*link })
    };
    let copies: Vec<Link> = state.settings.links.iter().chain(foreign).filter_map(copy).collect();
    let links = state.settings.edit_links(OWNER);
    for copy in &copies {
        let is_new = links.len() < MAX_LINKS && links.iter().all(|known| known.ends != copy.ends);
        links.extend(is_new.then_some(*copy));
    }
    !copies.is_empty()
}

/// Replaces the declared links with those that a recovery has arrived at.
pub(crate) fn restore_links(state: &mut State, links: Vec<Link>) {
    *state.settings.edit_links(OWNER) = links;
}

/// The id of the relay of this domain that has this name.
pub(crate) fn own_relay(state: &State, name: &NodeName) -> Result<NodeId, PolicyError> {
    require(
        name.domain() == state.domain(),
        "members attach only at their own domain's relays; a link reaches the other's",
    )?;
    let node = state.node_named(name).filter(|node| node.kind == NodeKind::Relay);
    node.map(|node| node.id).ok_or_else(|| PolicyError::NoSuchRelay(name.clone()))
}

/// A link with the default figures between two named relays, of this domain or of a partner.
fn link_between(state: &State, ends: [&NodeName; 2]) -> Result<Link, PolicyError> {
    let find = |name: &NodeName| {
        if name.domain() == state.domain() {
            return own_relay(state, name);
        }
        let update = state.last_update_from(name.domain())?;
        let open = || update.relays.iter().filter(|relay| relay.is_open).map(|relay| relay.name.clone()).collect();
        let relay = update.relays.iter().find(|relay| relay.name == *name);
        relay.map(|relay| relay.id).ok_or_else(|| PolicyError::RelayNotOpen { name: name.clone(), open: open() })
    };
    require(ends[0] != ends[1], "a link joins two different relays")?;
    Ok(Link::between(find(ends[0])?, find(ends[1])?))
}
