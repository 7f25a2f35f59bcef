//! Driving a broker's matching state machine for one stream.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::task::Wake;
use std::time::Duration;

use parking_lot::Mutex;
use sealbus_model::{StreamId, Time};
use sealbus_net::{OwnedTask, blocking};
use sealbus_node::Agent;
use sealbus_proto::broker::Broker;
use sealbus_proto::wire::broker::BrokerPolicy;
use sealbus_proto::wire::data::RelayError;
use sealbus_proto::wire::snapshot::Snapshot;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::carried::CarriedStream;

const TICK: Duration = Duration::from_millis(250);
/// How long the state machine works before requests get their turn.
const BURST: Duration = Duration::from_millis(2);

/// The context of each stream that a broker serves, with its two tasks.
pub(super) type BrokerContexts = Mutex<BTreeMap<StreamId, (Arc<BrokerContext>, [OwnedTask; 2])>>;

/// One stream's matching state machine, with the log that it reads.
pub(super) struct BrokerContext {
    /// The state machine, or `None` while the stream cannot be served. Locking it may block.
    core: Mutex<Option<Broker>>,
    log: Arc<CarriedStream>,
    agent: Agent,
    pub(super) has_work: Notify,
    /// Wakes the task that refreshes the snapshot.
    has_worked: Notify,
    /// The source of subscriptions' ids.
    pub(super) subscriptions_made: AtomicU64,
}

impl Wake for BrokerContext {
    fn wake(self: Arc<Self>) {
        self.has_work.notify_one();
    }
}

impl BrokerContext {
    pub(super) fn spawn(log: Arc<CarriedStream>, agent: Agent) -> (Arc<Self>, [OwnedTask; 2]) {
        let (core, has_work, has_worked, subscriptions_made) = Default::default();
        let context = Arc::new(Self { core, log, agent, has_work, has_worked, subscriptions_made });
        (context.clone(), [OwnedTask::spawn(context.clone().pump()), OwnedTask::spawn(context.refresh_when_needed())])
    }

    pub(super) fn update(&self, bundle: &Arc<Snapshot>, policy: &Arc<BrokerPolicy>, now: Time) {
        match &mut *self.core.lock() {
            Some(core) => core.update(bundle, policy, &*self.log, now),
            closed => {
                *closed =
                    Broker::open(self.agent.identity().id, bundle, policy, Some(self.agent.library()), &*self.log, now)
                        .ok()
            }
        }
        self.has_work.notify_one();
    }

    /// Stops serving the stream, and tells its subscribers so.
    pub(super) fn withdraw(&self) {
        self.close(&mut self.core.lock(), RelayError::NotCarried);
    }

    fn close(&self, core: &mut Option<Broker>, refusal: RelayError) {
        core.take().into_iter().for_each(|core| core.close(refusal, &*self.log));
    }

    /// Runs `work` on a thread that may block. Returns `None` if the stream cannot be served.
    pub(super) async fn with_core<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Broker, &CarriedStream, Time) -> T + Send + 'static,
    ) -> Option<T> {
        let context = self.clone();
        blocking(move || context.core.lock().as_mut().map(|core| work(core, &context.log, context.agent.clock().now())))
            .await
    }

    /// Runs the state machine whenever the log has grown, a subscriber has room, or a tick is due.
    async fn pump(self: Arc<Self>) {
        let (mut updates, mut tick_at) = (self.log.updates.subscribe(), Instant::now());
        loop {
            updates.mark_unchanged();
            let (context, is_tick) = (self.clone(), tick_at <= Instant::now());
            tick_at = if is_tick { Instant::now() + TICK } else { tick_at };
            let (has_more, wants_ticks) = blocking(move || context.work(is_tick)).await;
            if wants_ticks {
                self.has_worked.notify_one();
            }
            if !has_more {
                tokio::select! {
                    _ = updates.changed() => {}
                    () = self.has_work.notified() => {}
                    () = tokio::time::sleep_until(tick_at), if wants_ticks => {}
                }
            }
        }
    }

    /// Matches for one burst, and returns whether there is more to do, and whether ticks are wanted.
    fn work(&self, is_tick: bool) -> (bool, bool) {
        let (mut slot, clock, began) = (self.core.lock(), self.agent.clock(), Instant::now());
        let Some(core) = slot.as_mut() else { return (false, false) };
        if is_tick {
            core.handle_tick(&*self.log, clock.now());
        }
        let mut outcome = Ok(true);
        while outcome == Ok(true) && began.elapsed() < BURST {
            outcome = core.step(&*self.log, clock.now());
        }
        self.log.drained.send_replace(());
        let wants_ticks = core.wants_ticks(clock.now());
        (outcome.map_err(|refusal| self.close(&mut slot, refusal)).unwrap_or(false), wants_ticks)
    }

    /// Refreshes the snapshot whenever a batch begins to wait for a newer key or policy.
    async fn refresh_when_needed(self: Arc<Self>) {
        loop {
            self.has_worked.notified().await;
            tokio::time::sleep(TICK).await;
            if self.with_core(|core, _, _| core.needs_new_snapshot()).await == Some(true) {
                while self.agent.refresh().await.is_err() {
                    tokio::time::sleep(TICK).await;
                }
                self.with_core(|core, _, _| core.handle_answer()).await;
            }
        }
    }
}
