//! The record of an added module.

use bytes::Bytes;
use sealbus_crypto::Digest;
use sealbus_crypto::module::{Approver, ModuleSummary, Package, SignedPackage};
use sealbus_model::Time;
use sealbus_proto::wire;
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use crate::state::Record;

pub(crate) const MAX_MODULES: usize = 256;

/// A WebAssembly module in the domain's repository.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AddedModule {
    pub summary: ModuleSummary,
    pub added_at: Time,
    /// The hash of its code alone, so that a ban also keeps out the same code under another name.
    pub(in crate::policy) code: Digest,
    /// The hash of its key generator's code.
    pub(in crate::policy) key_generator: Digest,
    /// The key that approved it.
    pub(crate) approver: Approver,
    /// The package with its approval, encoded as nodes fetch it.
    #[serde(rename = "parcel")]
    pub(crate) signed_package: Bytes,
}

impl Stored for AddedModule {
    const KIND: [u8; 4] = *b"modl";
}

impl Record for AddedModule {
    type Tag = ();
}

impl AddedModule {
    /// The module's files. `None` if the stored parcel does not decode.
    pub fn package(&self) -> Option<Package> {
        wire::decode::<SignedPackage>(&self.signed_package).ok().map(|signed_package| signed_package.package)
    }
}
