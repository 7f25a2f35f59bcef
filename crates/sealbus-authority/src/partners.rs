//! The other authorities that this one deals with: peers, children and a parent.
//!
//! All three share streams in the same way. A child differs only in what it inherits, and its domain is named after its
//! parent's, so that no two authorities can issue the same name.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use sealbus_crypto::Digest;
use sealbus_model::{Domain, NodeId, NodeName, Principal, StreamId, Time};
use serde::{Deserialize, Serialize};

use super::change::Change;
use super::draft::Draft;
use super::exclusions::Exclusions;
use super::records::Node;
use super::refused::{PolicyError, require};
use super::state::State;
use sealbus_proto::wire::enrol::{Invite, NodeKind};
use sealbus_proto::wire::partner::{Export, FederationUpdate, Limits, StreamReport};
use sealbus_proto::wire::snapshot::StreamFacts;
use sealbus_proto::wire::stored::Stored;

const MAX_PARTNERS: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Relation {
    Peer,
    Child,
    Parent,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Partner {
    pub domain: Domain,
    /// What commands call it here. It shares one name space with members.
    pub name: NodeName,
    pub relation: Relation,
    /// The node that one side is in the other's domain.
    pub link: NodeId,
    /// Whether this side joined, and so dials.
    pub is_uplink: bool,
    /// `None` until the invite has been used.
    pub fingerprint: Option<Digest>,
    /// Own relays at which its links may end. Empty for all.
    pub open_relays: BTreeSet<NodeId>,
    /// For a child.
    pub limits: Limits,
    pub ended_at: Option<Time>,
    /// Its members that have been revoked here by name.
    #[serde(default)]
    pub(super) excluded: BTreeMap<NodeName, Exclusions>,
    /// As much of its last bulletin as it was entitled to say, without what has been taken into other records.
    pub(super) heard: Option<Arc<FederationUpdate>>,
    pub(super) heard_hash: Option<Digest>,
    pub(super) unsent: Vec<(Time, StreamReport)>,
    #[serde(rename = "testimony_heard")]
    pub(super) reports_received: Option<Time>,
}

/// When a partner was last heard from. It is a record of its own, because it changes often and nobody need be told.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct HeardAt(pub(super) Time);

impl Stored for Partner {
    const KIND: [u8; 4] = *b"part";
    const VERSION: u16 = 2;
}

impl Stored for HeardAt {
    const KIND: [u8; 4] = *b"herd";
}

impl fmt::Display for Relation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Peer => "peer",
            Self::Child => "child",
            Self::Parent => "parent",
        })
    }
}

/// The domain of the authority that is invited under this name.
pub fn domain_of_invited(name: &NodeName, kind: NodeKind) -> Result<Domain, PolicyError> {
    let text =
        if kind == NodeKind::Peer { name.local().to_owned() } else { format!("{}.{}", name.local(), name.domain()) };
    text.parse()
        .map_err(|_| PolicyError::Invalid("a child's name, a dot and its parent's domain must fit in 63 characters"))
}

impl State {
    /// Ended ones too.
    pub fn all_partners(&self) -> impl Iterator<Item = &Partner> {
        self.partners.values().map(Arc::as_ref)
    }

    pub fn partners(&self) -> impl Iterator<Item = &Partner> {
        self.all_partners().filter(|partner| partner.ended_at.is_none())
    }

    pub fn partner(&self, domain: &Domain) -> Option<&Partner> {
        self.partners.get(domain).map(Arc::as_ref).filter(|partner| partner.ended_at.is_none())
    }

    pub fn partner_named(&self, name: &NodeName) -> Option<&Partner> {
        self.partners().find(|partner| partner.name == *name)
    }

    pub fn partner_on(&self, link: NodeId) -> Option<&Partner> {
        self.all_partners().filter(|partner| partner.link == link).min_by_key(|partner| partner.ended_at)
    }

    pub fn heard_at(&self, domain: &Domain) -> Option<Time> {
        self.heard_at.get(domain).map(|heard| heard.0)
    }

    pub(super) fn heard_from(&self, domain: &Domain) -> Result<&FederationUpdate, PolicyError> {
        let partner = self.partner(domain).ok_or_else(|| PolicyError::UnknownDomain(domain.clone()))?;
        partner.heard.as_deref().ok_or_else(|| PolicyError::NotHeardFrom(domain.clone()))
    }

    /// What other domains have granted a member of this one.
    pub(super) fn imports(&self, member: NodeId) -> impl Iterator<Item = &Export> {
        self.federation_updates().flat_map(move |heard| {
            let later = &heard.exports[heard.exports.partition_point(|export| export.member < member)..];
            later.iter().take_while(move |export| export.member == member)
        })
    }

    /// Another domain's stream that some member or relay here has to do with.
    pub fn imported(&self, stream: StreamId) -> Option<&StreamFacts> {
        self.federation_updates().flat_map(FederationUpdate::streams).find(|facts| facts.id == stream)
    }

    pub(super) fn federation_updates(&self) -> impl Iterator<Item = &FederationUpdate> {
        self.partners().filter_map(|partner| partner.heard.as_deref())
    }
}

impl Draft<'_> {
    /// Whether this authority could take up the invite. Ask before spending it.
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
            self.require_new_partner(other, &name, invite.kind, None)?;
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
            self.put_partner(Partner { is_uplink: true, fingerprint: Some(fingerprint), ..partner });
        }
        Ok(())
    }

    /// For a node that has just been invited as a child or a peer.
    pub(super) fn expect_partner(&mut self, invite: &Invite) -> Result<(), PolicyError> {
        let domain = domain_of_invited(&invite.name, invite.kind)?;
        self.require_new_partner(&domain, &invite.name, invite.kind, Some(invite.id))?;
        let relation = if invite.kind == NodeKind::Peer { Relation::Peer } else { Relation::Child };
        self.put_partner(Partner::new(domain, invite.name.clone(), relation, invite.id));
        Ok(())
    }

    pub fn set_limits(&mut self, name: &NodeName, adjust: impl FnOnce(&mut Limits)) -> Result<Limits, PolicyError> {
        let child = self.state.partner_named(name).filter(|partner| partner.relation == Relation::Child);
        let mut child = child.ok_or_else(|| PolicyError::NoSuchChild(name.clone()))?.clone();
        adjust(&mut child.limits);
        let limits = child.limits.clone();
        self.changes.push(Change::Limited { domain: child.domain.clone(), limits: limits.clone() });
        let theirs = self.state.guests.values_mut().filter(|guest| *guest.shared.name.domain() == child.domain);
        theirs.for_each(|guest| Arc::make_mut(guest).shared.roles.retain(|role| limits.allows_role(role)));
        // Roles that are allowed again come back with its bulletin.
        self.put_partner(Partner { heard_hash: None, ..child });
        Ok(limits)
    }

    /// Nothing that it was granted, or had granted, passes to a later partner of the same name.
    pub(super) fn end_partnership(&mut self, partner: &Partner) -> Vec<sealbus_model::Grant> {
        let domain = &partner.domain;
        if let Some(node) = self.state.node(partner.link).filter(|node| !partner.is_uplink && node.revoked_at.is_none())
        {
            self.state
                .nodes
                .insert(node.id, Node { revoked_at: Some(self.now), switch_due: None, ..node.clone() }.into());
        }
        let theirs: BTreeSet<NodeId> =
            partner.heard.iter().flat_map(|heard| &heard.relays).map(|relay| relay.id).collect();
        Arc::make_mut(&mut self.state.settings).links.retain(|link| !link.ends.iter().any(|end| theirs.contains(end)));
        self.take_guests(domain, &[]);
        self.put_partner(Partner { ended_at: Some(self.now), heard: None, unsent: Vec::new(), ..partner.clone() });
        self.changes.push(Change::PartnershipEnded { domain: domain.clone() });
        let whole = Principal::Member(partner.name.clone());
        self.revoke_grants(|grant| {
            grant.who.domain() == domain || grant.stream.domain() == domain || grant.who == whole
        })
    }

    pub(super) fn put_partner(&mut self, partner: Partner) {
        self.state.partners.insert(partner.domain.clone(), partner.into());
    }

    fn require_new_partner(
        &self,
        domain: &Domain,
        name: &NodeName,
        kind: NodeKind,
        node: Option<NodeId>,
    ) -> Result<(), PolicyError> {
        require(domain != self.state.domain(), "a domain cannot peer with one of its own name")?;
        require(self.state.partners().count() < MAX_PARTNERS, "an authority has at most 256 peers and children")?;
        if kind == NodeKind::Peer && self.state.limits().forbids_peers {
            return Err(PolicyError::BeyondLimit("to have peers".into()));
        }
        let mut others = self.state.partners().filter(|partner| Some(partner.link) != node);
        if others.any(|partner| partner.domain == *domain || partner.name == *name) {
            return Err(PolicyError::PartnerExists(domain.clone()));
        }
        match self.state.node_named(name) {
            Some(other) if Some(other.id) != node => Err(PolicyError::NameTaken(name.clone())),
            _ => Ok(()),
        }
    }
}

impl Partner {
    fn new(domain: Domain, name: NodeName, relation: Relation, link: NodeId) -> Self {
        Self {
            domain,
            name,
            relation,
            link,
            is_uplink: false,
            fingerprint: None,
            open_relays: BTreeSet::new(),
            limits: Limits::default(),
            ended_at: None,
            excluded: BTreeMap::new(),
            heard: None,
            heard_hash: None,
            unsent: Vec::new(),
            reports_received: None,
        }
    }
}
