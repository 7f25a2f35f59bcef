//! Blowfish with a 128-bit key, in CBC mode.

#![no_main]

sealbus_module::export!(transform: legacy::Cbc<blowfish::Blowfish>);
