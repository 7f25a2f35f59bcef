//! Invites, and the identity that a node makes from one.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use sealbus_crypto::certificate::{CertificateKey, CertifiedKeys};
use sealbus_crypto::exchange::{KeyShare, Mailbox};
use sealbus_crypto::module::Approver;
use sealbus_crypto::stack::Layer;
use sealbus_crypto::{Digest, Entropy, Pad, PublicKeys, SigningKeys, digest};
use sealbus_model::{NodeId, NodeName, Time};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::pad::{ChannelKeys, PadState, Receipt};
use super::stored::{Stored, StoredError};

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

/// A secret, single-use ticket into a domain.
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
}

impl Stored for Invite {
    const KIND: [u8; 4] = *b"invi";
}

impl Invite {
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

/// A node's name and private keys. The keys are made in its home and never leave it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Identity {
    pub id: NodeId,
    pub name: NodeName,
    pub kind: NodeKind,
    /// Where the authority listened when the node joined. Snapshots may add to it.
    pub authority: Vec<String>,
    pub certificate_key: CertificateKey,
    pub signing_keys: SigningKeys,
    /// The private key that opens what is encrypted to this node.
    pub mailbox: Mailbox,
    /// The approval key that the invite named. Only that key can hand trust on to another.
    pub approver: Approver,
}

/// Where a node's operator has said that its authority is now.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Location {
    pub address: String,
}

impl Stored for Location {
    const KIND: [u8; 4] = *b"locn";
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
            signing_keys: SigningKeys::generate(entropy),
            mailbox: Mailbox::generate(entropy),
            approver: invite.approver,
        }
    }

    pub fn public_keys(&self) -> NodeKeys {
        NodeKeys {
            certified: self.certificate_key.public(),
            signing: self.signing_keys.public(),
            mailbox: self.mailbox.address().clone(),
        }
    }
}

/// The public halves of a node's keys.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeKeys {
    pub certified: CertifiedKeys,
    pub signing: PublicKeys,
    pub mailbox: KeyShare,
}

impl NodeKeys {
    /// The hash of the keys, which `grant --pin` names.
    pub fn fingerprint(&self) -> Digest {
        digest(&[b"sealbus/v1/node-keys", &super::encode(self)])
    }
}

/// A hash for people to compare. Both ends of a link get the same one only if they hold the same pad, and it shows
/// nothing of the pad.
pub fn pad_fingerprint(name: &NodeName, pad: &Pad) -> Digest {
    digest(&[pad.module_key().derive("sealbus/v1/pad-fingerprint", &[name.to_string().as_bytes()]).expose()])
}

/// One end's copy of a link's pad, with the link's module. They are saved together, so they change together.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LinkPad {
    pub pad: Pad,
    pub module: Layer,
    /// The outcome of the last switch. `None` until the first.
    pub receipt: Option<Receipt>,
}

impl Stored for LinkPad {
    const KIND: [u8; 4] = *b"lpad";
}

impl LinkPad {
    pub fn new(pad: Pad) -> Self {
        Self { pad, module: Layer::default_cipher(), receipt: None }
    }

    /// The state that this end reports in a pad exchange.
    pub fn state(&self) -> PadState {
        PadState { generation: self.pad.generation(), module: self.module.clone(), receipt: self.receipt }
    }

    /// The keys for connections in the present generation.
    pub fn keys(&self) -> ChannelKeys {
        ChannelKeys {
            handshake: self.pad.link_key(&format!("{:#}", self.module)),
            module: self.module.clone(),
            module_key: self.pad.module_key(),
            voucher: self.pad.voucher(self.pad.generation()).expect("a pad has at least two slices"),
        }
    }
}
