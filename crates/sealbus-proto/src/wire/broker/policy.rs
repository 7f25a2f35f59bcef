//! TODO

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sealbus_crypto::{PseudonymKeys, Secret};
use sealbus_model::{NodeId, NodeName, RoleName, Shape, StreamId, Time, View, ViewId};
use serde::{Deserialize, Serialize};

use crate::wire::snapshot::{AccessInterval, StreamFacts, WithdrawnInterval};

/// The part of a charter that only a broker has.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerAssignment {
    pub attested_until: Time,
    #[serde(rename = "mandates")]
    pub broker_policies: Vec<Arc<BrokerPolicy>>,
    pub transits: Vec<Transit>,
}

/// Who may read what, of one of this domain's streams.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerPolicy {
    pub stream: StreamFacts,
    pub views: BTreeMap<ViewId, View>,
    pub readers: BTreeMap<NodeId, Arc<Reader>>,
    /// For each member of another domain, the one broker process there that may speak for it.
    pub proxies: BTreeMap<NodeId, NodeId>,
    pub pseudonym_keys: PseudonymKeys,
    /// Seals the positions that subscribers keep, which would show how many events they were not sent.
    pub place_key: Secret,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reader {
    #[serde(rename = "holds")]
    pub intervals: Vec<AccessInterval>,
    pub withdrawn: Vec<WithdrawnInterval>,
    pub granted_since: u64,
    pub until: Option<Time>,
    /// For a member of another domain: what an event's shares may name it by.
    pub foreign: Option<(NodeName, BTreeSet<RoleName>)>,
}

/// Another domain's stream, which this broker fetches for its own domain's members and for nobody else.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transit {
    pub stream: StreamId,
    pub origin: NodeId,
    pub shape: Option<Shape>,
    pub members: BTreeSet<NodeId>,
}

impl Reader {
    /// Holds overlap only where history was granted later, and the full view then has the least number.
    pub(crate) fn view_at(&self, policy: u64) -> Option<ViewId> {
        self.intervals.iter().filter(|interval| interval.covers(policy)).map(|interval| interval.view).min()
    }
}
