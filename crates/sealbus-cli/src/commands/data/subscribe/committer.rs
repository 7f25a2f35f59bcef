//! Commits the position of `sub --durable`, as far as its output has been delivered.
//!
//! A checkpoint ties a position to the length of the output at that moment. A task commits the newest one that the
//! reader has passed, so it goes on while `sub` is blocked on a full pipe.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use sealbus::{Error, Subscription};
use sealbus_net::blocking;
use sealbus_net::sys::{StdoutKind, reader_gone};
use sealbus_program::StopSignal;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use crate::failure::{Exit, Failure};

/// How often the position is committed, and the longest that a delivery goes without a checkpoint.
const COMMIT_INTERVAL: Duration = Duration::from_millis(200);
/// About how many checkpoints fast output gets in an interval, since each copies the position. Slow output gets one for
/// each event.
const CHECKPOINTS_PER_INTERVAL: u64 = 32;
/// The most checkpoints that are kept. Past this, every second one is dropped.
const MAX_CHECKPOINTS: usize = 256;
const DRAIN_POLL: Duration = Duration::from_millis(5);
/// How long the reader gets to empty the pipe after a signal.
const DRAIN_AFTER_SIGNAL: Duration = Duration::from_secs(2);
/// How long `sub` waits for the reader at its end before it says why it has not exited.
const QUIET_WAIT: Duration = Duration::from_secs(5);

/// A future that commits the position as it was at one checkpoint.
type DeferredCommit = BoxFuture<'static, Result<(), Error>>;

/// The printing side's handle on the task that commits.
pub(super) struct Committer {
    state: Arc<CommitState>,
    task: JoinHandle<Result<(), Failure>>,
    /// Dropping this makes the task commit once more, and end.
    halt: oneshot::Sender<()>,
    /// Bytes written since the last checkpoint.
    unmarked: u64,
    /// When the next checkpoint is due. `None` if nothing has been delivered since the last.
    due_at: Option<Instant>,
    /// Bytes written in the last interval and in this one, and when this one began.
    recent: ([u64; 2], Instant),
}

/// The state that the printing side shares with the task that commits.
struct CommitState {
    outlet: StdoutKind,
    queue: Mutex<CheckpointQueue>,
}

/// The bytes written so far, and the checkpoints that have not been committed.
#[derive(Default)]
struct CheckpointQueue {
    written: u64,
    /// Oldest first, each with the bytes that had been written by then.
    checkpoints: VecDeque<(u64, DeferredCommit)>,
}

impl Committer {
    pub(super) fn start() -> Result<Self, Failure> {
        let state = Arc::new(CommitState { outlet: StdoutKind::of_stdout()?, queue: Mutex::default() });
        let (halt, halted) = oneshot::channel();
        let task = tokio::spawn(state.clone().run(halted));
        Ok(Self { state, task, halt, unmarked: 0, due_at: None, recent: ([0; 2], Instant::now()) })
    }

    /// How many bytes of output should lie between two checkpoints.
    pub(super) fn stride(&self) -> u64 {
        let ([last, this], _) = self.recent;
        1 + (last + this) / CHECKPOINTS_PER_INTERVAL
    }

    pub(super) fn due_at(&self) -> Option<Instant> {
        self.due_at
    }

    pub(super) fn note_delivery(&mut self) {
        self.due_at.get_or_insert_with(|| Instant::now() + COMMIT_INTERVAL);
    }

    pub(super) fn note_written(&mut self, bytes: u64) {
        self.state.queue.lock().written += bytes;
        let ([last, this], began_at) = &mut self.recent;
        if began_at.elapsed() >= COMMIT_INTERVAL {
            (*last, *this, *began_at) = (*this, 0, Instant::now());
        }
        (*this, self.unmarked) = (*this + bytes, self.unmarked + bytes);
    }

    pub(super) fn wants_checkpoint(&self) -> bool {
        self.unmarked >= self.stride() || self.due_at.is_some_and(|at| at <= Instant::now())
    }

    /// Takes a checkpoint. Every event that the subscription has delivered must have been written.
    pub(super) fn checkpoint(&mut self, subscription: &Subscription) {
        let (commit, mut queue) = (subscription.internal_deferred_commit(), self.state.queue.lock());
        let CheckpointQueue { written, checkpoints } = &mut *queue;
        if checkpoints.len() >= MAX_CHECKPOINTS {
            *checkpoints = checkpoints.drain(..).step_by(2).collect();
        }
        checkpoints.push_back((*written, commit));
        (self.unmarked, self.due_at) = (0, None);
    }

    /// Whether a commit has failed. `finish` gives the reason.
    pub(super) fn has_failed(&self) -> bool {
        self.halt.is_closed()
    }

    /// Waits until the reader has read everything or has gone, and commits what it has read.
    pub(super) async fn finish(self, stop: &mut StopSignal) -> Result<(), Failure> {
        let drained = async {
            while !self.has_failed() && self.state.outlet.unread().is_ok_and(|unread| unread > 0) {
                sleep(DRAIN_POLL).await;
            }
        };
        let give_up = async {
            if timeout(QUIET_WAIT, stop.requested()).await.is_err() {
                say!("note: waiting for the last events to be read, so that they are not repeated");
                stop.requested().await;
            }
            sleep(DRAIN_AFTER_SIGNAL).await;
        };
        tokio::select! {
            () = drained => {}
            () = reader_gone() => {}
            () = give_up => {}
        }
        drop(self.halt);
        self.task.await.expect("the committer does not panic")
    }
}

impl CommitState {
    async fn run(self: Arc<Self>, mut halted: oneshot::Receiver<()>) -> Result<(), Failure> {
        loop {
            let is_last = timeout(COMMIT_INTERVAL, &mut halted).await.is_ok();
            let unknown = |error| Failure::new(Exit::Other, format!("cannot make sure of the output: {error}"));
            if let Some(commit) = self.take_passed().map_err(unknown)? {
                let this = self.clone();
                blocking(move || this.outlet.sync()).await.map_err(unknown)?;
                commit.await?;
            }
            if is_last {
                return Ok(());
            }
        }
    }

    /// The newest checkpoint that the reader has passed. A write that is under way counts as unread but not yet as
    /// written, so the estimate is never too high.
    fn take_passed(&self) -> std::io::Result<Option<DeferredCommit>> {
        let mut queue = self.queue.lock();
        let Some(read) = queue.written.checked_sub(self.outlet.unread()?) else { return Ok(None) };
        let passed = queue.checkpoints.partition_point(|(written, _)| *written <= read);
        Ok(queue.checkpoints.drain(..passed).next_back().map(|(_, commit)| commit))
    }
}
