//! The error of checking and compiling a package.

use sealbus_crypto::module::{Misbehaviour, Package};

/// The reason why a package is not a usable module.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Defect {
    #[error("its policy is wrong: {0}")]
    Policy(String),
    #[error("its code is too large; the limit is {} bytes", Package::MAX_CODE_BYTES)]
    TooLarge,
    #[error("its code is malformed, or uses a WebAssembly feature that the sandbox lacks: {0}")]
    Malformed(String),
    #[error("its code imports {0}, and a module may import nothing")]
    Imports(String),
    #[error("its code does not export {0}")]
    Exports(&'static str),
    #[error("it fails test vector {number}: {cause}")]
    Vector { number: usize, cause: String },
    #[error("it fails a trial with fresh keys: {0}")]
    Trial(String),
    #[error("on starting, it {0}")]
    Start(Misbehaviour),
    #[error("its code is for version {0} of the ABI, and this release has version 1")]
    Abi(u32),
}
