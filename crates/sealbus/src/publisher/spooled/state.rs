//! What a spool's publisher and its tasks share, and the task that writes it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sealbus_model::RunId;
use sealbus_net::files::Lock;
use sealbus_net::{FileDisk, blocking};
use sealbus_proto::publish::ViewCount;
use sealbus_proto::spool::{Spool, WRITE_INTERVAL};
use sealbus_proto::wire::snapshot::Expiry;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::error::Error;
use crate::handle::StreamHandle;

/// How often a waiting caller looks at what no event marks.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The pause before an erasure that failed is tried again.
const ERASE_PAUSE: Duration = Duration::from_secs(10);

/// A spool, with the signals that wake those who use it.
pub(super) struct SpoolState {
    pub(super) shared: Mutex<Shared>,
    pub(super) handle: StreamHandle,
    /// Wakes the task that delivers, the task that writes, and callers that wait.
    pub(super) has_entries: Notify,
    pub(super) has_writes: Notify,
    pub(super) changed: Notify,
    /// The lock that keeps other processes out of the spool. `None` once it is closed.
    lock: Mutex<Option<Lock>>,
}

/// The spool's state machine, and what its tasks have found.
pub(super) struct Shared {
    pub(super) spool: Spool<FileDisk>,
    pub(super) is_ending: bool,
    /// Whether all has been delivered and the run has finished, or nothing more can be.
    pub(super) has_ended: bool,
    /// Whether the task that delivers has run out of entries.
    pub(super) is_awaiting_entries: bool,
    /// The latest run, and once that has finished the counts of its views.
    pub(super) run: Option<RunId>,
    pub(super) views: Vec<ViewCount>,
    /// How many events a later policy refused when their turn came.
    pub(super) refused: u64,
    /// How many the runs lost after taking them, and the index of the first.
    pub(super) lost: u64,
    pub(super) first_loss: Option<u64>,
    /// Why an event was refused, if one was.
    pub(super) refusal: Option<Error>,
    /// Why the last write failed, if it did.
    pub(super) write_error: Option<String>,
    /// Why nothing more can be delivered, if that is so.
    pub(super) failure: Option<Error>,
}

impl Shared {
    /// Fails if the spool takes no more events.
    pub(super) fn check_open(&self, handle: &StreamHandle) -> Result<(), Error> {
        self.failure.clone().or_else(|| self.is_ending.then(|| handle.usage.finished())).map_or(Ok(()), Err)
    }
}

impl SpoolState {
    pub(super) fn new(spool: Spool<FileDisk>, lock: Lock, handle: StreamHandle) -> Self {
        let (is_ending, has_ended, is_awaiting_entries, run, views, refused, lost, first_loss) = Default::default();
        let (refusal, write_error, failure, has_entries, has_writes, changed) = Default::default();
        let shared = Shared {
            spool,
            is_ending,
            has_ended,
            is_awaiting_entries,
            run,
            views,
            refused,
            lost,
            first_loss,
            refusal,
            write_error,
            failure,
        };
        Self { shared: Mutex::new(shared), handle, has_entries, has_writes, changed, lock: Mutex::new(Some(lock)) }
    }

    /// Takes no more events, and has that written at once. A process that is stopped while it delivers then causes no gap.
    pub(super) fn end(&self) {
        let mut shared = self.shared.lock();
        shared.is_ending = true;
        shared.spool.close();
        self.has_entries.notify_one();
        self.has_writes.notify_one();
    }

    /// Delivers all that it can of a spool that is ending. It gives up on an outage after the connect timeout.
    pub(super) async fn drain(&self) -> Result<(), Error> {
        let (patience, mut progressed_at) = (self.handle.options.connect_timeout, Instant::now());
        self.wait_until(|shared| {
            (shared.run.is_some() && shared.spool.is_draining()).then(|| progressed_at = Instant::now());
            shared.has_ended || (!shared.spool.is_draining() && progressed_at.elapsed() >= patience)
        })
        .await;
        self.end();
        let closed = self.wait_for_disk(Spool::is_closed).await;
        closed.or_else(|error| if self.shared.lock().spool.pending() == 0 { Ok(()) } else { Err(error) })
    }

    /// Waits for the spool to have written something, and fails if a write fails while nothing is being delivered.
    pub(super) async fn wait_for_disk(&self, is_done: impl Fn(&Spool<FileDisk>) -> bool) -> Result<(), Error> {
        self.has_writes.notify_one();
        let is_stuck =
            |shared: &Shared| shared.write_error.is_some() && (shared.has_ended || !shared.spool.is_draining());
        self.wait_until(|shared| is_done(&shared.spool) || is_stuck(shared)).await;
        let shared = self.shared.lock();
        let Some(error) = shared.write_error.as_ref().filter(|_| !is_done(&shared.spool)) else { return Ok(()) };
        let unsafe_events = shared.spool.pending_events(shared.spool.safe_to());
        Err(Error::Storage(
            format!("cannot write the spool, so its last {unsafe_events} events are only in memory: {error}").into(),
        ))
    }

    pub(super) async fn wait_until(&self, mut is_done: impl FnMut(&Shared) -> bool) {
        loop {
            let changed = self.changed.notified();
            if is_done(&self.shared.lock()) {
                return;
            }
            let _ = tokio::time::timeout(POLL_INTERVAL, changed).await;
        }
    }

    pub(super) fn revoked(&self) -> Error {
        self.handle.usage.expired(Expiry::Revoked)
    }

    /// Lets go of a closed spool, and removes it if it is empty. It may block.
    pub(super) fn release(&self) {
        if let Some(_lock) = self.lock.lock().take()
            && let Err(error) = self.shared.lock().spool.remove_if_empty()
        {
            tracing::debug!("cannot remove an empty spool: {error}");
        }
    }

    /// Carries out any erasure that is new in the snapshot.
    async fn erase(self: &Arc<Self>) -> std::io::Result<()> {
        let (snapshot, this) = (self.handle.agent.snapshot(), self.clone());
        let rights = snapshot.stream(self.handle.stream).and_then(|access| access.publish.as_ref());
        let Some(job) = rights.and_then(|rights| self.shared.lock().spool.poll_erase(rights)) else { return Ok(()) };
        let erased = blocking(move || (job.run(), this).0).await;
        if erased.events > 0 {
            let stream = &self.handle.usage.stream;
            tracing::warn!("events of erased partitions were dropped from the spool of {stream}: {}", erased.events);
        }
        self.shared.lock().spool.handle_erased(erased)
    }

    /// Runs the spool's writes, one after another.
    pub(super) async fn keep_written(self: Arc<Self>) {
        let mut erases_at = Instant::now();
        loop {
            if Instant::now() >= erases_at
                && let Err(error) = self.erase().await
            {
                tracing::error!("cannot erase from the spool of {}: {error}; trying again", self.handle.usage.stream);
                erases_at = Instant::now() + ERASE_PAUSE;
            }
            let job = self.shared.lock().spool.poll_write(self.handle.agent.clock().now());
            let Some(job) = job else {
                let _ = tokio::time::timeout(WRITE_INTERVAL, self.has_writes.notified()).await;
                continue;
            };
            // The spool stays locked for as long as the job runs, even if this task is stopped.
            let this = self.clone();
            let written = blocking(move || (job.run(), this).0).await;
            let mut shared = self.shared.lock();
            let error = shared.spool.handle_written(written).err().map(|error| error.to_string());
            if let Some(error) = error.as_ref().filter(|_| shared.write_error.is_none()) {
                tracing::error!(
                    "cannot write the spool of {}: {error}; events wait in memory",
                    self.handle.usage.stream
                );
            }
            shared.write_error = error;
            self.has_entries.notify_one();
            self.changed.notify_waiters();
        }
    }
}
