//! The messages between a peer and its key server, on the management link.

use std::sync::Arc;

use bytes::Bytes;
use sealbus_crypto::Secret;
use sealbus_crypto::certificate::{Certificate, CertifiedKeys};
use sealbus_crypto::mesh::{NodeKey, SubscriptionKey, Verifier};
use sealbus_model::StreamId;
use sealbus_model::mesh::Credential;
use serde::{Deserialize, Serialize};

use super::{Contact, Epoch, KeyTerm, Pass, PeerNonce, PeerReport, Signed, Ticket, Token};

/// A peer's request to the key server. Each peer numbers its requests, and an answer repeats the number.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum KeyServerRequest {
    Keys(Arc<KeyRequest>),
    /// Asks for the directory. The peer must be in its process's report.
    Directory {
        nonce: PeerNonce,
        number: u64,
        /// A subscriber's credentials, in the order of its virtual peers.
        credentials: Vec<Credential>,
    },
    /// Asks for what this member's other processes have reported.
    OwnPeers,
}

/// A peer's request for a pass, a certificate, and the tickets or keys that it lacks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyRequest {
    pub nonce: PeerNonce,
    pub number: u64,
    pub stream: StreamId,
    pub address: String,
    pub link_keys: CertifiedKeys,
    #[serde(rename = "wish")]
    pub wanted: WantedKeys,
}

/// The tickets or keys that a [`KeyRequest`] asks for.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum WantedKeys {
    /// From a publisher: a ticket for each epoch. `key` and `salt` together give its nonce.
    Tickets { key: Verifier, salt: PeerNonce, epochs: Vec<Epoch> },
    /// From a subscriber: virtual peer keys for each credential in each of `epochs`, and subscription keys for each
    /// term.
    Keys { credentials: Vec<Credential>, epochs: Vec<Epoch>, terms: Vec<KeyTerm> },
}

/// The key server's reply to a [`KeyServerRequest`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum KeyServerReply {
    Keys {
        nonce: PeerNonce,
        number: u64,
        issue: Result<Arc<IssuedKeys>, KeyRefusal>,
    },
    Directory {
        nonce: PeerNonce,
        number: u64,
        directory: Directory,
    },
    OwnPeers(Vec<PeerReport>),
    /// Tells a subscriber to ask for a directory, since this link has not brought its credentials.
    AskAgain(PeerNonce),
}

/// The reason why the key server refused a [`KeyRequest`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum KeyRefusal {
    #[error("its grants do not allow what it asked for")]
    NotGranted,
    #[error("its grants on this stream are too many for a mesh; an administrator can replace them with fewer")]
    TooLarge,
}

/// The keys and claims that answer a [`KeyRequest`]. It leaves out any epoch or term that is too old, too far ahead or
/// not the member's.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct IssuedKeys {
    pub pass: Signed<Pass>,
    /// The certificate for the peer's links. It names the peer's pseudonym, and not the member.
    pub certificate: Certificate,
    pub tickets: Vec<IssuedTicket>,
    /// For each epoch, the keys of each credential, in the order of the request.
    #[serde(rename = "seats")]
    pub virtual_peers: Vec<(Epoch, Vec<VirtualPeerKeys>)>,
    pub keys: Vec<(KeyTerm, Vec<SubscriptionKey>)>,
}

/// A ticket as its publisher receives it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct IssuedTicket {
    pub ticket: Signed<Ticket>,
    /// The publisher's grants, salted and padded. The ticket commits to these bytes.
    pub advertisement: Bytes,
}

/// The keys of one credential in one epoch.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct VirtualPeerKeys {
    /// The key that tests whether a capsule matches the credential. `None` for a root credential, which matches
    /// everything.
    pub route: Option<NodeKey>,
    /// The key that tests whether this credential covers a joiner's.
    pub join: NodeKey,
    /// The token with which to ask other peers for a place.
    pub token: Signed<Token>,
    /// The secret in the token, which only a peer that covers the credential can recover.
    pub token_secret: Secret,
}

/// The peers that the key server names to one publisher or subscriber.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Directory {
    /// Whether some subscribers may be missing from it for a few seconds, as after the loss of a root.
    pub is_unsettled: bool,
    /// For a publisher: the roots of all the trees.
    pub roots: Vec<Contact>,
    /// For a subscriber: the publishers.
    pub publishers: Vec<Contact>,
    /// For a subscriber: an entry for each of its credentials that has no parent.
    pub entries: Vec<Entry>,
}

/// The peers that one credential is to ask for a place.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub credential: Credential,
    /// The peer to ask first, which covers the credential. `None` if the key server knows of none.
    pub parent: Option<Contact>,
    /// The roots that may cover it, to ask if that fails.
    pub roots: Vec<Contact>,
}
