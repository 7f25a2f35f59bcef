//! Between a peer and its key server, on the management link.

use std::sync::Arc;

use bytes::Bytes;
use sealbus_crypto::Secret;
use sealbus_crypto::certificate::{Certificate, CertifiedKeys};
use sealbus_crypto::mesh::{NodeKey, SubscriptionKey, Verifier};
use sealbus_model::StreamId;
use sealbus_model::mesh::Credential;
use serde::{Deserialize, Serialize};

use super::{Contact, Epoch, Nonce, Pass, PeerReport, Signed, Term, Ticket, Token};

/// Questions are numbered by each peer, and an answer repeats the number.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Question {
    Keys(Arc<KeyRequest>),
    /// For a peer that is in its process's report.
    Directory {
        nonce: Nonce,
        number: u64,
    },
    /// What this member's other processes have reported.
    OwnPeers,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyRequest {
    pub nonce: Nonce,
    pub number: u64,
    pub stream: StreamId,
    pub address: String,
    pub link_keys: CertifiedKeys,
    pub wish: Wish,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wish {
    Tickets {
        key: Verifier,
        /// With the key, it gives the nonce.
        salt: Nonce,
        epochs: Vec<Epoch>,
    },
    /// Seat keys for each credential in each of `epochs`, and subscription keys for each term.
    Keys { credentials: Vec<Credential>, epochs: Vec<Epoch>, terms: Vec<Term> },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Answer {
    Keys { nonce: Nonce, number: u64, issue: Result<Arc<Issue>, KeyRefusal> },
    Directory { nonce: Nonce, number: u64, directory: Directory },
    OwnPeers(Vec<PeerReport>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum KeyRefusal {
    #[error("its grants do not allow what it asked for")]
    NotGranted,
    #[error("its grants on this stream are too many for a mesh; an administrator can replace them with fewer")]
    TooLarge,
}

/// What was asked for, without any epoch or term that is too old, too far ahead or not the member's.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Issue {
    pub pass: Signed<Pass>,
    /// It names the peer, and not the member.
    pub certificate: Certificate,
    pub tickets: Vec<IssuedTicket>,
    #[serde(rename = "seats")]
    pub virtual_peers: Vec<(Epoch, Vec<VirtualPeerKeys>)>,
    pub keys: Vec<(Term, Vec<SubscriptionKey>)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct IssuedTicket {
    pub ticket: Signed<Ticket>,
    /// What the ticket commits to.
    pub advertisement: Bytes,
}

/// For one credential in one epoch.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct VirtualPeerKeys {
    /// `None` for a root, which matches everything.
    pub route: Option<NodeKey>,
    pub join: NodeKey,
    pub token: Signed<Token>,
    pub token_secret: Secret,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Directory {
    /// Some subscribers may be missing from it for a few seconds, as after the loss of a root.
    pub is_unsettled: bool,
    pub publishers: Vec<Contact>,
    pub trees: Vec<Tree>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tree {
    pub roots: Vec<Contact>,
    /// Picked at random, for a join to begin at.
    pub entry: Option<Contact>,
}
