//! The start of a management connection: the greeting, the reasons for refusing it, and the messages of a join.

use sealbus_crypto::exchange::KeyShare;
#[cfg(feature = "full")]
use sealbus_crypto::{NotAuthentic, exchange::Initiator};
use sealbus_model::NodeId;
use serde::{Deserialize, Serialize};

#[cfg(feature = "full")]
use crate::wire::enrol::{Admission, Identity, Instance, Invite, JoinTranscript, LinkPad};
use crate::wire::enrol::{NodeKeys, SealedAdmission};

const MAGIC: &[u8; 3] = b"SBM";
const VERSION: u8 = 2;

/// The bytes that a node sends in clear before the handshake, to say which pad keys it. They are also the Noise
/// prologue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Greeting {
    pub purpose: Purpose,
    pub node: NodeId,
    pub generation: u32,
}

/// The reason for a management connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// To enrol. The pad in an invite keys the handshake.
    Join = 0,
    /// To run the management link. The pad that joining made keys the handshake.
    Link = 1,
    /// To run a pad exchange, which has no handshake.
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

/// The reason why an authority refuses a connection. It is sent in clear, as one byte, so a node may show it but must
/// change no state because of it.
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
    #[error(
        "this node's pad is out of step with the authority's, whose `status` shows an alarm if that lasts; but a copy \
         of a home from before a `pad refill` is shut out, and needs a new invite"
    )]
    Unsettled = 6,
    #[error("as many nodes as this invite allows are connected; stop one, or make an invite with a higher --max-nodes")]
    Full = 7,
    #[error("more nodes are joining with this invite than it allows in a second")]
    TooFast = 8,
}

impl HandshakeError {
    /// Decodes the authority's first byte. `None` for zero, which means "go on".
    pub fn from_byte(byte: u8) -> Option<Self> {
        let known =
            [Self::Unknown, Self::Spent, Self::Expired, Self::Withdrawn, Self::Unsettled, Self::Full, Self::TooFast];
        (byte != 0).then(|| known.into_iter().find(|error| *error as u8 == byte).unwrap_or(Self::Version))
    }
}

/// The reason why an authority takes no command from a node that has authenticated.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum RequestRefusal {
    #[error("this member is not an operator")]
    NotOperator,
    #[error("the authority is in recovery, and takes commands only in its own home until that is confirmed")]
    Recovering,
    #[error("the authority is starting, is stopping, or has too many commands running")]
    Busy,
}

/// The one message that a joining node sends.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JoinRequest {
    /// The node's half of the key exchange whose result is mixed into the pad.
    pub share: KeyShare,
    pub keys: NodeKeys,
}

/// The authority's answer to a [`JoinRequest`], with its half of the key exchange.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JoinReply {
    pub share: KeyShare,
    /// Set in the answer to a reusable invite.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub admission: Option<SealedAdmission>,
}

impl JoinReply {
    /// The node's side of a join's end. Returns its pad, and makes it an instance if the invite is reusable.
    #[cfg(feature = "full")]
    pub fn finish(
        &self,
        invite: &Invite,
        (initiator, request): (Initiator, &JoinRequest),
        identity: &mut Identity,
    ) -> Result<LinkPad, NotAuthentic> {
        let secret = initiator.finish(&self.share)?;
        let Some(shared) = invite.reusable.clone() else { return Ok(LinkPad::new(invite.pad.mixed_with(&secret))) };
        let transcript =
            JoinTranscript { invite: invite.id, keys: &request.keys, shares: [&request.share, &self.share] };
        let Admission { number, certificates, pad } =
            self.admission.as_ref().ok_or(NotAuthentic)?.open(transcript, &secret, &shared.authority)?;
        identity.instance = Some(Instance { number, certificates, shared: *shared }.into());
        Ok(LinkPad::new(pad))
    }
}
