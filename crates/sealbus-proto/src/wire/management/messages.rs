//! The messages on an established management link.

use std::sync::Arc;

use bytes::Bytes;
use sealbus_crypto::module::Misbehaviour;
use sealbus_crypto::{Digest, KeyId};
use sealbus_model::{FixedBytes, NodeId, StreamId, Time};
use serde::{Deserialize, Serialize};

use super::report::{Report, Traffic};
use crate::wire::attest::{AttestationClaim, Evidence};
use crate::wire::enrol::KeyChange;
#[cfg(feature = "full")]
use crate::wire::mesh::{KeyServerReply, KeyServerRequest};
use crate::wire::partner::FederationUpdate;
#[cfg(feature = "full")]
use crate::wire::snapshot::Delta;
use crate::wire::snapshot::{ListedRun, PolicyHead, RunEnd, Snapshot};

/// The least time between two alarms about one fault. A repeat sooner than this is neither sent nor recorded.
pub const ALARM_INTERVAL: std::time::Duration = std::time::Duration::from_secs(60);
/// The largest message to an authority.
pub const MAX_MESSAGE_BYTES: usize = 32 << 20;
/// The largest message from a node's own authority. A relay's snapshot grows with its streams' tenants.
pub const MAX_SNAPSHOT_BYTES: usize = 512 << 20;
/// The most recovery copies that one node holds. Each is of a different epoch of the authority's history.
pub const MAX_RECOVERY_COPIES: usize = 4;
/// The size of the pieces in which a module travels, so that snapshots can pass between them on a slow link.
pub const MODULE_PIECE_BYTES: usize = 32 << 10;

/// A message from a node to its authority.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToAuthority {
    /// The latest head that the node holds. It is the first message of each connection.
    Head(Option<PolicyHead>),
    /// From an operator, in place of `Head`: the rest of the connection carries one command, as a stream of bytes.
    Request,
    /// Asks for a snapshot or a delta, which renews the lease. The answer repeats `request`.
    Refresh {
        request: u64,
    },
    Report(Report),
    /// The last report with only its revision changed.
    Confirm {
        revision: u64,
    },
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
    /// From a publisher: runs of its home that the authority has yet to hear of, or to hear the end of.
    Runs {
        stream: StreamId,
        runs: Vec<ListedRun>,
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
        /// The publisher's keys from which it was made.
        #[serde(default)]
        made_from: Option<KeyId>,
    },
    /// The node's newest keys, in answer to a snapshot that names others.
    KeyChange(Arc<KeyChange>),
    /// The node has saved a snapshot for these keys, so it no longer needs the certificate before.
    KeysInUse(KeyId),
    /// Reports a module that has misbehaved on this node.
    Alarm {
        module: String,
        misbehaviour: Misbehaviour,
    },
    /// From a child authority or a peer: its latest federation update.
    #[serde(rename = "Bulletin")]
    FederationUpdate(Arc<FederationUpdate>),
    /// From a broker: asks for a nonce, which a snapshot then brings.
    Challenge {
        token: FixedBytes<16>,
    },
    /// From a broker: its answer to a challenge. A trusted broker has no evidence.
    Attest {
        claim: Arc<AttestationClaim>,
        evidence: Option<Evidence>,
    },
    /// From a mesh peer: a request to the key server.
    #[cfg(feature = "full")]
    Mesh(KeyServerRequest),
    /// An answer to `Recall`. The node sends one for each recovery copy that it holds.
    RecoveryCopy(Bytes),
    /// The node's traffic since the last such message. It comes before each `Refresh`, and in answer to
    /// `ReportTraffic`.
    Traffic(Vec<Traffic>),
}

/// A message from an authority to a node.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum FromAuthority {
    /// The node's rights, keys and routes. `answers` is the number of the `Refresh` that asked for them, if one did.
    Snapshot { snapshot: Arc<Snapshot>, answers: Option<u64> },
    /// What has changed since the last snapshot or delta on this connection. A broker is sent only snapshots.
    #[cfg(feature = "full")]
    Delta { delta: Box<Delta>, answers: Option<u64> },
    /// Part of the module parcel that `Fetch` asked for.
    ModulePiece { hash: Digest, offset: u64, piece: Bytes, is_last: bool },
    /// Tells the node to begin a pad exchange. It is the last message under this generation's key.
    Switch,
    #[cfg(feature = "full")]
    Mesh(KeyServerReply),
    /// A recovery copy for the node to save, in place of any earlier one of the same epoch or else at its end.
    Keep { epoch: Time, recovery_copy: Bytes, is_appended: bool },
    /// From an authority in recovery: asks for the recovery copies that the node holds.
    Recall,
    /// The answer to a `Refresh` while the authority is in recovery. A snapshot follows when that ends.
    Recovering {
        /// Whether the node's head lacks a revocation. It then begins no run, since its keys may be a revoked reader's.
        is_behind: bool,
    },
    /// Asks for the node's `Traffic`.
    #[serde(rename = "Tally")]
    ReportTraffic,
}
