//! TODO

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

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MeshSettings {
    pub schema: Schema,
    pub epoch: Duration,
    pub strategy: Strategy,
    /// `None` for as many as a cell has in an epoch.
    pub events_per_capsule: Option<u64>,
}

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

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MeshFacts {
    pub settings: MeshSettings,
    /// Oldest first. Those before the last serve publishers that have not heard of it.
    pub generations: Vec<Generation>,
    /// The deny list: the secrets behind the marks of rights that have ended.
    pub denied: Vec<Secret>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Generation {
    pub number: u32,
    pub epoch: Duration,
    pub parameters: PublishedParameters,
    pub verifier: Verifier,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Epoch {
    pub generation: u32,
    /// Counted from 1970.
    pub number: u64,
}

/// The label that every capsule and every subscription key has.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Term {
    pub epoch: Epoch,
    pub view: ViewId,
    pub key_version: u32,
}

impl MeshFacts {
    pub fn generation(&self, number: u32) -> Option<&Generation> {
        self.generations.iter().find(|generation| generation.number == number)
    }

    /// The present epoch and the next, which a peer keeps keys for.
    pub fn epochs_at(&self, now: Time) -> Vec<Epoch> {
        let present = self.generations.last().map(|generation| generation.epoch_at(now));
        present.into_iter().flat_map(|epoch| [epoch, Epoch { number: epoch.number + 1, ..epoch }]).collect()
    }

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

/// What a reader's grants came to during one of its holds.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entitlement {
    #[serde(rename = "hold")]
    pub interval: AccessInterval,
    pub granted: View,
    pub closed_at: Option<Time>,
}
