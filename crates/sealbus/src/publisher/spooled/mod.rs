//! A publisher whose events go through a spool, and from there to one run after another.

mod delivery;
mod state;

use std::sync::Arc;

use futures_util::future::join_all;
use parking_lot::Mutex;
use sealbus_model::event::sealed_size;
use sealbus_model::{Event, RunId};
use sealbus_net::{FileDisk, OwnedTask, blocking};
use sealbus_node::HomeError;
use sealbus_proto::publish::{PublishError, check_event, max_event_bytes};
use sealbus_proto::spool::{Overflow, Spool};
use sealbus_proto::wire::policy::PublishPolicy;
use state::SpoolState;

use super::progress::{RunProgress, RunTally, publish_error};
use crate::error::Error;
use crate::handle::StreamHandle;

/// An event of this size fits every stack and every carrier.
const SMALL_EVENT_BYTES: usize = 4 << 10;

/// The driver of a spool.
pub(super) struct SpoolPublisher {
    /// The spool that takes events, and then any others that earlier processes have left. Those are only emptied.
    spools: Vec<Arc<SpoolState>>,
    /// The index of the first event that this publisher was given.
    first: u64,
    /// The last policy that a relay handed this home, by which events are checked until a snapshot is as new.
    heard: Option<Box<PublishPolicy>>,
    /// The tasks that write the spools and deliver from them. Empty once it is finished.
    tasks: Mutex<Vec<OwnedTask>>,
}

impl SpoolPublisher {
    /// Opens the home's spools, and starts to deliver what they hold. It needs no relay and no authority.
    pub(super) async fn start(handle: StreamHandle, limit_bytes: u64) -> Result<Self, Error> {
        let opening = move || {
            let (agent, stream, mut spools) = (&handle.agent, handle.stream, Vec::new());
            let (key, now) = (agent.identity().spool_key(stream), agent.clock().now());
            for (name, disk, lock) in agent.home().take_spools(stream)? {
                let spool = agent.home().with_file(&name, |_| Spool::open(disk, &key, limit_bytes, now))?;
                spools.push(Arc::new(SpoolState::new(spool, lock, handle.clone())));
            }
            Ok::<_, HomeError>((spools, agent.home().heard_policy(stream).map(Box::new)))
        };
        let (spools, heard) = blocking(opening).await.map_err(Error::from_home)?;
        let first = spools[0].shared.lock().spool.end();
        spools[1..].iter().for_each(|left| left.end());
        let spawn = |state: &Arc<SpoolState>| {
            [OwnedTask::spawn(state.clone().keep_written()), OwnedTask::spawn(state.clone().keep_delivering())]
        };
        Ok(Self { tasks: Mutex::new(spools.iter().flat_map(spawn).collect()), spools, first, heard })
    }

    /// Takes an event. Unless it `may_drop` one, an event for which there is no room is only refused.
    pub(super) async fn publish(&self, event: Event, may_drop: bool) -> Result<(), Error> {
        let now = self.spools[0].handle.agent.clock().now();
        let time = event.time().unwrap_or(now);
        let event = event.with_time(time);
        self.check(&event)?;
        self.put(|spool| if !may_drop && spool.is_full() { Err(Overflow) } else { spool.push(event, now) }).await
    }

    pub(super) async fn skip_erased(&self) -> Result<(), Error> {
        let now = self.spools[0].handle.agent.clock().now();
        self.put(|spool| {
            spool.push_erased(now);
            Ok(())
        })
        .await
    }

    /// Waits until the spool can take an entry, and has `push` add it.
    async fn put(&self, push: impl FnOnce(&mut Spool<FileDisk>) -> Result<(), Overflow>) -> Result<(), Error> {
        let (state, handle) = (&*self.spools[0], &self.spools[0].handle);
        loop {
            {
                let mut shared = state.shared.lock();
                shared.check_open(handle)?;
                if shared.spool.is_ready() {
                    let pushed = push(&mut shared.spool);
                    std::mem::take(&mut shared.is_awaiting_entries).then(|| state.has_entries.notify_one());
                    return pushed.map_err(|Overflow| overflow_error(handle, shared.write_error.as_deref()));
                }
            }
            state.has_writes.notify_one();
            state.wait_until(|shared| shared.spool.is_ready() || shared.check_open(handle).is_err()).await;
        }
    }

    /// Fails if the newest policy that the home knows refuses the event.
    fn check(&self, event: &Event) -> Result<(), Error> {
        let (state, handle) = (&*self.spools[0], &self.spools[0].handle);
        let snapshot = handle.agent.snapshot();
        let access = snapshot.stream(handle.stream);
        let heard =
            self.heard.as_ref().filter(|heard| heard.is_later_than(&snapshot)).map(|one| (&one.stream, &one.rights));
        let issued = || Some((&access?.stream, access?.publish.as_ref()?));
        let (stream, rights) = heard.or_else(issued).ok_or_else(|| state.revoked())?;
        let size = sealed_size(event);
        let checked = match access.filter(|_| size > SMALL_EVENT_BYTES).and_then(max_event_bytes) {
            Some(limit) if size > limit => Err(PublishError::TooLarge { limit }),
            _ => check_event(event, rights, stream),
        };
        checked.map_err(|error| publish_error(error, handle, || rights.allowed.clone()))
    }

    /// Waits until every event so far is in the spool's files, or acknowledged.
    pub(super) async fn flush(&self) -> Result<(), Error> {
        let end = self.spools[0].shared.lock().spool.hurry();
        self.spools[0].wait_for_disk(|spool| spool.safe_to() >= end).await
    }

    /// Delivers all that it can, and closes the spools.
    pub(super) async fn finish(&self) -> Result<RunTally, Error> {
        // Another clone may have stopped the tasks.
        if !self.tasks.lock().is_empty() {
            self.spools[0].end();
            join_all(self.spools.iter().map(|state| state.drain())).await.into_iter().collect::<Result<(), _>>()?;
            self.tasks.lock().clear();
            let closing = self.spools.clone();
            blocking(move || closing.iter().for_each(|state| state.release())).await;
        }
        let mut tally = RunTally { views: self.spools[0].shared.lock().views.clone(), capsules: 0, spooled: 0 };
        for state in &self.spools {
            let shared = state.shared.lock();
            if let refused @ 1.. = shared.refused {
                tracing::warn!("{refused} spooled events were refused when their turn came, and subscribers get a gap");
            }
            shared.failure.clone().map_or(Ok(()), Err)?;
            tally.spooled += shared.spool.pending_events(0);
        }
        Ok(tally)
    }

    pub(super) async fn lapsed(&self) -> Error {
        let (state, handle) = (&*self.spools[0], &self.spools[0].handle);
        state.wait_until(|shared| shared.check_open(handle).is_err()).await;
        state.shared.lock().check_open(handle).err().unwrap_or_else(|| handle.usage.finished())
    }

    pub(super) fn progress(&self) -> RunProgress {
        let lost_by = |state: &Arc<SpoolState>| {
            let shared = state.shared.lock();
            shared.lost + shared.refused + shared.spool.damaged()
        };
        let lost = self.spools.iter().map(lost_by).sum();
        let (shared, handle) = (self.spools[0].shared.lock(), &self.spools[0].handle);
        let accepted = shared.spool.end() - self.first - shared.spool.dropped();
        RunProgress {
            run: shared.run.unwrap_or(RunId::from_bytes([0; 16])),
            accepted,
            acknowledged: accepted.saturating_sub(shared.spool.pending_events(self.first)),
            lost,
            first_loss: shared.first_loss.map(|index| index.saturating_sub(self.first)),
            rate: handle.agent.snapshot().stream(handle.stream).and_then(|access| access.stream.rate),
        }
    }

    /// How many of its events are on disk or acknowledged.
    pub(super) fn safe_events(&self) -> u64 {
        let spool = &self.spools[0].shared.lock().spool;
        (spool.end() - self.first - spool.dropped())
            .saturating_sub(spool.pending_events(spool.safe_to().max(self.first)))
    }

    /// The error for events that were taken, and that could not be sealed when their turn came.
    pub(super) fn refusal(&self) -> Option<Error> {
        self.spools.iter().find_map(|state| {
            let shared = state.shared.lock();
            let damaged = Some(shared.spool.damaged()).filter(|count| *count > 0);
            let describe =
                |count| format!("{count} events were lost to damage in the spool, and subscribers get a gap");
            shared.refusal.clone().or(damaged.map(|count| Error::Storage(state.handle.usage.detail(describe(count)))))
        })
    }
}

fn overflow_error(StreamHandle { usage, .. }: &StreamHandle, write_error: Option<&str>) -> Error {
    let cause = write_error.map_or("is full".into(), |error| format!("cannot be written ({error})"));
    Error::SpoolFull(usage.detail(format!("the spool of {} {cause}, and no relay is taking its events", usage.stream)))
}
