//! Inviting, joining and revoking nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::{Pad, exchange};
use sealbus_model::{Grant, NodeId, NodeName, Principal, RoleName, Time};

use super::change::Change;
use super::draft::Draft;
use super::partners::{Partner, Relation};
use super::records::{Enrolment, Node};
use super::refused::{PolicyError, require};
use super::state::State;
use super::{ADMIN, BUILT_IN_RELAY};
use sealbus_proto::pad::{ChannelKeys, ParentLink};
use sealbus_proto::wire::enrol::{Identity, Invite, LinkPad, NodeKeys, NodeKind, pad_fingerprint};
use sealbus_proto::wire::management::{Greeting, HandshakeError, JoinReply, JoinRequest, Purpose};

#[derive(Debug, Clone)]
pub struct InviteRequest {
    pub name: NodeName,
    pub kind: NodeKind,
    /// For a child authority: the only roles that it may give, unless there are none.
    pub roles: BTreeSet<RoleName>,
    /// See [`Draft::attach`].
    pub at: Vec<NodeName>,
    pub lifetime: Duration,
    pub pad_bytes: usize,
}

/// The keys for one connection. A later step that rests on the handshake checks that the key is still the node's.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LinkKey {
    pub greeting: Greeting,
    pub keys: ChannelKeys,
}

impl State {
    pub fn link_key(&self, greeting: Greeting, now: Time) -> Result<LinkKey, HandshakeError> {
        let node = self.node(greeting.node).ok_or(HandshakeError::Unknown)?;
        let pad = match (&node.enrolment, greeting.purpose) {
            (_, Purpose::Pad) => return Err(HandshakeError::Unknown),
            (Enrolment::Joined { .. }, Purpose::Link) if !node.link.admits(greeting.generation) => {
                return Err(HandshakeError::Unsettled);
            }
            (Enrolment::Joined { .. }, Purpose::Link) => &node.link.current,
            (Enrolment::Joined { .. }, Purpose::Join) => return Err(HandshakeError::Spent),
            _ if node.revoked_at.is_some() => return Err(HandshakeError::Withdrawn),
            (Enrolment::Invited { expires_at, .. }, Purpose::Join) if now >= *expires_at => {
                return Err(HandshakeError::Expired);
            }
            (Enrolment::Invited { .. }, Purpose::Join) => &node.link.current,
            (Enrolment::Invited { candidate, .. }, Purpose::Link) => {
                &candidate.as_ref().ok_or(HandshakeError::Unknown)?.0
            }
        };
        (pad.pad.generation() == greeting.generation)
            .then(|| LinkKey { greeting, keys: pad.keys() })
            .ok_or(HandshakeError::Unknown)
    }
}

impl Draft<'_> {
    /// Inviting a name that has not joined yet voids its earlier invite, and keeps its grants.
    pub fn invite(&mut self, request: InviteRequest) -> Result<Invite, PolicyError> {
        let earlier = self.state.node_named(&request.name).map(|node| node.id);
        let invite = self.invite_in_place_of(earlier, request)?;
        self.require_room_for_access().map(|()| invite)
    }

    /// Like `invite` for each of many different names, but it looks at all the other nodes only once. An error about
    /// one request comes with its index.
    pub fn invite_all(&mut self, requests: &[InviteRequest]) -> Result<Vec<Invite>, (Option<usize>, PolicyError)> {
        let present = self.state.nodes().filter(|node| node.revoked_at.is_none());
        let known: BTreeMap<NodeName, NodeId> = present.map(|node| (node.name.clone(), node.id)).collect();
        let invite = |(index, request): (usize, &InviteRequest)| {
            self.invite_in_place_of(known.get(&request.name).copied(), request.clone())
                .map_err(|why| (Some(index), why))
        };
        let invites = requests.iter().enumerate().map(invite).collect::<Result<_, _>>()?;
        self.require_room_for_access().map(|()| invites).map_err(|why| (None, why))
    }

    fn invite_in_place_of(&mut self, earlier: Option<NodeId>, request: InviteRequest) -> Result<Invite, PolicyError> {
        self.state.require_recovered()?;
        self.require_local(request.name.domain())?;
        request.roles.iter().try_for_each(|role| self.require_local(role.domain()))?;
        if !Pad::SIZES.contains(&request.pad_bytes) {
            return Err(PolicyError::Invalid("a pad is from 4KiB to 1MiB"));
        }
        let refusal: Option<fn(NodeName) -> PolicyError> = match earlier.and_then(|id| self.state.node(id)) {
            Some(node) if node.is_admin() || node.is_built_in_relay() => Some(PolicyError::Reserved),
            Some(node) if node.keys().is_some() => Some(PolicyError::AlreadyJoined),
            _ if request.kind.is_server() && !request.roles.is_empty() => Some(PolicyError::IsRelay),
            _ => None,
        };
        if let Some(refusal) = refusal {
            return Err(refusal(request.name));
        }
        require(
            request.kind != NodeKind::Peer || request.roles.is_empty(),
            "a peer gives its own members their roles",
        )?;
        match self.state.partner_named(&request.name).cloned() {
            Some(partner) if Some(partner.link) != earlier => return Err(PolicyError::NameTaken(request.name)),
            Some(partner)
                if !request.kind.is_partner()
                    || (partner.relation == Relation::Peer) != (request.kind == NodeKind::Peer) =>
            {
                _ = self.end_partnership(&partner)
            }
            _ => {}
        }
        let (name, roles, at) = (request.name.clone(), request.roles.clone(), request.at.clone());
        let id = earlier.filter(|id| !self.retire_if_it_may_have_joined(*id));
        let invite = self.add_node(id, request);
        self.require_room_for_node(roles.iter())?;
        if invite.kind.is_partner() {
            self.expect_partner(&invite)?;
        }
        if invite.kind == NodeKind::Authority && !roles.is_empty() {
            self.set_limits(&name, |limits| {
                limits.roles = Some(roles.iter().map(|role| role.local().into()).collect())
            })?;
        }
        if !at.is_empty() {
            self.attach(&name, &at)?;
        }
        Ok(invite)
    }

    /// Or a home that used the earlier invite would pass for the new member, with its certificate of that id.
    fn retire_if_it_may_have_joined(&mut self, id: NodeId) -> bool {
        let member = self.state.node(id).filter(|node| node.kind == NodeKind::Member);
        let Some(node) = member.filter(|node| self.state.may_have_joined_unseen(node)) else { return false };
        self.state.nodes.insert(id, Node { revoked_at: Some(self.now), ..node.clone() }.into());
        true
    }

    /// Enrols the member `admin` and the built-in relay, whose homes are the authority's own.
    pub fn enrol_residents(&mut self) -> [(Identity, LinkPad); 2] {
        [(ADMIN, NodeKind::Member), (BUILT_IN_RELAY, NodeKind::Relay)].map(|(name, kind)| {
            let name = NodeName::parse_in(name, self.state.domain()).expect("the name is a valid constant");
            let invite = self.add_node(
                None,
                InviteRequest {
                    name,
                    kind,
                    roles: BTreeSet::new(),
                    at: Vec::new(),
                    lifetime: Duration::ZERO,
                    pad_bytes: Pad::DEFAULT_BYTES,
                },
            );
            let (identity, pad) = (Identity::generate(&invite, self.entropy), LinkPad::new(invite.pad));
            self.complete_join(identity.id, pad.clone(), identity.public_keys());
            (identity, pad)
        })
    }

    /// Answers a join. The invite stays good until the node shows, by `confirm_join`, that it has saved the new pad.
    pub fn answer_join(&mut self, key: &LinkKey, request: &JoinRequest) -> Result<JoinReply, HandshakeError> {
        self.require_current(key)?;
        let (share, shared) = exchange::respond(&request.share).map_err(|_| HandshakeError::Version)?;
        let node = Arc::make_mut(self.state.nodes.get_mut(&key.greeting.node).ok_or(HandshakeError::Unknown)?);
        let Enrolment::Invited { candidate, .. } = &mut node.enrolment else { return Err(HandshakeError::Spent) };
        *candidate = Some((LinkPad::new(node.link.current.pad.mixed_with(&shared)), request.keys.clone()));
        Ok(JoinReply { share })
    }

    /// Call this once a node has authenticated a link. The first time, it spends the invite.
    pub fn confirm_join(&mut self, key: &LinkKey) -> Result<(), HandshakeError> {
        self.require_current(key)?;
        let id = key.greeting.node;
        if let Enrolment::Invited { candidate: Some((pad, keys)), .. } = self.state.nodes[&id].enrolment.clone() {
            self.complete_join(id, pad, keys);
        }
        Ok(())
    }

    /// Ends a node's membership or a partnership, and returns the grants that went with it.
    pub fn revoke_node(&mut self, name: &NodeName) -> Result<Vec<Grant>, PolicyError> {
        if let Some(partner) = self.state.partner_named(name).cloned() {
            require(partner.relation != Relation::Parent, "only the parent can end a child's place in the hierarchy")?;
            return Ok(self.end_partnership(&partner));
        }
        let node = self.state.node_named(name).ok_or_else(|| PolicyError::NoSuchMember(name.clone()))?;
        if node.is_admin() || node.is_built_in_relay() {
            return Err(PolicyError::Reserved(name.clone()));
        }
        let id = node.id;
        self.state.nodes.insert(id, Node { revoked_at: Some(self.now), switch_due: None, ..node.clone() }.into());
        self.changes.push(Change::Revoked { name: name.clone() });
        Arc::make_mut(&mut self.state.settings).links.retain(|link| link.other_end(id).is_none());
        Ok(self.revoke_grants(|grant| matches!(&grant.who, Principal::Member(member) if member == name)))
    }

    fn require_current(&self, key: &LinkKey) -> Result<(), HandshakeError> {
        if self.state.link_key(key.greeting, self.now)? == *key { Ok(()) } else { Err(HandshakeError::Unknown) }
    }

    fn add_node(&mut self, id: Option<NodeId>, request: InviteRequest) -> Invite {
        let InviteRequest { name, kind, roles, lifetime, pad_bytes, .. } = request;
        let id = id.unwrap_or_else(|| NodeId::from_bytes(self.entropy.id()));
        let (pad, expires_at) = (Pad::generate(pad_bytes, self.entropy), self.now + lifetime);
        self.changes.push(Change::Invited { name: name.clone(), kind, roles: roles.clone() });
        let enrolment = Enrolment::Invited { expires_at, candidate: None };
        let (link, settings) = (ParentLink::new(LinkPad::new(pad.clone())), &self.state.settings);
        let node = Node {
            id,
            name: name.clone(),
            kind,
            roles,
            enrolment,
            revoked_at: None,
            address: None,
            health: Default::default(),
            at: BTreeSet::new(),
            link,
            switch_due: None,
        };
        self.state.nodes.insert(id, node.into());
        Invite { id, name, kind, authority: settings.addresses_for(id), expires_at, approver: settings.approver, pad }
    }

    fn complete_join(&mut self, id: NodeId, pad: LinkPad, keys: NodeKeys) {
        let node = Node::clone(&self.state.nodes[&id]);
        let enrolment = Enrolment::Joined { certificate: self.state.certify(&node, &keys, self.now), keys };
        self.changes.push(Change::Joined { name: node.name.clone() });
        if let Some(partner) = self.state.partner_on(id).cloned() {
            let fingerprint = pad_fingerprint(&node.name, &pad.pad);
            self.changes.push(Change::Partnered {
                domain: partner.domain.clone(),
                relation: partner.relation,
                fingerprint,
            });
            self.put_partner(Partner { fingerprint: Some(fingerprint), ..partner });
        }
        self.state.nodes.insert(id, Node { enrolment, link: ParentLink::new(pad), ..node }.into());
    }
}
