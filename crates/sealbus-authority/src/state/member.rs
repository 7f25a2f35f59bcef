//! Everyone who can hold a grant: the domain's own members, and the foreign members that partners have told it of.

use std::borrow::Cow;
use std::collections::BTreeSet;

use sealbus_crypto::Digest;
use sealbus_model::{
    Action, Attributes, Grant, NodeId, NodeName, Principal, RoleName, Scope, StreamId, StreamName, Time, View,
};
use sealbus_proto::wire::enrol::{NodeKeys, NodeKind};
use sealbus_proto::wire::partner::SharedMember;

use super::domain::State;
use crate::federation::tables::{Exclusions, ForeignMember, excludes};
use crate::identity::tables::{Node, NodeTag};

/// One node of a member of this domain or of another, as far as grants are concerned.
#[derive(Debug, Clone, Copy)]
pub struct Member<'a> {
    pub id: NodeId,
    /// The id that all of the member's nodes have in common.
    pub member_id: NodeId,
    pub name: &'a NodeName,
    pub roles: &'a BTreeSet<RoleName>,
    /// Empty for a foreign member.
    pub attributes: &'a Attributes,
    /// The member's public keys. `None` until it has joined.
    pub keys: Option<&'a NodeKeys>,
    /// The fingerprints of the keys from which those have been shown to follow.
    pub earlier_fingerprints: &'a [Digest],
    /// The relays at which it attaches. Empty for any.
    pub at: &'a BTreeSet<NodeId>,
    /// Whether it is this domain's `admin`. A foreign member never is, whatever it is called at home.
    pub is_admin: bool,
    /// For a foreign member that has been revoked here: the streams on which it holds only the grants that this domain
    /// makes to it by name.
    pub excluded: Option<&'a Exclusions>,
}

impl Member<'_> {
    /// Whether `who` is this member or one of its roles.
    pub fn is(&self, who: &Principal) -> bool {
        match who {
            Principal::Member(name) => name == self.name,
            Principal::Role(role) => self.roles.contains(role),
        }
    }

    /// Its roles, and then its name.
    pub fn principals(&self) -> impl Iterator<Item = Principal> {
        self.roles.iter().cloned().map(Principal::Role).chain([Principal::Member(self.name.clone())])
    }

    /// Whether the grant applies to this member, given its exclusions and any keys to which the grant is pinned.
    pub fn holds(&self, grant: &Grant) -> bool {
        self.is(&grant.who)
            && !self.excluded.is_some_and(|own| excludes(own, grant))
            && grant.pin.is_none_or(|pin| self.has_had_keys(pin))
    }

    fn has_had_keys(&self, fingerprint: Digest) -> bool {
        self.earlier_fingerprints.contains(&fingerprint)
            || self.keys.is_some_and(|keys| keys.fingerprint() == fingerprint)
    }
}

impl Node {
    pub fn as_member(&self) -> Member<'_> {
        Member {
            id: self.id,
            member_id: self.member_id(),
            attributes: &self.profile.attributes,
            name: &self.name,
            roles: &self.roles,
            keys: self.keys(),
            earlier_fingerprints: &self.key_history.fingerprints,
            at: &self.at,
            is_admin: self.is_admin(),
            excluded: None,
        }
    }
}

impl ForeignMember {
    fn as_member<'a>(&'a self, state: &'a State) -> Member<'a> {
        let SharedMember { id, name, roles, keys, at, .. } = &self.shared;
        Member {
            id: *id,
            member_id: self.shared.member_id(),
            attributes: const { &Attributes::new() },
            name,
            roles,
            keys: keys.as_ref(),
            earlier_fingerprints: &self.earlier_fingerprints,
            at,
            is_admin: false,
            excluded: state.exclusions_of(name),
        }
    }
}

impl State {
    /// The members that are not revoked and have not left, this domain's own first.
    pub fn everyone(&self) -> impl Iterator<Item = Member<'_>> {
        let foreign_members = self.foreign_members.values().filter(|foreign| foreign.is_present);
        self.members().map(Node::as_member).chain(foreign_members.map(|foreign| foreign.as_member(self)))
    }

    /// Those of them that are, or have, this name or role.
    pub fn members_with(&self, who: &Principal) -> impl Iterator<Item = Member<'_>> + use<'_> {
        let tag = match who {
            Principal::Member(name) => NodeTag::Named(name.clone()),
            Principal::Role(role) => NodeTag::Role(role.clone()),
        };
        let own = self.nodes_tagged(tag).filter(|node| node.kind == NodeKind::Member).map(Node::as_member);
        own.chain(self.foreign_members.tagged(who.clone()).map(|(_, foreign)| foreign.as_member(self)))
    }

    /// The one of them that has this id.
    pub(crate) fn present_member(&self, id: NodeId) -> Option<Member<'_>> {
        match self.node(id) {
            Some(node) => (node.kind == NodeKind::Member && node.revoked_at.is_none()).then(|| node.as_member()),
            None => self.foreign_members.get(&id).filter(|foreign| foreign.is_present).map(|one| one.as_member(self)),
        }
    }

    /// The node or foreign member with this id, even if it has been revoked or has left.
    pub fn member(&self, id: NodeId) -> Option<Member<'_>> {
        self.node(id).map(Node::as_member).or_else(|| Some(self.foreign_members.get(&id)?.as_member(self)))
    }

    /// The grant as this member holds it, with any template filled in. `None` if it does not hold it.
    pub fn as_held_by<'g>(&self, member: Member<'_>, grant: &'g Grant) -> Option<Cow<'g, Grant>> {
        member.holds(grant).then_some(())?;
        if !grant.scope.is_template() {
            return Some(Cow::Borrowed(grant));
        }
        let scope = self.filled_scope(&grant.scope, &grant.stream, member.name, member.attributes)?;
        Some(Cow::Owned(Grant { scope, ..grant.clone() }))
    }

    /// A scope on `stream`, for the member with this name and these attributes. `None` if it lacks one, or the stream
    /// is a mesh whose index cannot express the result.
    pub fn filled_scope(
        &self,
        scope: &Scope,
        stream: &StreamName,
        name: &NodeName,
        attributes: &Attributes,
    ) -> Option<Scope> {
        let Some(template) = scope.filter.as_ref().filter(|filter| filter.is_template()) else {
            return Some(scope.clone());
        };
        let filter = template.filled(&|key| match key {
            None => Some(name.seen_from(stream.domain())),
            Some("domain") => Some(name.domain().to_string()),
            Some(key) => attributes.get(key).filter(|_| name.domain() == stream.domain()).cloned(),
        })?;
        let mesh = self.stream_named(stream).and_then(|stream| stream.settings.mesh.as_ref());
        mesh.is_none_or(|mesh| mesh.schema.exact_regions(Some(&filter)).is_ok())
            .then(|| Scope { filter: Some(filter), ..scope.clone() })
    }

    /// The view that a member's grants, its roles' included, add up to. `None` if it holds none.
    pub fn access(&self, member: Member<'_>, action: Action, stream: &StreamName, now: Time) -> Option<View> {
        let named = member.principals().flat_map(|who| self.grants_between(&who, stream, now));
        let held = named.filter(|grant| grant.action == action).filter_map(|grant| self.as_held_by(member, grant));
        let scopes: Vec<_> = held.map(|grant| grant.scope.clone()).collect();
        if member.is_admin { Some(View::full()) } else { (!scopes.is_empty()).then(|| View::new(scopes)) }
    }

    /// Whether the member publishes or reads the stream, which may be another domain's.
    pub fn has_part_in(&self, member: NodeId, stream: StreamId) -> bool {
        match self.stream(stream) {
            Some(own) => own.has_member(member),
            None => self.imports(member).any(|export| export.stream.id == stream),
        }
    }
}
