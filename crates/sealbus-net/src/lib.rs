//! Where Sealbus meets the machine: sockets, TLS, Noise, files and the clock. This crate is internal.

mod backoff;
mod cells;
mod clock;
pub mod data;
mod disk;
pub mod files;
mod frame;
mod listener;
pub mod noise;
pub mod socket;
pub mod sys;
pub mod tls;

pub use backoff::Backoff;
pub use cells::Pacer;
pub use clock::{Clock, system_time};
pub use disk::FileDisk;
pub use frame::{FrameReader, FrameWriter};
pub use listener::{HandshakePermit, ListenError, Listener};

/// A task that is stopped when this is dropped.
#[derive(Debug)]
pub struct OwnedTask(tokio::task::JoinHandle<()>);

impl OwnedTask {
    pub fn spawn(task: impl Future<Output = ()> + Send + 'static) -> Self {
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
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and is about to drop the caller too.
        Err(_) => std::future::pending().await,
    }
}
