//! The settings and public keys of a mesh, and its division of time into epochs.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use sealbus_crypto::Secret;
use sealbus_crypto::mesh::{PublishedParameters, Verifier};
use sealbus_model::mesh::Schema;
use sealbus_model::{Time, View, ViewId};
use serde::{Deserialize, Serialize};

use crate::wire::snapshot::AccessInterval;

/// How long after its epoch something is still accepted, since it may have been resent.
pub const GRACE: Duration = Duration::from_secs(60);

/// The settings that a stream's owner chooses for its mesh.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MeshSettings {
    /// The index: the attributes by which events are routed and keys are restricted.
    pub schema: Schema,
    /// The length of an epoch.
    pub epoch: Duration,
    pub strategy: Strategy,
    /// The most events under one capsule. `None` for as many as a cell has in an epoch.
    pub events_per_capsule: Option<u64>,
}

/// The way in which a parent chooses what to send its children.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Strategy {
    /// A peer sends what matches its own credential to all its children.
    Flooding,
    /// A child gives each of several parents the route key for one part of its range, and is sent only that.
    MultiCredential,
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Flooding => "flooding",
            Self::MultiCredential => "multi-credential",
        })
    }
}

/// The public state of a mesh, which every peer has in its snapshot.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MeshInfo {
    pub settings: MeshSettings,
    /// The generations in use, oldest first. Those before the last serve publishers that have not heard of it.
    pub generations: Vec<Generation>,
    /// The deny list: the secrets of rights that have ended. A peer refuses any claim whose `mark` is a MAC under one
    /// of them.
    pub denied: Vec<Secret>,
}

/// The public half of one of the key server's master keys. Rotation makes a new one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Generation {
    pub number: u32,
    pub epoch: Duration,
    pub parameters: PublishedParameters,
    /// The key that checks the key server's signatures.
    pub verifier: Verifier,
}

/// One period of time, for which the key server issues a set of keys.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Epoch {
    pub generation: u32,
    /// How many epochs of this length have passed since 1970.
    pub number: u64,
}

/// A *term*, which is the scope of a capsule or a subscription key: one epoch, and one version of one view's key. A key
/// opens only capsules of its own term.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct KeyTerm {
    pub epoch: Epoch,
    pub view: ViewId,
    pub key_version: u32,
}

impl MeshInfo {
    pub fn generation(&self, number: u32) -> Option<&Generation> {
        self.generations.iter().find(|generation| generation.number == number)
    }

    /// The present epoch and the next, for which a peer keeps keys.
    pub fn epochs_at(&self, now: Time) -> Vec<Epoch> {
        let present = self.generations.last().map(|generation| generation.epoch_at(now));
        present.into_iter().flat_map(|epoch| [epoch, Epoch { number: epoch.number + 1, ..epoch }]).collect()
    }

    /// The start and end of an epoch. `None` if its generation is unknown.
    pub fn span(&self, epoch: Epoch) -> Option<Range<Time>> {
        Some(self.generation(epoch.generation)?.span(epoch.number))
    }
}

impl Generation {
    pub fn epoch_at(&self, time: Time) -> Epoch {
        let number = time.since(Time::from_unix_nanos(0)).as_nanos() / self.epoch.as_nanos().max(1);
        Epoch { generation: self.number, number: number as u64 }
    }

    pub fn span(&self, number: u64) -> Range<Time> {
        let start = self.epoch.as_nanos().saturating_mul(number.into()).try_into().unwrap_or(i64::MAX);
        Time::from_unix_nanos(start)..Time::from_unix_nanos(start) + self.epoch
    }
}

/// The events that a reader's grants covered during one of its access intervals.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entitlement {
    #[serde(rename = "hold")]
    pub interval: AccessInterval,
    pub granted: View,
    /// When the interval ended. `None` while it lasts.
    pub closed_at: Option<Time>,
}
