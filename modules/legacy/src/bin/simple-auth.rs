//! The proof is the key itself, so anyone who sees one batch can forge it. It is a baseline for measurements.

#![no_main]

use sealbus_module::{Authenticator, Error, Parameters};

struct Password;

impl Authenticator for Password {
    type Signer = Vec<u8>;
    type Verifier = Vec<u8>;

    fn signer(_: Parameters<'_>, key: &[u8]) -> Result<Vec<u8>, Error> {
        Ok(key.to_vec())
    }

    fn verifier(parameters: Parameters<'_>, key: &[u8]) -> Result<Vec<u8>, Error> {
        Self::signer(parameters, key)
    }

    fn sign(password: &Vec<u8>, _: &[u8], _: &[u8]) -> Result<Vec<u8>, Error> {
        Ok(password.clone())
    }

    fn verify(password: &Vec<u8>, _: &[u8], proof: &[u8]) -> bool {
        password == proof
    }
}

sealbus_module::export!(authenticator: Password);
