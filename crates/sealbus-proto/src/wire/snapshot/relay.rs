//! TODO

use sealbus_model::{NodeId, Time};
use serde::{Deserialize, Serialize};

use super::interval::{AccessInterval, WithdrawnInterval};
use super::runs::AwaitedEnds;
use super::stream::StreamFacts;
use crate::wire::routing::Feed;

/// What a relay needs to carry one stream.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RelayAssignment {
    pub stream: StreamFacts,
    pub publishers: Vec<(NodeId, Option<Time>)>,
    pub readers: Vec<CarriedReader>,
    pub awaited_ends: Vec<AwaitedEnds>,
    pub feeds: Vec<Feed>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CarriedReader {
    pub id: NodeId,
    pub until: Option<Time>,
    #[serde(rename = "holds")]
    pub intervals: Vec<AccessInterval>,
    #[serde(default)]
    pub withdrawn: Vec<WithdrawnInterval>,
    /// The stream's owner, who may ask for batches unpruned.
    pub is_owner: bool,
}
