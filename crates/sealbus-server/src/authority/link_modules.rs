//! The encryption modules that management links run.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use sealbus_authority::{AlarmCause, State};
use sealbus_crypto::module::{LoadError, Misbehaviour, Transform};
use sealbus_crypto::stack::{Layer, Modules, Unusable};
use sealbus_net::blocking;
use sealbus_wasm::ModuleCache;

/// A cache of compiled link modules, with the last misbehaviour of each.
pub(super) struct LinkModules {
    module_cache: Arc<ModuleCache>,
    last_misbehaviour: Arc<Mutex<BTreeMap<String, Misbehaviour>>>,
}

impl LinkModules {
    pub(super) fn new() -> Self {
        let last_misbehaviour = Arc::new(Mutex::new(BTreeMap::new()));
        let record = last_misbehaviour.clone();
        Self {
            module_cache: ModuleCache::new(move |name, cause| _ = record.lock().insert(name.to_owned(), cause)).into(),
            last_misbehaviour,
        }
    }

    /// The module that `layer` names, compiled if need be. It must be approved, and not banned.
    pub(super) async fn load(&self, state: &State, layer: &Layer) -> Result<Arc<dyn Transform>, Unusable> {
        let Some(hash) = layer.hash else { return Modules::default().transform(layer) };
        if !state.is_approved(&hash) {
            return Err(Unusable { module: layer.name.clone(), obstacle: LoadError::Unapproved });
        }
        if !self.module_cache.has(&hash) {
            state
                .module(&hash)
                .and_then(|module| module.package())
                .into_iter()
                .for_each(|package| self.module_cache.add(package));
        }
        let (modules, layer) = (
            Modules { library: Some(self.module_cache.clone()), banned: state.settings().banned.clone() },
            layer.clone(),
        );
        blocking(move || modules.transform(&layer)).await
    }

    /// The alarm to raise for a link whose module has just failed.
    pub(super) fn trouble_with(&self, layer: &Layer) -> AlarmCause {
        let misbehaviour = self.last_misbehaviour.lock().get(&layer.name).copied();
        AlarmCause::LinkModule {
            module: layer.name.clone(),
            misbehaviour: misbehaviour.unwrap_or(Misbehaviour::Unloadable),
        }
    }
}
