//! Who may use a stream at this relay, and how much of it each is sent.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_model::{Bandwidth, NodeId, Rate, Time};

use crate::wire::data::{RelayError, SubscribeRequest};
use crate::wire::demand::{Demand, Lane};
use crate::wire::snapshot::{CarriedPublisher, CarriedReader, RelayAssignment, SortedList, StreamInfo};

/// A relay's assignment for one stream, arranged for checking requests.
#[derive(Debug)]
pub(super) struct AccessTable {
    pub(super) policy: u64,
    pub(super) bandwidth: Option<Bandwidth>,
    pub(super) late_arrival_window: Duration,
    /// The stream's settings, and when its lease ends. `None` while it is not carried.
    lease: Option<(StreamInfo, Time)>,
    /// A count of updates, by which a requester's demand is known to be stale.
    version: u64,
    publishers: SortedList<CarriedPublisher>,
    readers: SortedList<CarriedReader>,
    /// For each upstream route, the relays that may fetch it, and whether capacity is reserved for each.
    feeds: BTreeMap<Vec<NodeId>, BTreeMap<NodeId, bool>>,
}

/// A subscriber or a neighbouring relay, with what it has asked for.
#[derive(Debug, Clone)]
pub struct Requester {
    id: NodeId,
    upstream: Vec<NodeId>,
    rate: Option<Rate>,
    lanes: Vec<Lane>,
    is_unpruned: bool,
    is_relay: bool,
    demand: Arc<Demand>,
    is_reserved: bool,
    checked_version: u64,
}

impl Requester {
    pub fn new(id: NodeId, start: &SubscribeRequest) -> Self {
        Self {
            id,
            upstream: start.upstream.clone(),
            rate: start.rate,
            lanes: start.lanes.clone(),
            is_unpruned: start.unpruned,
            is_relay: start.demand.is_some(),
            demand: start.demand.clone().unwrap_or_default().into(),
            is_reserved: false,
            checked_version: 0,
        }
    }

    /// What the requester wants, as of the last check. It is the same `Arc` for as long as it does not change.
    pub fn demand(&self) -> &Arc<Demand> {
        &self.demand
    }

    /// Whether link capacity is reserved for this relay, as of the last check.
    pub fn is_reserved(&self) -> bool {
        self.is_reserved
    }

    /// Replaces a relay's demand. It is an error for a member, whose demand follows from its grants.
    pub fn renew(&mut self, demand: Demand) -> Result<(), RelayError> {
        self.is_relay.then(|| self.demand = demand.into()).ok_or(RelayError::Malformed)
    }
}

impl AccessTable {
    /// The table of a stream that is not carried.
    pub(super) fn empty() -> Self {
        let (policy, bandwidth, late_arrival_window, version, publishers, readers, feeds) = Default::default();
        Self { policy, bandwidth, late_arrival_window, lease: None, version, publishers, readers, feeds }
    }

    pub(super) fn new(assignment: &RelayAssignment, issued_at: Time, earlier: &Self) -> Self {
        let feeds =
            assignment.feeds.iter().map(|feed| (feed.upstream.clone(), feed.downstream.iter().copied().collect()));
        Self {
            policy: assignment.stream.policy,
            bandwidth: assignment.stream.bandwidth,
            late_arrival_window: assignment.stream.late_arrival_window(),
            lease: Some((assignment.stream.clone(), assignment.stream.lease_end(issued_at))),
            version: earlier.version + 1,
            publishers: assignment.publishers.clone(),
            readers: assignment.readers.clone(),
            feeds: feeds.collect(),
        }
    }

    pub(super) fn renew(&mut self, issued_at: Time) {
        self.lease.iter_mut().for_each(|(stream, end)| *end = stream.lease_end(issued_at));
    }

    pub(super) fn withdraw(&mut self) {
        self.lease = None;
    }

    pub(super) fn check_publisher(&self, publisher: NodeId, now: Time) -> Result<(), RelayError> {
        self.check_lease(now)?;
        self.check_right(self.publishers.get(publisher).map(|own| own.until), now)
    }

    pub(super) fn check_requester(&self, requester: &mut Requester, now: Time) -> Result<(), RelayError> {
        self.check_lease(now)?;
        let downstream = self.feeds.get(&requester.upstream);
        if requester.is_relay {
            requester.is_reserved = *downstream.and_then(|all| all.get(&requester.id)).ok_or(RelayError::NoRoute)?;
            return Ok(());
        }
        let reader = self.readers.get(requester.id);
        self.check_right(reader.map(|reader| reader.until), now)?;
        downstream.ok_or(RelayError::NoRoute)?;
        if let Some(reader) = reader.filter(|_| requester.checked_version != self.version) {
            let demand = match requester.is_unpruned && reader.is_owner {
                true => Demand::everything(),
                false => Demand::of_reader(reader, &requester.lanes, self.policy, requester.rate),
            };
            if *requester.demand != demand {
                requester.demand = demand.into();
            }
            requester.checked_version = self.version;
        }
        Ok(())
    }

    pub(super) fn has_publisher(&self, id: NodeId) -> bool {
        self.publishers.get(id).is_some()
    }

    /// The latest policy version that concerns a publisher, and that policy as it is sealed to it.
    pub(super) fn policy_for(&self, id: NodeId) -> (u64, Option<&Bytes>) {
        let own = self.publishers.get(id);
        (own.and_then(|own| own.due).unwrap_or(self.policy), own.and_then(|own| own.policy.as_ref()))
    }

    /// Whether it has a publisher that an earlier table lacked.
    pub(super) fn has_publisher_beyond(&self, earlier: &Self) -> bool {
        self.publishers.not_shared_with(&earlier.publishers).any(|own| !earlier.has_publisher(own.id))
    }

    pub(super) fn may_read_log(&self, id: NodeId) -> bool {
        self.readers.get(id).is_some() || self.feeds.get([].as_slice()).is_some_and(|all| all.contains_key(&id))
    }

    pub(super) fn check_lease(&self, now: Time) -> Result<(), RelayError> {
        let (_, end) = self.lease.as_ref().ok_or(RelayError::NotCarried)?;
        (now < *end).then_some(()).ok_or(RelayError::LeaseEnded)
    }

    /// Checks a member's right. `right` is `None` if it has none, and otherwise says when it expires, if it does.
    fn check_right(&self, right: Option<Option<Time>>, now: Time) -> Result<(), RelayError> {
        let holds = right.is_some_and(|until| until.is_none_or(|until| now < until));
        holds.then_some(()).ok_or(RelayError::Denied { policy: self.policy })
    }
}
