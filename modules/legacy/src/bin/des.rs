//! DES (FIPS 46-3), in CBC mode.

#![no_main]

sealbus_module::export!(transform: legacy::Cbc<des::Des>, key_generator: legacy::OddParity);
