//! The snapshot itself, and a member's access to each stream in it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use sealbus_crypto::Digest;
use sealbus_crypto::certificate::Certificate;
use sealbus_crypto::module::{Library, ModuleId, Succession};
use sealbus_crypto::stack::{Layer, Modules};
use sealbus_model::{Action, Domain, NodeId, RoleName, StreamId, StreamName, Time};
use serde::{Deserialize, Serialize};

use super::head::PolicyHead;
use super::list::SortedList;
use super::path::Path;
use super::relay::RelayAssignment;
use super::rights::{PublishRights, ReadRights};
use super::roots::Roots;
use super::stream::StreamInfo;
use crate::wire;
use crate::wire::attest::Provisioning;
use crate::wire::broker::{BrokerAssignment, ServingBroker, UnservedReason};
use crate::wire::carrier::CarrierAccess;
use crate::wire::enrol::{Identity, KeyStatus};
use crate::wire::partner::{Export, FederationState};
use crate::wire::routing::{Neighbour, Plan, RouteRequirements};

/// A node's configuration, as its authority issued it at one revision.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub revision: u64,
    /// When the authority made it. Every lease counts from this time.
    pub issued_at: Time,
    /// `None` only in a lease from before heads existed.
    #[serde(default)]
    pub head: Option<PolicyHead>,
    #[serde(rename = "holdings")]
    pub config: NodeConfig,
}

/// The body of a snapshot: one node's certificate, rights, keys and routes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeConfig {
    pub revoked: bool,
    pub roles: Vec<RoleName>,
    /// Whether the node's member may give policy commands.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_operator: bool,
    pub certificate: Certificate,
    /// Which of the node's keys the certificate is for. `None` in a lease of an earlier release.
    #[serde(default)]
    pub keys: Option<KeyStatus>,
    /// The replaced keys of the nodes that this one may meet, while certificates for them are in date. Each is the hash
    /// of a `SubjectPublicKeyInfo`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub refused_keys: BTreeMap<NodeId, Vec<Digest>>,
    /// The certificates to send after the node's own while an old root overlaps the new.
    pub issuers: Vec<Bytes>,
    pub roots: Roots,
    pub banned: BTreeSet<ModuleId>,
    /// Every change of the approval key, oldest first.
    pub successions: Vec<Succession>,
    /// The addresses at which the authority listens.
    pub authority: Vec<String>,
    /// A member's access to each stream that it may use.
    pub streams: Vec<StreamAccess>,
    /// A member's access to other domains' streams, still encrypted. The member moves each to `streams` as it unwraps
    /// it.
    pub imported: Vec<Export>,
    /// The streams that a relay carries. They hold no key, filter or field name.
    pub carried: SortedList<RelayAssignment>,
    /// The streams that have been removed, whose logs a relay or a broker deletes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub removed: Vec<StreamId>,
    pub neighbours: Vec<Neighbour>,
    /// The roots of the domains to which a relay's links lead. Each vouches only for that domain's own relays.
    pub foreign_roots: BTreeMap<Domain, Roots>,
    /// The federation state, if the node is a child authority or a peer.
    #[serde(rename = "dealings")]
    pub federation: Option<FederationState>,
    /// A broker's challenge and provisioning bundle. The bundle is another snapshot, sealed.
    #[serde(rename = "briefing")]
    pub provisioning: Option<Arc<Provisioning>>,
    /// The streams that a broker serves. It is set only inside a provisioning bundle.
    #[serde(rename = "brokerage")]
    pub broker_assignment: Option<Arc<BrokerAssignment>>,
}

impl NodeConfig {
    /// The certificates to send after the node's own at this time.
    pub fn issuers_at(&self, now: Time) -> &[Bytes] {
        if self.roots.is_overlapping(now) { &self.issuers } else { &[] }
    }

    /// The roots that may vouch for this node: its own domain's if it is a foreign neighbour, and otherwise ours.
    pub fn roots_for(&self, node: NodeId) -> &Roots {
        let neighbour = self.neighbours.iter().find(|neighbour| neighbour.id == node);
        neighbour.and_then(|neighbour| self.foreign_roots.get(neighbour.name.domain())).unwrap_or(&self.roots)
    }

    /// Decrypts `imported` into `streams`. What cannot be opened, or could not be used, is left out. Returns
    /// whether some domain still knows the node by keys that it has replaced.
    // Inline, so that its large decoder is compiled in the caller's crate, which is optimised less than this one.
    #[inline]
    pub fn unwrap_imports(&mut self, identity: &Identity) -> bool {
        let mut needs_earlier_keys = false;
        let unwrap = |Export { member, stream, paths, plans, broker, rights }| {
            let context = Export::wrapping_context(member, &stream);
            let mut mailboxes = identity.mailboxes().enumerate();
            let (age, rights) =
                mailboxes.find_map(|(age, mailbox)| Some((age, mailbox.open(&rights, &context).ok()?)))?;
            needs_earlier_keys |= age > 0;
            let (publish, read): (Option<PublishRights>, _) = wire::decode(&rights).ok()?;
            let is_usable = publish.as_ref().is_none_or(PublishRights::is_usable);
            is_usable.then_some(StreamAccess { stream, paths, plans, broker, via: None, publish, read })
        };
        self.streams.extend(self.imported.drain(..).filter_map(unwrap));
        needs_earlier_keys
    }
}

impl Snapshot {
    pub fn stream(&self, id: StreamId) -> Option<&StreamAccess> {
        self.config.streams.iter().find(|access| access.stream.id == id)
    }

    pub fn stream_named(&self, name: &StreamName) -> Option<&StreamAccess> {
        self.config.streams.iter().find(|access| access.stream.name == *name)
    }

    /// A copy with nothing that gives anyone a right, or that says whom to trust.
    pub fn without_rights(&self) -> Self {
        let (streams, imported, carried, neighbours, foreign_roots, roots, broker_assignment) = Default::default();
        let kept = self.config.clone();
        Self {
            config: NodeConfig {
                streams,
                imported,
                carried,
                neighbours,
                foreign_roots,
                roots,
                broker_assignment,
                ..kept
            },
            head: self.head.clone(),
            ..*self
        }
    }

    /// The modules that this node may run: the built-in ones and those in `library`, less those that are banned.
    pub fn modules(&self, library: Option<Arc<dyn Library>>) -> Modules {
        Modules { library, banned: self.config.banned.clone() }
    }

    /// The added modules that this node may have to run, those for publishing first. Some may come more than once.
    pub fn added_modules(&self) -> impl Iterator<Item = (Digest, &Layer)> {
        let streams = || self.config.streams.iter();
        let sealing = streams().flat_map(|access| &access.publish).flat_map(|rights| rights.stack.layers());
        let keys = streams().flat_map(|access| &access.read).flat_map(|rights| rights.keys.iter().rev());
        let opening = keys.flat_map(|key| key.stack.layers());
        let added = sealing.chain(opening).filter_map(|layer| Some((layer.hash?, layer)));
        added.filter(|(hash, _)| !self.config.banned.contains(&ModuleId::Added(*hash)))
    }

    /// When the lease on each stream ends.
    pub fn leases(&self) -> BTreeMap<&StreamName, Time> {
        let used = self.config.streams.iter().map(|access| &access.stream);
        let all = used.chain(self.config.carried.iter().map(|assignment| &assignment.stream));
        all.map(|stream| (&stream.name, stream.lease_end(self.issued_at))).collect()
    }
}

/// One member's rights on one stream, and its ways of reaching that stream.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamAccess {
    pub stream: StreamInfo,
    /// Where a publisher sends, with everything going to each. In broker mode there is at most one, and a subscriber
    /// uses it too.
    pub paths: Vec<Path>,
    /// A subscriber's routes, for each need.
    pub plans: Vec<Plan>,
    /// The stream's broker, or why there is none. `None` outside broker mode.
    pub broker: Option<Result<ServingBroker, UnservedReason>>,
    /// The stream's carrier, if it has one.
    pub via: Option<Arc<CarrierAccess>>,
    pub publish: Option<PublishRights>,
    pub read: Option<ReadRights>,
}

impl StreamAccess {
    pub fn plan(&self, need: RouteRequirements) -> Option<&Plan> {
        self.plans.iter().find(|plan| plan.need == need)
    }

    pub fn allows(&self, action: Action) -> bool {
        match action {
            Action::Publish => self.publish.is_some(),
            Action::Subscribe => self.read.is_some(),
        }
    }
}
