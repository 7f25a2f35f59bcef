//! Sealbus's use of cryptography: module stacks, keys, sealed batches, certificates, pads and capsules.
//!
//! Every primitive comes from `aws-lc-rs`, but for BLAKE3, bare Poly1305 and the pairing of `blst`, which it
//! lacks. Nothing here touches a socket, a file or a clock. This crate is internal.

pub mod audit;
pub mod backup;
pub mod batch;
pub mod builtin;
pub mod bundle;
pub mod certificate;
mod digest;
pub mod exchange;
mod keys;
pub mod mesh;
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
