//! What the legacy modules share. Each module is one file in `bin/`.

use std::marker::PhantomData;

use cbc::cipher::block_padding::Pkcs7;
use cbc::cipher::{BlockCipherDecrypt, BlockCipherEncrypt, BlockModeDecrypt, BlockModeEncrypt, InnerIvInit, KeyInit};
use sealbus_module::{Chunk, Error, KeyGenerator, KeyPair, Parameters, Transform};
use sha2::Digest;

/// A block cipher in CBC mode with PKCS #7 padding. The random IV follows the ciphertext.
pub struct Cbc<C>(C);

impl<C: KeyInit + BlockCipherEncrypt + BlockCipherDecrypt> Cbc<C> {
    pub fn with_key(key: &[u8]) -> Result<Self, Error> {
        C::new_from_slice(key).map(Self).map_err(|_| Error::BadRequest)
    }

    pub fn encrypt(&self, iv: &[u8], data: &mut Vec<u8>) -> Result<(), Error> {
        let mode = cbc::Encryptor::inner_iv_slice_init(&self.0, iv).map_err(|_| Error::BadRequest)?;
        let length = data.len();
        data.resize((length + 1).next_multiple_of(C::block_size()), 0);
        mode.encrypt_padded::<Pkcs7>(data, length).map(drop).map_err(|_| Error::BadRequest)
    }

    pub fn decrypt(&self, iv: &[u8], data: &mut Vec<u8>) -> Result<(), Error> {
        let mode = cbc::Decryptor::inner_iv_slice_init(&self.0, iv).map_err(|_| Error::Reject)?;
        let length = mode.decrypt_padded::<Pkcs7>(data).map_err(|_| Error::Reject)?.len();
        data.truncate(length);
        Ok(())
    }
}

impl<C: KeyInit + BlockCipherEncrypt + BlockCipherDecrypt> Transform for Cbc<C> {
    fn new(_: Parameters<'_>, key: &[u8]) -> Result<Self, Error> {
        Self::with_key(key)
    }

    fn forward(&self, chunk: Chunk<'_>, data: &mut Vec<u8>) -> Result<(), Error> {
        self.encrypt(chunk.random, data)?;
        data.extend_from_slice(chunk.random);
        Ok(())
    }

    fn reverse(&self, _: Chunk<'_>, data: &mut Vec<u8>) -> Result<(), Error> {
        let iv = take_last(C::block_size(), data)?;
        self.decrypt(&iv, data)
    }
}

/// Keys for DES and Triple DES, in which each byte has odd parity (FIPS 46-3).
pub struct OddParity;

impl KeyGenerator for OddParity {
    fn generate(_: Parameters<'_>, seed: &[u8]) -> Result<KeyPair, Error> {
        let key: Vec<u8> = seed.iter().map(|byte| byte ^ u8::from(byte.count_ones() % 2 == 0)).collect();
        Ok(KeyPair { sender: key.clone(), receiver: key })
    }
}

/// The data, then its unkeyed hash. It detects accidents, and no attacker.
pub struct Hashed<D>(PhantomData<D>);

impl<D: Digest> Transform for Hashed<D> {
    fn new(_: Parameters<'_>, _: &[u8]) -> Result<Self, Error> {
        Ok(Self(PhantomData))
    }

    fn forward(&self, _: Chunk<'_>, data: &mut Vec<u8>) -> Result<(), Error> {
        data.extend_from_slice(&D::digest(&data));
        Ok(())
    }

    fn reverse(&self, _: Chunk<'_>, data: &mut Vec<u8>) -> Result<(), Error> {
        let hash = take_last(<D as Digest>::output_size(), data)?;
        if D::digest(data)[..] == hash { Ok(()) } else { Err(Error::Reject) }
    }
}

pub fn take_last(length: usize, data: &mut Vec<u8>) -> Result<Vec<u8>, Error> {
    Ok(data.split_off(data.len().checked_sub(length).ok_or(Error::Reject)?))
}
