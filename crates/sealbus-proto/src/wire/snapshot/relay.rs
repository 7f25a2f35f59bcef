//! A relay's part of a snapshot.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use sealbus_crypto::Secret;
use sealbus_model::{NodeId, NodeName, StreamId, TagPath, Time, ViewId};
use serde::{Deserialize, Serialize};

use super::interval::{AccessInterval, WithdrawnInterval};
use super::list::{Keyed, SortedList};
use super::partitions::Erasure;
use super::path::Path;
use super::runs::CutoffRequest;
use super::stream::StreamInfo;
use crate::wire::carrier::CarrierAccess;
use crate::wire::routing::Feed;

/// The access lists and routes with which a relay carries one stream.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RelayAssignment {
    pub stream: StreamInfo,
    pub publishers: SortedList<CarriedPublisher>,
    /// The id of the stream's latest narrowing or rotation, after which earlier policies must not be offered.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub narrowing: Option<u64>,
    pub readers: SortedList<CarriedReader>,
    #[serde(rename = "awaited_ends")]
    pub cutoff_requests: Vec<CutoffRequest>,
    pub feeds: Vec<Feed>,
    #[serde(default)]
    pub copying: Copying,
    /// Set at the relay through which other domains read a stream that JetStream keeps.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bridge: Option<Bridge>,
    #[serde(default, skip_serializing_if = "SortedList::is_empty")]
    pub erasures: SortedList<Erasure>,
}

/// One member's right to publish, as a relay knows it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "PublisherTuple", into = "PublisherTuple")]
pub struct CarriedPublisher {
    pub id: NodeId,
    /// When its right expires, if it does.
    pub until: Option<Time>,
    /// The latest policy version that concerns it. `None` stands for the stream's own.
    pub due: Option<u64>,
    /// That policy, encrypted to it. A stream with very many publishers has it for only some.
    pub policy: Option<Bytes>,
}

/// The encoding of a [`CarriedPublisher`]. A lease of version 1 has the first two fields only.
#[derive(Serialize, Deserialize)]
struct PublisherTuple(NodeId, Option<Time>, #[serde(default)] Option<u64>, #[serde(default)] Option<Bytes>);

impl From<PublisherTuple> for CarriedPublisher {
    fn from(PublisherTuple(id, until, due, policy): PublisherTuple) -> Self {
        Self { id, until, due, policy }
    }
}

impl From<CarriedPublisher> for PublisherTuple {
    fn from(CarriedPublisher { id, until, due, policy }: CarriedPublisher) -> Self {
        Self(id, until, due, policy)
    }
}

impl Keyed for CarriedPublisher {
    type Key = NodeId;

    fn key(&self) -> NodeId {
        self.id
    }
}

/// How a relay reads a stream from its carrier.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bridge {
    pub via: Arc<CarrierAccess>,
    /// The views that may be read, each with the id that stands for it at the head of a route.
    pub views: Vec<(NodeId, ViewId)>,
}

/// The relays that one relay's log copies from, and those that copy from it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Copying {
    pub sources: Vec<CopySource>,
    pub copiers: BTreeSet<NodeId>,
    /// When the log was told to move to its copiers, if it was. Once they have all of it, it takes no more.
    pub moving_since: Option<Time>,
    /// The stream's latest erasures, encrypted to each copier.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub erasures: BTreeMap<NodeId, Bytes>,
    /// The key with which this relay opens those of its sources. `None` unless the stream is partitioned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub erasure_key: Option<Secret>,
}

/// A relay from whose log another copies what it lacks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopySource {
    pub id: NodeId,
    pub name: NodeName,
    /// How to dial it if the two have no link. `None` for another domain's relay.
    pub path: Option<Path>,
    /// Whether to copy every publisher's batches, and not only those of the publishers that are assigned here.
    pub is_whole: bool,
    /// Whether its log is being moved here.
    pub is_moving: bool,
    /// Whether to wait, because the source has yet to report a cutoff. Until then, subscribers would refuse its batches
    /// from any other relay.
    pub is_paused: bool,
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
    /// The paths of each part that its intervals name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<(u64, Vec<TagPath>)>,
}

impl Keyed for RelayAssignment {
    type Key = StreamId;

    fn key(&self) -> StreamId {
        self.stream.id
    }
}

impl Keyed for CarriedReader {
    type Key = NodeId;

    fn key(&self) -> NodeId {
        self.id
    }
}
