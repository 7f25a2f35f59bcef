//! An added module as it is stored and sent.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Approval, Approver, Kind};
use crate::{Digest, digest};

/// The files of an added module. They are kept byte for byte, so that any machine and any release finds the same hash.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Package {
    /// The module's policy, in TOML.
    pub policy: Bytes,
    /// The module's WebAssembly.
    pub code: Bytes,
    /// The key generator's WebAssembly. Empty unless that is a file of its own.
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

/// A *parcel*: a package with its approval, as nodes fetch it. Nothing in it can be trusted until `open` has succeeded.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SignedPackage {
    pub package: Package,
    pub approval: Approval,
}

impl SignedPackage {
    /// The greatest length of its encoding.
    pub const MAX_BYTES: usize = 2 * Package::MAX_CODE_BYTES + Package::MAX_POLICY_BYTES + (16 << 10);

    /// The package, if it is the one that was asked for and `approver` has signed it.
    pub fn open(self, hash: &Digest, approver: Approver) -> Option<Package> {
        (self.package.hash() == *hash && self.approval.approves(hash, approver)).then_some(self.package)
    }
}

/// The facts about an added module that the authority needs, to list it and to check a stack.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModuleSummary {
    pub name: String,
    pub version: u32,
    pub kind: Kind,
    pub description: String,
    /// Whether its policy marks it as a legacy algorithm.
    pub is_legacy: bool,
    /// The names of the parameters that it takes.
    pub parameters: Vec<String>,
    /// Whether its output may be twice as long as its input.
    pub doubles_size: bool,
}
