//! Joining with a reusable invite, which makes a node that lives in memory: an *instance* of the invite.
//!
//! Every holder has the invite's pad, and so could answer another's join. Only the authority has the key that signs an
//! admission, and the new node's own pad travels inside that.

use bytes::Bytes;
use sealbus_crypto::certificate::CertificateKey;
use sealbus_crypto::exchange::{Envelope, KeyShare, Mailbox};
use sealbus_crypto::pad::Pad;
use sealbus_crypto::{InstanceCertificates, NotAuthentic, PublicKeys, Secret, SigningKeys};
use sealbus_model::NodeId;
use serde::{Deserialize, Serialize};

use super::keys::NodeKeys;
use crate::wire;

const CONTEXT: &[u8] = b"sealbus/v1/admission";

/// The keys in a reusable invite. Its nodes share the private ones, and its authority keeps none of those.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SharedKeys {
    /// The authority's keys for this invite. They sign admissions, and certify each node's own signing keys.
    pub authority: PublicKeys,
    pub certificate_key: CertificateKey,
    pub mailbox: Mailbox,
    /// The seed of the keys for added authenticators, which readers must know beforehand.
    pub module_keys: SigningKeys,
}

/// What makes an identity that of an instance.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Instance {
    pub number: u64,
    pub certificates: InstanceCertificates,
    pub shared: SharedKeys,
}

/// What the authority gives a new instance.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Admission {
    pub number: u64,
    pub certificates: InstanceCertificates,
    pub pad: Pad,
}

/// An [`Admission`], encrypted under the secret of the join's key exchange, and signed together with that exchange.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SealedAdmission {
    content: Bytes,
    signature: Bytes,
}

/// The public values of one join.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct JoinTranscript<'a> {
    pub invite: NodeId,
    pub keys: &'a NodeKeys,
    /// The node's share of the key exchange, and then the authority's.
    pub shares: [&'a KeyShare; 2],
}

impl Admission {
    pub fn seal(&self, transcript: JoinTranscript<'_>, shared: &Secret, authority: &SigningKeys) -> SealedAdmission {
        let content = Envelope::new(shared).seal(wire::encode(self), CONTEXT);
        SealedAdmission { signature: authority.sign_admission(&wire::encode(&(transcript, &content))), content }
    }
}

impl SealedAdmission {
    /// Checks that the authority made it for this very join, and decrypts it.
    pub fn open(
        &self,
        transcript: JoinTranscript<'_>,
        shared: &Secret,
        authority: &PublicKeys,
    ) -> Result<Admission, NotAuthentic> {
        authority.verify_admission(&wire::encode(&(transcript, &self.content)), &self.signature)?;
        wire::decode(&Envelope::new(shared).open(&self.content, CONTEXT)?).map_err(|_| NotAuthentic)
    }
}
