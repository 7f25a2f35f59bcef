//! One stream that a relay carries: its state machine, the signals that wake its connections, and the tasks that write
//! and check its log.

use std::io;
use std::ops::DerefMut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::{FixedBytes, StreamId};
use sealbus_net::{Clock, FileDisk, blocking, in_background};
use sealbus_proto::relay::{CutoffJob, LogHandle, StreamRelay, WriteError};
use sealbus_proto::wire::management::ToAuthority;
use sealbus_proto::wire::snapshot::{RelayAssignment, Snapshot};
use tokio::sync::{Notify, watch};

use super::machine::{Machine, Timer};
#[cfg(feature = "full")]
use super::mirror::Mirrors;

/// A channel for the name of a stream whose log could not be synced, and the cause.
pub(super) type SyncFailures = watch::Sender<Option<(String, String)>>;

/// A stream that this relay carries, or still has a log of.
pub(super) struct CarriedStream {
    pub(super) id: StreamId,
    /// Its name, once an assignment has given it.
    name: OnceLock<String>,
    #[cfg(feature = "full")]
    pub(super) mirrors: Mirrors,
    /// A copy of the state machine's `blocks`, which can be read without its lock.
    blocks: AtomicBool,
    /// Signals that rights have changed.
    pub(super) rights: watch::Sender<()>,
    /// The state machine. It is never locked while the disk is used.
    pub(super) machine: Machine,
    /// Signals that a batch was stored, or that rights have changed.
    pub(super) updates: watch::Sender<()>,
    /// Wakes the task that writes.
    unwritten: Notify,
    /// Wakes the task that checks.
    unchecked: Notify,
    /// Signals that a write has ended.
    pub(super) synced: watch::Sender<()>,
    /// Signals that there may be room in the queue.
    pub(super) drained: watch::Sender<()>,
}

impl LogHandle for CarriedStream {
    type Disk = FileDisk;

    fn lock(&self) -> impl DerefMut<Target = StreamRelay<FileDisk>> {
        self.machine.lock()
    }
}

impl CarriedStream {
    pub(super) fn open(disk: FileDisk, id: StreamId, clock: &Clock, timer: Arc<Timer>) -> io::Result<Self> {
        let mut relay = StreamRelay::open(disk, FixedBytes(SystemEntropy.id()), id)?;
        relay.note_set_back(clock.set_back());
        let machine = Machine::new(id, relay, timer);
        let (name, blocks, rights, updates, unwritten, unchecked, synced, drained) = Default::default();
        Ok(Self {
            id,
            name,
            #[cfg(feature = "full")]
            mirrors: Mirrors::default(),
            blocks,
            rights,
            machine,
            updates,
            unwritten,
            unchecked,
            synced,
            drained,
        })
    }

    /// Its name, or its id if it has not been carried since the relay started.
    pub(super) fn name(&self) -> String {
        self.name.get().cloned().unwrap_or_else(|| self.id.to_string())
    }

    /// Applies a new assignment. Returns the reports of revoked publishers' run ends, for the authority.
    pub(super) fn update(
        &self,
        name: &str,
        assignment: &RelayAssignment,
        snapshot: &Snapshot,
        clock: &Clock,
    ) -> io::Result<Vec<ToAuthority>> {
        if self.name.set(name.into()).is_ok() {
            tracing::info!(event = "carrying", stream = name, "carrying {name}");
        }
        let mut machine = self.machine.lock();
        let erased_before = machine.latest_erasure();
        machine.update(assignment, snapshot);
        let has_erasure = machine.latest_erasure() != erased_before;
        self.blocks.store(machine.blocks(), Relaxed);
        self.wake_all();
        let cutoffs = machine.poll_cutoffs(clock.now());
        drop(machine);
        has_erasure.then(|| self.clear_mirrors());
        cutoffs.into_iter().map(CutoffJob::run).collect()
    }

    pub(super) fn clear_mirrors(&self) {
        #[cfg(feature = "full")]
        self.mirrors.lock().values().filter_map(|one| one.upgrade()).for_each(|one| one.shared.machine.lock().clear());
    }

    /// Wakes those that wait for a new batch. Readers are woken last, so that they run first.
    pub(super) fn announce(&self) {
        self.unwritten.notify_one();
        self.updates.send_replace(());
    }

    /// Whether publishers wait for a subscriber that falls behind.
    pub(super) fn blocks(&self) -> bool {
        self.blocks.load(Relaxed)
    }

    /// Stops serving the stream. Its log goes on expiring, unless it is to be deleted.
    pub(super) fn withdraw(&self, snapshot: &Snapshot) {
        self.machine.lock().withdraw(snapshot);
        self.wake_all();
    }

    /// Has the log's tasks look for work, after a tick.
    pub(super) fn wake_upkeep(&self) {
        [&self.unwritten, &self.unchecked].into_iter().for_each(Notify::notify_one);
    }

    fn wake_all(&self) {
        self.unwritten.notify_one();
        [&self.rights, &self.updates, &self.synced, &self.drained].into_iter().for_each(|one| one.send_replace(()));
    }

    /// Runs the log's writes, one after another. Whatever is appended during one shares the next.
    pub(super) async fn keep_written(&self, clock: &Clock, failures: &SyncFailures) {
        let mut was_failing = false;
        loop {
            let (job, end) = {
                let mut machine = self.machine.lock();
                (machine.poll_write(clock.now()), machine.end().log)
            };
            let Some(job) = job else {
                self.unwritten.notified().await;
                continue;
            };
            let written = blocking(|| job.run()).await;
            let (outcome, is_revised) = {
                let mut machine = self.machine.lock();
                (machine.handle_written(written), machine.end().log != end)
            };
            match &outcome {
                Err(WriteError::Sync(error)) => {
                    return drop(failures.send_replace(Some((self.name(), error.to_string()))));
                }
                Err(error) if !was_failing => tracing::error!("cannot write the log of {}: {error}", self.name()),
                _ => {}
            }
            was_failing = outcome.is_err();
            is_revised.then(|| self.updates.send_replace(()));
            [&self.synced, &self.drained].into_iter().for_each(|signal| signal.send_replace(()));
        }
    }

    /// Checks the log for damage, as the state machine asks.
    pub(super) async fn keep_checked(&self, clock: &Clock) {
        loop {
            let job = self.machine.lock().poll_check(clock.now());
            let Some(job) = job else {
                self.unchecked.notified().await;
                continue;
            };
            let checked = in_background(blocking(|| job.run())).await;
            if let Err(error) = self.machine.lock().handle_checked(checked) {
                tracing::error!("cannot check the log of {}: {error}", self.name());
            }
        }
    }
}
