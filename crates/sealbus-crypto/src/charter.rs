//! The key with which an authority signs what it tells a broker.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::builtin::Signature;
use crate::module::Authenticator;
use crate::{NotAuthentic, Secret, digest};

const LABEL: &[u8] = b"sealbus/v1/charter";
const ALGORITHM: Signature = Signature::Hybrid;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct CharterKey(pub(crate) Secret);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct CharterVerifier(Bytes);

impl CharterKey {
    pub fn verifier(&self) -> CharterVerifier {
        CharterVerifier(ALGORITHM.signer(&self.0).public_key().into())
    }

    pub fn sign(&self, charter: &[u8]) -> Bytes {
        ALGORITHM.signer(&self.0).sign(&digest(&[LABEL, charter]).0).expect("built-in signers do not fail").into()
    }
}

impl CharterVerifier {
    pub fn verify(&self, charter: &[u8], signature: &[u8]) -> Result<(), NotAuthentic> {
        ALGORITHM.verify(&self.0, &digest(&[LABEL, charter]).0, signature).map_err(|_| NotAuthentic)
    }
}
