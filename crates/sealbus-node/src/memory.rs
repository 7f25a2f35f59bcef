//! The files and locks of a home that is in memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use sealbus_net::files::Lock;
use zeroize::Zeroizing;

#[derive(Default)]
pub(crate) struct Memory {
    pub(crate) files: Mutex<BTreeMap<String, Zeroizing<Vec<u8>>>>,
    locks: Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<()>>>>,
}

impl Memory {
    pub(crate) fn try_lock(&self, name: &str) -> Option<Lock> {
        let lock = self.locks.lock().entry(name.into()).or_default().clone();
        lock.try_lock_owned().ok().map(Lock::in_process)
    }

    /// Such a lock is held only while a value is copied, so this spins.
    pub(crate) fn lock(&self, name: &str) -> Lock {
        loop {
            match self.try_lock(name) {
                Some(lock) => return lock,
                None => std::thread::yield_now(),
            }
        }
    }
}

impl std::fmt::Debug for Memory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Memory")
    }
}
