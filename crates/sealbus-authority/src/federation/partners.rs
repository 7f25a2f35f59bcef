//! Beginning, limiting and ending partnerships.

use std::collections::BTreeSet;

use sealbus_crypto::Digest;
use sealbus_model::{Domain, Grant, NodeId, NodeName, Principal};
use sealbus_proto::wire::enrol::{Invite, NodeKind, pad_fingerprint};
use sealbus_proto::wire::partner::Limits;

use super::foreign_members::set_foreign_members;
use super::tables::{OWNER, Partner, Relation};
use crate::policy::revoke_grants_where;
use crate::routing::remove_links_to;
use crate::state::{Change, Draft, PolicyError, State, require};

const MAX_PARTNERS: usize = 256;

/// The domain of the authority that is invited under this name.
pub fn domain_of_invited(name: &NodeName, kind: NodeKind) -> Result<Domain, PolicyError> {
    let text =
        if kind == NodeKind::Peer { name.local().to_owned() } else { format!("{}.{}", name.local(), name.domain()) };
    text.parse()
        .map_err(|_| PolicyError::Invalid("a child's name, a dot and its parent's domain must fit in 63 characters"))
}

impl Draft<'_> {
    /// Checks that this authority could take up the invite, and returns the inviter's name here. Call this before
    /// spending the invite.
    pub fn check_uplink(&self, invite: &Invite) -> Result<NodeName, PolicyError> {
        let (own, other) = (self.state.domain(), invite.name.domain());
        let meant = domain_of_invited(&invite.name, invite.kind)?;
        if meant != *own {
            return Err(PolicyError::InviteForAnother { meant, own: own.clone() });
        }
        let name = NodeName::parse_in(&other.to_string(), own).expect("a domain is a valid label");
        // The inviter chose the id, and must not be able to pass for a node of this domain.
        let is_others = |partner: &Partner| partner.domain != *other;
        require(
            self.state.member(invite.id).is_none() && !self.state.partner_on(invite.id).is_some_and(is_others),
            "the invite is not sound",
        )?;
        if self.state.partner(other).is_none_or(|partner| partner.link != invite.id) {
            require_new_partner(&self.state, other, &name, invite.kind, None)?;
        }
        Ok(name)
    }

    /// Records an invite that this authority has joined with. Doing so again changes nothing.
    pub fn add_uplink(&mut self, invite: &Invite, fingerprint: Digest) -> Result<(), PolicyError> {
        let name = self.check_uplink(invite)?;
        if self.state.partner_on(invite.id).is_none() {
            let relation = if invite.kind == NodeKind::Peer { Relation::Peer } else { Relation::Parent };
            let partner = Partner::new(invite.name.domain().clone(), name, relation, invite.id);
            self.changes.push(Change::Partnered { domain: partner.domain.clone(), relation, fingerprint });
            self.state.partners.put(Partner { is_uplink: true, fingerprint: Some(fingerprint), ..partner });
        }
        Ok(())
    }

    /// Changes a child's limits, and returns them.
    pub fn set_limits(&mut self, name: &NodeName, adjust: impl FnOnce(&mut Limits)) -> Result<Limits, PolicyError> {
        let child = self.state.partner_named(name).filter(|partner| partner.relation == Relation::Child);
        let mut child = child.ok_or_else(|| PolicyError::NoSuchChild(name.clone()))?.clone();
        adjust(&mut child.limits);
        let limits = child.limits.clone();
        self.changes.push(Change::Limited { domain: child.domain.clone(), limits: limits.clone() });
        self.state.foreign_members.edit(OWNER).update_where(
            |foreign| *foreign.shared.name.domain() == child.domain,
            |_, foreign| foreign.shared.roles.retain(|role| limits.allows_role(role)),
        );
        // Roles that are allowed again come back with the child's next federation update.
        self.state.partners.put(Partner { last_update_hash: None, ..child });
        Ok(limits)
    }
}

/// Records the partner behind a node that has just been invited as a child or a peer.
pub(crate) fn expect_partner(draft: &mut Draft<'_>, invite: &Invite) -> Result<(), PolicyError> {
    let domain = domain_of_invited(&invite.name, invite.kind)?;
    require_new_partner(&draft.state, &domain, &invite.name, invite.kind, Some(invite.id))?;
    let relation = if invite.kind == NodeKind::Peer { Relation::Peer } else { Relation::Child };
    draft.state.partners.put(Partner::new(domain, invite.name.clone(), relation, invite.id));
    Ok(())
}

/// Records the fingerprint of a node that has just joined, if that node is a partner's authority.
pub(crate) fn note_partner_joined(draft: &mut Draft<'_>, link: NodeId) {
    let Some(partner) = draft.state.partner_on(link).cloned() else { return };
    let pads = draft.pads_of(link).expect("the join has just made them");
    let fingerprint = pad_fingerprint(&draft.state.nodes[&link].name, &pads.link.current.pad);
    draft.changes.push(Change::Partnered { domain: partner.domain.clone(), relation: partner.relation, fingerprint });
    draft.state.partners.put(Partner { fingerprint: Some(fingerprint), ..partner });
}

/// Ends a partnership, and returns the grants that went with it. Nothing that the partner was granted, or had granted,
/// passes to a later one of the same name.
pub(crate) fn end_partnership(draft: &mut Draft<'_>, partner: &Partner) -> Vec<Grant> {
    let domain = &partner.domain;
    if let Some(node) = draft.state.node(partner.link).filter(|node| !partner.is_uplink && node.revoked_at.is_none()) {
        draft.state.nodes.revoke(node.id, draft.now);
    }
    let theirs: BTreeSet<NodeId> =
        partner.last_update.iter().flat_map(|update| &update.relays).map(|relay| relay.id).collect();
    remove_links_to(&mut draft.state, |end| theirs.contains(end));
    set_foreign_members(draft, domain, &[], &Default::default());
    draft.state.partners.put(Partner {
        ended_at: Some(draft.now),
        last_update: None,
        unsent: Vec::new(),
        ..partner.clone()
    });
    draft.changes.push(Change::PartnershipEnded { domain: domain.clone() });
    let whole = Principal::Member(partner.name.clone());
    revoke_grants_where(draft, |grant| {
        grant.who.domain() == domain || grant.stream.domain() == domain || grant.who == whole
    })
}

/// Refuses a partner whose domain or name is taken, or for which there is no room. `node` is the partner's own node, if
/// it has one yet.
fn require_new_partner(
    state: &State,
    domain: &Domain,
    name: &NodeName,
    kind: NodeKind,
    node: Option<NodeId>,
) -> Result<(), PolicyError> {
    require(domain != state.domain(), "a domain cannot peer with one of its own name")?;
    require(state.partners().count() < MAX_PARTNERS, "an authority has at most 256 peers and children")?;
    if kind == NodeKind::Peer && state.limits().forbids_peers {
        return Err(PolicyError::BeyondLimit("to have peers".into()));
    }
    let mut others = state.partners().filter(|partner| Some(partner.link) != node);
    if others.any(|partner| partner.domain == *domain || partner.name == *name) {
        return Err(PolicyError::PartnerExists(domain.clone()));
    }
    match state.node_named(name) {
        Some(other) if Some(other.id) != node => Err(PolicyError::NameTaken(name.clone())),
        _ => Ok(()),
    }
}
