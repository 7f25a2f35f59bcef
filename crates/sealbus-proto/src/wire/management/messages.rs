//! TODO

use std::sync::Arc;

use bytes::Bytes;
use sealbus_crypto::Digest;
use sealbus_crypto::backup::Sealed;
use sealbus_crypto::module::Misbehaviour;
use sealbus_model::{FixedBytes, NodeId, StreamId, Time};
use serde::{Deserialize, Serialize};

use super::report::{Report, Traffic};
use crate::wire::attest::{Claim, Evidence};
use crate::wire::mesh::{Answer, Question};
use crate::wire::partner::FederationUpdate;
use crate::wire::snapshot::{RunEnd, Snapshot};

/// The least time between two alarms about one fault. A repeat sooner than this is neither sent nor recorded.
pub const ALARM_INTERVAL: std::time::Duration = std::time::Duration::from_secs(60);
/// Bytes in one message.
pub const MAX_MESSAGE_BYTES: usize = 32 << 20;
/// At one node, each of another life.
pub const MAX_RECOVERY_COPIES: usize = 4;
/// A module travels in pieces, so that snapshots can pass between them on a slow link.
pub const MODULE_PIECE_BYTES: usize = 32 << 10;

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
