//! The mesh: what its members are told in snapshots, what they ask of the key server, and what they send each other.

mod keys;
mod peers;
mod signed;

use std::fmt;
use std::ops::Range;
use std::time::Duration;

pub use keys::{Answer, Directory, Issue, IssuedTicket, KeyRefusal, KeyRequest, Question, Tree, VirtualPeerKeys, Wish};
pub use peers::{Announcement, Frame, Ledger, MAX_GREETING_BYTES, Message, Sieve, Verdict, Want};
use sealbus_crypto::mesh::{PublishedParameters, Verifier};
use sealbus_crypto::{Secret, digest};
use sealbus_model::mesh::Schema;
use sealbus_model::{Action, FixedBytes, NodeId, StreamId, Time, View, ViewId};
use serde::{Deserialize, Serialize};
pub use signed::{Application, Claim, Doubt, Licence, Pass, Signed, Statement, Ticket, Token, mark};

use super::is_address;
use super::snapshot::AccessInterval;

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

/// Chosen by a process, and told only to its authority.
pub type Nonce = FixedBytes<16>;

/// The pseudonym of one publisher or subscription, and a publisher's run too. No other member can bring it about.
pub fn peer_id(member: NodeId, nonce: &Nonce) -> NodeId {
    let hash = digest(&[b"sealbus/v1/mesh/peer", member.as_bytes(), &nonce.0]);
    NodeId::from_bytes(*hash.0.first_chunk().expect("a digest has 32 bytes"))
}

/// A publisher's nonce commits to its key, so that it cannot show peers two keys for one run.
pub fn publisher_nonce(salt: &Nonce, key: &Verifier) -> Nonce {
    let hash = digest(&[b"sealbus/v1/mesh/publisher", &salt.0, &super::encode(key)]);
    FixedBytes(*hash.0.first_chunk().expect("a digest has 32 bytes"))
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    pub id: NodeId,
    #[serde(deserialize_with = "address")]
    pub address: String,
}

fn address<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Some(String::deserialize(deserializer)?)
        .filter(|text| is_address(text))
        .ok_or(serde::de::Error::custom("no address"))
}

/// One publisher or subscription. The directory is made of these.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerReport {
    pub stream: StreamId,
    pub nonce: Nonce,
    pub address: String,
    pub action: Action,
    /// Its virtual peers that have found their places.
    #[serde(rename = "seats")]
    pub virtual_peers: Vec<VirtualPeerReport>,
    pub children: u32,
    pub counters: Counters,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct VirtualPeerReport {
    pub tree: u8,
    /// `None` for a root, which publishers send to.
    pub parent: Option<NodeId>,
    /// A root's is 1.
    pub depth: u32,
    pub children: u32,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    /// Sealed, by a publisher; or by all publishers, as far as a subscriber has been told.
    pub events: u64,
    /// Those among them that were the first under their capsule.
    pub capsules: u64,
    /// Events that matched one of its credentials.
    pub received: u64,
    /// Events that it was sent although they matched none.
    pub false_positives: u64,
    pub duplicates: u64,
    pub forwarded: u64,
    /// Frames that were forged, malformed, expired, denied or over a quota.
    pub rejected: u64,
    /// For routing and joining.
    pub pairings: u64,
    /// Parents that it lost or left.
    pub repairs: u64,
}

impl Counters {
    /// The share of events that needed no new capsule.
    pub fn hit_rate(&self) -> Option<f64> {
        (self.events > 0).then(|| self.events.saturating_sub(self.capsules) as f64 / self.events as f64)
    }
}
