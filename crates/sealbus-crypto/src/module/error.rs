//! The ways in which a module can fail.

use serde::{Deserialize, Serialize};

/// The error of a call to a module.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("not authentic")]
    NotAuthentic,
    /// The module itself failed. Its [`Library`](super::Library) has been told why.
    #[error("a module failed")]
    Module,
}

/// The reason why a module cannot be used on this node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum LoadError {
    /// The module's package has not arrived. This is the only obstacle that clears by itself.
    #[error("has not come from the authority yet")]
    Awaited,
    #[error("is banned in this domain")]
    Banned,
    #[error("is not signed by the domain's approval key")]
    Unapproved,
    #[error("does not work on this machine, or in this release of Sealbus")]
    Unsupported,
}

/// A fault of an added module. No variant holds data that the module chose.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, thiserror::Error)]
pub enum Misbehaviour {
    #[error("ran out of fuel")]
    OutOfFuel,
    #[error("trapped")]
    Trapped,
    #[error("asked for more memory than its policy allows")]
    OutOfMemory,
    #[error("gave a reply that is malformed, or larger than its policy allows")]
    BadReply,
    #[error("refused a valid request")]
    Refused,
    #[error("could not be loaded")]
    Unloadable,
    #[error("is not signed by the domain's approval key")]
    Unapproved,
}
