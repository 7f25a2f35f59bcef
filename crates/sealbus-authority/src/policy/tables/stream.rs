//! The record of a stream.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sealbus_crypto::{Digest, Secret};
use sealbus_model::{Domain, FilterRules, NodeId, StreamId, StreamName, Tag, Time, View, ViewId};
use sealbus_proto::wire::carrier::{CarrierAccess, Credentials};
use sealbus_proto::wire::management::Erased;
use sealbus_proto::wire::snapshot::{CutoffRequest, Lineage, StreamInfo};
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use super::prefix::PrefixRecord;
use super::publisher::{PublisherRecord, PublisherTag};
use super::reader::{IntervalRecord, ReaderRecord};
use super::stream_settings::StreamSettings;
use super::view::{KeyVersion, PolicyMark, ViewRecord};
use crate::modes::tables::KeyServer;
use crate::state::Records;

/// One stream: its settings, its views with their keys, and who reads and publishes it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Stream {
    pub id: StreamId,
    pub name: StreamName,
    pub settings: StreamSettings,
    /// The policy version. It rises whenever reconciling changes the record.
    pub policy: u64,
    /// The filter rules that its publishers apply. It is `V1` only until the first change after an upgrade.
    #[serde(default)]
    pub(in crate::policy) rules: FilterRules,
    /// The relay for publishers that attach nowhere, in broker mode the broker, and on JetStream the relay
    /// through which it is shared. `None` if it has none.
    pub relay: Option<NodeId>,
    /// The hash of the keys of the broker process that holds the stream's key, if one does.
    #[serde(rename = "key_holder")]
    pub(crate) keyed_broker: Option<Digest>,
    /// In broker mode, the hash of what else decides the broker's deliveries.
    #[serde(rename = "broker_terms")]
    pub(in crate::policy) broker_policy_hash: Option<Digest>,
    /// Set in mesh mode.
    pub(crate) key_server: Option<KeyServer>,
    /// What members log in to the carrier with. It is apart from the settings, which go into the audit log.
    pub(crate) carrier_credentials: Credentials,
    /// What the authority logs in to the carrier with. No other node is given it.
    #[serde(default)]
    pub(crate) carrier_setup_credentials: Option<Credentials>,
    /// Whether the relay was chosen by name, or already holds the stream's log.
    #[serde(rename = "is_relay_settled")]
    pub(crate) is_relay_fixed: bool,
    /// Whether the authority has ever heard of a run on it.
    pub(crate) has_had_runs: bool,
    /// Relays that publishers have left, and when.
    #[serde(rename = "archives")]
    pub(crate) former_relays: BTreeMap<NodeId, Time>,
    /// The relays that each keep the whole stream. Empty unless it has several copies.
    #[serde(default)]
    pub copy_relays: BTreeSet<NodeId>,
    /// The former relays whose logs are being moved.
    #[serde(default)]
    pub moves: BTreeMap<NodeId, LogMove>,
    /// Whether its relays have ever been told to copy from each other.
    #[serde(default)]
    pub(crate) has_copies: bool,
    /// The secret from which pseudonym keys, and the stream's other lasting keys, derive.
    pub(crate) pseudonym_seed: Secret,
    /// The number of the next view.
    pub(in crate::policy) views_made: u32,
    /// The lowest number for later keys, and for generations of a mesh. A restore raises it past any that it lost.
    pub(in crate::policy) least_version: u32,
    #[serde(default)]
    pub(crate) lineage: Lineage,
    /// The number of the head that brought the present policy version.
    #[serde(default)]
    pub(in crate::policy) policy_head: u64,
    /// Each time at which its lease was shortened, with the lease until then. The oldest is first, and is the longest.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(in crate::policy) former_leases: Vec<(Time, Duration)>,
    /// Each of these, and each reader and publisher, has a row of its own. Only a row of an earlier format holds them.
    #[serde(default, skip_serializing)]
    pub(crate) views: Records<ViewId, ViewRecord>,
    #[serde(default, skip_serializing)]
    pub(crate) readers: Records<NodeId, ReaderRecord>,
    #[serde(default, skip_serializing)]
    pub(crate) publishers: Records<NodeId, PublisherRecord>,
    #[serde(default)]
    pub(in crate::policy) foreign_rotation: ForeignRotation,
    /// Each has a row of its own. Only a partitioned stream has any.
    #[serde(skip)]
    pub(crate) prefixes: Records<Tag, PrefixRecord>,
    /// In a partitioned stream, the last policy that concerned all its members.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(in crate::policy) changed_for_all: Option<PolicyMark>,
    /// How far each relay has said that it has come with erasures.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub erased_at: BTreeMap<NodeId, Erased>,
}

/// The rotations of a stream that foreign members' new keys call for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ForeignRotation {
    /// Whether one is waiting, because the last was too recent.
    pub(crate) is_wanted: bool,
    pub(crate) last_at: Option<Time>,
}

/// The move of one relay's log.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LogMove {
    /// The relays that are to have all of it before it is deleted.
    pub to: BTreeSet<NodeId>,
    pub since: Time,
}

/// What is remembered of a stream that has been removed, for the relays that have yet to delete its log.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RemovedStream {
    pub(crate) id: StreamId,
    pub(crate) name: StreamName,
    /// The other domains whose members had a part in it.
    pub(crate) partners: BTreeSet<Domain>,
}

impl Stored for Stream {
    const KIND: [u8; 4] = *b"strm";
    const VERSION: u16 = 3;
}

impl Stream {
    /// Whether it was added a moment ago, and has had no run. An older one may have runs that nobody has reported.
    pub(crate) fn is_new(&self, now: Time) -> bool {
        const MOMENT: Duration = Duration::from_secs(5);
        !self.has_had_runs && self.views.values().all(|view| now.distance(view.created_at) < MOMENT)
    }

    /// Has a relay's log moved, unless publishers stay there. Its destination is chosen when they are placed.
    pub(in crate::policy) fn begin_move(&mut self, from: NodeId, now: Time) {
        self.former_relays.entry(from).or_insert(now);
        self.moves.entry(from).or_insert(LogMove { to: BTreeSet::new(), since: now });
    }

    /// Whether some reader has lost all or part of what it could read in `earlier`.
    pub(crate) fn is_narrower_than(&self, earlier: &Self) -> bool {
        let is_narrower = |had: &IntervalRecord, has: &IntervalRecord| {
            (had.interval.view, had.interval.part) != (has.interval.view, has.interval.part)
                && !self.shown_in(has).includes(earlier.shown_in(had))
        };
        self.latest_erasure() > earlier.latest_erasure()
            || self.readers.changes_since(&earlier.readers).any(|(_, old, new)| {
                let [had, has] = [old, new].map(|reader| reader?.current_interval());
                had.is_some_and(|had| has.is_none_or(|has| is_narrower(had, has)))
            })
    }

    /// What a reader's keys let through in one of its intervals.
    pub(crate) fn shown_in<'a>(&'a self, held: &'a IntervalRecord) -> &'a View {
        held.granted.as_ref().unwrap_or_else(|| &self.views[&held.interval.view].view)
    }

    /// Whether it has a record of this member as a reader or as a publisher.
    pub(crate) fn has_member(&self, id: NodeId) -> bool {
        self.readers.contains_key(&id) || self.publishers.contains_key(&id)
    }

    /// Those members. One that both reads and publishes comes twice.
    pub(crate) fn members(&self) -> impl Iterator<Item = NodeId> {
        self.readers.keys().chain(self.publishers.keys()).copied()
    }

    /// Whether it has a key for each view, and each view that a reader names. Its rows may have been deleted one by
    /// one.
    pub(crate) fn has_views_of(&self, readers: impl Iterator<Item = NodeId>) -> bool {
        let mut intervals = readers.filter_map(|id| self.readers.get(&id)).flat_map(|reader| &reader.intervals);
        self.views.contains_key(&ViewId::FULL)
            && self.views.values().all(|record| !record.keys.is_empty())
            && intervals.all(|held| self.views.contains_key(&held.interval.view))
    }

    /// One publisher for each different set of origins, among those that may publish and among those that may not.
    pub(crate) fn one_publisher_of_each_origin(&self) -> impl Iterator<Item = &PublisherRecord> + Clone {
        self.publishers.one_of_each(PublisherTag::SendsTo(false, BTreeSet::new())..).into_iter().map(|(_, one)| one)
    }

    /// Every key of every view.
    pub(crate) fn keys(&self) -> impl Iterator<Item = &KeyVersion> {
        self.views.values().flat_map(|record| record.keys.values()).map(|key| &**key)
    }

    /// What every node with a part in the stream is told of it.
    pub fn facts(&self) -> StreamInfo {
        let StreamSettings { lease, retention, rate, bandwidth, .. } = self.settings;
        StreamInfo {
            id: self.id,
            name: self.name.clone(),
            policy: self.policy,
            lease,
            former_lease: self.former_leases.first().map(|(_, lease)| *lease),
            retention,
            rate,
            bandwidth,
            broker: self.settings.broker.map(|settings| settings.mode),
            mesh: self.key_server.as_ref().zip(self.settings.mesh.as_ref()).map(|(server, mesh)| server.facts(mesh)),
            leased_at: None,
        }
    }

    pub fn pseudonym_seed(&self) -> &Secret {
        &self.pseudonym_seed
    }

    /// How members reach the stream's carrier. `None` if it has none.
    pub fn via(&self) -> Option<CarrierAccess> {
        Some(CarrierAccess {
            carrier: self.settings.carrier.clone()?,
            credentials: self.carrier_credentials.clone(),
            has_log: self.is_in_jetstream(),
            key: self.pseudonym_seed.derive("sealbus/v1/carrier-key", &[]),
        })
    }

    /// How the authority reaches the stream's carrier: as members do, unless it has credentials of its own.
    pub fn setup_via(&self) -> Option<CarrierAccess> {
        let via = self.via()?;
        Some(CarrierAccess { credentials: self.carrier_setup_credentials.clone().unwrap_or(via.credentials), ..via })
    }

    /// Whether JetStream keeps the stream's log.
    pub fn is_in_jetstream(&self) -> bool {
        self.settings.carrier.is_some() && !self.settings.retention.time.is_zero()
    }

    /// Whether routes over relays are planned for it. On JetStream they are once it is shared, and so has a relay.
    pub fn is_routed(&self) -> bool {
        self.settings.is_relayed() || (self.is_in_jetstream() && self.relay.is_some())
    }

    /// Whether this relay only passes on what JetStream keeps.
    pub(crate) fn has_bridge_at(&self, relay: NodeId) -> bool {
        self.settings.carrier.is_some() && self.relay == Some(relay)
    }

    pub fn readers(&self) -> impl Iterator<Item = NodeId> {
        self.readers.keys().copied()
    }

    /// Each reader, with the view that it holds now and what its grants let through of that.
    pub fn readings(&self) -> impl Iterator<Item = (NodeId, ViewId, &View)> {
        self.readers().filter_map(|reader| self.reading(reader).map(|(id, view)| (reader, id, view)))
    }

    /// The same for one reader.
    pub(crate) fn reading(&self, reader: NodeId) -> Option<(ViewId, &View)> {
        let held = self.readers.get(&reader)?.current_interval()?;
        Some((held.interval.view, self.shown_in(held)))
    }

    /// The views that publishers seal now, each with the version of its key.
    pub fn live_views(&self) -> impl Iterator<Item = (ViewId, &View, u32)> {
        self.live().map(|(id, record, key)| (id, &record.view, key.version))
    }

    /// The views that publishers seal now, each with its record and its present key.
    pub(crate) fn live(&self) -> impl Iterator<Item = (ViewId, &ViewRecord, &KeyVersion)> {
        self.views
            .iter()
            .filter_map(|(id, record)| Some((*id, &**record, record.last_key().filter(|key| key.end.is_none())?)))
    }

    /// The highest number that a key, or a generation of a mesh, has had.
    pub(crate) fn highest_key_version(&self) -> u32 {
        let keys = self.views.values().filter_map(|record| record.last_key()).map(|key| key.version);
        let generations = self.key_server.iter().flat_map(|server| server.generations()).map(|one| one.public.number);
        keys.chain(generations).max().unwrap_or(0)
    }

    /// The highest number that a policy, a key or a view has had.
    pub(crate) fn highest_counter(&self) -> u64 {
        self.policy.max(self.highest_key_version().max(self.views_made).into())
    }

    /// The latest end of any lease that was given by this time.
    pub fn leases_end(&self, given_by: Time) -> Time {
        let earlier = self.former_leases.iter().map(|(shortened_at, lease)| given_by.min(*shortened_at) + *lease);
        earlier.fold(given_by + self.settings.lease, Time::max)
    }

    /// The end of the lease that was given at this time.
    pub fn lease_end(&self, given_at: Time) -> Time {
        let earlier = self.former_leases.iter().find(|(shortened_at, _)| given_at <= *shortened_at);
        given_at + earlier.map_or(self.settings.lease, |(_, lease)| self.settings.lease.max(*lease))
    }

    /// How long a key is kept after its last use. This includes a further lease, to allow for a snapshot that is that
    /// old.
    pub fn key_memory(&self) -> Duration {
        let facts = self.facts();
        facts.late_arrival_window() + facts.longest_lease()
    }

    /// When publishers were first told to seal this view, or to sign it again after `pairwise-mac`. `None` if they do
    /// not seal it now.
    pub fn history_begins_at(&self, view: &View) -> Option<Time> {
        let sealed = self.settings.partition_by.as_ref().map(|fields| fields.split(view).view);
        let (_, record, _) = self.live().find(|(_, record, _)| record.view == *sealed.as_ref().unwrap_or(view))?;
        match record.last_pairwise_version().is_some() {
            true => Some(record.first_provable_key()?.made_at),
            false => Some(record.created_at),
        }
    }
}

/// The lost rights to publish for which this relay has yet to say where the runs ended.
pub(crate) fn cutoff_requests(stream: &Stream, relay: NodeId) -> Vec<CutoffRequest> {
    let awaited = stream.publishers.tagged(PublisherTag::Unsettled).flat_map(|(id, publisher)| {
        let open = publisher.former.iter().filter(|right| right.awaited_relays.contains(&relay));
        open.map(|right| CutoffRequest {
            publisher: *id,
            closed_policy: right.closed.policy,
            closed_at: right.closed.at,
            last_finished: right.last_finished,
        })
    });
    awaited.collect()
}
