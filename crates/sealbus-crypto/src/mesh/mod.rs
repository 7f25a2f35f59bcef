//! The mesh's cryptography, on BLS12-381. docs/wire-format.md gives the construction.
//!
//! Capsules are the anonymous key-policy encryption of FEASE (Meng, Chen, Tian, Manulis and Liu, USENIX Security
//! 2024), with a re-encryption check. Tags and join tokens are Boneh-Franklin encryption used as searchable
//! encryption. The combination has had no outside review, and is not post-quantum.
//!
//! `encoded` and `signing` need no pairing. `curve` wraps blst, and `master`, `capsule` and `routing` compute with it.
//! Those four need the feature `mesh`.

#[cfg(feature = "mesh")]
mod capsule;
#[cfg(feature = "mesh")]
mod curve;
mod encoded;
#[cfg(feature = "mesh")]
mod master;
#[cfg(feature = "mesh")]
mod routing;
mod signing;
#[cfg(all(test, feature = "mesh"))]
mod tests;

pub use encoded::{Capsule, JoinToken, MAX_CONTENT_BYTES, NodeKey, PublishedParameters, SubscriptionKey, Tags};
#[cfg(feature = "mesh")]
pub use master::{Master, Parameters};
pub use signing::{Signature, Signer, Verifier};
