//! Signatures on the heads of an authority's history, by which a publisher can take a head from a relay.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::builtin::Signature;
use crate::certificate::{Algorithm, Root};
use crate::module::Authenticator;
use crate::{Digest, Secret, digest};

const LABEL: &[u8] = b"sealbus/v1/head\n";

/// The key that signs heads. It is derived from the root's key, and has the root's algorithm.
pub struct HeadKey(Secret, Algorithm);

/// A signature by a [`HeadKey`], with the public key that checks it.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HeadSignature {
    algorithm: Algorithm,
    public_key: Bytes,
    signature: Bytes,
}

impl HeadKey {
    pub fn of(root: &Root) -> Self {
        let (seed, algorithm) = root.head_seed();
        Self(seed, algorithm)
    }

    pub fn sign(&self, statement: &[u8]) -> HeadSignature {
        let signer = scheme(self.1).signer(&self.0);
        let signature = signer.sign(&[LABEL, statement].concat()).expect("a built-in module does not fail");
        HeadSignature { algorithm: self.1, public_key: signer.public_key().into(), signature: signature.into() }
    }
}

impl HeadSignature {
    /// The hash of the algorithm and the public key.
    pub fn signer(&self) -> Digest {
        digest(&[&[scheme(self.algorithm) as u8], &self.public_key])
    }

    /// Whether this is a good signature on `statement` by that signer.
    pub fn signs(&self, statement: &[u8], signer: Digest) -> bool {
        self.signer() == signer
            && scheme(self.algorithm).verify(&self.public_key, &[LABEL, statement].concat(), &self.signature).is_ok()
    }
}

fn scheme(algorithm: Algorithm) -> Signature {
    match algorithm {
        Algorithm::Ed25519 => Signature::Ed25519,
        Algorithm::MlDsa65 => Signature::MlDsa65,
    }
}
