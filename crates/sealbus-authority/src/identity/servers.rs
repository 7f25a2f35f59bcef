//! What relays and brokers report of themselves.

use sealbus_model::NodeId;
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::is_address;
use sealbus_proto::wire::partner::RelayHealth;

use super::tables::{Node, OWNER};
use crate::state::{Change, Draft};

/// Records where a relay or a broker listens.
pub(crate) fn note_address(draft: &mut Draft<'_>, relay: NodeId, address: Option<&str>) -> Option<()> {
    let node = draft.state.node(relay).filter(|node| node.kind.is_server() && !node.is_built_in_relay())?;
    (address.is_none_or(is_address) && node.revoked_at.is_none() && node.address.as_deref() != address).then_some(())?;
    let address = address.map(str::to_owned);
    draft.changes.push(Change::RelayListening { name: node.name.clone(), address: address.clone() });
    let node = Node { address, ..node.clone() };
    draft.state.nodes.edit(OWNER).insert(relay, node);
    Some(())
}

/// Records whether a relay is away, and which of its links are down.
pub(crate) fn note_health(draft: &mut Draft<'_>, relay: NodeId, health: &RelayHealth) -> Option<()> {
    let node = draft.state.node(relay).filter(|node| node.kind == NodeKind::Relay && node.health != *health)?;
    let node = Node { health: health.clone(), ..node.clone() };
    draft.state.nodes.edit(OWNER).insert(relay, node);
    Some(())
}
