//! Changing a member's roles and attributes, and whether it is an operator.

use std::collections::BTreeSet;

use sealbus_model::{Attributes, NodeName, RoleName, is_attribute_key};
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::snapshot::HeadRank;

use crate::identity::require_allowed_roles;
use crate::identity::tables::{Node, Profile};
use crate::policy::require_room_for_member;
use crate::state::{Change, Draft, PolicyError, State, require};

const MAX_ROLES: usize = 256;
const MAX_ATTRIBUTES: usize = 32;
const MAX_VALUE_BYTES: usize = 256;

/// Changes to a member. What is left out stays as it is.
#[derive(Debug, Clone, Default)]
pub struct MemberChange {
    /// All the roles that it is to have.
    pub roles: Option<BTreeSet<RoleName>>,
    /// The attributes to set. An empty value removes one.
    pub attributes: Attributes,
    pub is_operator: Option<bool>,
}

impl State {
    /// One of the nodes of this domain's member of that name.
    pub fn member_named(&self, name: &NodeName) -> Result<&Node, PolicyError> {
        require(name.domain() == self.domain(), PolicyError::ForeignDomain(name.domain().clone()))?;
        match self.node_named(name) {
            Some(node) if node.kind == NodeKind::Member => Ok(node),
            Some(node) => Err(PolicyError::NotAMember(name.clone(), node.kind)),
            None => Err(PolicyError::NoSuchMember(name.clone())),
        }
    }
}

impl Draft<'_> {
    /// Changes a member on all its nodes. Its grants then follow, as after `grant` or `revoke`.
    pub fn set_member(&mut self, name: &NodeName, change: &MemberChange) -> Result<(), PolicyError> {
        self.state.require_recovered()?;
        let node = self.state.member_named(name)?.clone();
        require(!node.is_admin(), PolicyError::Reserved(name.clone()))?;
        let (roles, mut profile) = (change.roles.as_ref().unwrap_or(&node.roles).clone(), node.profile.clone());
        roles.iter().try_for_each(|role| self.require_local(role.domain()))?;
        require_allowed_roles(&self.state, roles.difference(&node.roles))?;
        require(roles.len() <= MAX_ROLES.max(node.roles.len()), "a member has at most 256 roles")?;
        profile.attributes.extend(change.attributes.clone());
        profile.attributes.retain(|_, value| !value.is_empty());
        profile.is_operator = change.is_operator.unwrap_or(profile.is_operator);
        require_valid_attributes(&profile.attributes)?;
        let has_gained = !roles.is_subset(&node.roles) || change.attributes.values().any(|value| !value.is_empty());
        let (epoch, has) = (self.state.backups.epoch(), profile.digests(&roles));
        if epoch != HeadRank::default().epoch {
            // Only what is new counts, since a role may be named just because `roles` replaces them all.
            profile.given.extend(has.difference(&node.profile.digests(&node.roles)).map(|digest| (*digest, epoch)));
        }
        profile.given.retain(|digest, _| has.contains(digest));
        put_member(self, &node, roles, profile);
        let ids = Vec::from_iter(self.state.nodes_named(name).filter(|_| has_gained).map(|node| node.id));
        ids.into_iter().try_for_each(|id| require_room_for_member(self, id))
    }
}

/// Gives the member of `node` these roles and this profile, unless it has them.
pub(crate) fn put_member(draft: &mut Draft<'_>, node: &Node, roles: BTreeSet<RoleName>, mut profile: Profile) {
    let (had, has) = (node.profile.digests(&node.roles), profile.digests(&roles));
    if had != has {
        profile.changed_at = Some(draft.now);
        profile.narrowed_at =
            (!had.is_subset(&has)).then_some(draft.now).or(profile.narrowed_at).or(node.profile.narrowed_at);
        draft.changes.push(Change::MemberSet {
            name: node.name.clone(),
            roles: roles.clone(),
            profile: profile.clone(),
        });
        draft.state.nodes.set_member(&node.name, roles.into(), profile);
    }
}

pub(super) fn require_valid_attributes(attributes: &Attributes) -> Result<(), PolicyError> {
    require(attributes.len() <= MAX_ATTRIBUTES, "a member has at most 32 attributes")?;
    for (key, value) in attributes {
        require(is_attribute_key(key), PolicyError::BadAttributeKey(key.clone()))?;
        require(key != "domain", "$member.domain is the member's domain, so no attribute has the key domain")?;
        let is_plain = (1..=MAX_VALUE_BYTES).contains(&value.len()) && !value.contains(char::is_control);
        require(is_plain, "an attribute's value is 1 to 256 bytes, on one line")?;
    }
    Ok(())
}
