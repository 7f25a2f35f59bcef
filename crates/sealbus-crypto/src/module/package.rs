//! An added module as it is stored and sent.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Approval, Approver, Kind};
use crate::{Digest, digest};

/// The author's files, byte for byte, so that any machine and any release finds the same hash.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Package {
    /// TOML.
    pub policy: Bytes,
    pub code: Bytes,
    /// Empty unless the key generator is a file of its own.
    pub key_generator: Bytes,
}

impl Package {
    pub const MAX_CODE_BYTES: usize = 1 << 20;
    pub const MAX_POLICY_BYTES: usize = 256 << 10;

    pub fn hash(&self) -> Digest {
        let [policy, code, generator] = [&self.policy, &self.code, &self.key_generator].map(|part| digest(&[part]));
        digest(&[b"sealbus/v1/module", &policy.0, &code.0, &generator.0])
    }
}

/// A package with its approval. Nothing in it can be trusted until `open` has succeeded.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parcel {
    pub package: Package,
    pub approval: Approval,
}

impl Parcel {
    /// Bytes in an encoded parcel.
    pub const MAX_BYTES: usize = 2 * Package::MAX_CODE_BYTES + Package::MAX_POLICY_BYTES + (16 << 10);

    /// The package, if it is the one that was asked for and `approver` has signed it.
    pub fn open(self, hash: &Digest, approver: Approver) -> Option<Package> {
        (self.package.hash() == *hash && self.approval.approves(hash, approver)).then_some(self.package)
    }
}

/// What the authority needs to know of a module, to list it and to check a stack.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub name: String,
    pub version: u32,
    pub kind: Kind,
    pub description: String,
    pub is_legacy: bool,
    pub parameters: Vec<String>,
    pub doubles_size: bool,
}
