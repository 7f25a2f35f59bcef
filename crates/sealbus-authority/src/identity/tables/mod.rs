//! The records that `identity/` owns: nodes, their pads, and a root that is being retired.

mod member;
mod pads;
mod unsplit;

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use sealbus_crypto::Digest;
use sealbus_crypto::certificate::Certificate;
use sealbus_model::{NodeId, NodeName, RoleName, Time};
use sealbus_proto::wire::enrol::{KeySuccession, NodeKeys, NodeKind, OrderId};
use sealbus_proto::wire::pad::ChannelKeys;
use sealbus_proto::wire::partner::RelayHealth;
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

pub(crate) use self::member::JoinCount;
pub use self::member::{Profile, Reusable};
pub use self::pads::{LinkSummary, Pads};
pub(crate) use self::unsplit::NodeWithPads;
use crate::state::{Record, Table};

/// The token that lets `identity/`, and no other folder, write its records.
#[derive(Debug, Clone)]
pub(crate) struct IdentityOwner(());

pub(super) const OWNER: IdentityOwner = IdentityOwner(());
/// The name of the member whose home is the authority's own.
pub const ADMIN: &str = "admin";
/// The name of the relay inside the authority's process.
pub const BUILT_IN_RELAY: &str = "built-in";

/// The domain's nodes, including revoked ones.
pub(crate) type NodeTable = Table<NodeId, Node, IdentityOwner>;

/// The count of joins with each reusable invite.
pub(crate) type JoinTable = Table<NodeId, JoinCount, IdentityOwner>;

impl NodeTable {
    /// Marks a node as revoked. The caller ends its grants and links.
    pub(crate) fn revoke(&mut self, id: NodeId, now: Time) {
        self.edit(OWNER).update(&id, |node| (node.revoked_at, node.switch_due) = (Some(now), None));
    }

    /// Marks one node as revoked, of a member that stays.
    pub(crate) fn revoke_alone(&mut self, id: NodeId, now: Time) {
        self.revoke(id, now);
        self.edit(OWNER).update(&id, |node| node.is_revoked_alone = true);
    }

    /// Sets the roles and the profile of each node of a member.
    pub(crate) fn set_member(&mut self, name: &NodeName, roles: Arc<BTreeSet<RoleName>>, profile: Profile) {
        for id in Vec::from_iter(self.tagged(NodeTag::Named(name.clone())).map(|(id, _)| *id)) {
            self.edit(OWNER).update(&id, |node| (node.roles, node.profile) = (roles.clone(), profile.clone()));
        }
    }

    /// Sets the relays at which a member attaches.
    pub(crate) fn attach(&mut self, id: NodeId, at: BTreeSet<NodeId>) {
        self.edit(OWNER).update(&id, |node| node.at = at);
    }
}

/// A member's node, or a relay, broker or other authority that has been invited into the domain.
///
/// A member is all the nodes with its name, and has at least one. Each has rights of its own, from the same grants.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub id: NodeId,
    pub name: NodeName,
    pub kind: NodeKind,
    /// Nodes that are invited with the same roles share them.
    pub roles: Arc<BTreeSet<RoleName>>,
    pub enrolment: Enrolment,
    /// When it was revoked, if it was. A revoked node keeps its pad, so that it can be told so over an authenticated
    /// link.
    pub revoked_at: Option<Time>,
    /// Where a relay or a broker listens.
    pub address: Option<String>,
    /// Whether a relay is away, and which of its neighbours it cannot reach.
    pub health: RelayHealth,
    /// The relays at which a member attaches. Empty for any.
    pub at: BTreeSet<NodeId>,
    pub link: LinkSummary,
    /// When a switch of that link's key or module raises an alarm if it is still not done. `None` if none is awaited.
    pub switch_due: Option<Time>,
    #[serde(default)]
    pub key_history: KeyHistory,
    #[serde(default)]
    pub profile: Profile,
    /// The id of its member's first node. `None` until the member has had a second.
    #[serde(default)]
    pub(crate) first_node: Option<NodeId>,
    /// Whether it was revoked while its member stayed.
    #[serde(default)]
    pub is_revoked_alone: bool,
    /// Set if this is a reusable invite, which stands for all the nodes that join with it.
    #[serde(default)]
    pub reusable: Option<Arc<Reusable>>,
}

/// The replacements of a node's keys: those that are past, and any that is wanted. Each list has the oldest first.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KeyHistory {
    /// The operator's order, until the node has carried it out.
    pub(crate) order: Option<OrderId>,
    /// Whether that order accepts keys that the present ones have not signed.
    pub(crate) admits_copy: bool,
    /// Whether the node may show signed keys that were made for another order: one that was replaced, or lost in a
    /// restore. It may do so once.
    pub(crate) may_catch_up: bool,
    /// Whether a restore has given the node's home a new pad, and its keys have not changed since. That home may be
    /// older than the backup, and no other has the pad, so it is admitted with no operator's order.
    pub(crate) is_restored: bool,
    /// When the keys were last replaced, if they have been.
    pub replaced_at: Option<Time>,
    /// The fingerprints of the keys from which the present ones follow.
    pub(crate) fingerprints: Vec<Digest>,
    /// The proof of the last few replacements, for other domains.
    pub(crate) successions: Vec<KeySuccession>,
    pub(crate) certified: Vec<ReplacedCertificate>,
}

impl KeyHistory {
    /// Whether the node has yet to make the keys that it was ordered to.
    pub fn is_ordered(&self) -> bool {
        self.order.is_some()
    }

    /// Whether a certificate for replaced keys is still accepted, since the node has yet to confirm its new one.
    pub fn awaits_use(&self) -> bool {
        self.certified.iter().any(|old| !old.is_refused)
    }
}

/// The certified keys that a node has replaced.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ReplacedCertificate {
    /// The hash of each key's `SubjectPublicKeyInfo`.
    pub(crate) keys: Vec<Digest>,
    /// When the last certificate for them expires.
    pub(crate) expires_at: Time,
    pub(crate) is_refused: bool,
}

impl Stored for Node {
    const KIND: [u8; 4] = *b"node";
    const VERSION: u16 = 3;
}

/// What a node can be found by. One that is revoked has only the last two.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum NodeTag {
    Named(NodeName),
    Role(RoleName),
    /// It is a relay or a broker.
    Server,
    /// When its certificate was issued, and when that expires.
    Issued(Time),
    Expires(Time),
    SwitchDue(Time),
    /// When its member last lost a role or an attribute, or stopped being an operator.
    Narrowed(Time),
    Revoked(Time),
    /// Certificates for keys that it has replaced are refused.
    HasRefusedKeys,
}

impl Record for Node {
    type Tag = NodeTag;

    fn tags(&self) -> BTreeSet<NodeTag> {
        let has_refused_keys = self.key_history.certified.iter().any(|old| old.is_refused);
        let mut tags = BTreeSet::from_iter(has_refused_keys.then_some(NodeTag::HasRefusedKeys));
        if let Some(at) = self.revoked_at {
            tags.insert(NodeTag::Revoked(at));
            return tags;
        }
        tags.extend(self.roles.iter().cloned().map(NodeTag::Role).chain([NodeTag::Named(self.name.clone())]));
        tags.extend(
            self.switch_due.map(NodeTag::SwitchDue).into_iter().chain(self.kind.is_server().then_some(NodeTag::Server)),
        );
        tags.extend(self.profile.narrowed_at.map(NodeTag::Narrowed));
        if let Enrolment::Joined { certificate, .. } = &self.enrolment {
            tags.extend([NodeTag::Issued(certificate.issued_at), NodeTag::Expires(certificate.expires_at)]);
        }
        tags
    }
}

/// How far a node has got with joining.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Enrolment {
    /// `candidate` is a join that has been answered but not yet confirmed.
    Invited {
        expires_at: Time,
        candidate: Option<Box<(ChannelKeys, NodeKeys)>>,
    },
    Joined {
        keys: NodeKeys,
        certificate: Certificate,
    },
}

impl Node {
    /// A node with no roles and no past, which is the only one of its name.
    pub(in crate::identity) fn new(
        id: NodeId,
        name: NodeName,
        kind: NodeKind,
        enrolment: Enrolment,
        pads: &Pads,
    ) -> Self {
        let (roles, revoked_at, address, health, at, switch_due, key_history) = Default::default();
        let ((profile, first_node, is_revoked_alone, reusable), link) =
            (Default::default(), LinkSummary::of(&pads.link));
        Self {
            id,
            name,
            kind,
            roles,
            enrolment,
            revoked_at,
            address,
            health,
            at,
            link,
            switch_due,
            key_history,
            profile,
            first_node,
            is_revoked_alone,
            reusable,
        }
    }

    /// The id that all of a member's nodes have in common.
    pub fn member_id(&self) -> NodeId {
        self.first_node.unwrap_or(self.id)
    }

    /// Whether its member has, or has had, another node.
    pub fn has_had_siblings(&self) -> bool {
        self.first_node.is_some()
    }

    /// Whether it only stands in for a member that has no node left.
    pub fn is_vacant(&self) -> bool {
        matches!(self.enrolment, Enrolment::Invited { expires_at: Time::MIN, .. }) && self.first_node.is_some()
    }

    pub fn is_admin(&self) -> bool {
        self.name.local() == ADMIN
    }

    /// Whether it is of this kind, and is not revoked.
    pub(crate) fn is_a(&self, kind: NodeKind) -> bool {
        self.kind == kind && self.revoked_at.is_none()
    }

    pub fn is_built_in_relay(&self) -> bool {
        self.name.local() == BUILT_IN_RELAY
    }

    /// Whether its home is within the authority's own.
    pub fn is_in_authority_home(&self) -> bool {
        self.is_admin() || self.is_built_in_relay()
    }

    /// Whether it is a relay or a broker that members can dial.
    pub fn listens(&self) -> bool {
        self.address.is_some() || self.is_built_in_relay()
    }

    pub fn has_joined(&self) -> bool {
        self.keys().is_some()
    }

    /// Whether it has joined, and keeps its keys and its pad in a home.
    pub fn is_home(&self) -> bool {
        self.has_joined() && self.reusable.is_none()
    }

    /// The node's public keys. `None` until it has joined.
    pub(crate) fn keys(&self) -> Option<&NodeKeys> {
        match &self.enrolment {
            Enrolment::Joined { keys, .. } => Some(keys),
            Enrolment::Invited { .. } => None,
        }
    }
}

/// A root that has been replaced, but whose certificates are still trusted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RetiringRoot {
    pub der: Bytes,
    /// The new root's certificate, signed by this one, for nodes that do not know the new root yet.
    pub(crate) endorsement: Certificate,
}

impl RetiringRoot {
    /// When trust in this root ends.
    pub fn until(&self) -> Time {
        self.endorsement.expires_at
    }
}
