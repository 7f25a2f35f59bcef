//! Invites, and the kinds of node that they are for.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use sealbus_crypto::Pad;
use sealbus_crypto::module::Approver;
use sealbus_model::{NodeId, NodeName, Time};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::reusable::SharedKeys;
use crate::wire::stored::{Stored, StoredError};

const BEGIN: &str = "-----BEGIN SEALBUS INVITE-----";
const END: &str = "-----END SEALBUS INVITE-----";

/// The part that a node plays in a domain.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeKind {
    Member,
    Relay,
    Broker,
    /// A child in the hierarchy.
    Authority,
    /// The authority of another domain.
    Peer,
}

impl NodeKind {
    /// Whether members connect to such a node for data.
    pub fn is_server(self) -> bool {
        matches!(self, Self::Relay | Self::Broker)
    }

    /// Whether such a node is itself an authority.
    pub fn is_partner(self) -> bool {
        matches!(self, Self::Authority | Self::Peer)
    }
}

impl fmt::Display for NodeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Member => "member",
            Self::Relay => "relay",
            Self::Broker => "broker",
            Self::Authority => "authority",
            Self::Peer => "peer",
        })
    }
}

/// A secret ticket into a domain.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Invite {
    pub id: NodeId,
    pub name: NodeName,
    pub kind: NodeKind,
    /// Where the authority listens.
    pub authority: Vec<String>,
    pub expires_at: Time,
    /// The public key that the node is to trust for approving modules.
    pub approver: Approver,
    /// The key material that authenticates the join.
    pub pad: Pad,
    /// Set in a reusable invite. Any other works once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reusable: Option<Box<SharedKeys>>,
}

impl Stored for Invite {
    const KIND: [u8; 4] = *b"invi";
    const VERSION: u16 = 2;
}

impl Invite {
    /// More than the text of an invite with the largest pad.
    pub const MAX_TEXT_BYTES: u64 = 4 << 20;

    /// Encodes the invite as armoured Base64, which survives being pasted into a terminal or a secret store.
    pub fn to_text(&self) -> Zeroizing<String> {
        let encoded = Zeroizing::new(STANDARD.encode(self.to_stored()));
        let lines = (0..encoded.len()).step_by(76).map(|start| &encoded[start..encoded.len().min(start + 76)]);
        Zeroizing::new([BEGIN].into_iter().chain(lines).chain([END, ""]).collect::<Vec<_>>().join("\n"))
    }

    pub fn from_text(text: &str) -> Result<Self, StoredError> {
        let (_, rest) = text.split_once(BEGIN).ok_or(StoredError::OtherKind)?;
        let (body, _) = rest.split_once(END).ok_or(StoredError::Damaged)?;
        let encoded: Zeroizing<String> = Zeroizing::new(body.split_whitespace().collect());
        Self::from_stored(&Zeroizing::new(STANDARD.decode(&*encoded).map_err(|_| StoredError::Damaged)?))
    }
}

/// Where a node's operator has said that its authority is now.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Location {
    pub address: String,
}

impl Stored for Location {
    const KIND: [u8; 4] = *b"locn";
}
