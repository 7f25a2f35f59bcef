//! The built-in signature algorithms.

use aws_lc_rs::signature::{
    ED25519, ED25519_PUBLIC_KEY_LEN, Ed25519KeyPair, KeyPair, ML_DSA_65, ML_DSA_65_SIGNING, PqdsaKeyPair,
    UnparsedPublicKey,
};

use crate::Secret;
use crate::module::{Authenticator, Failure, Signer};

const ED25519_SIGNATURE_BYTES: usize = 64;
/// The prefix of what each half of a hybrid proof signs, so that neither half can pass for a proof on its own.
const HYBRID_PREFIX: &[u8] = b"sealbus/v1/hybrid";

/// A built-in signature algorithm. Its number is the type of its proof in a batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Signature {
    Ed25519 = 1,
    MlDsa65 = 2,
    /// Both of the others. Its keys and proofs are theirs, concatenated.
    Hybrid = 3,
}

impl Signature {
    pub const ALL: [Self; 3] = [Self::Ed25519, Self::MlDsa65, Self::Hybrid];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Ed25519 => "ed25519",
            Self::MlDsa65 => "ml-dsa-65",
            Self::Hybrid => "ed25519-ml-dsa-65",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|algorithm| algorithm.name() == name)
    }

    pub(crate) fn signer(self, seed: &Secret) -> Box<dyn Signer> {
        match self {
            Self::Ed25519 => Box::new(Ed25519KeyPair::from_seed_unchecked(seed.expose()).expect("a 32-byte seed")),
            Self::MlDsa65 => {
                Box::new(PqdsaKeyPair::from_seed(&ML_DSA_65_SIGNING, seed.expose()).expect("a 32-byte seed"))
            }
            Self::Hybrid => Box::new(HybridSigner(
                [Self::Ed25519, Self::MlDsa65]
                    .map(|half| half.signer(&seed.derive("sealbus/v1/hybrid-key", &[half.name().as_bytes()]))),
            )),
        }
    }
}

impl Authenticator for Signature {
    fn with_seed(&self, seed: &Secret) -> Result<Box<dyn Signer>, Failure> {
        Ok(self.signer(seed))
    }

    fn verify(&self, public_key: &[u8], statement: &[u8], proof: &[u8]) -> Result<(), Failure> {
        let key = match self {
            Self::Ed25519 => UnparsedPublicKey::new(&ED25519, public_key),
            Self::MlDsa65 => UnparsedPublicKey::new(&ML_DSA_65, public_key),
            Self::Hybrid => {
                let keys = public_key.split_at_checked(ED25519_PUBLIC_KEY_LEN).ok_or(Failure::NotAuthentic)?;
                let proofs = proof.split_at_checked(ED25519_SIGNATURE_BYTES).ok_or(Failure::NotAuthentic)?;
                let statement = [HYBRID_PREFIX, statement].concat();
                Self::Ed25519.verify(keys.0, &statement, proofs.0)?;
                return Self::MlDsa65.verify(keys.1, &statement, proofs.1);
            }
        };
        key.verify(statement, proof).map_err(|_| Failure::NotAuthentic)
    }
}

impl Signer for Ed25519KeyPair {
    fn public_key(&self) -> Vec<u8> {
        KeyPair::public_key(self).as_ref().to_vec()
    }

    fn sign(&self, statement: &[u8]) -> Result<Vec<u8>, Failure> {
        Ok(Ed25519KeyPair::sign(self, statement).as_ref().to_vec())
    }
}

impl Signer for PqdsaKeyPair {
    fn public_key(&self) -> Vec<u8> {
        KeyPair::public_key(self).as_ref().to_vec()
    }

    fn sign(&self, statement: &[u8]) -> Result<Vec<u8>, Failure> {
        let mut signature = vec![0; self.algorithm().signature_len()];
        PqdsaKeyPair::sign(self, statement, &mut signature).map_err(|_| Failure::Module)?;
        Ok(signature)
    }
}

/// An Ed25519 signer and an ML-DSA signer, which both sign each statement.
struct HybridSigner([Box<dyn Signer>; 2]);

impl Signer for HybridSigner {
    fn public_key(&self) -> Vec<u8> {
        self.0.iter().flat_map(|half| half.public_key()).collect()
    }

    fn sign(&self, statement: &[u8]) -> Result<Vec<u8>, Failure> {
        let statement = [HYBRID_PREFIX, statement].concat();
        Ok([self.0[0].sign(&statement)?, self.0[1].sign(&statement)?].concat())
    }
}
