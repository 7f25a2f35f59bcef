//! Storing, checking and loading added modules, and raising alarms when they misbehave.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use sealbus_crypto::Digest;
use sealbus_crypto::module::{Approver, Library, Misbehaviour, Package, SignedPackage, Succession, Transform};
use sealbus_crypto::stack::{Layer, Modules, Unusable};
use sealbus_proto::wire;
use sealbus_proto::wire::management::{ALARM_INTERVAL, ToAuthority};
use sealbus_proto::wire::pad::{ModuleRefusal, OfferBody};
use sealbus_proto::wire::snapshot::Snapshot;
use tokio::sync::Notify;

use super::sandbox::{self, ModuleCache};
use crate::{Home, HomeError};

/// A node's added modules, in its home and in the module cache. Its methods may wait for the disk, or compile a module.
pub(crate) struct ModuleStore {
    cache: Arc<ModuleCache>,
    home: Home,
    /// The approval key that the node's invite named.
    first_approver: Approver,
    alarms: Arc<Mutex<Alarms>>,
}

/// The alarms about modules, limited to one of each kind for each module in an interval.
#[derive(Default)]
struct Alarms {
    raised_at: BTreeMap<(String, Misbehaviour), Instant>,
    unsent: Vec<ToAuthority>,
}

impl ModuleStore {
    /// Makes an empty store, which notifies `wake` when it has an alarm to send.
    pub(crate) fn new(home: Home, first_approver: Approver, wake: Arc<Notify>) -> Self {
        let alarms = Arc::new(Mutex::new(Alarms::default()));
        let raised = alarms.clone();
        let cache = ModuleCache::new(move |module, misbehaviour| {
            raised.lock().raise(module, misbehaviour);
            wake.notify_one();
        });
        Self { cache: cache.into(), home, first_approver, alarms }
    }

    /// The source from which stacks load added modules.
    pub(crate) fn library(&self) -> Arc<dyn Library> {
        self.cache.clone()
    }

    /// Whether a module is in the cache already. This never waits.
    pub(crate) fn is_cached(&self, hash: &Digest) -> bool {
        self.cache.has(hash)
    }

    /// Removes and returns the alarms that the authority has not been sent.
    pub(crate) fn take_alarms(&self) -> Vec<ToAuthority> {
        std::mem::take(&mut self.alarms.lock().unsent)
    }

    /// Caches those of a snapshot's modules that the home has, and returns the hashes and names of the rest.
    pub(crate) fn missing(&self, snapshot: &Snapshot) -> Vec<(Digest, String)> {
        let mut missing: Vec<(Digest, String)> = Vec::new();
        for (hash, layer) in snapshot.added_modules() {
            if missing.iter().all(|(other, _)| *other != hash) && !self.load_from_home(&hash) {
                missing.push((hash, layer.name.clone()));
            }
        }
        missing
    }

    /// The approval key that this node trusts, once it has followed `successions`. It never goes back to an older one.
    pub(crate) fn approver(&self, successions: &[Succession]) -> Result<Approver, HomeError> {
        self.home.advance_approver(self.first_approver, successions)
    }

    /// Checks the approval of a module that was fetched for a stream, and saves and caches it if that is good.
    pub(crate) fn receive(
        &self,
        hash: Digest,
        name: &str,
        signed_package: &[u8],
        successions: &[Succession],
    ) -> Result<(), HomeError> {
        let Some(package) = self.open(&hash, signed_package, successions)? else {
            self.cache.refuse(hash, name);
            return Ok(());
        };
        if let Err(error) = self.home.save_module(&package) {
            tracing::warn!("{error}; after a restart this node will need its authority");
        }
        self.cache.add(package);
        Ok(())
    }

    /// Checks, tests and saves the module of a link's next generation. Returns the reason if it must be refused.
    pub(crate) fn install(&self, body: &OfferBody) -> Result<Option<ModuleRefusal>, HomeError> {
        if let Some(hash) = &body.module.hash {
            let Some(package) =
                self.open(hash, body.signed_package.as_deref().unwrap_or_default(), &body.successions)?
            else {
                return Ok(Some(ModuleRefusal::Unapproved));
            };
            if sandbox::vet_with_parameters(&package, &body.module.parameters).is_err() {
                return Ok(Some(ModuleRefusal::Unusable));
            }
            self.home.save_module(&package)?;
        }
        Ok(self.link_module(&body.module).err().map(|_| ModuleRefusal::Unusable))
    }

    /// Loads the module of the management link.
    pub(crate) fn link_module(&self, layer: &Layer) -> Result<Arc<dyn Transform>, Unusable> {
        layer.hash.iter().for_each(|hash| _ = self.load_from_home(hash));
        Modules { library: Some(self.library()), ..Modules::default() }.transform(layer)
    }

    /// Decodes a parcel. `None` unless it holds the module with this hash, and a good approval.
    fn open(
        &self,
        hash: &Digest,
        signed_package: &[u8],
        successions: &[Succession],
    ) -> Result<Option<Package>, HomeError> {
        let approver = self.approver(successions)?;
        Ok(wire::decode::<SignedPackage>(signed_package)
            .ok()
            .and_then(|signed_package| signed_package.open(hash, approver)))
    }

    /// Caches a module if the home has it, and returns whether it is now cached.
    fn load_from_home(&self, hash: &Digest) -> bool {
        self.cache.has(hash) || self.home.module(hash).map(|package| self.cache.add(package)).is_some()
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
