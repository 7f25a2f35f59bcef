//! The native modules. The first of each list is the default.

use aws_lc_rs::aead::{self, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};

use super::{Authenticator, KeyedTransform, Signer, Transform};
use crate::{NotAuthentic, Secret};

pub(super) static TRANSFORMS: [&dyn Transform; 2] =
    [&Aead("aes-256-gcm", &aead::AES_256_GCM), &Aead("chacha20-poly1305", &aead::CHACHA20_POLY1305)];
pub(crate) static AUTHENTICATORS: [&dyn Authenticator; 1] = [&Ed25519];

struct Aead(&'static str, &'static aead::Algorithm);

impl Transform for Aead {
    fn name(&self) -> &'static str {
        self.0
    }

    fn with_key(&self, key: &Secret) -> Box<dyn KeyedTransform> {
        Box::new(LessSafeKey::new(UnboundKey::new(self.1, key.expose()).expect("both ciphers take 256-bit keys")))
    }
}

impl KeyedTransform for LessSafeKey {
    fn forward(&self, nonce: u64, context: &[u8], data: &mut Vec<u8>) {
        self.seal_in_place_append_tag(widen(nonce), Aad::from(context), data).expect("a chunk is far below the limit");
    }

    fn reverse(&self, nonce: u64, context: &[u8], data: &mut Vec<u8>) -> Result<(), NotAuthentic> {
        let length = self.open_in_place(widen(nonce), Aad::from(context), data).map_err(|_| NotAuthentic)?.len();
        data.truncate(length);
        Ok(())
    }
}

fn widen(nonce: u64) -> Nonce {
    let mut bytes = [0; aead::NONCE_LEN];
    bytes[4..].copy_from_slice(&nonce.to_be_bytes());
    Nonce::assume_unique_for_key(bytes)
}

struct Ed25519;

impl Authenticator for Ed25519 {
    fn name(&self) -> &'static str {
        "ed25519"
    }

    fn code(&self) -> u16 {
        1
    }

    fn with_seed(&self, seed: &Secret) -> Box<dyn Signer> {
        Box::new(Ed25519KeyPair::from_seed_unchecked(seed.expose()).expect("any 32 bytes are a seed"))
    }

    fn verify(&self, public_key: &[u8], statement: &[u8], proof: &[u8]) -> Result<(), NotAuthentic> {
        UnparsedPublicKey::new(&ED25519, public_key).verify(statement, proof).map_err(|_| NotAuthentic)
    }
}

impl Signer for Ed25519KeyPair {
    fn public_key(&self) -> Vec<u8> {
        KeyPair::public_key(self).as_ref().to_vec()
    }

    fn sign(&self, statement: &[u8]) -> Vec<u8> {
        Ed25519KeyPair::sign(self, statement).as_ref().to_vec()
    }
}
