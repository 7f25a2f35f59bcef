//! The Ed25519 keys of a key server and of a pseudonymous publisher.

use sealbus_model::FixedBytes;
use serde::{Deserialize, Serialize};

use crate::builtin::Signature as Algorithm;
use crate::module::{self, Authenticator};
use crate::{NotAuthentic, PublicKeys, SigningKeys};

const ALGORITHM: Algorithm = Algorithm::Ed25519;

/// An Ed25519 signature.
pub type Signature = FixedBytes<64>;

/// An Ed25519 private key, whose signatures are bound to a named purpose.
pub struct Signer(Box<dyn module::Signer>);

/// The public key of a [`Signer`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Verifier(FixedBytes<32>);

impl Signer {
    /// Takes the Ed25519 key with which `keys` also sign batches.
    pub fn new(keys: &SigningKeys) -> Self {
        Self(ALGORITHM.signer(&keys.built_in_seed(ALGORITHM.name())))
    }

    pub fn verifier(&self) -> Verifier {
        Verifier(FixedBytes(self.0.public_key().try_into().expect("an Ed25519 key has 32 bytes")))
    }

    pub fn sign(&self, purpose: &str, message: &[u8]) -> Signature {
        let signature = self.0.sign(&statement(purpose, message)).expect("built-in signers do not fail");
        FixedBytes(signature.try_into().expect("an Ed25519 signature has 64 bytes"))
    }
}

impl Verifier {
    pub fn verify(&self, purpose: &str, message: &[u8], signature: &Signature) -> Result<(), NotAuthentic> {
        ALGORITHM.verify(&self.0.0, &statement(purpose, message), &signature.0).map_err(|_| NotAuthentic)
    }

    /// The same key, in the form that verifies batches.
    pub fn for_batches(&self) -> PublicKeys {
        PublicKeys {
            built_in: [(ALGORITHM.name().to_owned(), self.0.0.to_vec().into())].into_iter().collect(),
            ..Default::default()
        }
    }
}

fn statement(purpose: &str, message: &[u8]) -> Vec<u8> {
    [b"sealbus/v1/mesh/", purpose.as_bytes(), b"\0", message].concat()
}
