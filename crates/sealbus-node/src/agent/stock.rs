//! A node's added modules: in its home, on its shelf, and what they have done wrong.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use sealbus_crypto::Digest;
use sealbus_crypto::module::{Approver, Misbehaviour, Package, Parcel, Succession, Transform};
use sealbus_crypto::stack::{Layer, Modules, Unusable};
use sealbus_proto::wire;
use sealbus_proto::wire::management::ALARM_INTERVAL;
use sealbus_proto::wire::management::ToAuthority;
use sealbus_proto::wire::pad::{Body, ModuleRefusal};
use sealbus_proto::wire::snapshot::Snapshot;
use sealbus_wasm::ModuleCache;
use tokio::sync::Notify;

use crate::{Home, HomeError};

/// Its methods may wait for the disk, or compile a module.
pub(super) struct Stock {
    pub(super) module_cache: Arc<ModuleCache>,
    home: Home,
    first_approver: Approver,
    alarms: Arc<Mutex<Alarms>>,
}

#[derive(Default)]
struct Alarms {
    raised_at: BTreeMap<(String, Misbehaviour), Instant>,
    unsent: Vec<ToAuthority>,
}

impl Stock {
    pub(super) fn new(home: Home, first_approver: Approver, wake: Arc<Notify>) -> Self {
        let alarms = Arc::new(Mutex::new(Alarms::default()));
        let raised = alarms.clone();
        let module_cache = ModuleCache::new(move |module, misbehaviour| {
            raised.lock().raise(module, misbehaviour);
            wake.notify_one();
        });
        Self { module_cache: module_cache.into(), home, first_approver, alarms }
    }

    pub(super) fn take_alarms(&self) -> Vec<ToAuthority> {
        std::mem::take(&mut self.alarms.lock().unsent)
    }

    /// Shelves what the home has of a snapshot's modules, and returns the rest with their names.
    pub(super) fn missing(&self, snapshot: &Snapshot) -> Vec<(Digest, String)> {
        let mut missing: Vec<(Digest, String)> = Vec::new();
        for (hash, layer) in snapshot.added_modules() {
            if missing.iter().all(|(other, _)| *other != hash) && !self.shelve(&hash) {
                missing.push((hash, layer.name.clone()));
            }
        }
        missing
    }

    /// The approval key that this node trusts, once it has followed `successions`. It never goes back to an older one.
    pub(super) fn approver(&self, successions: &[Succession]) -> Result<Approver, HomeError> {
        self.home.advance_approver(self.first_approver, successions)
    }

    /// Takes a module that was fetched for a stream.
    pub(super) fn receive(
        &self,
        hash: Digest,
        name: &str,
        parcel: &[u8],
        successions: &[Succession],
    ) -> Result<(), HomeError> {
        let Some(package) = self.open(&hash, parcel, successions)? else {
            self.module_cache.refuse(hash, name);
            return Ok(());
        };
        if let Err(error) = self.home.save_module(&package) {
            tracing::warn!("{error}; after a restart this node will need its authority");
        }
        self.module_cache.add(package);
        Ok(())
    }

    /// Takes the module of a link's next generation, unless it must be refused.
    pub(super) fn install(&self, body: &Body) -> Result<Option<ModuleRefusal>, HomeError> {
        if let Some(hash) = &body.module.hash {
            let Some(package) = self.open(hash, body.parcel.as_deref().unwrap_or_default(), &body.successions)? else {
                return Ok(Some(ModuleRefusal::Unapproved));
            };
            if sealbus_wasm::rehearse(&package, &body.module.parameters).is_err() {
                return Ok(Some(ModuleRefusal::Unusable));
            }
            self.home.save_module(&package)?;
        }
        Ok(self.link_module(&body.module).err().map(|_| ModuleRefusal::Unusable))
    }

    pub(super) fn link_module(&self, layer: &Layer) -> Result<Arc<dyn Transform>, Unusable> {
        layer.hash.iter().for_each(|hash| _ = self.shelve(hash));
        Modules { library: Some(self.module_cache.clone()), ..Modules::default() }.transform(layer)
    }

    fn open(&self, hash: &Digest, parcel: &[u8], successions: &[Succession]) -> Result<Option<Package>, HomeError> {
        let approver = self.approver(successions)?;
        Ok(wire::decode::<Parcel>(parcel).ok().and_then(|parcel| parcel.open(hash, approver)))
    }

    fn shelve(&self, hash: &Digest) -> bool {
        self.module_cache.has(hash) || self.home.module(hash).map(|package| self.module_cache.add(package)).is_some()
    }
}

impl Alarms {
    fn raise(&mut self, module: &str, misbehaviour: Misbehaviour) {
        let key = (module.to_owned(), misbehaviour);
        if self.raised_at.get(&key).is_some_and(|at| at.elapsed() < ALARM_INTERVAL) {
            return;
        }
        self.raised_at.insert(key, Instant::now());
        tracing::warn!("alarm: the module {module} {misbehaviour}");
        let alarm = ToAuthority::Alarm { module: module.to_owned(), misbehaviour };
        if !self.unsent.contains(&alarm) {
            self.unsent.push(alarm);
        }
    }
}
