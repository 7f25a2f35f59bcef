//! MD5 (RFC 1321), as an error check.

#![no_main]

sealbus_module::export!(transform: legacy::Hashed<md5::Md5>);
