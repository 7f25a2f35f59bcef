//! Everyone who can hold a grant: the domain's own members, and those of other domains, its guests.

use std::collections::BTreeSet;

use sealbus_crypto::exchange::Wrapper;
use sealbus_model::{Domain, Grant, NodeId, NodeName, Principal, RoleName, StreamId, StreamName};
use serde::{Deserialize, Serialize};

use super::exclusions::{Exclusions, excludes};
use super::records::Node;
use super::state::State;
use sealbus_proto::wire::enrol::NodeKeys;
use sealbus_proto::wire::partner::SharedMember;
use sealbus_proto::wire::stored::Stored;

/// Its name and keys never change. Otherwise its authority could swap in keys of its own, and be sent what the
/// member was once granted under a pin.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Guest {
    pub(super) shared: SharedMember,
    pub(super) wrapper: Wrapper,
    /// False once its authority no longer lists it. It is kept while its runs can still be read.
    pub(super) is_present: bool,
}

impl Stored for Guest {
    const KIND: [u8; 4] = *b"gest";
}

#[derive(Debug, Clone, Copy)]
pub struct Member<'a> {
    pub id: NodeId,
    pub name: &'a NodeName,
    pub roles: &'a BTreeSet<RoleName>,
    /// `None` until it has joined.
    pub keys: Option<&'a NodeKeys>,
    pub at: &'a BTreeSet<NodeId>,
    /// Never a guest, whatever it is called at home.
    pub is_admin: bool,
    /// For a guest that has been revoked here: where it holds only the grants that this domain makes to it by name.
    pub excluded: Option<&'a Exclusions>,
}

impl Member<'_> {
    pub fn is(&self, who: &Principal) -> bool {
        match who {
            Principal::Member(name) => name == self.name,
            Principal::Role(role) => self.roles.contains(role),
        }
    }

    pub fn holds(&self, grant: &Grant) -> bool {
        self.is(&grant.who)
            && !self.excluded.is_some_and(|own| excludes(own, grant))
            && grant.pin.is_none_or(|pin| self.keys.is_some_and(|keys| keys.fingerprint() == pin))
    }
}

impl Node {
    pub fn as_member(&self) -> Member<'_> {
        Member {
            id: self.id,
            name: &self.name,
            roles: &self.roles,
            keys: self.keys(),
            at: &self.at,
            is_admin: self.is_admin(),
            excluded: None,
        }
    }
}

impl Guest {
    fn as_member<'a>(&'a self, state: &'a State) -> Member<'a> {
        let SharedMember { id, name, roles, keys, at } = &self.shared;
        Member { id: *id, name, roles, keys: Some(keys), at, is_admin: false, excluded: state.exclusions_of(name) }
    }
}

impl State {
    /// Own members first.
    pub fn everyone(&self) -> impl Iterator<Item = Member<'_>> {
        let guests = self.guests.values().filter(|guest| guest.is_present);
        self.members().map(Node::as_member).chain(guests.map(|guest| guest.as_member(self)))
    }

    /// Whether it is another domain, or a member or a role of one.
    pub(super) fn is_foreign(&self, who: &Principal) -> bool {
        self.foreign_domain(who).is_some()
    }

    /// The other domain that it is, or is a member or a role of.
    pub fn foreign_domain<'a>(&'a self, who: &'a Principal) -> Option<&'a Domain> {
        match who {
            _ if who.domain() != self.domain() => Some(who.domain()),
            Principal::Member(name) => self.partner_named(name).map(|partner| &partner.domain),
            Principal::Role(_) => None,
        }
    }

    /// The members and roles of this domain that other domains' own grants name, each with the stream.
    pub fn grants_from_abroad(&self) -> impl Iterator<Item = &(Principal, StreamName)> {
        self.federation_updates().flat_map(|heard| &heard.sought)
    }

    /// Whether it publishes or reads the stream, which may be another domain's.
    pub fn has_part_in(&self, member: NodeId, stream: StreamId) -> bool {
        match self.stream(stream) {
            Some(own) => own.readers.contains_key(&member) || own.publishers.contains_key(&member),
            None => self.imports(member).any(|export| export.stream.id == stream),
        }
    }

    /// One that has been revoked, or has left, too.
    pub fn member(&self, id: NodeId) -> Option<Member<'_>> {
        self.node(id).map(Node::as_member).or_else(|| Some(self.guests.get(&id)?.as_member(self)))
    }
}
