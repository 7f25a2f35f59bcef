//! What two authorities tell each other: peers, or a parent and its child.
//!
//! One dials the other's management port, as any node would. Each then keeps the other supplied with its latest
//! [`FederationUpdate`], which replaces the one before.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::Digest;
use sealbus_crypto::certificate::Algorithm;
use sealbus_crypto::exchange::Wrapped;
use sealbus_crypto::module::{ModuleId, Succession, Summary};
use sealbus_model::{Grant, NodeId, NodeName, Principal, RoleName, StreamId, StreamName, Time};
use serde::{Deserialize, Serialize};

use super::attest::{Platform, process_id};
use super::broker::{Served, Unserved};
use super::enrol::NodeKeys;
use super::management::RunReport;
use super::routing::{Link, Need, Plan};
use super::snapshot::{Path, RelayAssignment, Roots, RunEnd, StreamFacts};

/// The part of a snapshot that only an authority is sent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FederationState {
    #[serde(rename = "bulletin")]
    pub federation_update: Arc<FederationUpdate>,
    /// The hash of the last bulletin that came the other way.
    pub heard: Option<Digest>,
    /// Of the streams that are shared, in either direction.
    pub shortest_lease: Option<Duration>,
}

/// "Own" is the sender's, and "your" the receiver's.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FederationUpdate {
    pub has_ended: bool,
    pub roots: Roots,
    pub relays: Vec<SharedRelay>,
    /// Those that are attested now.
    pub brokers: Vec<SharedBroker>,
    /// Among own relays, and from those to yours.
    pub links: Vec<Link>,

    /// Your members and roles that own grants name. Only members that match are disclosed in return.
    pub sought: BTreeSet<(Principal, StreamName)>,
    /// Grants to your domain as a whole, within which you may make your own.
    pub delegated: Vec<Grant>,
    /// Own streams on which your grants may add no filter, since a third domain's publishers would be told it.
    #[serde(default)]
    pub closed_to_filters: BTreeSet<StreamName>,
    pub exports: Vec<Export>,
    /// What your relays need, to carry own streams.
    pub carried: Vec<(NodeId, RelayAssignment)>,

    pub members: Vec<SharedMember>,
    /// The names that you have sought, and that no member has.
    #[serde(default)]
    pub vacant: BTreeSet<NodeName>,
    /// Own grants on your streams.
    pub subgrants: Vec<Grant>,
    /// Those that a process is using now.
    pub reservations: Vec<Reservation>,
    /// In order. Each is repeated until `reports_received` comes back as late as its time.
    #[serde(rename = "testimony")]
    pub stream_report: Vec<(Time, StreamReport)>,
    #[serde(rename = "testimony_heard")]
    pub reports_received: Option<Time>,

    /// From a parent.
    pub inheritance: Option<Inheritance>,
    /// From a child: those that need not be sent.
    pub modules_held: BTreeSet<Digest>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedRelay {
    pub id: NodeId,
    pub name: NodeName,
    /// Whether members of its own domain can dial it.
    pub listens: bool,
    /// Whether a link to the other domain may end here.
    pub is_open: bool,
    /// Only for an open relay on the side that is dialled.
    pub address: Option<String>,
    /// Until a link between the domains is declared, the gateways of each are linked to those of the other. The first
    /// is also where members publish that are attached nowhere.
    pub gateway_rank: Option<u8>,
    pub health: RelayHealth,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedBroker {
    pub id: NodeId,
    pub name: NodeName,
    pub platform: Platform,
    /// The digest of the keys of the process that has passed.
    pub keys: Digest,
    /// When its attestation ends.
    pub until: Time,
    /// Only on the side that is dialled.
    pub address: Option<String>,
}

impl FederationUpdate {
    pub fn servers(&self) -> impl Iterator<Item = NodeId> {
        self.relays.iter().map(|relay| relay.id).chain(self.brokers.iter().map(|broker| broker.id))
    }

    pub fn hash(&self) -> Digest {
        sealbus_crypto::digest(&[&super::encode(self)])
    }

    /// The sender's, some more than once.
    pub fn streams(&self) -> impl Iterator<Item = &StreamFacts> {
        self.exports
            .iter()
            .map(|export| &export.stream)
            .chain(self.carried.iter().map(|(_, assignment)| &assignment.stream))
    }
}

impl SharedBroker {
    pub fn process(&self) -> NodeId {
        process_id(self.id, self.keys)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RelayHealth {
    /// It has no link to its authority.
    pub is_away: bool,
    /// The neighbours that it last said it could not reach.
    pub unreachable: BTreeSet<NodeId>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedMember {
    pub id: NodeId,
    pub name: NodeName,
    /// Only those that the other domain's grants name.
    pub roles: BTreeSet<RoleName>,
    pub keys: NodeKeys,
    pub at: BTreeSet<NodeId>,
}

/// A foreign member's access to a stream. Its own authority passes it on, and cannot open the rights.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Export {
    pub member: NodeId,
    pub stream: StreamFacts,
    pub paths: Vec<Path>,
    pub plans: Vec<Plan>,
    pub broker: Option<Result<Served, Unserved>>,
    /// Its rights to publish and to read, with their keys.
    pub rights: Wrapped,
}

impl Export {
    pub fn wrapping_context(member: NodeId, stream: &StreamFacts) -> Vec<u8> {
        super::encode(&(member, stream.id, &stream.name, stream.policy))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Reservation {
    pub member: NodeId,
    pub stream: StreamId,
    pub need: Need,
}

/// What a node said about a stream, for that stream's own authority.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamReport {
    pub witness: NodeId,
    pub stream: StreamId,
    pub statement: Statement,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Statement {
    Ends { publisher: NodeId, closed_policy: u64, ends: Vec<RunEnd> },
    Run { report: RunReport, is_connected: bool },
    ModuleKey { name: Digest, key: Bytes },
}

/// What flows down a hierarchy.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inheritance {
    /// Some of those that the child lacks, each with its encoded parcel.
    pub modules: Vec<(Digest, Summary, Bytes)>,
    pub banned: BTreeSet<ModuleId>,
    pub successions: Vec<Succession>,
    pub root_algorithm: Algorithm,
    pub limits: Limits,
}

/// What a parent allows a child. The default allows everything.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
// A child that skipped a limit which it does not know would do too much.
#[serde(deny_unknown_fields)]
pub struct Limits {
    /// Members, relays and authorities, together.
    pub nodes: Option<u32>,
    pub streams: Option<u32>,
    /// By their names, without a domain.
    pub roles: Option<BTreeSet<String>>,
    pub forbids_peers: bool,
}

impl Limits {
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
