//! AES-128-CBC under a fresh key, then the key. Each key is used once, so the IV is zero.

#![no_main]

use aes::Aes128;
use legacy::Cbc;
use sealbus_module::{Chunk, Error, Parameters, Transform};

const KEY_BYTES: usize = 16;
const IV: [u8; 16] = [0; 16];

struct Obfuscation;

impl Transform for Obfuscation {
    fn new(_: Parameters<'_>, _: &[u8]) -> Result<Self, Error> {
        Ok(Self)
    }

    fn forward(&self, chunk: Chunk<'_>, data: &mut Vec<u8>) -> Result<(), Error> {
        Cbc::<Aes128>::with_key(chunk.random)?.encrypt(&IV, data)?;
        data.extend_from_slice(chunk.random);
        Ok(())
    }

    fn reverse(&self, _: Chunk<'_>, data: &mut Vec<u8>) -> Result<(), Error> {
        Cbc::<Aes128>::with_key(&legacy::take_last(KEY_BYTES, data)?)?.decrypt(&IV, data)
    }
}

sealbus_module::export!(transform: Obfuscation);
