//! Federation: the state that two authorities exchange, whether they are peers, or a parent and its child.
//!
//! One dials the other's management port, as any node would. Each then keeps the other supplied with its latest
//! [`FederationUpdate`], which replaces the one before.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::certificate::Algorithm;
use sealbus_crypto::exchange::Wrapped;
use sealbus_crypto::module::{ModuleId, ModuleSummary, Succession};
use sealbus_crypto::{Digest, KeyId};
use sealbus_model::{Grant, NodeId, NodeName, Principal, RoleName, StreamId, StreamName, Time};
use serde::{Deserialize, Serialize};

use super::attest::{Platform, process_id};
use super::broker::{ServingBroker, UnservedReason};
use super::enrol::{KeySuccession, NodeKeys};
use super::management::RunReport;
use super::routing::{Link, Plan, RouteRequirements};
use super::snapshot::{Path, RelayAssignment, Roots, RunEnd, StreamInfo};
use crate::wire::snapshot::ListedRun;

/// The part of a snapshot that only an authority is sent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FederationState {
    #[serde(rename = "bulletin")]
    pub federation_update: Arc<FederationUpdate>,
    /// The hash of the last federation update that came the other way. `None` before the first.
    pub heard: Option<Digest>,
    /// The shortest lease of the streams that are shared, in either direction.
    pub shortest_lease: Option<Duration>,
}

/// All that one authority tells a partner authority. In the fields below, "own" is the sender's, and "your" the
/// receiver's.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FederationUpdate {
    /// Whether the sender has ended the partnership. The other fields are then empty.
    pub has_ended: bool,
    pub roots: Roots,
    pub relays: Vec<SharedRelay>,
    /// Own brokers that are attested now.
    pub brokers: Vec<SharedBroker>,
    /// The links among own relays, and from those to yours.
    pub links: Vec<Link>,

    /// Your members and roles that own grants name. Only members that match are disclosed in return.
    pub sought: BTreeSet<(Principal, StreamName)>,
    /// Grants to your domain as a whole, within which you may make your own.
    pub delegated: Vec<Grant>,
    /// Own streams on which your grants may add no filter, since a third domain's publishers would be told it.
    #[serde(default)]
    pub closed_to_filters: BTreeSet<StreamName>,
    /// Your members' access to own streams.
    pub exports: Vec<Export>,
    /// What your relays need, to carry own streams.
    pub carried: Vec<(NodeId, RelayAssignment)>,
    /// Own streams that have been removed, and in which you had a part.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub removed: Vec<(StreamId, StreamName)>,

    /// Own members that match what you have sought.
    pub members: Vec<SharedMember>,
    /// For each of those members that has replaced its keys: the earlier keys from which it can prove the way.
    #[serde(default)]
    pub earlier_keys: BTreeMap<NodeId, Vec<KeyId>>,
    /// The receiver's members that have later keys than the sender has for them, with the keys that it has.
    #[serde(default)]
    pub wanted_successions: BTreeMap<NodeId, KeyId>,
    /// The answer to the receiver's `wanted_successions`. They are large, so they are sent only when asked for.
    #[serde(default)]
    pub key_successions: BTreeMap<NodeId, Vec<KeySuccession>>,
    /// The names that you have sought, and that no member has.
    #[serde(default)]
    pub vacant: BTreeSet<NodeName>,
    /// Own grants on your streams.
    pub subgrants: Vec<Grant>,
    /// The reservations on your streams that a process of an own member is using now.
    pub reservations: Vec<Reservation>,
    /// Reports about your streams, oldest first. Each is repeated until your `reports_received` is as late as its time.
    #[serde(rename = "testimony")]
    pub stream_report: Vec<(Time, StreamReport)>,
    /// The time of your last stream report that the sender has received.
    #[serde(rename = "testimony_heard")]
    pub reports_received: Option<Time>,

    /// What a parent passes down. `None` from a child or a peer.
    pub inheritance: Option<Inheritance>,
    /// From a child: the modules that it has, which need not be sent.
    pub modules_held: BTreeSet<Digest>,
}

/// A relay, as its authority describes it to a partner.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedRelay {
    pub id: NodeId,
    pub name: NodeName,
    /// Whether members of its own domain can dial it.
    pub listens: bool,
    /// Whether a link to the other domain may end here.
    pub is_open: bool,
    /// Where to dial it, with commas between alternatives. It is given only for an open relay on the side that is dialled.
    pub address: Option<String>,
    /// Its rank among the domain's gateway relays, if it is one. Until a link between the domains is declared, the
    /// gateways of each are linked to those of the other. The first is also where members publish that are attached
    /// nowhere.
    pub gateway_rank: Option<u8>,
    /// The relay that takes over from it, if it is being drained.
    #[serde(default)]
    pub successor: Option<NodeId>,
    pub health: RelayHealth,
}

/// An attested broker, as its authority describes it to a partner.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedBroker {
    pub id: NodeId,
    pub name: NodeName,
    pub platform: Platform,
    /// The digest of the keys of the process that has passed attestation.
    pub keys: Digest,
    /// When its attestation ends.
    pub until: Time,
    /// Where to dial it. It is given only on the side that is dialled.
    pub address: Option<String>,
}

impl FederationUpdate {
    /// The ids of the sender's relays and brokers.
    pub fn servers(&self) -> impl Iterator<Item = NodeId> {
        self.relays.iter().map(|relay| relay.id).chain(self.brokers.iter().map(|broker| broker.id))
    }

    pub fn hash(&self) -> Digest {
        sealbus_crypto::digest(&[&super::encode(self)])
    }

    /// The sender's streams that the update mentions, some more than once.
    pub fn streams(&self) -> impl Iterator<Item = &StreamInfo> {
        self.exports
            .iter()
            .map(|export| &export.stream)
            .chain(self.carried.iter().map(|(_, assignment)| &assignment.stream))
    }
}

impl SharedBroker {
    /// The id in the attested process's certificate.
    pub fn process(&self) -> NodeId {
        process_id(self.id, self.keys)
    }
}

/// The connectivity of a relay, as its authority knows it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RelayHealth {
    /// Whether it has no link to its authority.
    pub is_away: bool,
    /// The neighbours that it last said it could not reach.
    pub unreachable: BTreeSet<NodeId>,
}

/// A member, as its authority describes it to a partner.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedMember {
    pub id: NodeId,
    pub name: NodeName,
    /// Those of its roles that the other domain's grants name.
    pub roles: BTreeSet<RoleName>,
    /// `None` for a node that has yet to join. It keeps the past of a member that has no other.
    pub keys: Option<NodeKeys>,
    /// The relays at which it is attached.
    pub at: BTreeSet<NodeId>,
    /// The id of its member's first node. `None` if it is that one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_node: Option<NodeId>,
}

impl SharedMember {
    /// The id that all of a member's nodes have in common.
    pub fn member_id(&self) -> NodeId {
        self.first_node.unwrap_or(self.id)
    }
}

/// A foreign member's access to a stream. Its own authority passes it on, and cannot open the rights.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Export {
    pub member: NodeId,
    pub stream: StreamInfo,
    pub paths: Vec<Path>,
    pub plans: Vec<Plan>,
    pub broker: Option<Result<ServingBroker, UnservedReason>>,
    /// The member's rights to publish and to read, with their keys, encrypted to the member.
    pub rights: Wrapped,
}

impl Export {
    /// The associated data of `rights`, which ties them to one member, stream and policy version.
    pub fn wrapping_context(member: NodeId, stream: &StreamInfo) -> Vec<u8> {
        super::encode(&(member, stream.id, &stream.name, stream.policy))
    }
}

/// A member's claim on network capacity for a subscription to one stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Reservation {
    pub member: NodeId,
    pub stream: StreamId,
    pub need: RouteRequirements,
}

/// A node's report about a stream, passed on to that stream's own authority.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamReport {
    /// The node that made the report.
    #[serde(rename = "witness")]
    pub reporter: NodeId,
    pub stream: StreamId,
    #[serde(rename = "statement")]
    pub content: ReportContent,
}

/// The content of a [`StreamReport`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReportContent {
    /// How far a publisher's runs had come when it lost a right.
    Ends { publisher: NodeId, closed_policy: u64, ends: Vec<RunEnd> },
    /// The state of one of the reporting member's runs.
    Run { report: RunReport, is_connected: bool },
    /// Earlier runs of the reporting member.
    Runs(Vec<ListedRun>),
    /// The key that checks the reporting member's proofs by an added authenticator.
    ModuleKey {
        name: Digest,
        key: Bytes,
        #[serde(default)]
        made_from: Option<KeyId>,
    },
    /// The reporting relay's log has closed, and these relays have all of it.
    Moved { to: BTreeSet<NodeId> },
    /// How far the reporting relay has come with the stream's erasures.
    Erased(super::management::Erased),
}

/// The modules, trust and limits that a parent authority passes down to a child.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inheritance {
    /// Some of the modules that the child lacks, each with its encoded parcel.
    pub modules: Vec<(Digest, ModuleSummary, Bytes)>,
    pub banned: BTreeSet<ModuleId>,
    pub successions: Vec<Succession>,
    pub root_algorithm: Algorithm,
    pub limits: Limits,
}

/// The limits that a parent authority sets on a child. `None` sets no limit, so the default allows everything.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
// A child that skipped a limit which it does not know would do too much.
#[serde(deny_unknown_fields)]
pub struct Limits {
    /// The most members, relays and authorities, together.
    pub nodes: Option<u32>,
    pub streams: Option<u32>,
    /// The roles that the child may give, by their names without a domain.
    pub roles: Option<BTreeSet<String>>,
    pub forbids_peers: bool,
}

impl Limits {
    /// The stricter of the two in each limit.
    pub fn within(&self, outer: &Self) -> Self {
        let least = |own: Option<u32>, outer: Option<u32>| own.into_iter().chain(outer).min();
        Self {
            nodes: least(self.nodes, outer.nodes),
            streams: least(self.streams, outer.streams),
            roles: match (&self.roles, &outer.roles) {
                (Some(own), Some(outer)) => Some(own & outer),
                (own, outer) => own.clone().or(outer.clone()),
            },
            forbids_peers: self.forbids_peers || outer.forbids_peers,
        }
    }

    pub fn allows_role(&self, role: &RoleName) -> bool {
        self.roles.as_ref().is_none_or(|roles| roles.contains(role.local()))
    }
}
