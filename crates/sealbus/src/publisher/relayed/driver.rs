//! The tasks that move a run's batches to its relays, and acknowledgements back.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use sealbus_model::Time;
use sealbus_net::OwnedTask;
use sealbus_node::Participant;
use sealbus_proto::publish::{Publishing, SigningContext};
use sealbus_proto::wire::data::{Down, Intent, Signal};
use sealbus_proto::wire::management::{Report, RunStage, ToAuthority};
use sealbus_proto::wire::snapshot::Snapshot;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::Error;
use crate::transport::{self, Inbound, Leg, Outbound, Target};

/// How long a run goes on under its old policy while a new stack is prepared. After that it pauses.
const PREPARING_GRACE: Duration = Duration::from_millis(200);

pub(super) struct Shared {
    pub(super) machine: Mutex<Publishing>,
    pub(super) target: Target,
    signing_context: SigningContext,
    legs: Mutex<Vec<Arc<Leg>>>,
    /// Wakes each leg's sender.
    pub(super) has_work: Notify,
    reported_withheld: AtomicU64,
}

impl Shared {
    pub(super) fn new(machine: Publishing, target: Target, signing_context: SigningContext) -> Self {
        let (legs, has_work, reported_withheld) = Default::default();
        Self { machine: Mutex::new(machine), target, signing_context, legs, has_work, reported_withheld }
    }

    /// Keeps one task for each relay at which the member attaches.
    pub(super) async fn drive(self: Arc<Self>) {
        let (mut snapshots, mut tasks) = (self.target.agent.watch(), Vec::<(Arc<Leg>, OwnedTask)>::new());
        loop {
            let snapshot = self.target.agent.snapshot();
            if let Some(access) = snapshot.stream(self.target.stream).filter(|access| access.publish.is_some()) {
                if access.paths.is_empty() && !tasks.is_empty() {
                    tracing::warn!("{}; waiting", self.target.has_no_relay());
                }
                tasks.retain(|(leg, _)| access.paths.contains(&leg.path));
                for path in &access.paths {
                    if tasks.iter().all(|(leg, _)| leg.path != *path) {
                        let leg = self.target.leg(path.clone(), Vec::new(), true);
                        tasks.push((leg.clone(), OwnedTask::spawn(self.clone().drive_leg(leg))));
                    }
                }
                *self.legs.lock() = tasks.iter().map(|(leg, _)| leg.clone()).collect();
            }
            let _ = snapshots.changed().await;
        }
    }

    /// Why no relay can be used, and since when. `began` stands for the time if there is none to try.
    pub(super) fn outage(&self, began: Instant) -> Option<(Instant, Error)> {
        let legs = self.legs.lock();
        if legs.is_empty() { Some((began, self.target.has_no_relay())) } else { transport::outage(legs.iter()) }
    }

    pub(super) fn has_connected(&self) -> bool {
        self.machine.lock().stage() != RunStage::Starting || self.legs.lock().iter().any(|leg| leg.has_connected())
    }

    async fn drive_leg(self: Arc<Self>, leg: Arc<Leg>) {
        loop {
            let reason = match leg.open(Intent::Publish).await {
                Ok(mut connection) => {
                    leg.note_connection();
                    self.machine.lock().handle_connected(leg.path.relay());
                    tokio::select! {
                        reason = self.send(&leg, &mut *connection.outbound) => reason,
                        reason = self.receive(&leg, &mut *connection.inbound) => reason,
                    }
                }
                Err(reason) => reason,
            };
            self.account(|machine, now| machine.handle_disconnected(leg.path.relay(), now));
            tokio::time::sleep(leg.note_failure(reason)).await;
        }
    }

    async fn send(&self, leg: &Leg, outbound: &mut dyn Outbound) -> Error {
        loop {
            let has_work = self.has_work.notified();
            let (batches, wait) = {
                let (mut machine, now) = (self.machine.lock(), self.target.agent.clock().now());
                let (mut batches, mut size) = (Vec::<Bytes>::new(), 0);
                while size < outbound.appetite()
                    && let Some(batch) = machine.poll_send(leg.path.relay(), now)
                {
                    size += batch.len();
                    batches.push(batch);
                }
                (batches, machine.poll_wait(now))
            };
            if batches.is_empty() {
                let _ = tokio::time::timeout(wait, has_work).await;
                continue;
            }
            // It may have been this leg that had them sealed.
            self.has_work.notify_waiters();
            if let Err(error) = outbound.send(&batches).await {
                return leg.failed(error);
            }
        }
    }

    async fn receive(&self, leg: &Leg, inbound: &mut dyn Inbound) -> Error {
        loop {
            match inbound.receive().await {
                Ok(Down::Signal(Signal::Acknowledged { batch })) => {
                    leg.note_progress();
                    self.account(|machine, now| machine.handle_acknowledgement(leg.path.relay(), batch, now));
                    self.target.changed.notify_waiters();
                }
                Ok(Down::Signal(Signal::Refused(refusal))) => return leg.refused(refusal).await,
                // A relay that answers while it makes us wait, on a stream that blocks, is working.
                Ok(_) => leg.note_progress(),
                Err(error) => return leg.failed(error),
            }
        }
    }

    /// For a step after which more may count as acknowledged.
    pub(super) fn account(&self, step: impl FnOnce(&mut Publishing, Time)) {
        let mut machine = self.machine.lock();
        let (stage, had_room) = (machine.stage(), machine.has_room());
        step(&mut machine, self.target.agent.clock().now());
        let withheld = machine.withheld_events();
        if self.reported_withheld.swap(withheld, Ordering::Relaxed) != withheld || machine.stage() != stage {
            self.target.agent.report_soon();
        }
        if machine.has_room() != had_room {
            self.has_work.notify_waiters();
        }
    }
}

impl Participant for Shared {
    fn apply(&self, snapshot: &Snapshot, now: Time) -> Vec<ToAuthority> {
        let (agent, stream) = (&self.target.agent, self.target.stream);
        if self.signing_context.needs_preparing(snapshot, stream) {
            let (signing_context, snapshot, applier, (done, is_done)) =
                (self.signing_context.clone(), snapshot.clone(), agent.clone(), mpsc::channel());
            tokio::task::spawn_blocking(move || {
                let is_news = signing_context.prepare(&snapshot, stream);
                let _ = done.send(());
                is_news.then(|| applier.reapply())
            });
            let _ = is_done.recv_timeout((now + PREPARING_GRACE).since(agent.clock().now()));
        }
        self.machine.lock().update(snapshot, agent.clock().now());
        self.has_work.notify_waiters();
        self.target.changed.notify_waiters();
        self.signing_context.keys_to_register(snapshot, stream)
    }

    fn describe(&self, report: &mut Report) {
        let machine = self.machine.lock();
        if !machine.is_stopped() {
            report.publishing.push(machine.report());
        }
    }
}
