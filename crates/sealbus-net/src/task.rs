//! Tasks that end with their owner, blocking work, and work in the background.
//!
//! All box what they are given. Tokio's task code is generic, and would otherwise be compiled again for each caller.

use std::any::Any;
use std::sync::LazyLock;

use futures_util::future::BoxFuture;
use tokio::runtime::{Builder, Handle};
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

/// Runs `task` on threads of the lowest priority, where it may use the disk and the processor freely. It is stopped when
/// the returned future is dropped.
pub async fn in_background<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> T {
    let (done, result) = tokio::sync::oneshot::channel();
    let _task =
        OwnedTask(BACKGROUND.spawn(Box::pin(async move { _ = done.send(task.await) }) as BoxFuture<'static, ()>));
    result.await.expect("a background task does not panic")
}

static BACKGROUND: LazyLock<Handle> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_all().build().expect("the process can make a runtime");
    let handle = runtime.handle().clone();
    std::thread::spawn(move || {
        crate::sys::yield_to_other_threads();
        runtime.block_on(std::future::pending::<()>());
    });
    handle
});

/// The result of blocking work, with its type erased.
type AnyResult = Box<dyn Any + Send>;

fn spawn_blocking(work: Box<dyn FnOnce() -> AnyResult + Send>) -> JoinHandle<AnyResult> {
    tokio::task::spawn_blocking(work)
}
