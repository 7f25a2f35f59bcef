//! Adding streams, and changing their settings.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sealbus_crypto::stack::StackRequest;
use sealbus_crypto::{Secret, digest};
use sealbus_model::{Bandwidth, FilterRules, NodeId, NodeName, Partitioning, Rate, StreamId, StreamName};
use sealbus_proto::relay::MIN_BANDWIDTH;
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::snapshot::{Overflow, Retention};

use super::capacity::{recount_views, require_fit_for_pairwise};
use super::copies::require_room_for_copies;
use super::disclosure::require_no_new_disclosure;
use super::partitions::apply_partitioning;
use super::placement::set_successor;
use super::tables::{OWNER, Stream, StreamSettings, StreamTag};
use crate::identity::tables::Node;
use crate::modes::{
    BrokerOptions, CARRIER_IS_FOR_ONE_DOMAIN, CarrierOptions, MeshOptions, apply_broker_options, apply_carrier_options,
    apply_mesh_options,
};
use crate::state::{Change, Draft, PolicyError, State, require};

pub(crate) const MIN_LEASE: Duration = Duration::from_secs(1);
pub(crate) const MAX_LEASE: Duration = Duration::from_secs(366 * 86_400);
pub(crate) const MAX_RETENTION: Duration = Duration::from_secs(100 * 366 * 86_400);

/// Changes to a stream's settings. Those left out stay as they are.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct StreamOptions {
    pub stack: Option<StackRequest>,
    pub lease: Option<Duration>,
    pub retain: Option<Duration>,
    /// The most that each relay keeps. Zero for no limit.
    pub retain_bytes: Option<u64>,
    pub copies: Option<u8>,
    pub overflow: Option<Overflow>,
    pub relay: Option<NodeName>,
    /// How often keys change on a schedule. Zero for never.
    pub rotate_every: Option<Duration>,
    pub rate: Option<Rate>,
    /// The most that each publisher may send. Zero for no limit.
    pub bandwidth: Option<Bandwidth>,
    pub trusts_foreign_publishers: Option<bool>,
    /// `Some(None)` for no partitions.
    pub partition_by: Option<Option<Partitioning>>,
    pub broker: BrokerOptions,
    pub mesh: MeshOptions,
    pub carrier: CarrierOptions,
}

impl StreamOptions {
    /// Fills in what is left out with what a new stream has. A rate, a carrier, a relay and a broker have no default.
    pub fn or_defaults(self) -> Self {
        let (usual, is_mesh) = (StreamSettings::default(), self.mesh.is_mesh == Some(true));
        let retain = self.retain.or((!is_mesh).then_some(usual.retention.time));
        Self {
            stack: Some(self.stack.unwrap_or_default()),
            lease: self.lease.or(Some(usual.lease)),
            retain,
            retain_bytes: self.retain_bytes.or((!is_mesh && retain != Some(Duration::ZERO)).then_some(0)),
            copies: self.copies.or(Some(usual.copies)),
            overflow: self.overflow.or(Some(usual.retention.overflow)),
            rotate_every: Some(self.rotate_every.unwrap_or_default()),
            bandwidth: Some(self.bandwidth.unwrap_or_default()),
            trusts_foreign_publishers: Some(self.trusts_foreign_publishers.unwrap_or_default()),
            partition_by: Some(self.partition_by.clone().flatten()),
            broker: self.broker.or_defaults(),
            mesh: self.mesh.or_defaults(),
            carrier: self.carrier.or_defaults(retain != Some(Duration::ZERO)),
            ..self
        }
    }
}

impl Draft<'_> {
    /// Adds a stream with a random id.
    pub fn add_stream(&mut self, name: &StreamName, options: &StreamOptions) -> Result<StreamId, PolicyError> {
        let seed = self.entropy.id();
        self.add_seeded_stream(name, seed, options)
    }

    /// Adds a stream whose id follows from a random `seed`, so that a carrier can be made ready before the stream
    /// exists.
    pub fn add_seeded_stream(
        &mut self,
        name: &StreamName,
        seed: [u8; 16],
        options: &StreamOptions,
    ) -> Result<StreamId, PolicyError> {
        self.require_local(name.domain())?;
        if self.state.stream_named(name).is_some() {
            return Err(PolicyError::StreamExists(name.clone()));
        }
        require_room_for_stream(&self.state)?;
        let stream = Stream {
            id: stream_id(name, seed),
            name: name.clone(),
            settings: StreamSettings::default(),
            policy: 0,
            rules: FilterRules::V2,
            relay: None,
            keyed_broker: None,
            broker_policy_hash: None,
            key_server: None,
            carrier_credentials: Default::default(),
            carrier_setup_credentials: None,
            is_relay_fixed: false,
            has_had_runs: false,
            former_relays: BTreeMap::new(),
            foreign_rotation: Default::default(),
            copy_relays: BTreeSet::new(),
            moves: BTreeMap::new(),
            has_copies: false,
            pseudonym_seed: Secret::generate(self.entropy),
            views_made: 0,
            least_version: 0,
            lineage: Default::default(),
            policy_head: 0,
            former_leases: Vec::new(),
            views: Default::default(),
            readers: Default::default(),
            publishers: Default::default(),
            prefixes: Default::default(),
            changed_for_all: None,
            erased_at: BTreeMap::new(),
        };
        self.state.streams.edit(OWNER).insert(stream.id, stream);
        // Even the default stack is looked up, since part of it may be banned.
        self.set_stream(
            name,
            &StreamOptions { stack: Some(options.stack.clone().unwrap_or_default()), ..options.clone() },
        )
    }

    /// Changes a stream's settings.
    pub fn set_stream(&mut self, name: &StreamName, options: &StreamOptions) -> Result<StreamId, PolicyError> {
        self.state.require_recovered()?;
        let mut stream = own_stream(self, name)?.clone();
        if stream.policy > 0 && options.lease.is_some_and(|lease| lease < stream.settings.lease) {
            stream.former_leases.retain(|(_, lease)| *lease > stream.settings.lease);
            stream.former_leases.push((self.now, stream.settings.lease));
        }
        let StreamSettings { stack, lease, retention, rotate_every, rate, bandwidth, .. } = &mut stream.settings;
        // Publishers take up a rate only with a new policy, where they can sign the change.
        if options.rate.is_some_and(|new| rate.replace(new) != Some(new)) {
            self.streams_to_rotate.insert(stream.id);
        }
        *bandwidth = options.bandwidth.or(*bandwidth).filter(|bandwidth| bandwidth.0 > 0);
        require(
            bandwidth.is_none_or(|bandwidth| bandwidth >= MIN_BANDWIDTH),
            "a bandwidth is at least 1kbit/s, or 0 for no limit",
        )?;
        *stack = options.stack.as_ref().map_or(Ok(stack.clone()), |request| request.resolve(&self.state))?;
        *rotate_every = options.rotate_every.or(*rotate_every).filter(|interval| !interval.is_zero());
        *lease = options.lease.unwrap_or(*lease);
        retention.time = options.retain.unwrap_or(retention.time);
        retention.bytes =
            options.retain_bytes.map_or(retention.bytes, |cap| if cap == 0 { Retention::NO_CAP } else { cap });
        retention.overflow = options.overflow.unwrap_or(retention.overflow);
        require((MIN_LEASE..=MAX_LEASE).contains(lease), "a lease is from 1s to 366d")?;
        let is_slow_enough = rotate_every.is_none_or(|interval| interval >= Duration::from_secs(1));
        require(is_slow_enough, "keys rotate every 1s or more, or with 0 never")?;
        let is_sane = retention.time.is_zero() || (Duration::from_secs(1)..=MAX_RETENTION).contains(&retention.time);
        require(is_sane, "retention is 0, or from 1s to 100 years")?;
        require(
            retention.bytes >= 1024,
            "the retained size is at least 1KiB, or 0 for no limit; for no log at all, retain for 0",
        )?;
        let trusts = &mut stream.settings.trusts_foreign_publishers;
        *trusts = options.trusts_foreign_publishers.unwrap_or(*trusts);
        apply_mesh_options(self, &mut stream, &options.mesh, options.retain, options.retain_bytes)?;
        let blocks_in_vain = options.overflow == Some(Overflow::Block) && !stream.settings.retention.time.is_zero();
        require(!blocks_in_vain, "only a stream that retains for 0 has a queue that can overflow")?;
        apply_broker_options(self, &mut stream, &options.broker)?;
        require(stream.settings.broker.is_none() || stream.settings.mesh.is_none(), "a stream has one mode")?;
        apply_carrier_options(&mut stream, own_stream(self, name)?, &options.carrier, options.relay.is_some())?;
        apply_partitioning(self, &mut stream, options.partition_by.as_ref())?;
        require_fit_for_pairwise(self, &stream)?;
        require(
            stream.settings.carrier.is_none()
                || stream.is_in_jetstream()
                || self.state.foreign_grants_on(name, self.now).is_empty(),
            CARRIER_IS_FOR_ONE_DOMAIN,
        )?;
        if let Some(relay) = &options.relay {
            require(stream.settings.broker.is_none(), PolicyError::RelayInBrokerMode)?;
            require(stream.settings.mesh.is_none(), "a mesh has no relay")?;
            let node = self.state.node_named(relay).filter(|node| node.kind == NodeKind::Relay);
            let id = node.ok_or_else(|| PolicyError::NoSuchRelay(relay.clone()))?.id;
            let has_log =
                |old: &NodeId| self.state.routing(stream.id).is_some_and(|routing| routing.origins().contains(old));
            let left =
                stream.relay.replace(id).filter(|old| *old != id && stream.settings.is_relayed() && has_log(old));
            // Of several copies, the one at the old relay goes, unless the new relay has one already.
            let is_replaced = |old: &NodeId| {
                !stream.copy_relays.contains(&id)
                    && (stream.has_had_runs || !self.state.node(*old).is_some_and(Node::is_built_in_relay))
            };
            if let Some(old) = left.filter(is_replaced) {
                stream.copy_relays.remove(&old);
                stream.begin_move(old, self.now);
            }
            set_successor(&mut self.state, id, None);
            stream.is_relay_fixed = true;
            self.changes.push(Change::StreamMoved { name: name.clone(), relay: Some(relay.clone()) });
        }
        let has_log_on_relays = stream.settings.has_log_on_relays();
        require(has_log_on_relays || options.copies.is_none_or(|copies| copies == 1), PolicyError::CopiesWithoutLog)?;
        let copies = options.copies.unwrap_or(if has_log_on_relays { stream.settings.copies } else { 1 });
        if std::mem::replace(&mut stream.settings.copies, copies) != copies {
            require_room_for_copies(&self.state, &stream)?;
        }
        self.changes.push(Change::StreamSet { name: name.clone(), settings: stream.settings.clone() });
        let id = stream.id;
        self.state.streams.edit(OWNER).insert(id, stream);
        recount_views(self, id);
        require_no_new_disclosure(self, name).map(|()| id)
    }

    /// Gives every view of the stream a new key.
    pub fn rotate(&mut self, name: &StreamName) -> Result<(), PolicyError> {
        self.streams_to_rotate.insert(own_stream(self, name)?.id);
        self.changes.push(Change::Rotated { stream: name.clone() });
        Ok(())
    }
}

/// A stream's id: the first six of `bytes`, and a hash that ties them to the name. The hash stops a domain from
/// claiming the id of another's stream, and with it that stream's logs and cursors.
pub fn stream_id(name: &StreamName, mut bytes: [u8; 16]) -> StreamId {
    let (random, tie) = bytes.split_at_mut(6);
    tie.copy_from_slice(&digest(&[b"sealbus/v1/stream-id", random, name.to_string().as_bytes()]).0[..10]);
    StreamId::from_bytes(bytes)
}

/// The stream of this domain that has this name.
pub(crate) fn own_stream<'a>(draft: &'a Draft<'_>, name: &StreamName) -> Result<&'a Stream, PolicyError> {
    draft.require_local(name.domain())?;
    draft.state.stream_named(name).ok_or_else(|| PolicyError::NoSuchStream(name.clone()))
}

/// Adds padding to the streams of format version 1 that have the default stack. Reconciling does the rest of their
/// upgrade.
pub(crate) fn upgrade_streams(draft: &mut Draft<'_>) {
    for mut stream in draft.state.streams_tagged(StreamTag::OldRules).cloned().collect::<Vec<_>>() {
        let Ok(padded) = StackRequest::default().resolve(&draft.state) else { continue };
        if padded.is_padded() && padded.layers()[1..] == *stream.settings.stack.layers() {
            stream.settings.stack = padded;
            draft.changes.push(Change::StreamSet { name: stream.name.clone(), settings: stream.settings.clone() });
            draft.state.streams.edit(OWNER).insert(stream.id, stream);
        }
    }
}

/// Refuses a further stream if the parent authority's limit has been reached.
fn require_room_for_stream(state: &State) -> Result<(), PolicyError> {
    match state.limits().streams {
        Some(most) if state.streams.len() >= most as usize => {
            Err(PolicyError::BeyondLimit(format!("to have more streams than {most}")))
        }
        _ => Ok(()),
    }
}
