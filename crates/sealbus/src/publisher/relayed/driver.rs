//! The tasks that move a run's batches to its relays, and acknowledgements back.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use sealbus_model::Time;
use sealbus_net::OwnedTask;
use sealbus_node::Participant;
use sealbus_proto::publish::{PublisherRun, SigningContext};
use sealbus_proto::wire::data::{Intent, RelayFrame, Signal};
use sealbus_proto::wire::management::{Report, RunStage, ToAuthority};
use sealbus_proto::wire::snapshot::Snapshot;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::error::Error;
use crate::handle::StreamHandle;
use crate::transport::{self, Connection, Connector, Inbound, Outbound};

/// How long a run goes on under its old policy while a new stack is prepared. After that it pauses.
const PREPARING_GRACE: Duration = Duration::from_millis(200);

/// A run's state machine, with what its publisher and its connections' tasks share.
pub(super) struct RunState {
    pub(super) machine: Mutex<PublisherRun>,
    pub(super) handle: StreamHandle,
    signing_context: SigningContext,
    connections: Mutex<Vec<Arc<Connection>>>,
    /// Wakes each connection's sender.
    pub(super) has_work: Notify,
    /// The count of withheld events when a report was last asked for.
    reported_withheld: AtomicU64,
}

impl RunState {
    pub(super) fn new(machine: PublisherRun, handle: StreamHandle, signing_context: SigningContext) -> Self {
        let (connections, has_work, reported_withheld) = Default::default();
        Self { machine: Mutex::new(machine), handle, signing_context, connections, has_work, reported_withheld }
    }

    /// Keeps one task for each relay at which the member attaches.
    pub(super) async fn drive(self: Arc<Self>) {
        let connector = Connector::new(&self.handle);
        let (mut snapshots, mut tasks) = (self.handle.agent.watch(), Vec::<(Arc<Connection>, OwnedTask)>::new());
        loop {
            let snapshot = self.handle.agent.snapshot();
            if let Some(access) = snapshot.stream(self.handle.stream).filter(|access| access.publish.is_some()) {
                if access.paths.is_empty() && !tasks.is_empty() {
                    tracing::warn!("{}; waiting", self.handle.no_relay_error());
                }
                tasks.retain(|(connection, _)| access.paths.contains(&connection.path));
                for path in &access.paths {
                    if tasks.iter().all(|(connection, _)| connection.path != *path) {
                        let connection = connector.connection(path.clone());
                        tasks.push((connection.clone(), OwnedTask::spawn(self.clone().drive_connection(connection))));
                    }
                }
                *self.connections.lock() = tasks.iter().map(|(connection, _)| connection.clone()).collect();
            }
            let _ = snapshots.changed().await;
        }
    }

    /// The start and the reason of an outage of all the relays. `began` stands for the time if there is no relay to
    /// try.
    pub(super) fn outage(&self, began: Instant) -> Option<(Instant, Error)> {
        let connections = self.connections.lock();
        if connections.is_empty() {
            Some((began, self.handle.no_relay_error()))
        } else {
            transport::outage(connections.iter())
        }
    }

    pub(super) fn has_connected(&self) -> bool {
        self.machine.lock().stage() != RunStage::Starting
            || self.connections.lock().iter().any(|connection| connection.has_connected())
    }

    async fn drive_connection(self: Arc<Self>, connection: Arc<Connection>) {
        loop {
            let reason = match connection.open(Intent::Publish).await {
                Ok(mut channel) => {
                    connection.record_connection();
                    self.machine.lock().handle_connected(connection.path.relay());
                    tokio::select! {
                        reason = self.send(&connection, &mut *channel.outbound) => reason,
                        reason = self.receive(&connection, &mut *channel.inbound) => reason,
                    }
                }
                Err(reason) => reason,
            };
            self.update_machine(|machine, now| machine.handle_disconnected(connection.path.relay(), now));
            tokio::time::sleep(connection.record_failure(reason)).await;
        }
    }

    async fn send(&self, connection: &Connection, outbound: &mut dyn Outbound) -> Error {
        loop {
            let has_work = self.has_work.notified();
            let (batches, wait) = {
                let (mut machine, now) = (self.machine.lock(), self.handle.agent.clock().now());
                let (mut batches, mut size) = (Vec::<Bytes>::new(), 0);
                while size < outbound.max_send_bytes()
                    && let Some(batch) = machine.poll_send(connection.path.relay(), now)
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
            // Polling may have sealed new batches, which the other connections must send too.
            self.has_work.notify_waiters();
            if let Err(error) = outbound.send(&batches).await {
                return connection.failed(error);
            }
        }
    }

    async fn receive(&self, connection: &Connection, inbound: &mut dyn Inbound) -> Error {
        loop {
            match inbound.receive().await {
                Ok(RelayFrame::Signal(Signal::Acknowledged { batch })) => {
                    connection.record_progress();
                    self.update_machine(|machine, now| {
                        machine.handle_acknowledgement(connection.path.relay(), batch, now)
                    });
                    self.handle.connections_changed.notify_waiters();
                }
                Ok(RelayFrame::Signal(Signal::Refused(publish_error))) => {
                    return connection.refused(publish_error).await;
                }
                // A relay that answers while it makes us wait, on a stream that blocks, is working.
                Ok(_) => connection.record_progress(),
                Err(error) => return connection.failed(error),
            }
        }
    }

    /// Runs a step after which more may count as acknowledged, and wakes whatever that concerns.
    pub(super) fn update_machine(&self, step: impl FnOnce(&mut PublisherRun, Time)) {
        let mut machine = self.machine.lock();
        let (stage, had_room) = (machine.stage(), machine.has_room());
        step(&mut machine, self.handle.agent.clock().now());
        let withheld = machine.withheld_events();
        if self.reported_withheld.swap(withheld, Ordering::Relaxed) != withheld || machine.stage() != stage {
            self.handle.agent.report_soon();
        }
        if machine.has_room() != had_room {
            self.has_work.notify_waiters();
        }
    }
}

impl Participant for RunState {
    fn apply(&self, snapshot: &Snapshot, now: Time) -> Vec<ToAuthority> {
        let (agent, stream) = (&self.handle.agent, self.handle.stream);
        if self.signing_context.needs_preparing(snapshot, stream) {
            let (signing_context, snapshot, applier, (done, is_done)) =
                (self.signing_context.clone(), snapshot.clone(), agent.clone(), mpsc::channel());
            tokio::task::spawn_blocking(move || {
                let is_new = signing_context.prepare(&snapshot, stream);
                let _ = done.send(());
                is_new.then(|| applier.reapply())
            });
            let _ = is_done.recv_timeout((now + PREPARING_GRACE).since(agent.clock().now()));
        }
        self.machine.lock().update(snapshot, agent.clock().now());
        self.has_work.notify_waiters();
        self.handle.connections_changed.notify_waiters();
        self.signing_context.keys_to_register(snapshot, stream)
    }

    fn describe(&self, report: &mut Report) {
        let machine = self.machine.lock();
        if !machine.is_stopped() {
            report.publishing.push(machine.report());
        }
    }
}
