//! Revoking a node, or all that one holder has been granted.

use sealbus_model::{Grant, NodeId, NodeName, Principal, StreamName};
use sealbus_proto::wire::enrol::NodeKind;

use crate::federation::tables::Relation;
use crate::federation::{end_partnership, exclude_if_needed};
use crate::identity::add_vacant_node;
use crate::policy::{own_stream, require_grantee, revoke_grants};
use crate::routing::remove_links_to;
use crate::state::{Change, Draft, PolicyError, require};

impl Draft<'_> {
    /// Ends a member with all its nodes, a relay, a broker or a partnership, and returns the grants that went with it.
    pub fn revoke_node(&mut self, name: &NodeName) -> Result<Vec<Grant>, PolicyError> {
        if let Some(partner) = self.state.partner_named(name).cloned() {
            require(partner.relation != Relation::Parent, "only the parent can end a child's place in the hierarchy")?;
            return Ok(end_partnership(self, &partner));
        }
        let node = self.state.node_named(name).ok_or_else(|| PolicyError::NoSuchMember(name.clone()))?;
        if node.is_admin() || node.is_built_in_relay() {
            return Err(PolicyError::Reserved(name.clone()));
        }
        let ids = Vec::from_iter(self.state.nodes_named(name).map(|node| node.id));
        ids.iter().for_each(|id| self.state.nodes.revoke(*id, self.now));
        self.changes.push(Change::Revoked { name: name.clone() });
        remove_links_to(&mut self.state, |end| ids.contains(end));
        let (who, now) = (Principal::Member(name.clone()), self.now);
        Ok(revoke_grants(self, |state| state.grants_to(&who, now).map(|grant| grant.id).collect()))
    }

    /// Ends one of a member's homes or reusable invites. The member keeps its grants and its past, even with no other.
    pub fn revoke_one_node(&mut self, id: NodeId) -> Result<(), PolicyError> {
        let node =
            self.state.node(id).filter(|node| node.is_a(NodeKind::Member)).ok_or("the node has been revoked")?.clone();
        require(!node.is_admin(), PolicyError::Reserved(node.name.clone()))?;
        self.state.nodes.revoke_alone(id, self.now);
        self.changes.push(Change::NodeRevoked {
            name: node.name.clone(),
            node: id,
            is_reusable: node.reusable.is_some(),
        });
        self.state.node_named(&node.name).is_none().then(|| add_vacant_node(self, &node));
        Ok(())
    }

    /// Ends the grants that name `who`, on one stream or on all, and returns them. A foreign member also loses what its
    /// roles and its own domain's grants gave it.
    pub fn revoke_grants_of(
        &mut self,
        who: &Principal,
        stream: Option<&StreamName>,
    ) -> Result<Vec<Grant>, PolicyError> {
        stream
            .filter(|stream| stream.domain() == self.state.domain())
            .map(|stream| own_stream(self, stream))
            .transpose()?;
        require_grantee(&self.state, who)?;
        let now = self.now;
        let ended = revoke_grants(self, |state| match stream {
            Some(stream) => state.grants_between(who, stream, now).map(|grant| grant.id).collect(),
            None => state.grants_to(who, now).map(|grant| grant.id).collect(),
        });
        let is_excluded =
            matches!(who, Principal::Member(name) if exclude_if_needed(self, name, stream, !ended.is_empty()));
        self.state.backups.note_revoked(who, stream);
        let is_done = !ended.is_empty() || is_excluded;
        if is_done { Ok(ended) } else { Err(PolicyError::NothingToRevoke(who.seen_from(self.state.domain()))) }
    }
}
