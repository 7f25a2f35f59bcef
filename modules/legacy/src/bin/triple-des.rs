//! Triple DES with three keys (SP 800-67), in CBC mode.

#![no_main]

sealbus_module::export!(transform: legacy::Cbc<des::TdesEde3>, key_generator: legacy::OddParity);
