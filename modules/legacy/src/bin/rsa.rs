//! RSASSA-PKCS1-v1_5 with SHA-256 (RFC 8017). Keys have 2,048 bits, and are in PKCS #1 DER.

#![no_main]

use chacha20::ChaCha20Rng;
use rsa::pkcs1::{DecodeRsaPrivateKey, DecodeRsaPublicKey, EncodeRsaPrivateKey, EncodeRsaPublicKey};
use rsa::rand_core::SeedableRng;
use rsa::sha2::{Digest, Sha256};
use rsa::{Pkcs1v15Sign, PrivateKey, PublicKey};
use sealbus_module::{Authenticator, Error, KeyGenerator, KeyPair, Parameters};

const BITS: usize = 2048;

struct Rsa;

impl Authenticator for Rsa {
    type Signer = PrivateKey;
    type Verifier = PublicKey;

    fn signer(_: Parameters<'_>, key: &[u8]) -> Result<PrivateKey, Error> {
        PrivateKey::from_pkcs1_der(key).map_err(|_| Error::BadRequest)
    }

    fn verifier(_: Parameters<'_>, key: &[u8]) -> Result<PublicKey, Error> {
        PublicKey::from_pkcs1_der(key).map_err(|_| Error::Reject)
    }

    fn sign(key: &PrivateKey, _: &[u8], statement: &[u8]) -> Result<Vec<u8>, Error> {
        key.sign(Pkcs1v15Sign::new::<Sha256>(), &Sha256::digest(statement)).map_err(|_| Error::BadRequest)
    }

    fn verify(key: &PublicKey, statement: &[u8], proof: &[u8]) -> bool {
        key.verify(Pkcs1v15Sign::new::<Sha256>(), &Sha256::digest(statement), proof).is_ok()
    }
}

impl KeyGenerator for Rsa {
    fn generate(_: Parameters<'_>, seed: &[u8]) -> Result<KeyPair, Error> {
        let mut random = ChaCha20Rng::from_seed(seed.try_into().map_err(|_| Error::BadRequest)?);
        let key = PrivateKey::new(&mut random, BITS).map_err(|_| Error::BadRequest)?;
        let sender = key.to_pkcs1_der().map_err(|_| Error::BadRequest)?.as_bytes().to_vec();
        let receiver = key.to_public_key().to_pkcs1_der().map_err(|_| Error::BadRequest)?.into_vec();
        Ok(KeyPair { sender, receiver })
    }
}

sealbus_module::export!(authenticator: Rsa, key_generator: Rsa);
