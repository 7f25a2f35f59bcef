//! One stream that a relay carries: its state machine, the signals that wake its connections, and the tasks that sync
//! and expire its log.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::{FixedBytes, NodeId, StreamId, Time};
use sealbus_net::{Clock, FileDisk, OwnedTask, blocking};
use sealbus_proto::relay::{CutoffJob, StreamRelay};
use sealbus_proto::wire::management::ToAuthority;
use sealbus_proto::wire::snapshot::{RelayAssignment, Snapshot};
use tokio::sync::watch;

use super::mirror::MirrorHandle;

const TICK: Duration = Duration::from_millis(250);

/// A channel for the name of a stream whose log could not be synced, and the cause.
pub(super) type SyncFailures = watch::Sender<Option<(String, String)>>;

/// The tasks that sync and expire one log.
pub(super) type LogTasks = [OwnedTask; 2];

/// A stream that this relay carries.
pub(super) struct CarriedStream {
    pub(super) id: StreamId,
    pub(super) name: String,
    /// The stream's mirrors, each under the chain of upstream relays that feeds it.
    pub(super) mirrors: Mutex<BTreeMap<Vec<NodeId>, Weak<MirrorHandle>>>,
    /// A copy of the state machine's `blocks`, which can be read without its lock.
    blocks: AtomicBool,
    /// Signals that rights have changed.
    pub(super) rights: watch::Sender<()>,
    pub(super) machine: Mutex<StreamRelay<FileDisk>>,
    /// Signals that a batch was stored, or that rights have changed.
    pub(super) updates: watch::Sender<()>,
    /// Signals that some of the log is not durable.
    unsynced: watch::Sender<()>,
    /// Signals that more of the log is durable.
    pub(super) synced: watch::Sender<()>,
    /// Signals that a subscriber has moved on, which may have made room in the queue.
    pub(super) drained: watch::Sender<()>,
}

impl CarriedStream {
    pub(super) fn open(
        disk: FileDisk,
        name: String,
        assignment: &RelayAssignment,
        snapshot: &Snapshot,
    ) -> io::Result<Self> {
        let machine = Mutex::new(StreamRelay::open(disk, FixedBytes(SystemEntropy.id()), assignment, snapshot)?);
        let (mirrors, blocks, rights, updates, unsynced, synced, drained) = Default::default();
        Ok(Self {
            id: assignment.stream.id,
            name,
            mirrors,
            blocks,
            rights,
            machine,
            updates,
            unsynced,
            synced,
            drained,
        })
    }

    /// Applies a new assignment. Returns the reports of revoked publishers' run ends, for the authority.
    pub(super) fn update(
        &self,
        assignment: &RelayAssignment,
        snapshot: &Snapshot,
        now: Time,
    ) -> io::Result<Vec<ToAuthority>> {
        let mut machine = self.machine.lock();
        let updated = machine.update(assignment, snapshot);
        self.blocks.store(machine.blocks(), Relaxed);
        self.wake_all();
        let cutoffs = machine.poll_cutoffs(now);
        drop(machine);
        updated.and_then(|()| cutoffs.into_iter().map(CutoffJob::run).collect())
    }

    /// Wakes those that wait for a new batch. Readers are woken last, so that they run first.
    pub(super) fn announce(&self, needs_sync: bool) {
        if needs_sync {
            self.unsynced.send_replace(());
        }
        self.updates.send_replace(());
    }

    /// Whether publishers wait for a subscriber that falls behind.
    pub(super) fn blocks(&self) -> bool {
        self.blocks.load(Relaxed)
    }

    /// Stops serving the stream. Its log goes on expiring.
    pub(super) fn withdraw(&self) {
        self.machine.lock().withdraw();
        self.wake_all();
    }

    pub(super) fn spawn_log_tasks(self: &Arc<Self>, clock: &Arc<Clock>, failures: &SyncFailures) -> LogTasks {
        [
            OwnedTask::spawn(self.clone().keep_synced(failures.clone())),
            OwnedTask::spawn(self.clone().keep_expiring(clock.clone())),
        ]
    }

    fn wake_all(&self) {
        [&self.rights, &self.updates, &self.unsynced, &self.synced, &self.drained]
            .into_iter()
            .for_each(|signal| signal.send_replace(()));
    }

    /// Syncs the log whenever it has grown. Whatever is appended during one fsync shares the next.
    async fn keep_synced(self: Arc<Self>, failures: SyncFailures) {
        let mut unsynced = self.unsynced.subscribe();
        loop {
            let job = self.machine.lock().poll_sync();
            let Some(job) = job else {
                let _ = unsynced.changed().await;
                continue;
            };
            match blocking(|| job.run()).await {
                Ok(through) => self.machine.lock().handle_synced(through),
                // Trying again could report a false success, so the relay stops.
                Err(error) => return drop(failures.send_replace(Some((self.name.clone(), error.to_string())))),
            }
            self.synced.send_replace(());
        }
    }

    async fn keep_expiring(self: Arc<Self>, clock: Arc<Clock>) {
        let mut was_failing = false;
        loop {
            tokio::time::sleep(TICK).await;
            let (this, now) = (self.clone(), clock.now());
            let ticked = blocking(move || this.machine.lock().handle_tick(now)).await;
            if let (Err(error), false) = (&ticked, was_failing) {
                tracing::error!("cannot maintain the log of {}: {error}", self.name);
            }
            was_failing = ticked.is_err();
        }
    }
}
