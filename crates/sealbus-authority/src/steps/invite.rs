//! Inviting nodes and confirming their joins, with what follows for partners and attachments.

use sealbus_crypto::Pad;
use sealbus_model::{NodeId, NodeName};
use sealbus_proto::wire::enrol::{Invite, NodeKind};
use sealbus_proto::wire::management::HandshakeError;

use super::members::require_valid_attributes;
use crate::federation::tables::Relation;
use crate::federation::{end_partnership, expect_partner, note_partner_joined};
use crate::identity::tables::{Enrolment, Node, Profile};
use crate::identity::{
    InviteRequest, LinkKey, add_node, candidate_pad, complete_join, make_reusable, require_allowed_roles,
    require_current_key, require_room_for_node, retire_if_it_may_have_joined,
};
use crate::policy::require_room_for_member;
use crate::state::{Draft, PolicyError, require};

/// The most homes and reusable invites of one member.
const MAX_NODES: usize = 64;
/// The highest limit that a reusable invite can have on its nodes.
const MAX_CONNECTED: u32 = 100_000;

impl Draft<'_> {
    /// Invites a node. Inviting a name that has not joined yet voids its earlier invite, and keeps its grants.
    pub fn invite(&mut self, request: InviteRequest) -> Result<Invite, PolicyError> {
        self.state.require_recovered()?;
        self.require_local(request.name.domain())?;
        require(Pad::SIZES.contains(&request.pad_bytes), "a pad is from 4KiB to 1MiB")?;
        let is_plain = request.profile == Profile::default() && request.max_nodes.is_none();
        require(
            is_plain || request.kind == NodeKind::Member,
            "only a member has attributes, is an operator or has a reusable invite",
        )?;
        require(
            request.max_nodes.is_none_or(|most| (1..=MAX_CONNECTED).contains(&most)),
            "an invite allows 1 to 100,000 nodes",
        )?;
        let (max_nodes, earlier) = (request.max_nodes, self.state.node_named(&request.name).map(|node| node.id));
        let mut invite = if request.is_further_node {
            invite_further_node(self, request)
        } else {
            invite_in_place_of(self, earlier, request)
        }?;
        max_nodes.into_iter().for_each(|most| make_reusable(self, &mut invite, most));
        require_room_for_member(self, invite.id).map(|()| invite)
    }

    /// Like `invite` for each of many names.
    pub fn invite_all(&mut self, requests: &[InviteRequest]) -> Result<Vec<Invite>, PolicyError> {
        requests.iter().map(|request| self.invite(request.clone())).collect()
    }

    /// Fails as `invite_all` would, with the index of the request. It keeps no pad, so a long list takes little memory.
    pub fn check_invites(mut self, requests: &[InviteRequest]) -> Result<(), (usize, PolicyError)> {
        for (index, request) in requests.iter().enumerate() {
            self.invite(request.clone()).map_err(|why| (index, why))?;
            self.pads.clear();
            self.changes.clear();
        }
        Ok(())
    }

    /// Spends a node's invite, if that is still open. Call this once the node has authenticated a link, with
    /// its pads loaded.
    pub fn confirm_join(&mut self, key: &LinkKey) -> Result<(), HandshakeError> {
        require_current_key(self, key)?;
        let id = key.greeting.node;
        if let Enrolment::Invited { candidate: Some(candidate), .. } = self.state.nodes[&id].enrolment.clone() {
            let pad = candidate_pad(self, id).ok_or(HandshakeError::Unknown)?;
            complete_join(self, id, pad, candidate.1);
            note_partner_joined(self, id);
        }
        Ok(())
    }
}

/// Invites one more node of a member, in the place of any whose invite has expired.
fn invite_further_node(draft: &mut Draft<'_>, request: InviteRequest) -> Result<Invite, PolicyError> {
    let sibling = draft.state.member_named(&request.name)?.clone();
    require(!sibling.is_admin(), PolicyError::Reserved(request.name.clone()))?;
    let is_plain = request.roles.is_empty() && request.at.is_empty() && request.profile == Profile::default();
    require(is_plain && request.kind == NodeKind::Member, PolicyError::NodeTakesNoTerms(request.name.clone()))?;
    let has_expired =
        |node: &&Node| matches!(node.enrolment, Enrolment::Invited { expires_at, .. } if expires_at <= draft.now);
    let expired = draft.state.nodes_named(&request.name).find(has_expired).map(|node| node.id);
    let has_room = expired.is_some() || draft.state.nodes_named(&request.name).count() < MAX_NODES;
    require(has_room, "a member has at most 64 homes and reusable invites; revoke one, or share a reusable invite")?;
    let id = expired.filter(|id| !retire_if_it_may_have_joined(draft, *id));
    expired.filter(|_| id.is_none()).inspect(|retired| draft.state.nodes.revoke_alone(*retired, draft.now));
    Ok(add_node(draft, id, Some(&sibling), request))
}

/// Checks and makes one invite. `earlier` is the node that has the name, if one does.
fn invite_in_place_of(
    draft: &mut Draft<'_>,
    earlier: Option<NodeId>,
    request: InviteRequest,
) -> Result<Invite, PolicyError> {
    request.roles.iter().try_for_each(|role| draft.require_local(role.domain()))?;
    require_valid_attributes(&request.profile.attributes)?;
    let refusal: Option<fn(NodeName) -> PolicyError> = match earlier.and_then(|id| draft.state.node(id)) {
        Some(node) if node.is_admin() || node.is_built_in_relay() => Some(PolicyError::Reserved),
        Some(node) if node.has_joined() || node.first_node.is_some() => Some(PolicyError::AlreadyJoined),
        _ if request.kind.is_server() && !request.roles.is_empty() => Some(PolicyError::IsRelay),
        _ => None,
    };
    if let Some(refusal) = refusal {
        return Err(refusal(request.name));
    }
    require(request.kind != NodeKind::Peer || request.roles.is_empty(), "a peer gives its own members their roles")?;
    match draft.state.partner_named(&request.name).cloned() {
        Some(partner) if Some(partner.link) != earlier => return Err(PolicyError::NameTaken(request.name)),
        Some(partner)
            if !request.kind.is_partner()
                || (partner.relation == Relation::Peer) != (request.kind == NodeKind::Peer) =>
        {
            _ = end_partnership(draft, &partner)
        }
        _ => {}
    }
    let (name, roles, at) = (request.name.clone(), request.roles.clone(), request.at.clone());
    let id = earlier.filter(|id| !retire_if_it_may_have_joined(draft, *id));
    let invite = add_node(draft, id, None, request);
    require_allowed_roles(&draft.state, roles.iter()).and_then(|()| require_room_for_node(&draft.state))?;
    if invite.kind.is_partner() {
        expect_partner(draft, &invite)?;
    }
    if invite.kind == NodeKind::Authority && !roles.is_empty() {
        draft
            .set_limits(&name, |limits| limits.roles = Some(roles.iter().map(|role| role.local().into()).collect()))?;
    }
    if !at.is_empty() {
        draft.attach(&name, &at)?;
    }
    Ok(invite)
}
