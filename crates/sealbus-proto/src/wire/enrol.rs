//! Invites, and the identity that a node makes from one.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use sealbus_crypto::certificate::{CertificateKey, CertifiedKey};
use sealbus_crypto::{Entropy, Pad, PublicKeys, Secret, SigningKeys};
use sealbus_model::{NodeId, NodeName, Time};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::stored::{Stored, StoredError};

const BEGIN: &str = "-----BEGIN SEALBUS INVITE-----";
const END: &str = "-----END SEALBUS INVITE-----";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeKind {
    Member,
    Relay,
}

impl fmt::Display for NodeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Member => "member",
            Self::Relay => "relay",
        })
    }
}

/// A secret, single-use ticket into a domain.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Invite {
    pub id: NodeId,
    pub name: NodeName,
    pub kind: NodeKind,
    /// Where the authority listens.
    pub authority: Vec<String>,
    pub expires_at: Time,
    pub pad: Pad,
}

impl Stored for Invite {
    const KIND: [u8; 4] = *b"invi";
}

impl Invite {
    /// As text, which survives being pasted into a terminal or a secret store.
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

/// Who a node is. Its private keys are made in its home and never leave it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Identity {
    pub id: NodeId,
    pub name: NodeName,
    pub kind: NodeKind,
    /// Where the authority listened when the node joined. Snapshots may add to it.
    pub authority: Vec<String>,
    pub certificate_key: CertificateKey,
    pub signing_seed: Secret,
}

impl Stored for Identity {
    const KIND: [u8; 4] = *b"iden";
}

impl Identity {
    pub fn generate(invite: &Invite, entropy: &mut dyn Entropy) -> Self {
        Self {
            id: invite.id,
            name: invite.name.clone(),
            kind: invite.kind,
            authority: invite.authority.clone(),
            certificate_key: CertificateKey::generate(entropy),
            signing_seed: Secret::generate(entropy),
        }
    }

    pub fn signing_keys(&self) -> SigningKeys {
        SigningKeys::from_seed(&self.signing_seed)
    }

    pub fn public_keys(&self) -> NodeKeys {
        NodeKeys { certified: self.certificate_key.public(), signing: self.signing_keys().public() }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeKeys {
    pub certified: CertifiedKey,
    pub signing: PublicKeys,
}

/// One end's copy of a link's pad.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkPad {
    pub pad: Pad,
    /// The slice that keys the link.
    pub generation: u32,
}

impl Stored for LinkPad {
    const KIND: [u8; 4] = *b"lpad";
}

impl LinkPad {
    pub fn new(pad: Pad) -> Self {
        Self { pad, generation: 0 }
    }

    pub fn key(&self) -> Option<Secret> {
        self.pad.link_key(self.generation)
    }
}
