//! Handing all that one relay does to another.

use std::collections::BTreeSet;

use sealbus_model::{NodeId, NodeName};
use sealbus_proto::wire::routing::Link;

use crate::policy::{require_room_for_copies, set_successor, usable_relays};
use crate::routing::{copy_links, own_relay};
use crate::state::{Change, Draft, PolicyError, require};

impl Draft<'_> {
    /// Gives a relay's attachments, links and logs to another, and returns the name of that. Without `to`, it is the
    /// one that it drained to before, or else a running relay that has the fewest of the same logs.
    pub fn drain(&mut self, relay: &NodeName, to: Option<&NodeName>) -> Result<NodeName, PolicyError> {
        self.state.require_recovered()?;
        let from = own_relay(&self.state, relay)?;
        let successor = match to {
            Some(name) => own_relay(&self.state, name)?,
            None => self.choose_successor(from).ok_or_else(|| PolicyError::NoOtherRelay(relay.clone()))?,
        };
        require(successor != from, "a relay is drained to another one")?;
        let listening = self.state.relays().find(|node| node.id == successor && node.listens());
        let name =
            listening.ok_or("the relay that takes over must have joined, and have run with a port")?.name.clone();
        set_successor(&mut self.state, successor, None);
        set_successor(&mut self.state, from, Some(successor));
        self.state.streams().try_for_each(|stream| require_room_for_copies(&self.state, stream))?;

        let replaced = |at: &BTreeSet<NodeId>| at.iter().map(|id| if *id == from { successor } else { *id }).collect();
        let members = self.state.members().filter(|node| node.at.contains(&from));
        let members: Vec<_> = members.map(|node| (node.id, replaced(&node.at))).collect();
        let partners = self.state.partners().filter(|partner| partner.open_relays.contains(&from));
        // The old relay stays open to a partner, whose members read its log until that has moved.
        let partners: Vec<_> =
            partners.map(|one| (one.domain.clone(), &one.open_relays | &[successor].into())).collect();
        let is_in_network = copy_links(&mut self.state, from, successor) || !members.is_empty() || !partners.is_empty();
        members.into_iter().for_each(|(id, at)| self.state.nodes.attach(id, at));
        partners.into_iter().for_each(|(domain, open)| self.state.partners.open_relays_to(&domain, open));
        let bridge = Link::between(from, successor);
        if is_in_network && self.state.settings.links.iter().all(|link| link.ends != bridge.ends) {
            self.add_link([relay, &name], None, None)?;
        }
        self.changes.push(Change::Drained { name: relay.clone(), to: name.clone() });
        Ok(name)
    }

    fn choose_successor(&self, from: NodeId) -> Option<NodeId> {
        let state = &self.state;
        let shared =
            |id| state.streams().filter(|one| [from, id].iter().all(|id| one.copy_relays.contains(id))).count();
        let others = usable_relays(state).filter(|node| node.id != from);
        let best =
            others.min_by_key(|node| (node.health.is_away, shared(node.id), node.is_built_in_relay(), &node.name));
        state.successor_of(from).or(best.map(|node| node.id))
    }
}
