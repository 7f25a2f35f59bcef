//! Tasks that end with their owner, and blocking work.
//!
//! Both box what they are given. Tokio's task code is generic, and would otherwise be compiled again for each caller.

use std::any::Any;

use futures_util::future::BoxFuture;
use tokio::task::JoinHandle;

/// A task that is stopped when this is dropped.
#[derive(Debug)]
pub struct OwnedTask(JoinHandle<()>);

impl OwnedTask {
    /// Starts `task` on the current runtime.
    pub fn spawn(task: impl Future<Output = ()> + Send + 'static) -> Self {
        Self::spawn_boxed(Box::pin(task))
    }

    fn spawn_boxed(task: BoxFuture<'static, ()>) -> Self {
        Self(tokio::spawn(task))
    }
}

impl Drop for OwnedTask {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Runs work that may wait for a disk, away from the tasks that move events.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match spawn_blocking(Box::new(|| Box::new(work()))).await {
        Ok(result) => *result.downcast().expect("it is what `work` returned"),
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and is about to drop the caller too.
        Err(_) => std::future::pending().await,
    }
}

/// The result of blocking work, with its type erased.
type AnyResult = Box<dyn Any + Send>;

fn spawn_blocking(work: Box<dyn FnOnce() -> AnyResult + Send>) -> JoinHandle<AnyResult> {
    tokio::task::spawn_blocking(work)
}
