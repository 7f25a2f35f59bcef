//! The tasks that move a run's batches to its relays, and acknowledgements back.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use sealbus_model::Time;
use sealbus_net::{OwnedTask, blocking};
use sealbus_node::Participant;
use sealbus_proto::publish::{PublisherKeys, PublisherRun, SigningContext};
use sealbus_proto::wire::data::{Intent, PolicyOffer, RelayFrame, Signal};
use sealbus_proto::wire::management::{Report, RunStage, ToAuthority};
use sealbus_proto::wire::policy::PublishPolicy;
use sealbus_proto::wire::snapshot::Snapshot;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::error::Error;
use crate::handle::StreamHandle;
use crate::transport::{self, Connection, Connector, Inbound, Outbound, Session};

/// How long a run goes on under its old policy while a new stack is prepared. After that it pauses.
const PREPARING_GRACE: Duration = Duration::from_millis(200);

/// A run's state machine, with what its publisher and its connections' tasks share.
pub(super) struct RunState {
    pub(super) machine: Mutex<PublisherRun>,
    pub(super) handle: StreamHandle,
    signing_context: SigningContext,
    /// The snapshot that the machine was last given. It is locked after the machine.
    snapshot: Mutex<Arc<Snapshot>>,
    connections: Mutex<Vec<Arc<Connection>>>,
    /// Wakes each connection's sender.
    pub(super) has_work: Notify,
    /// Whether the run's number is in the ledger, so that its first batch may be sent.
    pub(super) may_send: AtomicBool,
    /// The count of withheld events when a report was last asked for.
    reported_withheld: AtomicU64,
}

impl RunState {
    pub(super) fn new(machine: PublisherRun, handle: StreamHandle, signing_context: SigningContext) -> Self {
        let (connections, has_work, may_send, reported_withheld) = Default::default();
        let snapshot = Mutex::new(handle.agent.snapshot());
        Self {
            machine: Mutex::new(machine),
            snapshot,
            handle,
            signing_context,
            connections,
            has_work,
            may_send,
            reported_withheld,
        }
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
                        let mut sending = Sending { state: self.clone(), connection: connection.clone() };
                        let task = async move { _ = sending.connection.clone().supervisor.run(&mut sending).await };
                        tasks.push((connection, OwnedTask::spawn(task)));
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
            || self.connections.lock().iter().any(|connection| connection.supervisor.has_connected())
    }

    /// Takes a relay's offer. A later policy is kept in the home, and its head is shown to the authority.
    async fn handle_offer(&self, connection: &Connection, offer: PolicyOffer) -> Result<(), Error> {
        let agent = self.handle.agent.clone();
        let taken = {
            let (mut machine, snapshot) = (self.machine.lock(), self.snapshot.lock());
            machine.handle_offer(connection.path.relay(), offer, &snapshot, agent.clock().now())
        };
        self.has_work.notify_waiters();
        self.handle.connections_changed.notify_waiters();
        let Some(policy) = taken.inspect_err(|_| agent.refresh_soon()).map_err(|stale| connection.failed(stale))?
        else {
            return Ok(());
        };
        agent.send(policy.head.iter().map(|head| ToAuthority::Head(Some(head.clone()))).collect());
        blocking(move || {
            if let Err(error) = agent.home().save_heard_policy(&policy) {
                tracing::warn!("{error}; so the next run must hear of the new policy again");
            }
            // The new stack may have modules to prepare.
            agent.reapply();
        })
        .await;
        Ok(())
    }

    async fn send(&self, connection: &Connection, outbound: &mut dyn Outbound) -> Error {
        loop {
            let has_work = self.has_work.notified();
            let (batches, wait) = {
                let (mut machine, now) = (self.machine.lock(), self.handle.agent.clock().now());
                let (mut batches, mut size) = (Vec::<Bytes>::new(), 0);
                while size < outbound.max_send_bytes()
                    && self.may_send.load(Ordering::Relaxed)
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
                Ok(RelayFrame::Signal(Signal::LacksTable)) => {
                    self.machine.lock().handle_table_wanted();
                    self.has_work.notify_waiters();
                }
                Ok(RelayFrame::Policy(offer)) => {
                    if let Err(reason) = self.handle_offer(connection, *offer).await {
                        return reason;
                    }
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

/// The sending of a run to one relay.
struct Sending {
    state: Arc<RunState>,
    connection: Arc<Connection>,
}

#[async_trait]
impl Session for Sending {
    async fn attempt(&mut self) -> Result<(), Error> {
        let Self { state, connection } = self;
        let mut channel = connection.open(Intent::Publish).await?;
        match channel.inbound.receive().await.map_err(|error| connection.failed(error))? {
            RelayFrame::Policy(offer) => state.handle_offer(connection, *offer).await?,
            RelayFrame::Signal(Signal::Refused(refusal)) => return Err(connection.refused(refusal).await),
            _ => return Err(connection.failed("it did not say which policy it has")),
        }
        connection.record_connection();
        state.machine.lock().handle_connected(connection.path.relay());
        tokio::select! {
            reason = state.send(connection, &mut *channel.outbound) => Err(reason),
            reason = state.receive(connection, &mut *channel.inbound) => Err(reason),
        }
    }

    async fn handle_failure(&mut self, _: &Error) -> bool {
        self.state.update_machine(|machine, now| machine.handle_disconnected(self.connection.path.relay(), now));
        self.state.handle.connections_changed.notify_waiters();
        true
    }
}

impl Participant for RunState {
    fn apply(&self, snapshot: &Snapshot, now: Time) -> Vec<ToAuthority> {
        let (agent, stream, issued) = (&self.handle.agent, self.handle.stream, snapshot);
        let snapshot = &*PublishPolicy::applied_to(self.machine.lock().heard_policy(), issued);
        self.signing_context.set_keys(PublisherKeys::new(&agent.keys(), snapshot, stream));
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
        let mut machine = self.machine.lock();
        machine.update(issued, agent.clock().now());
        *self.snapshot.lock() = issued.clone().into();
        drop(machine);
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
