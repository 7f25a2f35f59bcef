//! The built-in modules, which are native code.

mod ciphers;
mod filters;
#[cfg(test)]
mod known_answers;
mod padding;
pub mod pairwise;
mod signatures;

use std::sync::Arc;

use aws_lc_rs::aead::{AES_256_GCM, AES_256_GCM_SIV, CHACHA20_POLY1305};
use ciphers::Aead;
pub use signatures::Signature;

use crate::module::{Kind, Module, Parameters};

/// A built-in module's entry in the table of them.
pub struct BuiltIn {
    pub name: &'static str,
    pub kind: Kind,
    pub description: &'static str,
    /// The names of the parameters that it takes.
    pub parameters: &'static [&'static str],
    make: Constructor,
}

/// Every built-in module. Within a kind, the first is the default.
pub static ALL: [BuiltIn; 10] = [
    BuiltIn {
        name: "deadband",
        kind: Kind::Filtering,
        description: "passes an event when a number has moved far enough",
        parameters: &["field", "by", "per"],
        make: filters::deadband,
    },
    BuiltIn {
        name: "on-change",
        kind: Kind::Filtering,
        description: "passes an event when it, or one field, differs from the last",
        parameters: &["field", "per"],
        make: filters::on_change,
    },
    BuiltIn {
        name: "pad",
        kind: Kind::Obfuscation,
        description: "rounds each chunk's length up to a multiple",
        parameters: &["to"],
        make: padding::make,
    },
    cipher("aes-256-gcm", "SP 800-38D", |_| Ok(Module::Transform(Arc::new(Aead(&AES_256_GCM))))),
    cipher("aes-256-gcm-siv", "RFC 8452; survives a repeated nonce", |_| {
        Ok(Module::Transform(Arc::new(Aead(&AES_256_GCM_SIV))))
    }),
    cipher("chacha20-poly1305", "RFC 8439", |_| Ok(Module::Transform(Arc::new(Aead(&CHACHA20_POLY1305))))),
    signature(Signature::Ed25519, "RFC 8032", |_| Ok(Module::Authenticator(Arc::new(Signature::Ed25519)))),
    signature(Signature::MlDsa65, "FIPS 204; post-quantum", |_| {
        Ok(Module::Authenticator(Arc::new(Signature::MlDsa65)))
    }),
    signature(Signature::Hybrid, "both signatures, each required", |_| {
        Ok(Module::Authenticator(Arc::new(Signature::Hybrid)))
    }),
    BuiltIn {
        name: pairwise::NAME,
        kind: Kind::Authentication,
        description: "an HMAC for each of a few subscribers; fast, but no proof for anyone else",
        parameters: &[],
        make: |_| Ok(Module::Authenticator(Arc::new(pairwise::PairwiseMac))),
    },
];

/// A function that makes a module from its parameters, or says what is wrong with them.
type Constructor = fn(&Parameters) -> Result<Module, String>;

const fn cipher(name: &'static str, description: &'static str, make: Constructor) -> BuiltIn {
    BuiltIn { name, kind: Kind::Encryption, description, parameters: &[], make }
}

const fn signature(algorithm: Signature, description: &'static str, make: Constructor) -> BuiltIn {
    BuiltIn { name: algorithm.name(), kind: Kind::Authentication, description, parameters: &[], make }
}

pub fn named(name: &str) -> Option<&'static BuiltIn> {
    ALL.iter().find(|module| module.name == name)
}

impl BuiltIn {
    /// Makes the module. The error says what is wrong with the parameters.
    pub fn with(&self, parameters: &Parameters) -> Result<Module, String> {
        parameters.allow_only(self.parameters)?;
        (self.make)(parameters)
    }
}
