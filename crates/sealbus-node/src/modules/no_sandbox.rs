//! What stands in for `sealbus-wasm` when the `wasm` feature is off. Every added module is unsupported.

use sealbus_crypto::Digest;
use sealbus_crypto::module::{Library, LoadError, Misbehaviour, Module, Package, Parameters};

/// A module cache that can load nothing.
pub(super) struct ModuleCache;

impl ModuleCache {
    pub(super) fn new(_alarm: impl Fn(&str, Misbehaviour)) -> Self {
        Self
    }

    /// Always true, so that no module is fetched and no snapshot waits for one.
    pub(super) fn has(&self, _: &Digest) -> bool {
        true
    }

    pub(super) fn add(&self, _: Package) {}

    pub(super) fn refuse(&self, _: Digest, _name: &str) {}
}

impl Library for ModuleCache {
    fn load(&self, _: &Digest, _: &Parameters) -> Result<Module, LoadError> {
        Err(LoadError::Unsupported)
    }
}

/// Fails the test of a new link module, so that the link keeps the module that it has.
pub(super) fn vet_with_parameters(_: &Package, _: &Parameters) -> Result<(), LoadError> {
    tracing::warn!("an added link module needs the `wasm` feature of sealbus, which this program was built without");
    Err(LoadError::Unsupported)
}
