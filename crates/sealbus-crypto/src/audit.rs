//! Signatures on the head of a domain's audit log.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::builtin::Signature;
use crate::module::Authenticator;
use crate::{Digest, NotAuthentic, Secret, digest};

const ALGORITHM: Signature = Signature::Hybrid;
const LABEL: &[u8] = b"sealbus/v1/audit\n";

/// The key that signs the head of the audit log. It is derived from the root's key, and so is replaced with the root.
pub struct AuditKey(pub(crate) Secret);

/// A signature by an [`AuditKey`], with the public key that checks it. As text, it is the key and the signature in
/// Base64, with a dot between them.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AuditSignature {
    public_key: Vec<u8>,
    signature: Vec<u8>,
}

impl AuditKey {
    /// The hash of the public key.
    pub fn fingerprint(&self) -> Digest {
        digest(&[&ALGORITHM.signer(&self.0).public_key()])
    }

    pub fn sign(&self, statement: &str) -> AuditSignature {
        let signer = ALGORITHM.signer(&self.0);
        let signature = signer.sign(&[LABEL, statement.as_bytes()].concat()).expect("a built-in module does not fail");
        AuditSignature { public_key: signer.public_key(), signature }
    }
}

impl AuditSignature {
    /// Whether this is a good signature on `statement` by the key with that fingerprint.
    pub fn signs(&self, statement: &str, fingerprint: Digest) -> bool {
        digest(&[&self.public_key]) == fingerprint
            && ALGORITHM.verify(&self.public_key, &[LABEL, statement.as_bytes()].concat(), &self.signature).is_ok()
    }
}

impl fmt::Display for AuditSignature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", STANDARD.encode(&self.public_key), STANDARD.encode(&self.signature))
    }
}

impl FromStr for AuditSignature {
    type Err = NotAuthentic;

    fn from_str(text: &str) -> Result<Self, NotAuthentic> {
        let decode = |part| STANDARD.decode(part).map_err(|_| NotAuthentic);
        let (public_key, signature) = text.split_once('.').ok_or(NotAuthentic)?;
        Ok(Self { public_key: decode(public_key)?, signature: decode(signature)? })
    }
}
