//! The part of a provisioning bundle that tells a broker whom to serve, and with what.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sealbus_crypto::{PseudonymKeys, Secret};
use sealbus_model::{NodeId, NodeName, RoleName, StreamId, Time, TrafficShape, View, ViewId};
use serde::{Deserialize, Serialize};

use crate::wire::snapshot::{AccessInterval, StreamInfo, WithdrawnInterval};

/// The streams that one broker serves. It appears only inside a provisioning bundle.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerAssignment {
    pub attested_until: Time,
    #[serde(rename = "mandates")]
    pub broker_policies: Vec<Arc<BrokerPolicy>>,
    pub transits: Vec<Transit>,
}

/// The access policy that a broker enforces on one of its own domain's streams.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerPolicy {
    pub stream: StreamInfo,
    pub views: BTreeMap<ViewId, View>,
    pub readers: BTreeMap<NodeId, Arc<BrokerReader>>,
    /// For each member of another domain, the one broker process there that may subscribe on its behalf.
    pub proxies: BTreeMap<NodeId, NodeId>,
    pub pseudonym_keys: PseudonymKeys,
    /// The key that seals the positions which subscribers keep. In clear, a position would show how many events the
    /// subscriber was not sent.
    #[serde(rename = "place_key")]
    pub position_key: Secret,
}

/// One member's read rights, as a broker knows them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerReader {
    #[serde(rename = "holds")]
    pub intervals: Vec<AccessInterval>,
    pub withdrawn: Vec<WithdrawnInterval>,
    /// The policy version since which the member has held some grant without a break.
    pub granted_since: u64,
    /// When the rights expire. `None` if they do not.
    pub until: Option<Time>,
    /// The name and roles by which an event's shares may name the member. `None` for a member of the broker's own
    /// domain.
    pub foreign: Option<(NodeName, BTreeSet<RoleName>)>,
    /// For a reusable invite of the broker's own domain, how many nodes it allows. Each may have one more subscription.
    #[serde(default)]
    pub max_nodes: u32,
}

/// A stream of another domain, which this broker fetches for its own domain's members and for nobody else.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transit {
    pub stream: StreamId,
    /// The broker process in the owner's domain that holds the log.
    pub origin: NodeId,
    pub shape: Option<TrafficShape>,
    pub members: BTreeSet<NodeId>,
}

impl BrokerReader {
    /// The view that the member reads under this policy version. Intervals overlap only where history was granted
    /// later, and the full view then wins, since it has the least number.
    pub(crate) fn view_at(&self, policy: u64) -> Option<ViewId> {
        self.intervals.iter().filter(|interval| interval.covers(policy)).map(|interval| interval.view).min()
    }
}
