//! The error of every failed verification or decryption.

/// A failure to verify or decrypt. It gives no cause, since that would help only an attacker.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("not authentic")]
pub struct NotAuthentic;
