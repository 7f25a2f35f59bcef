//! What the authority stores.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::certificate::{Certificate, Root};
use sealbus_crypto::module::{Approver, ModuleId, Succession, Summary};
use sealbus_crypto::{Digest, Secret, Stack, ViewKey};
use sealbus_model::{
    Bandwidth, Domain, NodeId, NodeName, Rate, RoleName, Rules, RunId, StreamId, StreamName, Time, View, ViewId,
};
use serde::{Deserialize, Serialize};

use super::attestation::Allowance;
use super::brokers::BrokerSettings;
use super::mesh::KeyServer;
use super::{ADMIN, BUILT_IN_RELAY};
use sealbus_proto::pad::ParentLink;
use sealbus_proto::wire::carrier::{Carrier, Credentials};
use sealbus_proto::wire::enrol::{LinkPad, NodeKeys, NodeKind};
use sealbus_proto::wire::mesh::MeshSettings;
use sealbus_proto::wire::partner::{Limits, RelayHealth};
use sealbus_proto::wire::routing::Link;
use sealbus_proto::wire::snapshot::{
    AccessInterval, ListedRun, Overflow, Pin, Retention, RunEnd, StreamFacts, Withdrawal,
};
use sealbus_proto::wire::stored::Stored;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub domain: Domain,
    pub listen: String,
    pub advertise: Option<String>,
    /// The addresses of the authority's further servers, on a store that they share.
    pub other_servers: BTreeSet<String>,
    /// Whether `serve` runs the built-in relay.
    pub has_relay: bool,
    /// `None` follows the longest lease.
    pub certificate_lifetime: Option<Duration>,
    pub root: Root,
    pub retiring_root: Option<RetiringRoot>,
    pub approver: Approver,
    pub(super) successions: Vec<Succession>,
    pub banned: BTreeSet<ModuleId>,
    pub(super) grants_made: u64,
    /// Those that this domain has declared.
    pub links: Vec<Link>,
    pub allowances: Vec<Allowance>,
    /// How often brokers attest.
    pub attestation_period: Duration,
    /// In a child authority.
    pub(super) inherited: Option<Inherited>,
}

/// What a child last took from its parent.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Inherited {
    /// The fingerprint of the parent's root.
    pub(super) root: Option<Digest>,
    pub(super) banned: BTreeSet<ModuleId>,
    /// Those among them that were not banned here already.
    pub(super) adopted_bans: BTreeSet<ModuleId>,
    pub(super) limits: Limits,
}

/// A root that has been replaced, but whose certificates are still trusted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RetiringRoot {
    pub der: Bytes,
    pub(super) endorsement: Certificate,
}

impl RetiringRoot {
    pub fn until(&self) -> Time {
        self.endorsement.expires_at
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AddedModule {
    pub summary: Summary,
    pub added_at: Time,
    /// The hash of its code alone, so that a ban also keeps out the same code under another name.
    pub(super) code: Digest,
    pub(super) key_generator: Digest,
    pub(super) approver: Approver,
    /// Encoded, as nodes fetch it.
    pub(super) parcel: Bytes,
}

impl Settings {
    pub fn is_child(&self) -> bool {
        self.inherited.is_some()
    }

    /// Where other nodes are told to find the authority's first server, which has the built-in relay.
    pub fn address(&self) -> &str {
        self.advertise.as_deref().unwrap_or(&self.listen)
    }

    pub fn addresses(&self) -> impl Iterator<Item = &str> {
        let others = self.other_servers.iter().map(String::as_str).filter(|other| *other != self.address());
        [self.address()].into_iter().chain(others)
    }

    /// Nodes begin at different servers, which spreads them evenly.
    pub(super) fn addresses_for(&self, node: NodeId) -> Vec<String> {
        let mut all: Vec<String> = self.addresses().map(str::to_owned).collect();
        let first = usize::from(node.as_bytes()[0]) % all.len();
        all.rotate_left(first);
        all
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub id: NodeId,
    pub name: NodeName,
    pub kind: NodeKind,
    pub roles: BTreeSet<RoleName>,
    pub enrolment: Enrolment,
    /// A revoked node keeps its pad, so that it can be told so over an authenticated link.
    pub revoked_at: Option<Time>,
    /// Where a relay or a broker listens.
    pub address: Option<String>,
    pub health: RelayHealth,
    /// The relays at which a member attaches.
    pub at: BTreeSet<NodeId>,
    pub link: ParentLink,
    /// When a switch that is still not done raises an alarm.
    pub switch_due: Option<Time>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Enrolment {
    /// `candidate` is a join that has been answered but not yet confirmed.
    Invited {
        expires_at: Time,
        candidate: Option<(LinkPad, NodeKeys)>,
    },
    Joined {
        keys: NodeKeys,
        certificate: Certificate,
    },
}

impl Node {
    pub fn is_admin(&self) -> bool {
        self.name.local() == ADMIN
    }

    pub fn is_built_in_relay(&self) -> bool {
        self.name.local() == BUILT_IN_RELAY
    }

    /// Whether it is a relay that members can dial.
    pub fn listens(&self) -> bool {
        self.address.is_some() || self.is_built_in_relay()
    }

    pub fn has_joined(&self) -> bool {
        self.keys().is_some()
    }

    pub(super) fn keys(&self) -> Option<&NodeKeys> {
        match &self.enrolment {
            Enrolment::Joined { keys, .. } => Some(keys),
            Enrolment::Invited { .. } => None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StreamSettings {
    pub stack: Stack,
    pub lease: Duration,
    pub retention: Retention,
    pub rotate_every: Option<Duration>,
    pub rate: Option<Rate>,
    pub bandwidth: Option<Bandwidth>,
    /// At most one of these two is set, and neither in relay mode.
    pub broker: Option<BrokerSettings>,
    pub mesh: Option<MeshSettings>,
    /// In relay mode, in place of relays.
    pub carrier: Option<Carrier>,
    /// Whether other domains' publishers may be told readers' filters and pseudonym keys.
    #[serde(default)]
    pub trusts_foreign_publishers: bool,
}

impl StreamSettings {
    pub fn is_relayed(&self) -> bool {
        self.broker.is_none() && self.mesh.is_none() && self.carrier.is_none()
    }

    pub fn mode(&self) -> &'static str {
        match (&self.broker, &self.mesh) {
            (Some(_), _) => "broker",
            (_, Some(_)) => "mesh",
            _ => "relay",
        }
    }

    /// The view that publishers seal for these grants.
    pub(super) fn sealed(&self, granted: &View) -> View {
        if self.mesh.is_some() { granted.sealed_in_mesh() } else { granted.clone() }
    }
}

impl Default for StreamSettings {
    fn default() -> Self {
        let day = Duration::from_secs(86_400);
        Self {
            stack: Stack::default(),
            lease: day,
            retention: Retention { time: day, bytes: 1 << 30, overflow: Overflow::Gap },
            rotate_every: None,
            rate: None,
            bandwidth: None,
            broker: None,
            mesh: None,
            carrier: None,
            trusts_foreign_publishers: false,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Stream {
    pub id: StreamId,
    pub name: StreamName,
    pub settings: StreamSettings,
    pub policy: u64,
    /// Those that its publishers apply. It is `V1` only until the first change after an upgrade.
    #[serde(default)]
    pub(super) rules: Rules,
    /// For publishers that attach nowhere. In broker mode, the broker.
    pub relay: Option<NodeId>,
    /// The hash of the keys of the broker process that holds the stream's key.
    pub(super) key_holder: Option<Digest>,
    pub(super) broker_terms: Option<Digest>,
    pub(super) key_server: Option<KeyServer>,
    /// Apart from the settings, which go into the audit log.
    pub(super) carrier_credentials: Credentials,
    /// Whether the relay was chosen by name, or already holds the stream's log.
    pub(super) is_relay_settled: bool,
    pub(super) has_had_runs: bool,
    /// Relays that publishers have left, and when.
    pub(super) archives: BTreeMap<NodeId, Time>,
    pub(super) pseudonym_seed: Secret,
    pub(super) views_made: u32,
    /// Later keys, and generations of a mesh, are numbered from here at least. A restore raises it past any that it lost.
    pub(super) least_version: u32,
    pub(super) views: BTreeMap<ViewId, ViewRecord>,
    pub(super) readers: BTreeMap<NodeId, Reader>,
    pub(super) publishers: BTreeMap<NodeId, Publisher>,
}

impl Stream {
    pub fn facts(&self) -> StreamFacts {
        let StreamSettings { lease, retention, rate, bandwidth, .. } = self.settings;
        StreamFacts {
            id: self.id,
            name: self.name.clone(),
            policy: self.policy,
            lease,
            retention,
            rate,
            bandwidth,
            broker: self.settings.broker.map(|settings| settings.mode),
            mesh: self.key_server.as_ref().zip(self.settings.mesh.as_ref()).map(|(server, mesh)| server.facts(mesh)),
            leased_at: None,
        }
    }

    /// When each member's right next runs out.
    pub(super) fn expiries(&self) -> impl Iterator<Item = Time> {
        let publishers = self.publishers.values().filter_map(|publisher| publisher.until);
        self.readers.values().filter_map(|reader| reader.until).chain(publishers)
    }

    pub fn pseudonym_seed(&self) -> &Secret {
        &self.pseudonym_seed
    }

    pub fn readers(&self) -> impl Iterator<Item = NodeId> {
        self.readers.keys().copied()
    }

    /// Each reader, with the view that it holds now and what its grants let through of that.
    pub fn readings(&self) -> impl Iterator<Item = (NodeId, ViewId, &View)> {
        self.readers.iter().filter_map(|(id, reader)| {
            let held = reader.present()?;
            Some((*id, held.interval.view, held.granted.as_ref().unwrap_or(&self.views.get(&held.interval.view)?.view)))
        })
    }

    /// The views that publishers seal now, each with the version of its key.
    pub fn live_views(&self) -> impl Iterator<Item = (ViewId, &View, u32)> {
        self.live().map(|(id, record, key)| (id, &record.view, key.version))
    }

    /// How long a key is kept after its last use. The further lease allows for a snapshot that is that old.
    pub fn key_memory(&self) -> Duration {
        self.facts().afterlife() + self.settings.lease
    }

    /// When publishers were first told to seal this view, or to sign it again after `pairwise-mac`.
    pub fn history_begins_at(&self, view: &View) -> Option<Time> {
        let (_, record, _) = self.live().find(|(_, record, _)| record.view == *view)?;
        match record.keys.iter().any(|key| key.stack.is_pairwise()) {
            true => Some(record.first_provable_key()?.made_at),
            false => Some(record.created_at),
        }
    }

    pub(super) fn live(&self) -> impl Iterator<Item = (ViewId, &ViewRecord, &KeyVersion)> {
        self.views
            .iter()
            .filter_map(|(id, record)| Some((*id, record, record.keys.last().filter(|key| key.end.is_none())?)))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct ViewRecord {
    pub(super) view: View,
    pub(super) created_at: Time,
    /// Oldest first. The view has ended if its last key has.
    pub(super) keys: Vec<KeyVersion>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct KeyVersion {
    pub(super) version: u32,
    pub(super) stack: Stack,
    pub(super) key: ViewKey,
    pub(super) made_at: Time,
    pub(super) from_policy: u64,
    pub(super) end: Option<Closing>,
}

/// The first policy version under which something no longer held, and when that was made.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Closing {
    pub(super) policy: u64,
    pub(super) at: Time,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Reader {
    pub(super) granted_since: u64,
    pub(super) until: Option<Time>,
    /// Exactly one has no end.
    #[serde(rename = "holds")]
    pub(super) intervals: Vec<IntervalRecord>,
    /// Grants whose history this reader has already been given.
    pub(super) history_given: BTreeSet<u64>,
    /// For each of its grants, the policy version since which it has had it.
    #[serde(default)]
    pub(super) grants_since: BTreeMap<u64, u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct IntervalRecord {
    #[serde(rename = "hold")]
    pub(super) interval: AccessInterval,
    pub(super) closed_at: Option<Time>,
    /// It was given by a grant with history, and goes with it.
    pub(super) is_history: bool,
    /// In a mesh, where keys let through less than the view has.
    pub(super) granted: Option<View>,
    #[serde(default)]
    pub(super) withdrawal: Option<Withdrawal>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Publisher {
    pub(super) current: Option<View>,
    pub(super) until: Option<Time>,
    /// The policy version since which no right has been taken from it.
    pub(super) since: u64,
    pub(super) former: Vec<LostRight>,
    /// The relays that it publishes to, or last did.
    pub(super) origins: BTreeSet<NodeId>,
    /// For added authenticators.
    pub(super) module_keys: BTreeMap<Digest, Bytes>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct LostRight {
    pub(super) allowed: View,
    #[serde(default)]
    pub(super) rules: Rules,
    pub(super) closed: Closing,
    pub(super) was_revoked: bool,
    pub(super) pin: Option<Pin>,
    /// Until there is a pin: the relays that have yet to say where the runs stood, and what the others have said,
    /// with when the first of them did.
    pub(super) unheard: BTreeSet<NodeId>,
    pub(super) reported: Option<(Time, Vec<RunEnd>)>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct RecentRuns {
    pub(super) listed: Vec<ListedRun>,
    /// What those runs have reported. It is apart from them, since subscribers get the list.
    pub(super) withheld: BTreeMap<RunId, Vec<(ViewId, u64)>>,
}

impl Stored for Settings {
    const KIND: [u8; 4] = *b"sett";
}

impl Stored for Node {
    const KIND: [u8; 4] = *b"node";
}

impl Stored for Stream {
    const KIND: [u8; 4] = *b"strm";
    const VERSION: u16 = 2;
}

impl Stored for AddedModule {
    const KIND: [u8; 4] = *b"modl";
}

impl Stored for RecentRuns {
    const KIND: [u8; 4] = *b"runs";
}
