//! The task that moves a run's batches to a path, and acknowledgements back.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use sealbus_model::Time;
use sealbus_net::Participant;
use sealbus_proto::publish::{Equipment, Publishing};
use sealbus_proto::wire::data::{Down, Intent, Signal};
use sealbus_proto::wire::management::{Report, ToAuthority};
use sealbus_proto::wire::snapshot::Snapshot;
use tokio::sync::Notify;

use crate::Error;
use crate::transport::{Connection, Inbound, Outbound, Route};

/// Small batches are gathered into one write of up to this many bytes.
const WRITE_BYTES: usize = 128 << 10;
/// How long a run goes on under its old policy while a new stack is prepared. After that it pauses.
const PREPARING_GRACE: Duration = Duration::from_millis(200);

pub(super) struct Shared {
    pub(super) machine: Mutex<Publishing>,
    pub(super) route: Route,
    equipment: Equipment,
    /// Wakes the driver.
    pub(super) has_work: Notify,
    /// Wakes the application.
    pub(super) progressed: Notify,
}

impl Shared {
    pub(super) fn new(machine: Publishing, route: Route, equipment: Equipment) -> Self {
        Self { machine: Mutex::new(machine), route, equipment, has_work: Notify::new(), progressed: Notify::new() }
    }

    pub(super) async fn drive(self: Arc<Self>, mut connection: Connection) {
        loop {
            let reason = tokio::select! {
                reason = self.send(&mut *connection.outbound) => reason,
                reason = self.receive(&mut *connection.inbound) => reason,
            };
            drop(connection);
            connection = self.route.reopen(Intent::Publish, reason).await;
            self.machine.lock().handle_reconnect();
        }
    }

    async fn send(&self, outbound: &mut dyn Outbound) -> Error {
        loop {
            let (batches, wait) = {
                let (mut machine, now) = (self.machine.lock(), self.route.agent.clock().now());
                let (mut batches, mut size) = (Vec::<Bytes>::new(), 0);
                while size < WRITE_BYTES
                    && let Some(batch) = machine.poll_send(now)
                {
                    size += batch.len();
                    batches.push(batch);
                }
                (batches, machine.poll_wait(now))
            };
            if batches.is_empty() {
                let _ = tokio::time::timeout(wait, self.has_work.notified()).await;
            } else if let Err(error) = outbound.send(&batches).await {
                return self.route.failed(error);
            }
        }
    }

    async fn receive(&self, inbound: &mut dyn Inbound) -> Error {
        loop {
            match inbound.receive().await {
                Ok(Down::Signal(Signal::Acknowledged { batch })) => self.acknowledge(batch),
                Ok(Down::Signal(Signal::Refused(refusal))) => return self.route.refused(refusal).await,
                // A relay that answers while it makes us wait, on a stream that blocks, is working.
                Ok(_) => self.route.note_progress(),
                Err(error) => return self.route.failed(error),
            }
        }
    }

    fn acknowledge(&self, batch: u64) {
        let mut machine = self.machine.lock();
        let (stage, had_room) = (machine.stage(), machine.has_room());
        machine.handle_acknowledgement(batch);
        if machine.stage() != stage {
            self.route.agent.report_soon();
        }
        drop(machine);
        if !had_room {
            self.has_work.notify_one();
        }
        self.route.note_progress();
        self.progressed.notify_waiters();
    }
}

impl Participant for Shared {
    fn apply(&self, snapshot: &Snapshot, now: Time) -> Vec<ToAuthority> {
        let (agent, stream) = (&self.route.agent, self.route.stream);
        if self.equipment.needs_preparing(snapshot, stream) {
            let (equipment, snapshot, applier, (done, is_done)) =
                (self.equipment.clone(), snapshot.clone(), agent.clone(), mpsc::channel());
            tokio::task::spawn_blocking(move || {
                let is_news = equipment.prepare(&snapshot, stream);
                let _ = done.send(());
                is_news.then(|| applier.reapply())
            });
            let _ = is_done.recv_timeout((now + PREPARING_GRACE).since(agent.clock().now()));
        }
        self.machine.lock().update(snapshot, agent.clock().now());
        self.has_work.notify_one();
        self.progressed.notify_waiters();
        self.equipment.keys_to_register(snapshot, stream)
    }

    fn describe(&self, report: &mut Report) {
        let machine = self.machine.lock();
        if !machine.is_stopped() {
            report.publishing.push(machine.report());
        }
    }
}
