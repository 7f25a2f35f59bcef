//! What a broker does beyond a relay: running the core for each of its streams, and serving subscribers from it.

mod session;
mod transit;

use std::collections::BTreeMap;
use std::ops::DerefMut;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::task::Wake;
use std::time::Duration;

use parking_lot::Mutex;
use sealbus_model::{NodeId, StreamId, Time};
use sealbus_net::{FileDisk, OwnedTask, blocking};
use sealbus_node::Agent;
use sealbus_proto::broker::{Broker, Log};
use sealbus_proto::relay::StreamRelay;
use sealbus_proto::wire::broker::BrokerPolicy;
use sealbus_proto::wire::data::RelayError;
use sealbus_proto::wire::snapshot::Snapshot;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::Service;
use super::carried::Carried;

const TICK: Duration = Duration::from_millis(250);
/// How long the core works before requests get their turn.
const BURST: Duration = Duration::from_millis(2);

pub(super) type Desks = Mutex<BTreeMap<StreamId, (Arc<Desk>, [OwnedTask; 2])>>;

/// One stream's core. Locking it may block.
pub(super) struct Desk {
    /// `None` while the stream cannot be served.
    core: Mutex<Option<Broker>>,
    log: Arc<Carried>,
    agent: Agent,
    has_work: Notify,
    subscriptions_made: AtomicU64,
}

impl Log for Carried {
    type Disk = FileDisk;

    fn hold(&self) -> impl DerefMut<Target = StreamRelay<FileDisk>> {
        self.machine.lock()
    }
}

impl Wake for Desk {
    fn wake(self: Arc<Self>) {
        self.has_work.notify_one();
    }
}

impl Service {
    /// A stream that is no longer mandated loses its core, and with it its keys and its subscribers' filters.
    pub(super) fn set_policies(&self, snapshot: &Snapshot, now: Time) {
        let broker_policies = snapshot
            .config
            .broker_assignment
            .as_ref()
            .map_or(&[][..], |broker_assignment| &broker_assignment.broker_policies);
        let is_gone = |id: &StreamId| broker_policies.iter().all(|broker_policy| broker_policy.stream.id != *id);
        let gone: Vec<_> = self.desks.lock().extract_if(.., |id, _| is_gone(id)).collect();
        gone.iter().for_each(|(_, (desk, _))| desk.close(&mut desk.core.lock(), RelayError::NotCarried));
        let mut bundle = None;
        for (broker_policy, log) in broker_policies
            .iter()
            .filter_map(|broker_policy| Some((broker_policy, self.stream(broker_policy.stream.id)?)))
        {
            let desk =
                self.desks.lock().entry(log.id).or_insert_with(|| Desk::spawn(log, self.agent.clone())).0.clone();
            desk.update(bundle.get_or_insert_with(|| Arc::new(snapshot.clone())), broker_policy, now);
        }
    }

    /// Whether `peer` may speak for `member`.
    pub(super) fn check_proxy(&self, [peer, member]: [NodeId; 2], stream: StreamId) -> Result<(), RelayError> {
        let broker_policy = self.broker_policy(stream)?;
        (broker_policy.proxies.get(&member) == Some(&peer))
            .then_some(())
            .ok_or(RelayError::Denied { policy: broker_policy.stream.policy })
    }

    fn broker_policy(&self, stream: StreamId) -> Result<Arc<BrokerPolicy>, RelayError> {
        let snapshot = self.agent.snapshot();
        let mut all =
            snapshot.config.broker_assignment.iter().flat_map(|broker_assignment| &broker_assignment.broker_policies);
        all.find(|broker_policy| broker_policy.stream.id == stream).cloned().ok_or(RelayError::NotCarried)
    }
}

impl Desk {
    fn spawn(log: Arc<Carried>, agent: Agent) -> (Arc<Self>, [OwnedTask; 2]) {
        let (core, has_work, subscriptions_made) = Default::default();
        let desk = Arc::new(Self { core, log, agent, has_work, subscriptions_made });
        (desk.clone(), [OwnedTask::spawn(desk.clone().pump()), OwnedTask::spawn(desk.pass_on_questions())])
    }

    fn update(&self, bundle: &Arc<Snapshot>, broker_policy: &Arc<BrokerPolicy>, now: Time) {
        match &mut *self.core.lock() {
            Some(core) => core.update(bundle, broker_policy, &*self.log, now),
            closed => {
                *closed = Broker::open(
                    self.agent.identity().id,
                    bundle,
                    broker_policy,
                    Some(self.agent.library()),
                    &*self.log,
                    now,
                )
                .ok()
            }
        }
        self.has_work.notify_one();
    }

    fn close(&self, core: &mut Option<Broker>, refusal: RelayError) {
        core.take().into_iter().for_each(|core| core.close(refusal, &*self.log));
    }

    async fn with_core<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Broker, &Carried, Time) -> T + Send + 'static,
    ) -> Option<T> {
        let desk = self.clone();
        blocking(move || desk.core.lock().as_mut().map(|core| work(core, &desk.log, desk.agent.clock().now()))).await
    }

    async fn pump(self: Arc<Self>) {
        let (mut news, mut tick_at) = (self.log.news.subscribe(), Instant::now());
        loop {
            news.mark_unchanged();
            let (desk, is_tick) = (self.clone(), tick_at <= Instant::now());
            tick_at = if is_tick { Instant::now() + TICK } else { tick_at };
            if !blocking(move || desk.work(is_tick)).await {
                tokio::select! {
                    _ = news.changed() => {}
                    () = self.has_work.notified() => {}
                    () = tokio::time::sleep_until(tick_at) => {}
                }
            }
        }
    }

    /// Returns whether there is more to do.
    fn work(&self, is_tick: bool) -> bool {
        let (mut slot, clock, began) = (self.core.lock(), self.agent.clock(), Instant::now());
        let Some(core) = slot.as_mut() else { return false };
        if is_tick {
            core.handle_tick(&*self.log, clock.now());
        }
        let mut outcome = Ok(true);
        while outcome == Ok(true) && began.elapsed() < BURST {
            outcome = core.step(&*self.log, clock.now());
        }
        self.log.drained.send_replace(());
        outcome.map_err(|refusal| self.close(&mut slot, refusal)).unwrap_or(false)
    }

    async fn pass_on_questions(self: Arc<Self>) {
        loop {
            tokio::time::sleep(TICK).await;
            if self.with_core(|core, _, _| core.has_new_question()).await == Some(true) {
                while self.agent.refresh().await.is_err() {
                    tokio::time::sleep(TICK).await;
                }
                self.with_core(|core, _, _| core.handle_answer()).await;
            }
        }
    }
}
