//! The cache of a process's added modules.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use sealbus_crypto::Digest;
use sealbus_crypto::module::{Library, LoadError, Misbehaviour, Module, Package, Parameters};

use crate::program::{AlarmHandler, Program};
use crate::{Policy, adapters, vetting};

/// The added modules that one process has, each compiled and tested when it is first used.
pub struct ModuleCache {
    /// The modules by hash. The value is `None` for one that came without a good approval.
    entries: Mutex<BTreeMap<Digest, Option<Arc<CachedModule>>>>,
    alarm: AlarmHandler,
}

/// A package, and its program once that has been compiled.
struct CachedModule {
    package: Package,
    /// Holds `None` if the package failed to compile or failed its test vectors.
    program: OnceLock<Option<Arc<Program>>>,
}

impl ModuleCache {
    /// Makes an empty cache. Whenever a module misbehaves, `alarm` is called with its name, on the thread that used it.
    pub fn new(alarm: impl Fn(&str, Misbehaviour) + Send + Sync + 'static) -> Self {
        Self { entries: Mutex::default(), alarm: Arc::new(alarm) }
    }

    /// Adds a package whose approval the caller has checked.
    pub fn add(&self, package: Package) {
        let mut entries = self.entries.lock();
        let slot = entries.entry(package.hash()).or_default();
        slot.get_or_insert_with(|| Arc::new(CachedModule { package, program: OnceLock::new() }));
    }

    /// Records that a module will not come, so that nothing waits for it.
    pub fn refuse(&self, hash: Digest, name: &str) {
        self.entries.lock().entry(hash).or_default();
        (self.alarm)(name, Misbehaviour::Unapproved);
    }

    /// Whether the package with that hash has been added.
    pub fn has(&self, hash: &Digest) -> bool {
        self.entries.lock().get(hash).is_some_and(Option::is_some)
    }

    fn compile(&self, package: &Package) -> Option<Arc<Program>> {
        let program = Program::compile(package, self.alarm.clone()).map(Arc::new);
        let checked = program.ok().filter(|program| vetting::check_vectors(program).is_ok());
        if checked.is_none() {
            let name = Policy::parse(&package.policy).map_or(format!("{:.12}", package.hash()), |policy| policy.name);
            (self.alarm)(&name, Misbehaviour::Unloadable);
        }
        checked
    }
}

impl Library for ModuleCache {
    fn load(&self, hash: &Digest, parameters: &Parameters) -> Result<Module, LoadError> {
        let entry = self.entries.lock().get(hash).cloned().ok_or(LoadError::Awaited)?.ok_or(LoadError::Unapproved)?;
        let program = entry.program.get_or_init(|| self.compile(&entry.package));
        Ok(adapters::adapt(program.as_ref().ok_or(LoadError::Unsupported)?, parameters))
    }
}
