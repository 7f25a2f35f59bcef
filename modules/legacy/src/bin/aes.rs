//! AES-128 (FIPS 197), in CBC mode.

#![no_main]

sealbus_module::export!(transform: legacy::Cbc<aes::Aes128>);
