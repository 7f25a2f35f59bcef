//! Sealbus's use of cryptography: module stacks, keys, sealed batches, certificates, pads and capsules.
//!
//! Every primitive comes from `aws-lc-rs`, except three that it lacks: BLAKE3, bare Poly1305 and the BLS12-381 pairing
//! (`blst`). Nothing here touches a socket, a file or a clock. This crate is internal.

pub mod audit;
pub mod backup;
pub mod batch;
pub mod builtin;
pub mod bundle;
pub mod certificate;
mod digest;
mod error;
pub mod exchange;
pub mod head;
mod instance;
mod keys;
#[cfg(feature = "full")]
pub mod mesh;
pub mod module;
mod named_keys;
pub mod pad;
mod prefix_keys;
mod pseudonym;
mod secret;
mod signing_keys;
pub mod stack;

pub use digest::{Digest, digest};
pub use error::NotAuthentic;
pub use instance::InstanceCertificates;
pub use keys::{ChunkCipher, PublisherKey, ViewKey};
pub use pad::Pad;
pub use prefix_keys::{PrefixKey, TagKey};
pub use pseudonym::PseudonymKeys;
pub use secret::{Entropy, Secret, SystemEntropy};
pub use signing_keys::{KeyId, PublicKeys, SigningKeys};
pub use stack::Stack;
