//! The state that all of a relay's connections and tasks share.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::RandomState;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use sealbus_model::{NodeId, StreamId, Time};
use sealbus_net::OwnedTask;
use sealbus_net::data::{self, Reader, Writer};
use sealbus_net::socket::{HANDSHAKE_TIMEOUT, within};
use sealbus_net::tls::Acceptor;
use sealbus_node::Agent;
use sealbus_proto::wire::broker::BrokerPolicy;
use sealbus_proto::wire::data::{RelayError, Request, Signal};
use sealbus_proto::wire::enrol::Identity;
use sealbus_proto::wire::management::{LinkReport, StorageReport};
use sealbus_proto::wire::snapshot::{NodeConfig, RelayAssignment, SortedList};
use tokio::sync::watch;

use super::broker_context::BrokerContexts;
use super::carried::{CarriedStream, SyncFailures};
use super::link::Link;
use super::machine::Timer;
use super::trust::TrustedRoots;
use super::turns::Scheduler;

/// The state that a relay's connections and tasks share.
pub struct Service {
    pub(super) this: Weak<Self>,
    pub(super) agent: Agent,
    /// The address that members are told to dial. `None` for a relay with no port of its own.
    pub(super) address: Option<String>,
    pub(super) streams: Mutex<BTreeMap<StreamId, (Arc<CarriedStream>, OwnedTask)>>,
    /// The streams whose logs cannot be opened.
    pub(super) unusable: Mutex<BTreeMap<StreamId, String>>,
    pub(super) applied: Mutex<Applied>,
    pub(super) reported: Mutex<Reported>,
    pub(super) timer: Arc<Timer>,
    pub(super) brokers: BrokerContexts,
    pub(super) links: Mutex<BTreeMap<NodeId, (Arc<Link>, OwnedTask)>>,
    /// Accepts TLS under the present certificate. `None` while the relay trusts no root.
    pub(super) acceptor: Mutex<Option<Acceptor>>,
    /// The roots that `acceptor` trusts. It is updated after `acceptor`.
    pub(super) trust: watch::Sender<Arc<TrustedRoots>>,
    pub(super) failures: SyncFailures,
    pub(super) scheduler: Arc<Scheduler>,
    /// The keyed hash that makes a member's label for relays upstream.
    pub(super) labels: RandomState,
}

/// What the last snapshot left behind, by which the next is known to have changed something.
#[derive(Default)]
pub(super) struct Applied {
    pub(super) config: Option<NodeConfig>,
    /// The keys with which the acceptor was made, and the end of the first overlap of roots that had yet to end.
    pub(super) trusted_with: Option<(Arc<Identity>, Option<Time>)>,
    /// The task that drops an old root at that time.
    pub(super) overlap: Option<OwnedTask>,
    /// The count of whole snapshots, and the authority's epoch, when it was last told the relay's address.
    pub(super) told: Option<(u64, Time)>,
    /// The streams that every snapshot is applied to: their logs could not be used, or a cutoff is awaited.
    pub(super) unsettled: BTreeSet<StreamId>,
    /// The streams that are open, and not carried.
    pub(super) withdrawn: BTreeSet<StreamId>,
}

/// The relay's part of the report to its authority.
#[derive(Default)]
pub(super) struct Reported {
    /// The links as they were last described. `None` until then.
    pub(super) links: Option<Vec<LinkReport>>,
    pub(super) storage: StorageReport,
    /// Whether `storage` has been replaced since.
    pub(super) has_new_storage: bool,
}

impl Applied {
    pub(super) fn carried(&self) -> SortedList<RelayAssignment> {
        self.config.as_ref().map(|config| config.carried.clone()).unwrap_or_default()
    }
}

impl Service {
    pub(super) fn stream(&self, id: StreamId) -> Option<Arc<CarriedStream>> {
        self.streams.lock().get(&id).map(|(carried, _)| carried.clone())
    }

    pub(super) fn link(&self, neighbour: NodeId) -> Option<Arc<Link>> {
        self.links.lock().get(&neighbour).map(|(link, _)| link.clone())
    }

    pub(super) fn link_reports(&self) -> Vec<LinkReport> {
        let report = |(neighbour, (link, _)): (&NodeId, &(Arc<Link>, _))| {
            let (is_down, round_trip) = *link.health.lock();
            LinkReport { neighbour: *neighbour, is_down, round_trip, bytes_sent: link.shaper.bytes_sent.load(Relaxed) }
        };
        self.links.lock().iter().map(report).collect()
    }

    /// Makes one request of a neighbour, on a new connection. Returns its answer, and that connection.
    pub(super) async fn ask(&self, neighbour: NodeId, request: &Request) -> io::Result<(Signal, Reader, Writer)> {
        let link = self.link(neighbour).ok_or_else(|| io::Error::other("there is no link to it"))?;
        if link.health.lock().0 {
            return Err(io::Error::other("the link to it is down"));
        }
        let mut controls = link.controls.subscribe();
        let connected =
            async { controls.wait_for(|all| !all.is_empty()).await.map(|all| all.clone()).map_err(io::Error::other) };
        let controls = within(HANDSHAKE_TIMEOUT, connected).await?;
        let (reader, writer) = match controls.iter().any(|control| control.was_dialled) {
            true => self.dial(&link).await?,
            false => link.request_callback(&controls[controls.len() - 1]).await?,
        };
        data::request(reader, writer, request).await
    }

    pub(super) async fn dial(&self, link: &Link) -> io::Result<(Reader, Writer)> {
        let path = link.facts.lock().path.clone();
        self.agent.connect(&path.ok_or_else(|| io::Error::other("it has no address here"))?).await
    }

    /// Fails unless `peer` is the broker that may act for `member` on this stream.
    pub(super) fn check_proxy(&self, [peer, member]: [NodeId; 2], stream: StreamId) -> Result<(), RelayError> {
        let policy = self.broker_policy(stream)?;
        (policy.proxies.get(&member) == Some(&peer))
            .then_some(())
            .ok_or(RelayError::Denied { policy: policy.stream.policy })
    }

    pub(super) fn broker_policy(&self, stream: StreamId) -> Result<Arc<BrokerPolicy>, RelayError> {
        let snapshot = self.agent.snapshot();
        let mut all = snapshot.config.broker_assignment.iter().flat_map(|assignment| &assignment.broker_policies);
        all.find(|policy| policy.stream.id == stream).cloned().ok_or(RelayError::NotCarried)
    }
}
