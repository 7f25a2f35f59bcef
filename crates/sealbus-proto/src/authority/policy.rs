//! Streams and grants.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::stack::StackRequest;
use sealbus_model::{Action, Grant, NodeName, Principal, Scope, StreamId, StreamName, Time};

use super::draft::{Change, Draft, Refused};
use super::records::{Node, Stream, StreamSettings};
use crate::wire::enrol::NodeKind;
use crate::wire::snapshot::Overflow;

const MIN_LEASE: Duration = Duration::from_secs(1);
const MAX_LEASE: Duration = Duration::from_secs(366 * 86_400);
const MAX_RETENTION: Duration = Duration::from_secs(100 * 366 * 86_400);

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
}

#[derive(Debug, Clone)]
pub struct GrantRequest {
    pub who: Principal,
    pub action: Action,
    pub stream: StreamName,
    pub scope: Scope,
    pub until: Option<Time>,
    pub history: bool,
    /// Whether it takes the place of the holder's other grants for this action on this stream.
    pub replace: bool,
}

impl Draft<'_> {
    pub fn add_stream(&mut self, name: &StreamName, options: &StreamOptions) -> Result<StreamId, Refused> {
        self.require_local(name.domain())?;
        if self.state.stream_named(name).is_some() {
            return Err(Refused::StreamExists(name.clone()));
        }
        let stream = Stream {
            id: StreamId::from_bytes(self.entropy.id()),
            name: name.clone(),
            settings: StreamSettings::default(),
            policy: 0,
            relay: None,
            is_relay_settled: false,
            views_made: 0,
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

    pub fn set_stream(&mut self, name: &StreamName, options: &StreamOptions) -> Result<StreamId, Refused> {
        let mut stream = self.stream(name)?.clone();
        let StreamSettings { stack, lease, retention, rotate_every } = &mut stream.settings;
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
        let blocks_in_vain = options.overflow == Some(Overflow::Block) && !retention.time.is_zero();
        require(!blocks_in_vain, "only a stream that retains for 0 has a queue that can overflow")?;
        if let Some(relay) = &options.relay {
            let node = self.state.node_named(relay).filter(|node| node.kind == NodeKind::Relay);
            stream.relay = Some(node.ok_or_else(|| Refused::NoSuchRelay(relay.clone()))?.id);
            stream.is_relay_settled = true;
            self.changes.push(Change::StreamMoved { name: name.clone(), relay: Some(relay.clone()) });
        }
        self.changes.push(Change::StreamSet { name: name.clone(), settings: stream.settings.clone() });
        let id = stream.id;
        self.state.streams.insert(id, stream.into());
        Ok(id)
    }

    /// Gives every view of the stream a new key.
    pub fn rotate(&mut self, name: &StreamName) -> Result<(), Refused> {
        self.rotate.insert(self.stream(name)?.id);
        self.changes.push(Change::Rotated { stream: name.clone() });
        Ok(())
    }

    /// Making a grant that already exists changes nothing, and returns it.
    pub fn grant(&mut self, request: GrantRequest) -> Result<Grant, Refused> {
        let GrantRequest { who, action, stream, scope, until, history, replace } = request;
        self.stream(&stream)?;
        self.require_grantee(&who)?;
        require(until.is_none_or(|until| until > self.now), "the grant would already have expired")?;
        require(!history || action == Action::Subscribe, "only a grant to subscribe can include history")?;
        let mut grant = Grant { id: self.state.settings.grants_made + 1, who, action, stream, scope, until, history };
        let same = self.state.grants.values().find(|old| ***old == Grant { id: old.id, ..grant.clone() });
        if let Some(same) = same {
            grant.id = same.id;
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
        self.require_few_views().map(|()| grant)
    }

    /// Ends the grants that name `who`, on one stream or on all, and returns them.
    pub fn revoke_grants_of(&mut self, who: &Principal, stream: Option<&StreamName>) -> Result<Vec<Grant>, Refused> {
        stream.map(|stream| self.stream(stream)).transpose()?;
        self.require_grantee(who)?;
        let ended =
            self.revoke_grants(|grant| grant.who == *who && stream.is_none_or(|stream| grant.stream == *stream));
        if ended.is_empty() { Err(Refused::NothingToRevoke(who.seen_from(self.state.domain()))) } else { Ok(ended) }
    }

    pub fn revoke_grant(&mut self, id: u64) -> Result<Grant, Refused> {
        self.revoke_grants(|grant| grant.id == id).pop().ok_or(Refused::NoSuchGrant(id))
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
        let listening =
            self.state.nodes().filter(exists).filter(|node| node.address.is_some() || node.is_built_in_relay());
        let best = listening.min_by_key(|node| (node.is_built_in_relay(), node.name.clone())).cloned();
        let should_move = |stream: &&Stream| {
            let present = stream.relay.and_then(|id| self.state.node(id));
            let stays = present.filter(exists).is_some_and(|node| stream.is_relay_settled || !node.is_built_in_relay());
            !stays && stream.relay != best.as_ref().map(|node| node.id)
        };
        for stream in self.state.streams().filter(should_move).cloned().collect::<Vec<_>>() {
            let (relay, name) = best.as_ref().map(|node| (node.id, node.name.clone())).unzip();
            self.changes.push(Change::StreamMoved { name: stream.name.clone(), relay: name });
            self.state.streams.insert(stream.id, Stream { relay, is_relay_settled: false, ..stream }.into());
        }
    }

    fn stream(&self, name: &StreamName) -> Result<&Stream, Refused> {
        self.require_local(name.domain())?;
        self.state.stream_named(name).ok_or_else(|| Refused::NoSuchStream(name.clone()))
    }

    fn require_grantee(&self, who: &Principal) -> Result<(), Refused> {
        self.require_local(who.domain())?;
        let Principal::Member(name) = who else { return Ok(()) };
        match self.state.node_named(name) {
            None => Err(Refused::NoSuchMember(name.clone())),
            Some(node) if node.kind == NodeKind::Relay => Err(Refused::IsRelay(name.clone())),
            Some(node) if node.is_admin() => Err(Refused::Reserved(name.clone())),
            Some(_) => Ok(()),
        }
    }
}

fn require(condition: bool, otherwise: &'static str) -> Result<(), Refused> {
    if condition { Ok(()) } else { Err(Refused::Invalid(otherwise)) }
}
