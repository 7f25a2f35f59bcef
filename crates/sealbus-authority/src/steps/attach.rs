//! Choosing the relays through which a member or a partner connects.

use std::collections::BTreeSet;

use sealbus_model::NodeName;
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::routing::MAX_PATHS;

use crate::policy::set_successor;
use crate::routing::own_relay;
use crate::state::{Change, Draft, PolicyError, require};

impl Draft<'_> {
    /// Sets the relays that a member dials, or those at which a partner's links may end. An empty list means any.
    /// A relay that was drained is in use again.
    pub fn attach(&mut self, name: &NodeName, relays: &[NodeName]) -> Result<(), PolicyError> {
        let at = relays.iter().map(|relay| own_relay(&self.state, relay)).collect::<Result<BTreeSet<_>, _>>()?;
        at.iter().for_each(|relay| set_successor(&mut self.state, *relay, None));
        if let Some(domain) = self.state.partner_named(name).map(|partner| partner.domain.clone()) {
            self.state.partners.open_relays_to(&domain, at);
        } else {
            self.require_local(name.domain())?;
            let node = self.state.node_named(name).ok_or_else(|| PolicyError::NoSuchMember(name.clone()))?;
            require(node.kind == NodeKind::Member, "a relay is not attached, but linked to other relays")?;
            require(at.len() <= MAX_PATHS.into(), "a member attaches at up to 8 relays")?;
            let ids = Vec::from_iter(self.state.nodes_named(name).map(|node| node.id));
            ids.into_iter().for_each(|id| self.state.nodes.attach(id, at.clone()));
        }
        self.changes.push(Change::Attached { name: name.clone(), at: relays.to_vec() });
        Ok(())
    }
}
