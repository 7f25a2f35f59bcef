//! The management link, between a node and its authority.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_crypto::backup::Sealed;
use sealbus_crypto::exchange::Share;
use sealbus_crypto::module::Misbehaviour;
use sealbus_crypto::{Digest, Stack};
use sealbus_model::{FixedBytes, NodeId, NodeName, RunId, StreamId, Time, ViewId};
use serde::{Deserialize, Serialize};

use super::attest::{Claim, Evidence};
use super::enrol::NodeKeys;
use super::mesh::{Answer, PeerReport, Question};
use super::partner::FederationUpdate;
use super::routing::{Duty, Need};
use super::snapshot::{RunEnd, Snapshot};

/// The least time between two alarms about one fault. A repeat sooner than this is neither sent nor recorded.
pub const ALARM_INTERVAL: std::time::Duration = std::time::Duration::from_secs(60);
/// Bytes in one message.
pub const MAX_MESSAGE_BYTES: usize = 32 << 20;
/// At one node, each of another life.
pub const MAX_RECOVERY_COPIES: usize = 4;
/// Publishers, and subscriptions, that one process reports.
pub const MAX_REPORTED: usize = 1024;
/// A module travels in pieces, so that snapshots can pass between them on a slow link.
pub const MODULE_PIECE_BYTES: usize = 32 << 10;

const MAGIC: &[u8; 3] = b"SBM";
const VERSION: u8 = 2;

/// What a node sends in clear before the handshake, to say which pad keys it. It is also the Noise prologue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Greeting {
    pub purpose: Purpose,
    pub node: NodeId,
    pub generation: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Keyed by the pad in an invite.
    Join = 0,
    /// Keyed by the pad that joining made.
    Link = 1,
    /// No handshake follows, but a pad conversation.
    Pad = 2,
}

impl Greeting {
    pub const BYTES: usize = 25;

    pub fn encode(&self) -> Vec<u8> {
        [MAGIC.as_slice(), &[VERSION, self.purpose as u8], self.node.as_bytes(), &self.generation.to_be_bytes()]
            .concat()
    }

    pub fn decode(bytes: &[u8; Self::BYTES]) -> Result<Self, HandshakeError> {
        let decoded = || {
            let ([VERSION, purpose], rest) = bytes.strip_prefix(MAGIC)?.split_first_chunk()? else { return None };
            let (node, generation) = rest.split_first_chunk()?;
            Some(Self {
                purpose: *[Purpose::Join, Purpose::Link, Purpose::Pad].get(usize::from(*purpose))?,
                node: NodeId::from_bytes(*node),
                generation: u32::from_be_bytes(generation.try_into().ok()?),
            })
        };
        decoded().ok_or(HandshakeError::Version)
    }
}

/// Why an authority will not talk. It is sent in clear, as one byte, so it may explain but must change no state.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum HandshakeError {
    #[error("the authority there does not know this node or its pad")]
    Unknown = 1,
    #[error("this invite has already been used")]
    Spent = 2,
    #[error("this invite has expired, or its authority was restored from a backup")]
    Expired = 3,
    #[error("this invite has been withdrawn")]
    Withdrawn = 4,
    #[error("the two ends speak different versions of the protocol; upgrade the one with the older release of Sealbus")]
    Version = 5,
    #[error("this node's pad is out of step with the authority's, whose `status` shows an alarm if that lasts")]
    Unsettled = 6,
}

impl HandshakeError {
    /// `None` for zero, which means "go on".
    pub fn from_byte(byte: u8) -> Option<Self> {
        let known = [Self::Unknown, Self::Spent, Self::Expired, Self::Withdrawn, Self::Unsettled];
        (byte != 0)
            .then(|| known.into_iter().find(|handshake_error| *handshake_error as u8 == byte).unwrap_or(Self::Version))
    }
}

/// The one message that a joining node sends.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JoinRequest {
    pub share: Share,
    pub keys: NodeKeys,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JoinReply {
    pub share: Share,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToAuthority {
    /// Asks for a snapshot, which renews the lease. The answer repeats `request`.
    Refresh {
        request: u64,
    },
    Report(Report),
    /// From a relay: where it can be reached, if it has a port.
    Listening {
        address: Option<String>,
    },
    /// From a relay: how far a publisher's runs had come when it lost a right.
    Ends {
        stream: StreamId,
        publisher: NodeId,
        closed_policy: u64,
        ends: Vec<RunEnd>,
    },
    /// Asks for a module's parcel, from this byte on.
    Fetch {
        hash: Digest,
        offset: u64,
    },
    /// From a publisher: the key that checks its proofs by an added authenticator.
    ModuleKey {
        stream: StreamId,
        name: Digest,
        key: Bytes,
    },
    Alarm {
        module: String,
        misbehaviour: Misbehaviour,
    },
    /// From a child authority or a peer.
    #[serde(rename = "Bulletin")]
    FederationUpdate(Arc<FederationUpdate>),
    /// From a broker: asks for a nonce, which a snapshot then brings.
    Challenge {
        token: FixedBytes<16>,
    },
    /// From a broker. A trusted one has no evidence.
    Attest {
        claim: Arc<Claim>,
        evidence: Option<Evidence>,
    },
    Mesh(Question),
    /// Answers `Recall`, once for each that the node has.
    #[serde(rename = "Keepsake")]
    RecoveryCopy(Sealed),
    /// Since the last such message. It comes before each `Refresh`, and in answer to `Tally`.
    Traffic(Vec<Traffic>),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum FromAuthority {
    Snapshot {
        snapshot: Arc<Snapshot>,
        answers: Option<u64>,
    },
    ModulePiece {
        hash: Digest,
        offset: u64,
        piece: Bytes,
        is_last: bool,
    },
    /// The last message under this generation's key. The node is to begin a pad conversation.
    Switch,
    Mesh(Answer),
    /// To save in place of any earlier one of the same life. Each restore of the authority begins a life, at that time.
    Keep {
        #[serde(rename = "life")]
        incarnation: Time,
        #[serde(rename = "keepsake")]
        recovery_copy: Sealed,
    },
    /// From a restored authority: asks for those.
    Recall,
    Tally,
}

/// What one process has done on one stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    pub stream: StreamId,
    pub published: Count,
    pub delivered: Count,
    /// Notices of loss.
    pub losses: Count,
    /// Zero if it has not been measured.
    pub latency_micros: Count,
}

/// It has one length whatever its value, which the link would otherwise show of a shaped subscription.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Count(FixedBytes<8>);

impl Count {
    pub fn new(value: u64) -> Self {
        Self(FixedBytes(value.to_be_bytes()))
    }

    pub fn get(self) -> u64 {
        u64::from_be_bytes(self.0.0)
    }
}

/// What one process is really doing.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// The snapshot that everything in the process has put into effect.
    pub revision: u64,
    pub publishing: Vec<RunReport>,
    pub subscribing: Vec<SubscriptionReport>,
    /// From a relay that is running.
    pub links: Option<Vec<LinkReport>>,
    pub peers: Vec<PeerReport>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkReport {
    pub neighbour: NodeId,
    pub is_down: bool,
    pub round_trip: Option<Duration>,
    /// Of streams, to that neighbour, since the relay started.
    pub bytes_sent: u64,
}

/// One route, as its subscriber has found it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PathReport {
    pub relays: Vec<NodeName>,
    pub duty: Duty,
    /// `None` while it is not being read.
    pub is_up: Option<bool>,
    pub has_lied: bool,
    pub batches: u64,
    pub batches_due: u64,
    /// From sealing to arrival, so it includes the difference between two clocks.
    pub latency: Option<Duration>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SubscriptionReport {
    pub stream: StreamId,
    /// The newest under which it has accepted a batch.
    pub stack: Option<Stack>,
    /// The view and key version of that batch.
    #[serde(default)]
    pub key: Option<(ViewId, u32)>,
    pub need: Need,
    pub paths: Vec<PathReport>,
    /// Messages on a carrier that no member of the stream sent.
    pub foreign_messages: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunReport {
    pub stream: StreamId,
    pub run: RunId,
    pub began_at: Time,
    pub policy: u64,
    pub stack: Stack,
    pub key_versions: Vec<(ViewId, u32)>,
    /// How many opaque events each view's field list has kept from it.
    pub withheld: Vec<(ViewId, u64)>,
    pub stage: RunStage,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum RunStage {
    /// No relay has acknowledged any of it.
    Starting,
    Live,
    /// Its signed end has been acknowledged.
    Finished {
        end_sealed_at: Time,
    },
}

impl RunStage {
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Finished { .. })
    }
}
