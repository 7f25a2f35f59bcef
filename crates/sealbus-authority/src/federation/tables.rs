//! The records that `federation/` owns: partners, their members, and what a child has inherited.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use sealbus_crypto::Digest;
use sealbus_crypto::exchange::Wrapper;
use sealbus_crypto::module::ModuleId;
use sealbus_model::{Domain, Grant, NodeId, NodeName, Principal, StreamName, Time};
use sealbus_proto::wire::partner::{FederationUpdate, Limits, SharedMember, StreamReport};
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use crate::policy::tables::is_subgrant;
use crate::state::{Record, Table};

/// The token that lets `federation/`, and no other folder, write its records.
#[derive(Debug, Clone)]
pub(crate) struct FederationOwner(());

pub(super) const OWNER: FederationOwner = FederationOwner(());

/// The partners by their domains, including those whose partnership has ended.
pub(crate) type PartnerTable = Table<Domain, Partner, FederationOwner>;

/// When each partner was last in contact.
pub(crate) type LastContactTable = Table<Domain, LastContact, FederationOwner>;

/// The members of other domains that grants name.
pub(crate) type ForeignMemberTable = Table<NodeId, ForeignMember, FederationOwner>;

impl PartnerTable {
    /// Adds or replaces the partner of this domain.
    pub(super) fn put(&mut self, partner: Partner) {
        self.edit(OWNER).insert(partner.domain.clone(), partner);
    }

    /// Sets the relays at which a partner's links may end.
    pub(crate) fn open_relays_to(&mut self, domain: &Domain, relays: BTreeSet<NodeId>) {
        self.edit(OWNER).update(domain, |partner| partner.open_relays = relays);
    }

    /// Has each partner send its federation update again. Until it does, its `last_update_hash` is `None`.
    pub(crate) fn request_all_updates(&mut self) {
        self.edit(OWNER).update_where(|_| true, |_, partner| partner.last_update_hash = None);
    }
}

/// What another authority is to this one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Relation {
    Peer,
    Child,
    Parent,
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

/// Another authority that this one shares streams with.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Partner {
    pub domain: Domain,
    /// What commands call it here. It shares one name space with members.
    pub name: NodeName,
    pub relation: Relation,
    /// The id of the node that one side is in the other's domain.
    pub link: NodeId,
    /// Whether this side joined, and so dials.
    pub is_uplink: bool,
    /// The fingerprint of the link's pad, for operators to compare. `None` until the invite has been used.
    pub fingerprint: Option<Digest>,
    /// This domain's relays at which the partner's links may end. Empty for all.
    pub open_relays: BTreeSet<NodeId>,
    /// The limits that this authority has set for a child.
    pub limits: Limits,
    pub ended_at: Option<Time>,
    /// Its members that have been revoked here by name.
    #[serde(default)]
    pub(crate) excluded: BTreeMap<NodeName, Exclusions>,
    /// As much of its last federation update as it was entitled to say, without what has been taken into other records.
    /// `None` until one has come.
    #[serde(rename = "heard")]
    pub(crate) last_update: Option<Arc<FederationUpdate>>,
    /// The hash of that update as it was sent. `None` has the partner send it again.
    #[serde(rename = "heard_hash")]
    pub(super) last_update_hash: Option<Digest>,
    /// The stream reports that the partner has yet to acknowledge, each with a time that also numbers it.
    pub(super) unsent: Vec<(Time, StreamReport)>,
    /// The time of the latest stream report from the partner, which is sent back as an acknowledgement.
    #[serde(rename = "testimony_heard")]
    pub(super) reports_received: Option<Time>,
}

impl Record for Partner {
    type Tag = ();
}

impl Stored for Partner {
    const KIND: [u8; 4] = *b"part";
    const VERSION: u16 = 2;
}

impl Partner {
    /// A partner that has been invited, and has yet to join or to say anything.
    pub(super) fn new(domain: Domain, name: NodeName, relation: Relation, link: NodeId) -> Self {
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
            last_update: None,
            last_update_hash: None,
            unsent: Vec::new(),
            reports_received: None,
        }
    }
}

/// When a partner was last in contact. It is a record of its own, because it changes often and nobody need be told.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct LastContact(pub(crate) Time);

impl Record for LastContact {
    type Tag = ();
}

impl Stored for LastContact {
    const KIND: [u8; 4] = *b"herd";
}

/// One node of a member of another domain, as its authority has described it.
///
/// Its name never changes, and its keys only for ones that they have signed. Otherwise its authority could swap in keys
/// of its own, and be sent what the member was once granted with `grant --pin`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ForeignMember {
    pub(crate) shared: SharedMember,
    /// Encrypts the member's rights to it, so that its authority can pass them on but not read them. `None` while it
    /// has no keys.
    pub(crate) wrapper: Option<Wrapper>,
    /// Whether its authority still lists it. The record is kept while its runs can still be read.
    pub(crate) is_present: bool,
    /// The fingerprints of the keys from which its present ones follow.
    #[serde(default)]
    pub(crate) earlier_fingerprints: Vec<Digest>,
    /// Whether its authority lists later keys, and has yet to show that they follow from these.
    #[serde(default)]
    pub(crate) has_later_keys: bool,
}

impl Record for ForeignMember {
    /// Its name and its roles, while it is present.
    type Tag = Principal;

    fn tags(&self) -> BTreeSet<Principal> {
        let roles = self.shared.roles.iter().cloned().map(Principal::Role);
        roles.chain([Principal::Member(self.shared.name.clone())]).filter(|_| self.is_present).collect()
    }
}

impl Stored for ForeignMember {
    const KIND: [u8; 4] = *b"gest";
}

/// The streams from which a foreign member is excluded. `None` is all of them.
pub type Exclusions = BTreeSet<Option<StreamName>>;

/// Whether the exclusions keep a member from this grant. One that this domain makes to the member by name still holds.
pub(crate) fn excludes(exclusions: &Exclusions, grant: &Grant) -> bool {
    let is_direct = matches!(grant.who, Principal::Member(_)) && !is_subgrant(grant);
    !is_direct && exclusions.iter().any(|stream| stream.as_ref().is_none_or(|stream| *stream == grant.stream))
}

/// What a child last took from its parent.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Inherited {
    /// The fingerprint of the parent's root.
    pub(crate) root: Option<Digest>,
    /// The parent's bans.
    pub(crate) banned: BTreeSet<ModuleId>,
    /// The parent's bans that were not in force here already, and so end when the parent lifts them.
    #[serde(rename = "adopted_bans")]
    pub(super) parent_only_bans: BTreeSet<ModuleId>,
    pub(crate) limits: Limits,
}
