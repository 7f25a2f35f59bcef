//! The Tokio runtime behind every client, and the values that depend on it.

use std::sync::OnceLock;

use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};

use crate::failure::Failure;
use crate::logs;

/// The runtime, with the id of the process that made it.
static RUNTIME: OnceLock<(u32, std::io::Result<Runtime>)> = OnceLock::new();

/// Returns the runtime, and starts it on first use.
///
/// It fails in a forked child, which has none of the runtime's threads. Worse, a publisher there would repeat its
/// parent's nonces.
fn runtime() -> Result<&'static Runtime, Failure> {
    let (owner, runtime) = RUNTIME.get_or_init(|| {
        logs::collect();
        (std::process::id(), Builder::new_multi_thread().worker_threads(2).thread_name("sealbus").enable_all().build())
    });
    if *owner != std::process::id() {
        return Err(Failure::Other(
            "this process was forked from one that had used Sealbus; fork first, or use multiprocessing's spawn".into(),
        ));
    }
    runtime.as_ref().map_err(|error| Failure::Other(format!("cannot start threads: {error}")))
}

/// A value that needs the runtime, even to be dropped.
pub(crate) struct RuntimeBound<T>(Mutex<Option<T>>);

impl<T> RuntimeBound<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Mutex::new(Some(value)))
    }

    /// Runs `work` on the value inside the runtime. Fails if the value was released.
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Result<R, Failure> {
        let _entered = runtime()?.enter();
        self.0.lock().as_mut().map(work).ok_or(Failure::Closed)
    }

    /// Drops the value inside the runtime.
    pub(crate) fn release(&self) {
        if let Ok(runtime) = runtime() {
            let _entered = runtime.enter();
            self.0.lock().take();
        }
    }
}

impl<T> Drop for RuntimeBound<T> {
    fn drop(&mut self) {
        self.release();
        // Only a forked child still has it, and there it is the parent's.
        std::mem::forget(self.0.get_mut().take());
    }
}
