//! Streams and grants.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::stack::StackRequest;
use sealbus_crypto::{Digest, Secret, digest};
use sealbus_model::{Action, Bandwidth, Grant, NodeName, Principal, Rate, Rules, Scope, StreamId, StreamName, Time};

use super::brokers::{BrokerOptions, PIN_NEEDS_RELAYS};
use super::carriers::{CarrierOptions, FOR_ONE_DOMAIN};
use super::change::Change;
use super::draft::Draft;
use super::hearing::MAX_SUBGRANTS;
use super::mesh::MeshOptions;
use super::records::{Node, Stream, StreamSettings};
use super::refused::{PolicyError, require};
use sealbus_proto::relay::MIN_BANDWIDTH;
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::snapshot::Overflow;

pub(super) const MIN_LEASE: Duration = Duration::from_secs(1);
pub(super) const MAX_LEASE: Duration = Duration::from_secs(366 * 86_400);
pub(super) const MAX_RETENTION: Duration = Duration::from_secs(100 * 366 * 86_400);

/// Settings to change. Those left out stay as they are.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct StreamOptions {
    pub stack: Option<StackRequest>,
    pub lease: Option<Duration>,
    pub retain: Option<Duration>,
    pub retain_bytes: Option<u64>,
    pub overflow: Option<Overflow>,
    pub relay: Option<NodeName>,
    /// Zero for never.
    pub rotate_every: Option<Duration>,
    pub rate: Option<Rate>,
    /// Zero for no limit.
    pub bandwidth: Option<Bandwidth>,
    pub trusts_foreign_publishers: Option<bool>,
    pub broker: BrokerOptions,
    pub mesh: MeshOptions,
    pub carrier: CarrierOptions,
}

#[derive(Debug, Clone)]
pub struct GrantRequest {
    pub who: Principal,
    pub action: Action,
    pub stream: StreamName,
    pub scope: Scope,
    pub until: Option<Time>,
    pub history: bool,
    pub pin: Option<Digest>,
    /// Whether it takes the place of the holder's other grants for this action on this stream.
    pub replace: bool,
}

impl StreamOptions {
    /// So that what is left out goes back to what a new stream has. A rate, a carrier and a place have no such value.
    pub fn or_defaults(self) -> Self {
        let (usual, is_mesh) = (StreamSettings::default(), self.mesh.is_mesh == Some(true));
        let retain = self.retain.or((!is_mesh).then_some(usual.retention.time));
        let has_replicas = self.carrier.url.is_some() && retain != Some(Duration::ZERO);
        Self {
            stack: Some(self.stack.unwrap_or_default()),
            lease: self.lease.or(Some(usual.lease)),
            retain,
            retain_bytes: self
                .retain_bytes
                .or((!is_mesh && retain != Some(Duration::ZERO)).then_some(usual.retention.bytes)),
            overflow: self.overflow.or(Some(usual.retention.overflow)),
            rotate_every: Some(self.rotate_every.unwrap_or_default()),
            bandwidth: Some(self.bandwidth.unwrap_or_default()),
            trusts_foreign_publishers: Some(self.trusts_foreign_publishers.unwrap_or_default()),
            broker: self.broker.or_defaults(),
            mesh: self.mesh.or_defaults(),
            carrier: CarrierOptions { replicas: self.carrier.replicas.or(has_replicas.then_some(1)), ..self.carrier },
            ..self
        }
    }
}

impl GrantRequest {
    /// Whether that grant is what this asks for.
    pub fn is_met_by(&self, grant: &Grant) -> bool {
        let Self { who, action, stream, scope, until, history, pin, .. } = self.clone();
        *grant == numbered(&Grant { id: 0, who, action, stream, scope, until, history, pin }, grant.id)
    }
}

impl Draft<'_> {
    pub fn add_stream(&mut self, name: &StreamName, options: &StreamOptions) -> Result<StreamId, PolicyError> {
        let seed = self.entropy.id();
        self.add_seeded_stream(name, seed, options)
    }

    /// The same random `seed` gives the same id, so that a carrier can be made ready before the stream exists.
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
        self.require_room_for_stream()?;
        let stream = Stream {
            id: stream_id(name, seed),
            name: name.clone(),
            settings: StreamSettings::default(),
            policy: 0,
            rules: Rules::V2,
            relay: None,
            key_holder: None,
            broker_terms: None,
            key_server: None,
            carrier_credentials: Default::default(),
            is_relay_settled: false,
            has_had_runs: false,
            archives: BTreeMap::new(),
            pseudonym_seed: Secret::generate(self.entropy),
            views_made: 0,
            least_version: 0,
            views: BTreeMap::new(),
            readers: BTreeMap::new(),
            publishers: BTreeMap::new(),
        };
        self.state.streams.insert(stream.id, stream.into());
        // Even the default stack is looked up, since part of it may be banned.
        self.set_stream(
            name,
            &StreamOptions { stack: Some(options.stack.clone().unwrap_or_default()), ..options.clone() },
        )
    }

    pub fn set_stream(&mut self, name: &StreamName, options: &StreamOptions) -> Result<StreamId, PolicyError> {
        self.state.require_recovered()?;
        let mut stream = self.stream(name)?.clone();
        let StreamSettings { stack, lease, retention, rotate_every, rate, bandwidth, .. } = &mut stream.settings;
        // Publishers take up a rate only with a new policy, where they can sign the change.
        if options.rate.is_some_and(|new| rate.replace(new) != Some(new)) {
            self.rotate.insert(stream.id);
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
        retention.bytes = options.retain_bytes.unwrap_or(retention.bytes);
        retention.overflow = options.overflow.unwrap_or(retention.overflow);
        require((MIN_LEASE..=MAX_LEASE).contains(lease), "a lease is from 1s to 366d")?;
        let is_slow_enough = rotate_every.is_none_or(|interval| interval >= Duration::from_secs(1));
        require(is_slow_enough, "keys rotate every 1s or more, or with 0 never")?;
        let is_sane = retention.time.is_zero() || (Duration::from_secs(1)..=MAX_RETENTION).contains(&retention.time);
        require(is_sane, "retention is 0, or from 1s to 100 years")?;
        require(retention.bytes >= 1024, "the retained size is at least 1KiB; for no log at all, retain for 0")?;
        let trusts = &mut stream.settings.trusts_foreign_publishers;
        *trusts = options.trusts_foreign_publishers.unwrap_or(*trusts);
        self.set_mesh(&mut stream, options)?;
        let blocks_in_vain = options.overflow == Some(Overflow::Block) && !stream.settings.retention.time.is_zero();
        require(!blocks_in_vain, "only a stream that retains for 0 has a queue that can overflow")?;
        self.set_brokering(&mut stream, &options.broker)?;
        require(stream.settings.broker.is_none() || stream.settings.mesh.is_none(), "a stream has one mode")?;
        stream.set_carrier(self.stream(name)?, options)?;
        self.require_fit_for_pairwise(&stream)?;
        let is_shared = |grant: &Grant| grant.stream == *name && self.state.is_foreign(&grant.who);
        require(stream.settings.carrier.is_none() || !self.state.grants(self.now).any(is_shared), FOR_ONE_DOMAIN)?;
        if let Some(relay) = &options.relay {
            require(
                stream.settings.broker.is_none(),
                "a stream in broker mode has no relay; name its broker with --broker",
            )?;
            require(stream.settings.mesh.is_none(), "a mesh has no relay")?;
            let node = self.state.node_named(relay).filter(|node| node.kind == NodeKind::Relay);
            stream.relay = Some(node.ok_or_else(|| PolicyError::NoSuchRelay(relay.clone()))?.id);
            stream.is_relay_settled = true;
            self.changes.push(Change::StreamMoved { name: name.clone(), relay: Some(relay.clone()) });
        }
        self.changes.push(Change::StreamSet { name: name.clone(), settings: stream.settings.clone() });
        let id = stream.id;
        self.state.streams.insert(id, stream.into());
        self.require_no_new_disclosure(name).map(|()| id)
    }

    /// Gives every view of the stream a new key.
    pub fn rotate(&mut self, name: &StreamName) -> Result<(), PolicyError> {
        self.rotate.insert(self.stream(name)?.id);
        self.changes.push(Change::Rotated { stream: name.clone() });
        Ok(())
    }

    /// Making a grant that already exists changes nothing, and returns it.
    pub fn grant(&mut self, request: GrantRequest) -> Result<Grant, PolicyError> {
        let GrantRequest { who, action, stream, scope, until, history, pin, replace } = request;
        self.state.require_recovered()?;
        self.require_grantee(&who)?;
        require(until.is_none_or(|until| until > self.now), "the grant would already have expired")?;
        require(!history || action == Action::Subscribe, "only a grant to subscribe can include history")?;
        let asked = Grant { id: 0, who, action, stream, scope, until, history, pin };
        self.require_sound(&asked)?;
        let mut grant = numbered(&asked, self.state.settings.grants_made + 1);
        if let Some(same) = self.state.grants.values().find(|old| ***old == numbered(&asked, old.id)) {
            grant = Grant::clone(same);
        } else {
            Arc::make_mut(&mut self.state.settings).grants_made = grant.id;
            self.state.grants.insert(grant.id, grant.clone().into());
            self.changes.push(Change::Granted(grant.clone()));
        }
        if replace {
            self.revoke_grants(|old| {
                old.id != grant.id && (&old.who, old.action, &old.stream) == (&grant.who, action, &grant.stream)
            });
        }
        self.require_no_new_disclosure(&grant.stream)?;
        self.require_room_for_access().map(|()| grant)
    }

    /// Ends the grants that name `who`, on one stream or on all, and returns them. A foreign member also loses what its
    /// roles and its own domain's grants gave it.
    pub fn revoke_grants_of(
        &mut self,
        who: &Principal,
        stream: Option<&StreamName>,
    ) -> Result<Vec<Grant>, PolicyError> {
        stream.filter(|stream| stream.domain() == self.state.domain()).map(|stream| self.stream(stream)).transpose()?;
        self.require_grantee(who)?;
        let ended =
            self.revoke_grants(|grant| grant.who == *who && stream.is_none_or(|stream| grant.stream == *stream));
        let is_excluded =
            matches!(who, Principal::Member(name) if self.exclude_if_needed(name, stream, !ended.is_empty()));
        let is_done = self.withdraw_from_recovery_copy(who, stream) || !ended.is_empty() || is_excluded;
        if is_done { Ok(ended) } else { Err(PolicyError::NothingToRevoke(who.seen_from(self.state.domain()))) }
    }

    pub fn revoke_grant(&mut self, id: u64) -> Result<Grant, PolicyError> {
        self.revoke_grants(|grant| grant.id == id).pop().ok_or(PolicyError::NoSuchGrant(id))
    }

    pub(super) fn revoke_grants(&mut self, should: impl Fn(&Grant) -> bool) -> Vec<Grant> {
        let ended = self.remove_grants(should);
        self.changes.extend(ended.iter().cloned().map(Change::GrantRevoked));
        ended
    }

    /// A stream stays with its relay, where its log is, for as long as that relay exists. Until it has a log, it
    /// prefers a separate relay to the built-in one.
    pub(super) fn assign_relays(&mut self) {
        let has_built_in = self.state.settings.has_relay;
        let exists = |node: &&Node| node.revoked_at.is_none() && (has_built_in || !node.is_built_in_relay());
        let listening = self.state.relays().filter(exists).filter(|node| node.listens());
        let best = listening.min_by_key(|node| (node.is_built_in_relay(), node.name.clone())).cloned();
        let should_move = |stream: &&Stream| {
            let present = stream.relay.and_then(|id| self.state.node(id));
            let stays = present.filter(exists).is_some_and(|node| stream.is_relay_settled || !node.is_built_in_relay());
            stream.settings.is_relayed() && !stays && stream.relay != best.as_ref().map(|node| node.id)
        };
        for stream in self.state.streams().filter(should_move).cloned().collect::<Vec<_>>() {
            let (relay, name) = best.as_ref().map(|node| (node.id, node.name.clone())).unzip();
            self.changes.push(Change::StreamMoved { name: stream.name.clone(), relay: name });
            self.state.streams.insert(stream.id, Stream { relay, is_relay_settled: false, ..stream }.into());
        }
    }

    fn stream(&self, name: &StreamName) -> Result<&Stream, PolicyError> {
        self.require_local(name.domain())?;
        self.state.stream_named(name).ok_or_else(|| PolicyError::NoSuchStream(name.clone()))
    }

    /// Another domain's members are not known here until a grant names them.
    fn require_grantee(&self, who: &Principal) -> Result<(), PolicyError> {
        if who.domain() != self.state.domain() {
            return self
                .state
                .partner(who.domain())
                .map(drop)
                .ok_or_else(|| PolicyError::UnknownDomain(who.domain().clone()));
        }
        let Principal::Member(name) = who else { return Ok(()) };
        match self.state.node_named(name) {
            None if self.state.partner_named(name).is_none() => Err(PolicyError::NoSuchMember(name.clone())),
            Some(node) if node.kind.is_server() => Err(PolicyError::IsRelay(name.clone())),
            Some(node) if node.is_admin() => Err(PolicyError::Reserved(name.clone())),
            _ => Ok(()),
        }
    }

    fn require_sound(&self, grant: &Grant) -> Result<(), PolicyError> {
        let Grant { who, action, stream, scope, pin, .. } = grant;
        let is_partner = matches!(who, Principal::Member(name) if self.state.partner_named(name).is_some());
        let is_one_member = matches!(who, Principal::Member(_)) && !is_partner;
        require(pin.is_none() || is_one_member, "only a grant to one member can be pinned")?;
        let is_for_reading = scope.rate.is_some() || scope.pseudonyms.is_some();
        require(
            !is_for_reading || *action == Action::Subscribe,
            "only a grant to subscribe can have a rate or pseudonyms",
        )?;
        require(
            scope.pseudonyms.iter().all(|list| !list.fields.has_special()),
            "$time and $topic cannot be given pseudonyms",
        )?;
        if stream.domain() != self.state.domain() {
            require(
                who.domain() == self.state.domain() && !is_partner,
                "another domain's stream can be granted only to members of this one",
            )?;
            let foreign = self.state.grants.values().filter(|other| other.stream.domain() == stream.domain());
            require(foreign.count() < MAX_SUBGRANTS, "at most 4096 grants can be made on one other domain's streams")?;
            return self.state.require_delegated(grant, self.now);
        }
        if let Some(mesh) = &self.stream(stream)?.settings.mesh {
            self.state.require_fit_for_mesh(&mesh.schema, grant)?;
        }
        require(self.stream(stream)?.settings.carrier.is_none() || !self.state.is_foreign(who), FOR_ONE_DOMAIN)?;
        let is_brokered = self.stream(stream)?.settings.broker.is_some();
        require(!is_brokered || pin.is_none() || who.domain() == stream.domain(), PIN_NEEDS_RELAYS)?;
        match (self.stream(stream)?.settings.rate, scope.rate) {
            (None, Some(_)) => Err(PolicyError::NoRate(stream.clone())),
            (Some(declared), Some(granted)) if granted > declared => Err(PolicyError::RateTooHigh(declared)),
            _ => Ok(()),
        }
    }
}

/// The first six of `bytes`, and a hash that ties them to the name. So no domain can claim the id of another's stream,
/// and with it that stream's logs and cursors.
pub fn stream_id(name: &StreamName, mut bytes: [u8; 16]) -> StreamId {
    let (random, tie) = bytes.split_at_mut(6);
    tie.copy_from_slice(&digest(&[b"sealbus/v1/stream-id", random, name.to_string().as_bytes()]).0[..10]);
    StreamId::from_bytes(bytes)
}

fn numbered(grant: &Grant, id: u64) -> Grant {
    let mut grant = Grant { id, ..grant.clone() };
    grant.scope.pseudonyms.iter_mut().for_each(|pseudonyms| pseudonyms.grant = id);
    grant
}
