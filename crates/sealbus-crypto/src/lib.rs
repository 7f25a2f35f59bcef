//! Sealbus's use of cryptography: module stacks, keys, sealed batches, certificates and pads.
//!
//! Every primitive comes from `aws-lc-rs`, but for bare Poly1305, which it does not export. Nothing here touches a
//! socket, a file or a clock. This crate is internal.

pub mod batch;
pub mod builtin;
pub mod certificate;
pub mod charter;
mod digest;
pub mod exchange;
mod keys;
pub mod module;
pub mod pad;
mod pseudonym;
mod secret;
pub mod stack;

pub use digest::{Digest, digest};
pub use keys::{ChunkCipher, PublicKeys, PublisherKey, SigningKeys, ViewKey};
pub use pad::Pad;
pub use pseudonym::PseudonymKeys;
pub use secret::{Entropy, Secret, SystemEntropy};
pub use stack::Stack;

/// Something did not verify or decrypt. Saying more would help only an attacker.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("not authentic")]
pub struct NotAuthentic;
