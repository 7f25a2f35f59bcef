//! Signatures on the provisioning bundles that an authority sends to a broker.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::builtin::Signature;
use crate::module::Authenticator;
use crate::{NotAuthentic, Secret, digest};

const LABEL: &[u8] = b"sealbus/v1/charter";
const ALGORITHM: Signature = Signature::Hybrid;

/// The authority's key for signing provisioning bundles.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct BundleKey(pub(crate) Secret);

/// The public half of a [`BundleKey`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct BundleVerifier(Bytes);

impl BundleKey {
    pub fn verifier(&self) -> BundleVerifier {
        BundleVerifier(ALGORITHM.signer(&self.0).public_key().into())
    }

    pub fn sign(&self, bundle: &[u8]) -> Bytes {
        ALGORITHM.signer(&self.0).sign(&digest(&[LABEL, bundle]).0).expect("built-in signers do not fail").into()
    }
}

impl BundleVerifier {
    pub fn verify(&self, bundle: &[u8], signature: &[u8]) -> Result<(), NotAuthentic> {
        ALGORITHM.verify(&self.0, &digest(&[LABEL, bundle]).0, signature).map_err(|_| NotAuthentic)
    }
}
