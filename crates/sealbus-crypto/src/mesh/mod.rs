//! The mesh's cryptography, on BLS12-381. docs/wire-format.md gives the construction.
//!
//! Capsules are the anonymous key-policy encryption of FEASE (Meng, Chen, Tian, Manulis and Liu, USENIX Security
//! 2024), with a re-encryption check. Tags and join tokens are Boneh-Franklin encryption used as searchable
//! encryption. The combination has had no outside review, and is not post-quantum.

mod capsule;
mod curve;
mod master;
mod routing;
mod signing;
#[cfg(test)]
mod tests;

pub use capsule::{Capsule, MAX_CONTENT_BYTES, SubscriptionKey};
pub use master::{Master, Parameters, PublishedParameters};
pub use routing::{JoinToken, NodeKey, Tags};
pub use signing::{Signature, Signer, Verifier};
