//! SHA-512 (FIPS 180-4), as an error check.

#![no_main]

sealbus_module::export!(transform: legacy::Hashed<sha2::Sha512>);
