//! Verifiers of attestation evidence, and a simulated platform whose evidence goes through one of them.
//!
//! A verifier says what evidence proves. Whether that is good enough is the authority's decision. Nothing here touches
//! a socket, a file or a clock. This crate is internal.

#[cfg(feature = "verify")]
mod error;
#[cfg(feature = "verify")]
mod intel;
mod simulated;
#[cfg(feature = "verify")]
mod snp;
#[cfg(feature = "verify")]
mod unix_time;
#[cfg(feature = "verify")]
mod verify;

#[cfg(feature = "verify")]
pub use error::Rejected;
pub use simulated::{SimulatedEnclave, Simulator};
#[cfg(feature = "verify")]
pub use verify::{claimed_measurement, verify};
