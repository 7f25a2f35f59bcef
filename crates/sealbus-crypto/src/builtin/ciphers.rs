//! The built-in authenticated ciphers.

use aws_lc_rs::aead::{Aad, Algorithm, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

use crate::Secret;
use crate::module::{Failure, KeyedTransform, Transform};

/// An AEAD algorithm of aws-lc-rs, as a transform.
pub(super) struct Aead(pub(super) &'static Algorithm);

impl Transform for Aead {
    fn max_output(&self, length: usize) -> usize {
        length + self.0.tag_len()
    }

    fn with_key(&self, key: &Secret) -> Box<dyn KeyedTransform> {
        Box::new(LessSafeKey::new(UnboundKey::new(self.0, key.expose()).expect("every cipher takes a 256-bit key")))
    }

    fn with_idle_key(&self, key: &Secret) -> Box<dyn KeyedTransform> {
        Box::new(UnexpandedKey(Self(self.0), key.clone()))
    }
}

/// A cipher with a key that is expanded for each use.
struct UnexpandedKey(Aead, Secret);

impl KeyedTransform for UnexpandedKey {
    fn forward(&mut self, nonce: u64, context: &[u8], data: &mut Vec<u8>) -> Result<(), Failure> {
        self.0.with_key(&self.1).forward(nonce, context, data)
    }

    fn reverse(&mut self, nonce: u64, context: &[u8], data: &mut Vec<u8>) -> Result<(), Failure> {
        self.0.with_key(&self.1).reverse(nonce, context, data)
    }
}

impl KeyedTransform for LessSafeKey {
    fn forward(&mut self, nonce: u64, context: &[u8], data: &mut Vec<u8>) -> Result<(), Failure> {
        self.seal_in_place_append_tag(full_nonce(nonce), Aad::from(context), data).map_err(|_| Failure::Module)
    }

    fn reverse(&mut self, nonce: u64, context: &[u8], data: &mut Vec<u8>) -> Result<(), Failure> {
        let opened = self.open_in_place(full_nonce(nonce), Aad::from(context), data);
        let length = opened.map_err(|_| Failure::NotAuthentic)?.len();
        data.truncate(length);
        Ok(())
    }
}

/// The 96-bit nonce for a counter: four zero bytes, then the counter.
fn full_nonce(nonce: u64) -> Nonce {
    let mut bytes = [0; NONCE_LEN];
    bytes[4..].copy_from_slice(&nonce.to_be_bytes());
    Nonce::assume_unique_for_key(bytes)
}
