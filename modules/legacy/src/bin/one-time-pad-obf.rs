//! The data XOR a fresh pad, then the pad. The host's 32 random bytes are stretched into the pad with ChaCha20.

#![no_main]

use chacha20::ChaCha20;
use chacha20::cipher::{KeyIvInit, StreamCipher};
use sealbus_module::{Chunk, Error, Parameters, Transform};

struct Obfuscation;

impl Transform for Obfuscation {
    fn new(_: Parameters<'_>, _: &[u8]) -> Result<Self, Error> {
        Ok(Self)
    }

    fn forward(&self, chunk: Chunk<'_>, data: &mut Vec<u8>) -> Result<(), Error> {
        let mut keystream = ChaCha20::new_from_slices(chunk.random, &[0; 12]).map_err(|_| Error::BadRequest)?;
        let length = data.len();
        data.resize(2 * length, 0);
        keystream.apply_keystream(&mut data[length..]);
        mask_first_half(data);
        Ok(())
    }

    fn reverse(&self, _: Chunk<'_>, data: &mut Vec<u8>) -> Result<(), Error> {
        if !data.len().is_multiple_of(2) {
            return Err(Error::Reject);
        }
        mask_first_half(data);
        data.truncate(data.len() / 2);
        Ok(())
    }
}

fn mask_first_half(data: &mut [u8]) {
    let (text, pad) = data.split_at_mut(data.len() / 2);
    text.iter_mut().zip(pad).for_each(|(byte, mask)| *byte ^= *mask);
}

sealbus_module::export!(transform: Obfuscation);
