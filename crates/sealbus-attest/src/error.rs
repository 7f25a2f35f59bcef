//! The error that every verifier returns.

/// The reason why evidence was rejected.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Rejected {
    #[error("{0}")]
    Malformed(String),
    #[error("it runs in debug mode, so its host can read its memory")]
    Debug,
    #[error("its collateral is expired or not yet valid: {0}")]
    OutOfDate(String),
    #[error("it is forged, altered, or not under the vendor's root: {0}")]
    NotAuthentic(String),
    #[error("it is genuine but unsafe: {0}")]
    Unsafe(String),
}
