//! Revoking a node, or all that one holder has been granted.

use sealbus_model::{Grant, NodeName, Principal, StreamName};

use crate::federation::tables::Relation;
use crate::federation::{end_partnership, exclude_if_needed};
use crate::policy::{own_stream, require_grantee, revoke_grants};
use crate::routing::remove_links_to;
use crate::state::{Change, Draft, PolicyError, require};

impl Draft<'_> {
    /// Ends a node's membership or a partnership, and returns the grants that went with it.
    pub fn revoke_node(&mut self, name: &NodeName) -> Result<Vec<Grant>, PolicyError> {
        if let Some(partner) = self.state.partner_named(name).cloned() {
            require(partner.relation != Relation::Parent, "only the parent can end a child's place in the hierarchy")?;
            return Ok(end_partnership(self, &partner));
        }
        let node = self.state.node_named(name).ok_or_else(|| PolicyError::NoSuchMember(name.clone()))?;
        if node.is_admin() || node.is_built_in_relay() {
            return Err(PolicyError::Reserved(name.clone()));
        }
        let id = node.id;
        self.state.nodes.revoke(id, self.now);
        self.changes.push(Change::Revoked { name: name.clone() });
        remove_links_to(&mut self.state, |end| *end == id);
        let (who, now) = (Principal::Member(name.clone()), self.now);
        Ok(revoke_grants(self, |state| state.grants_to(&who, now).map(|grant| grant.id).collect()))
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
