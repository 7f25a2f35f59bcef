//! A publisher that several threads or tasks may share.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use tokio::sync::{RwLock, watch};

use crate::convert::IntoSummary;
use crate::event::EventParts;
use crate::failure::Failure;
use crate::operation::Operation;
use crate::runtime::RuntimeBound;

/// The native half of a Python publisher.
#[pyclass(frozen, module = "sealbus._native")]
pub(crate) struct Publisher {
    #[pyo3(get)]
    run: String,
    inner: RuntimeBound<Arc<SharedPublisher>>,
    /// The progress when it was last read, which stands once the publisher is closed.
    progress: Mutex<PublisherProgress>,
}

/// A run, as the operations in progress on it share it.
struct SharedPublisher {
    /// The handle that publishes. `finish` locks out other calls, and leaves `None`.
    writer: RwLock<Option<sealbus::Publisher>>,
    /// A clone that watches the run, and needs no lock.
    observer: sealbus::Publisher,
    is_closed: watch::Sender<bool>,
}

/// A run's acknowledged events, the events before its first loss, and its stream's rate as events in so many seconds.
type PublisherProgress = (u64, Option<u64>, Option<(u32, u32)>);

impl Publisher {
    pub(crate) fn new(publisher: sealbus::Publisher) -> Self {
        let (run, observer) = (publisher.run().to_string(), publisher.clone());
        let shared = SharedPublisher { writer: Some(publisher).into(), observer, is_closed: Default::default() };
        Self { run, inner: RuntimeBound::new(shared.into()), progress: Mutex::default() }
    }

    fn shared(&self) -> Result<Arc<SharedPublisher>, Failure> {
        self.inner.with(|shared| shared.clone())
    }
}

#[pymethods]
impl Publisher {
    fn publish(&self, event: EventParts) -> Operation {
        let shared = self.shared();
        Operation::new(async move {
            let event = event.into_event()?;
            Ok(shared?.writer.read().await.as_ref().ok_or(Failure::Closed)?.publish(event).await?)
        })
    }

    fn flush(&self) -> Operation {
        let shared = self.shared();
        Operation::new(async move { Ok(shared?.writer.read().await.as_ref().ok_or(Failure::Closed)?.flush().await?) })
    }

    fn finish(&self) -> Operation {
        let shared = self.shared();
        Operation::new(async move {
            let shared = shared?;
            let mut writer = shared.writer.write().await;
            let publisher = writer.as_ref().ok_or(Failure::Closed)?;
            // Until this is done, a timeout or an outage leaves the publisher usable.
            publisher.flush().await?;
            // A clone finishes, so that after a timeout or an outage this can be called again.
            let summary = publisher.clone().finish().await?;
            *writer = None;
            Ok(IntoSummary(summary))
        })
    }

    /// An operation that only ever fails: with the reason why the member may no longer publish, or as closed.
    fn lapsed(&self) -> Operation {
        let shared = self.shared();
        Operation::new(async move {
            let shared = shared?;
            let mut is_closed = shared.is_closed.subscribe();
            Err::<(), _>(tokio::select! {
                reason = shared.observer.lapsed() => reason.into(),
                _ = is_closed.wait_for(|is_closed| *is_closed) => Failure::Closed,
            })
        })
    }

    fn progress(&self) -> PublisherProgress {
        let read = self.inner.with(|shared| {
            let run = &shared.observer;
            (run.acknowledged(), run.first_loss(), run.rate().map(sealbus::Rate::as_fraction))
        });
        let mut progress = self.progress.lock();
        *progress = read.unwrap_or(*progress);
        *progress
    }

    fn close(&self) {
        self.progress();
        let _ = self.inner.with(|shared| shared.is_closed.send_replace(true));
        self.inner.release();
    }
}
