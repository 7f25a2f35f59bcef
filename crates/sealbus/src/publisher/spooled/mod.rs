//! A publisher whose events go through a spool, and from there to one run after another.

mod delivery;
mod state;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sealbus_model::{Event, RunId};
use sealbus_net::{OwnedTask, blocking};
use sealbus_proto::publish::check_event;
use sealbus_proto::spool::{Overflow, Spool};
use sealbus_proto::wire::policy::PublishPolicy;
use state::{SpoolState, Stage};
use tokio::time::Instant;

use super::progress::{RunProgress, RunTally, publish_error};
use crate::error::{Detail, Error};
use crate::handle::StreamHandle;

/// How often a waiting caller looks at what no event marks.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The driver of a spool.
pub(super) struct SpoolPublisher {
    state: Arc<SpoolState>,
    /// The index of the first event that this publisher was given.
    first: u64,
    /// The last policy that a relay handed this home, by which events are checked until a snapshot is as new.
    heard: Option<Box<PublishPolicy>>,
    /// The tasks that write the spool and deliver from it. `None` once it is finished.
    tasks: Mutex<Option<[OwnedTask; 2]>>,
}

impl SpoolPublisher {
    /// Opens a spool of the home, and starts to deliver what it holds. It needs no relay and no authority.
    pub(super) async fn start(handle: StreamHandle, limit_bytes: u64) -> Result<Self, Error> {
        let (agent, stream) = (handle.agent.clone(), handle.stream);
        let (spool, lock, heard) = blocking(move || {
            let (name, disk, lock) = agent.home().take_spool(stream)?;
            let (keys, now) = (&agent.identity().signing_keys, agent.clock().now());
            let spool = agent.home().with_file(&name, |_| Spool::open(disk, keys, stream, limit_bytes, now))?;
            Ok((spool, lock, agent.home().heard_policy(stream).map(Box::new)))
        })
        .await
        .map_err(Error::from_home)?;
        let (first, state) = (spool.end(), Arc::new(SpoolState::new(spool, lock, handle)));
        let tasks = [OwnedTask::spawn(state.clone().keep_written()), OwnedTask::spawn(state.clone().keep_delivering())];
        Ok(Self { state, first, heard, tasks: Mutex::new(Some(tasks)) })
    }

    pub(super) async fn publish(&self, event: Event) -> Result<(), Error> {
        let (state, handle) = (&*self.state, &self.state.handle);
        let (now, snapshot) = (handle.agent.clock().now(), handle.agent.snapshot());
        let time = event.time().unwrap_or(now);
        let event = event.with_time(time);
        let heard =
            self.heard.as_ref().filter(|heard| heard.is_later_than(&snapshot)).map(|one| (&one.stream, &one.rights));
        let issued =
            || snapshot.stream(handle.stream).and_then(|access| Some((&access.stream, access.publish.as_ref()?)));
        let (stream, rights) = heard.or_else(issued).ok_or_else(|| state.revoked())?;
        check_event(&event, rights, stream).map_err(|error| publish_error(error, handle, || rights.allowed.clone()))?;
        loop {
            {
                let mut shared = state.shared.lock();
                shared.check_open(handle)?;
                if shared.spool.is_ready() {
                    let pushed = shared.spool.push(event, now);
                    std::mem::take(&mut shared.is_awaiting_entries).then(|| state.has_entries.notify_one());
                    return pushed.map_err(|Overflow| self.overflow_error(shared.write_error.as_deref()));
                }
            }
            state.has_writes.notify_one();
            self.wait_until(|shared| shared.spool.is_ready() || shared.check_open(handle).is_err()).await;
        }
    }

    /// Waits until every event so far is in the spool's files, or acknowledged.
    pub(super) async fn flush(&self) -> Result<(), Error> {
        let end = self.state.shared.lock().spool.hurry();
        self.wait_for_disk(|spool| spool.safe_to() >= end).await
    }

    /// Delivers all that it can, and closes the spool. It gives up on an outage after the connect timeout.
    pub(super) async fn finish(&self) -> Result<RunTally, Error> {
        let (state, mut progressed_at) = (&*self.state, Instant::now());
        state.shared.lock().is_ending = true;
        state.has_entries.notify_one();
        let patience = state.handle.options.connect_timeout;
        self.wait_until(|shared| {
            (shared.stage == Stage::Connected).then(|| progressed_at = Instant::now());

            shared.stage == Stage::Ended || progressed_at.elapsed() >= patience
        })
        .await;
        state.shared.lock().spool.close();
        self.wait_for_disk(Spool::is_closed).await?;
        *self.tasks.lock() = None;
        let closing = self.state.clone();
        blocking(move || closing.release()).await;
        let shared = state.shared.lock();
        shared.failure.clone().map_or(Ok(()), Err)?;
        Ok(RunTally { views: shared.views.clone(), capsules: 0, spooled: shared.spool.pending() })
    }

    pub(super) async fn lapsed(&self) -> Error {
        let handle = &self.state.handle;
        self.wait_until(|shared| shared.check_open(handle).is_err()).await;
        self.state.shared.lock().check_open(handle).err().unwrap_or_else(|| handle.usage.finished())
    }

    pub(super) fn progress(&self) -> RunProgress {
        let (shared, handle) = (self.state.shared.lock(), &self.state.handle);
        let (spool, own) = (&shared.spool, |index: u64| index.saturating_sub(self.first));
        RunProgress {
            run: shared.run.unwrap_or(RunId::from_bytes([0; 16])),
            accepted: own(spool.end()) - spool.dropped(),
            acknowledged: own(spool.done()).saturating_sub(spool.dropped()),
            lost: shared.lost + shared.refused + spool.damaged(),
            first_loss: shared.first_loss.map(own),
            rate: handle.agent.snapshot().stream(handle.stream).and_then(|access| access.stream.rate),
        }
    }

    /// The error for events that were taken, and that could not be sealed when their turn came.
    pub(super) fn refusal(&self) -> Option<Error> {
        let shared = self.state.shared.lock();
        let damaged = Some(shared.spool.damaged()).filter(|count| *count > 0);
        let describe = |count| format!("{count} events were lost to damage in the spool, and subscribers get a gap");
        shared.refusal.clone().or(damaged.map(|count| Error::Storage(self.state.handle.usage.detail(describe(count)))))
    }

    fn overflow_error(&self, write_error: Option<&str>) -> Error {
        let usage = &self.state.handle.usage;
        let cause = write_error.map_or("is full".into(), |error| format!("cannot be written ({error})"));
        Error::SpoolFull(
            usage.detail(format!("the spool of {} {cause}, and no relay is taking its events", usage.stream)),
        )
    }

    /// Waits for `is_done`. Fails if a write fails first.
    async fn wait_for_disk(&self, is_done: impl Fn(&Spool<sealbus_net::FileDisk>) -> bool) -> Result<(), Error> {
        self.state.has_writes.notify_one();
        self.wait_until(|shared| {
            is_done(&shared.spool) || (shared.write_error.is_some() && shared.stage != Stage::Connected)
        })
        .await;
        let shared = self.state.shared.lock();
        let failed = |error| Error::Storage(Detail::from(format!("cannot write the spool: {error}")));
        shared.write_error.as_ref().filter(|_| !is_done(&shared.spool)).map_or(Ok(()), |error| Err(failed(error)))
    }

    async fn wait_until(&self, mut is_done: impl FnMut(&state::Shared) -> bool) {
        loop {
            let changed = self.state.changed.notified();
            if is_done(&self.state.shared.lock()) {
                return;
            }
            let _ = tokio::time::timeout(POLL_INTERVAL, changed).await;
        }
    }
}
