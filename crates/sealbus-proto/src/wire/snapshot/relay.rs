//! A relay's part of a snapshot.

use std::collections::BTreeMap;

use bytes::Bytes;
use sealbus_model::{NodeId, Time};
use serde::{Deserialize, Serialize};

use super::interval::{AccessInterval, WithdrawnInterval};
use super::runs::CutoffRequest;
use super::stream::StreamInfo;
use crate::wire::routing::Feed;

/// The access lists and routes with which a relay carries one stream.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RelayAssignment {
    pub stream: StreamInfo,
    /// The members that may publish, each with when its right expires, if it does.
    pub publishers: Vec<(NodeId, Option<Time>)>,
    /// Each publisher's policy, encrypted to it. A stream with very many publishers has it for only some.
    #[serde(default)]
    pub policies: BTreeMap<NodeId, Bytes>,
    pub readers: Vec<CarriedReader>,
    #[serde(rename = "awaited_ends")]
    pub cutoff_requests: Vec<CutoffRequest>,
    pub feeds: Vec<Feed>,
}

/// One member's read rights, as a relay knows them: enough to prune batches, and no keys.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CarriedReader {
    pub id: NodeId,
    pub until: Option<Time>,
    #[serde(rename = "holds")]
    pub intervals: Vec<AccessInterval>,
    #[serde(default)]
    pub withdrawn: Vec<WithdrawnInterval>,
    /// Whether it is the stream's owner, who may ask for batches unpruned.
    pub is_owner: bool,
}
