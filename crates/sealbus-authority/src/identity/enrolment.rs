//! A node's way into the domain: its record, its invite, and the join that spends the invite.
//!
//! `steps/invite.rs` has the checks on an invite that concern other folders.

use std::collections::BTreeSet;
use std::time::Duration;

use sealbus_crypto::{Pad, exchange};
use sealbus_model::{NodeId, NodeName, RoleName, SignerId, Time};
use sealbus_proto::wire::enrol::{Identity, Invite, LinkPad, NodeKeys, NodeKind};
use sealbus_proto::wire::management::{Greeting, HandshakeError, JoinReply, JoinRequest, Purpose};
use sealbus_proto::wire::pad::ChannelKeys;

use super::certificates::certify_node;
use super::pads::{set_pads, unusable_pads};
use super::tables::{ADMIN, BUILT_IN_RELAY, Enrolment, Node, NodeTag, OWNER, Pads, Profile};
use crate::state::{Change, Draft, PolicyError, State};

/// What an operator asks for in inviting a node.
#[derive(Debug, Clone)]
pub struct InviteRequest {
    pub name: NodeName,
    pub kind: NodeKind,
    /// A member's roles. For a child authority, the only roles that it may give, unless there are none.
    pub roles: BTreeSet<RoleName>,
    /// The relays at which it attaches, as for [`Draft::attach`].
    pub at: Vec<NodeName>,
    /// How long the invite can be used.
    pub lifetime: Duration,
    pub pad_bytes: usize,
    pub profile: Profile,
    /// Whether it is one more node of a member that exists, whose roles, profile and relays it then takes.
    pub is_further_node: bool,
    /// For a reusable invite, how many of its nodes may be connected at once.
    pub max_nodes: Option<u32>,
}

impl InviteRequest {
    /// A request for one node with no roles.
    pub fn new(name: NodeName, kind: NodeKind, lifetime: Duration) -> Self {
        let (roles, at, profile, is_further_node, max_nodes) = Default::default();
        Self { name, kind, roles, at, lifetime, pad_bytes: Pad::DEFAULT_BYTES, profile, is_further_node, max_nodes }
    }
}

/// The keys for one management connection. A later step that rests on the handshake checks that they are still the
/// node's.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LinkKey {
    pub greeting: Greeting,
    pub keys: ChannelKeys,
    /// The node that greets, with the id of its record.
    pub signer: SignerId,
}

impl State {
    /// The keys with which to answer a node's greeting, or why it is turned away.
    pub fn link_key(&self, greeting: Greeting, now: Time) -> Result<LinkKey, HandshakeError> {
        let signer = self.instance(greeting.node).unwrap_or(greeting.node.into());
        let node = self.node(signer.node).ok_or(HandshakeError::Unknown)?;
        if let Some(reusable) = &node.reusable {
            let keys = match (greeting.purpose, signer.instance) {
                (Purpose::Link, 1..) => reusable.pad_of(signer.instance).keys(),
                (Purpose::Join, 0) if node.revoked_at.is_some() => return Err(HandshakeError::Withdrawn),
                (Purpose::Join, 0) if reusable.expires_at.is_some_and(|at| now >= at) => {
                    return Err(HandshakeError::Expired);
                }
                (Purpose::Join, 0) => node.link.keys.clone(),
                _ => return Err(HandshakeError::Unknown),
            };
            return (greeting.generation == 0)
                .then_some(LinkKey { greeting, keys, signer })
                .ok_or(HandshakeError::Unknown);
        }
        let keys = match (&node.enrolment, greeting.purpose) {
            (_, Purpose::Pad) => return Err(HandshakeError::Unknown),
            (Enrolment::Joined { .. }, Purpose::Link) if !node.link.admits(greeting.generation) => {
                return Err(HandshakeError::Unsettled);
            }
            (Enrolment::Joined { .. }, Purpose::Link) => &node.link.keys,
            (Enrolment::Joined { .. }, Purpose::Join) => return Err(HandshakeError::Spent),
            _ if node.revoked_at.is_some() => return Err(HandshakeError::Withdrawn),
            (Enrolment::Invited { expires_at, .. }, Purpose::Join) if now >= *expires_at => {
                return Err(HandshakeError::Expired);
            }
            (Enrolment::Invited { .. }, Purpose::Join) => &node.link.keys,
            (Enrolment::Invited { candidate, .. }, Purpose::Link) => {
                &candidate.as_ref().ok_or(HandshakeError::Unknown)?.0
            }
        };
        (node.link.generation == greeting.generation)
            .then(|| LinkKey { greeting, keys: keys.clone(), signer })
            .ok_or(HandshakeError::Unknown)
    }
}

impl Draft<'_> {
    /// Enrols the member `admin` and the built-in relay, whose homes are the authority's own.
    pub fn enrol_built_in_nodes(&mut self) -> [(Identity, LinkPad); 2] {
        [(ADMIN, NodeKind::Member), (BUILT_IN_RELAY, NodeKind::Relay)].map(|(name, kind)| {
            let name = NodeName::parse_in(name, self.state.domain()).expect("the name is a valid constant");
            let invite = add_node(self, None, None, InviteRequest::new(name, kind, Duration::ZERO));
            let (identity, pad) = (Identity::generate(&invite, self.entropy), LinkPad::new(invite.pad));
            complete_join(self, identity.id, pad.clone(), identity.public_keys());
            (identity, pad)
        })
    }

    /// Answers a join. The invite stays good until the node shows, by `confirm_join`, that it has saved the new pad.
    /// The node's pads must have been loaded.
    pub fn answer_join(&mut self, key: &LinkKey, request: &JoinRequest) -> Result<JoinReply, HandshakeError> {
        require_current_key(self, key)?;
        let (share, shared) = exchange::respond(&request.share).map_err(|_| HandshakeError::Version)?;
        let id = key.greeting.node;
        let Enrolment::Invited { expires_at, .. } = self.state.nodes[&id].enrolment else {
            return Err(HandshakeError::Spent);
        };
        let link = self.pads_of(id).ok_or(HandshakeError::Unknown)?.link.clone();
        let pad = LinkPad::new(link.current.pad.mixed_with(&shared));
        let enrolment = Enrolment::Invited { expires_at, candidate: Some((pad.keys(), request.keys.clone()).into()) };
        self.state.nodes.edit(OWNER).update(&id, |node| node.enrolment = enrolment);
        set_pads(self, id, Pads { link, candidate: Some(pad) });
        Ok(JoinReply { share, admission: None })
    }
}

/// Records an invited node with a new pad, under `id` or else a new one, and returns its invite. `sibling` is a node of
/// the member that it is to be one more of.
pub(crate) fn add_node(
    draft: &mut Draft<'_>,
    id: Option<NodeId>,
    sibling: Option<&Node>,
    request: InviteRequest,
) -> Invite {
    let InviteRequest { name, kind, roles, lifetime, pad_bytes, profile, is_further_node, max_nodes, .. } = request;
    let id = id.unwrap_or_else(|| NodeId::from_bytes(draft.entropy.id()));
    let (pad, expires_at) = (Pad::generate(pad_bytes, draft.entropy), draft.now + lifetime);
    let terms = (!is_further_node).then(|| (roles.clone(), profile.clone()));
    draft.changes.push(Change::Invited { name: name.clone(), kind, node: id, terms, is_reusable: max_nodes.is_some() });
    let pads = Pads::new(LinkPad::new(pad.clone()));
    let node = Node::new(id, name.clone(), kind, Enrolment::Invited { expires_at, candidate: None }, &pads);
    let alike = roles.last().and_then(|role| draft.state.nodes_tagged(NodeTag::Role(role.clone())).next());
    let roles = alike.map(|other| other.roles.clone()).filter(|shared| **shared == roles).unwrap_or(roles.into());
    let node =
        sibling.map_or_else(|| Node { roles, profile, ..node.clone() }, |sibling| beside(draft, sibling, node.clone()));
    draft.state.nodes.edit(OWNER).insert(id, node);
    set_pads(draft, id, pads);
    let settings = &draft.state.settings;
    Invite {
        id,
        name,
        kind,
        authority: settings.addresses_for(id),
        expires_at,
        approver: settings.approver,
        pad,
        reusable: None,
    }
}

/// Adds a node that nobody can join as. It keeps the grants and the past of a member whose last other node has ended.
pub(crate) fn add_vacant_node(draft: &mut Draft<'_>, last: &Node) {
    let (id, pads) = (NodeId::from_bytes(draft.entropy.id()), unusable_pads(draft.entropy));
    let enrolment = Enrolment::Invited { expires_at: Time::MIN, candidate: None };
    let node = beside(draft, last, Node::new(id, last.name.clone(), last.kind, enrolment, &pads));
    draft.state.nodes.edit(OWNER).insert(id, node);
    set_pads(draft, id, pads);
}

/// `node` as one more of the member of `sibling`.
fn beside(draft: &mut Draft<'_>, sibling: &Node, node: Node) -> Node {
    let (Node { roles, profile, at, .. }, first_node) = (sibling.clone(), Some(sibling.member_id()));
    draft.state.nodes.edit(OWNER).update(&sibling.id, |other| other.first_node = first_node);
    Node { roles, profile, at, first_node, ..node }
}

/// Makes an invited node a joined one, and certifies its keys.
pub(crate) fn complete_join(draft: &mut Draft<'_>, id: NodeId, pad: LinkPad, keys: NodeKeys) {
    let node = Node::clone(&draft.state.nodes[&id]);
    let enrolment = Enrolment::Joined { certificate: certify_node(&draft.state, &node, &keys, draft.now), keys };
    draft.changes.push(Change::Joined { name: node.name.clone(), node: id });
    draft.state.nodes.edit(OWNER).insert(id, Node { enrolment, ..node });
    set_pads(draft, id, Pads::new(pad));
}

/// The pad of a join that has been answered. `None` if there is none, or the node's pads have not been loaded.
pub(crate) fn candidate_pad(draft: &Draft<'_>, id: NodeId) -> Option<LinkPad> {
    draft.pads_of(id)?.candidate.clone()
}

/// Revokes an invited member whose invite may have been used in the time that a restore lost, and returns whether it
/// did. Otherwise a home that used that invite would pass for the next member with the same id.
pub(crate) fn retire_if_it_may_have_joined(draft: &mut Draft<'_>, id: NodeId) -> bool {
    let member = draft.state.node(id).filter(|node| node.kind == NodeKind::Member);
    let Some(node) = member.filter(|node| may_have_joined_unseen(&draft.state, node)) else { return false };
    let retired = Node { revoked_at: Some(draft.now), ..node.clone() };
    draft.state.nodes.edit(OWNER).insert(id, retired);
    true
}

/// Whether the node's invite may have been used in the time that a restore lost.
fn may_have_joined_unseen(state: &State, node: &Node) -> bool {
    matches!(node.enrolment, Enrolment::Invited { expires_at, .. } if expires_at <= state.backups.history_lost_at())
}

/// Refuses a handshake whose key has stopped being the node's.
pub(crate) fn require_current_key(draft: &Draft<'_>, key: &LinkKey) -> Result<(), HandshakeError> {
    if draft.state.link_key(key.greeting, draft.now)? == *key { Ok(()) } else { Err(HandshakeError::Unknown) }
}

/// Refuses a role that the parent authority's limits do not allow.
pub(crate) fn require_allowed_roles<'a>(
    state: &State,
    mut roles: impl Iterator<Item = &'a RoleName>,
) -> Result<(), PolicyError> {
    let limits = state.limits();
    let refused = roles.find(|role| !limits.allows_role(role));
    refused.map_or(Ok(()), |role| Err(PolicyError::BeyondLimit(format!("to give the role {}", role.local()))))
}

/// Refuses the node that has just been added if the domain now has more names than the parent authority allows.
pub(crate) fn require_room_for_node(state: &State) -> Result<(), PolicyError> {
    let counted = state.nodes().filter(|node| node.revoked_at.is_none() && !node.is_in_authority_home());
    match state.limits().nodes {
        Some(most)
            if state.nodes.len() > most as usize
                && BTreeSet::from_iter(counted.map(Node::member_id)).len() > most as usize =>
        {
            Err(PolicyError::BeyondLimit(format!("to have more members, relays and authorities than {most}")))
        }
        _ => Ok(()),
    }
}
