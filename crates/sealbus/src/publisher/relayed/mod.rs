//! A run whose batches go to relays, to a broker or to a carrier.

mod driver;
mod ledger;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use driver::RunState;
use ledger::LockedLedger;
use parking_lot::Mutex;
use sealbus_crypto::module::LoadError;
use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::{Event, RunId, Time};
use sealbus_net::{OwnedTask, blocking};
use sealbus_node::Attachment;
use sealbus_proto::publish::{PublishError, PublisherKeys, PublisherRun, SigningContext};
use sealbus_proto::wire::management::RunStage;
use sealbus_proto::wire::policy::PublishPolicy;
use sealbus_proto::wire::snapshot::{Expiry, Snapshot};
use tokio::time::Instant;

use super::progress::{RunProgress, RunTally, publish_error};
use crate::error::Error;
use crate::handle::StreamHandle;
use crate::options::ClientOptions;

/// How often a waiting caller looks at what no event marks.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// The driver of a run in any mode but mesh.
pub(super) struct RelayPublisher {
    state: Arc<RunState>,
    run: RunId,
    /// Whether `finish` was called. `publish` checks it with the machine locked, so no event follows the run's end.
    is_ending: AtomicBool,
    /// Whether it has given an event back.
    is_full: AtomicBool,
    /// The run's attachment to the agent, and the task of its connections. `None` once it is finished.
    driver: Mutex<Option<(Attachment, OwnedTask)>>,
}

impl RelayPublisher {
    pub(super) async fn start(handle: StreamHandle) -> Result<Self, Error> {
        let (agent, run) = (handle.agent.clone(), handle.agent.identity().signer_id().run_id(SystemEntropy.id()));
        let signing_context = SigningContext::new(
            PublisherKeys::new(&agent.keys(), &agent.snapshot(), handle.stream),
            Some(agent.library()),
        );
        let mut machine = begin(&handle, &signing_context, run).await?;
        machine.set_window_bytes(handle.options.publish_buffer);
        let state = Arc::new(RunState::new(machine, handle, signing_context));
        let driver = Mutex::new(Some((agent.attach(state.clone()), OwnedTask::spawn(state.clone().drive()))));
        let this = Self { state, run, is_ending: AtomicBool::new(false), is_full: AtomicBool::new(false), driver };
        this.wait_until(|machine| machine.may_start(agent.clock().now())).await?;
        let mut ledger = LockedLedger::take(&this.state.handle).await?;
        this.state.machine.lock().start(&mut ledger.runs, agent.clock().now());
        ledger.save().await;
        this.state.may_send.store(true, Relaxed);
        this.state.has_work.notify_waiters();
        this.wait_until(|machine| machine.stage() != RunStage::Starting).await?;
        this.state.machine.lock().record(&mut ledger.runs);
        ledger.save().await;
        Ok(this)
    }

    /// Takes an event. It is given back if the run has no room for more partitions, and must be finished.
    pub(super) async fn publish(&self, event: Event) -> Result<Option<Event>, Error> {
        let handle @ StreamHandle { agent, .. } = &self.state.handle;
        let need_not_wait = |machine: &PublisherRun, now| machine.is_ready(now) || self.is_ending.load(Relaxed);
        let outcome = loop {
            let now = agent.clock().now();
            if let Some(mut machine) = Some(self.state.machine.lock()).filter(|machine| need_not_wait(machine, now)) {
                if self.is_full.load(Relaxed) || machine.is_table_full() {
                    self.is_full.store(true, Relaxed);
                    return Ok(Some(event));
                } else if self.is_ending.load(Relaxed) {
                    return Err(handle.usage.finished());
                }
                let had_unsealed = machine.has_unsealed();
                let outcome = machine.publish(event, now);
                // The driver needs waking only when an event is the first of a batch, or has filled one.
                if !had_unsealed || !machine.has_unsealed() {
                    self.state.has_work.notify_waiters();
                    machine.seal_if_single(now);
                }
                break outcome;
            }
            self.wait_until(|machine| need_not_wait(machine, agent.clock().now())).await?;
        };
        match outcome {
            Ok(()) => Ok(None),
            Err(PublishError::Expired(expiry)) => Err(self.stop_error(expiry).await),
            Err(error) => Err(publish_error(error, handle, || self.state.machine.lock().allowed().clone())),
        }
    }

    /// Why the present policy refuses the event, if it does. The event must have its time.
    pub(super) fn refusal_of(&self, event: &Event) -> Option<PublishError> {
        self.state.machine.lock().check_event(event).err()
    }

    /// Takes up the numbers of events that are not sent. `step` signs why.
    pub(super) async fn skip(&self, step: impl Fn(&mut PublisherRun, Time)) -> Result<(), Error> {
        let clock = self.state.handle.agent.clock();
        loop {
            self.wait_until(|machine| machine.may_skip(clock.now())).await?;
            let (mut machine, now) = (self.state.machine.lock(), clock.now());
            if machine.may_skip(now) {
                step(&mut machine, now);
                self.state.has_work.notify_waiters();
                return Ok(());
            }
        }
    }

    /// Whether some relay works, and the run has the right to use it.
    pub(super) fn is_connected(&self) -> bool {
        let may_send = self.state.machine.lock().check(self.state.handle.agent.clock().now()).is_ok();
        may_send && self.state.outage(Instant::now()).is_none()
    }

    /// Fails if the run can never go on.
    pub(super) fn check_stopped(&self) -> Result<(), Error> {
        let (machine, handle) = (self.state.machine.lock(), &self.state.handle);
        machine
            .check(handle.agent.clock().now())
            .or_else(|expiry| if machine.is_stopped() { Err(handle.usage.expired(expiry)) } else { Ok(()) })
    }

    pub(super) async fn flush(&self) -> Result<(), Error> {
        let published = self.state.machine.lock().accepted_events();
        self.wait_until(|machine| machine.acknowledged_events() >= published).await
    }

    pub(super) async fn finish(&self) -> Result<RunTally, Error> {
        self.is_ending.store(true, Relaxed);
        let clock = self.state.handle.agent.clock();
        self.wait_until(|machine| machine.may_end(clock.now())).await?;
        self.state.machine.lock().end(clock.now());
        self.state.has_work.notify_waiters();
        self.wait_until(|machine| machine.stage().is_finished()).await?;
        // The events are safe whether or not the home can keep their end for the authority.
        if let Ok(mut ledger) = LockedLedger::take(&self.state.handle).await {
            self.state.machine.lock().record(&mut ledger.runs);
            ledger.save().await;
        }
        Ok(RunTally { views: self.state.machine.lock().view_counts(), capsules: 0, spooled: 0 })
    }

    /// Closes the connections and leaves the agent, although clones of the publisher may live on.
    pub(super) fn disconnect(&self) {
        *self.driver.lock() = None;
    }

    pub(super) async fn lapsed(&self) -> Error {
        loop {
            match self.wait_until(|_| self.is_ending.load(Relaxed)).await {
                Ok(()) => return self.state.handle.usage.finished(),
                Err(Error::Unreachable(_)) => {}
                Err(error) => return error,
            }
        }
    }

    pub(super) fn progress(&self) -> RunProgress {
        let machine = self.state.machine.lock();
        RunProgress {
            run: self.run,
            accepted: machine.accepted_events(),
            acknowledged: machine.acknowledged_events(),
            lost: machine.lost_events(),
            first_loss: machine.first_loss(),
            rate: machine.rate(),
        }
    }

    /// The error for events that were accepted while no relay was up, if a new policy then refused any.
    pub(super) fn refusal(&self) -> Option<Error> {
        let machine = self.state.machine.lock();
        Some(publish_error(machine.refusal()?.clone(), &self.state.handle, || machine.allowed().clone()))
    }

    /// Tells the authority that the run has stopped, and returns the error for `expiry`. The caller may exit on that
    /// error, and `revoke` would then wait in vain for this run's report.
    async fn stop_error(&self, expiry: Expiry) -> Error {
        if matches!(expiry, Expiry::Revoked | Expiry::Rewound) {
            let _ = self.state.handle.agent.refresh().await;
        }
        self.state.handle.usage.expired(expiry)
    }

    /// Waits for `is_done`. Fails if the right to publish ends, or if an outage outlasts its timeout.
    async fn wait_until(&self, is_done: impl Fn(&PublisherRun) -> bool) -> Result<(), Error> {
        let (RunState { machine, handle, .. }, started) = (&*self.state, Instant::now());
        let ClientOptions { connect_timeout, outage_timeout, .. } = handle.options;
        loop {
            let progressed = handle.connections_changed.notified();
            self.state.update_machine(PublisherRun::handle_waiting);
            let status = Some(machine.lock())
                .filter(|machine| !is_done(machine))
                .map(|machine| machine.check(handle.agent.clock().now()));
            match status {
                None => return Ok(()),
                Some(Err(expiry)) if machine.lock().is_stopped() || !handle.agent.may_renew(expiry) => {
                    return Err(self.stop_error(expiry).await);
                }
                Some(_) => {}
            }
            if let Some(awaited) = machine.lock().awaited_module().filter(|_| started.elapsed() >= outage_timeout) {
                return Err(handle.usage.unusable(awaited));
            }
            if let Some(unusable) = machine.lock().blocking_module().filter(|one| one.obstacle != LoadError::Awaited) {
                return Err(handle.module_error(unusable));
            }
            let limit = if self.state.has_connected() { outage_timeout } else { connect_timeout };
            match self.state.outage(started) {
                Some((since, Error::Unreachable(_)))
                    if since.elapsed() < limit || started.elapsed() < Duration::from_secs(1) => {}
                Some((_, reason)) => return Err(reason),
                None => {}
            }
            // Leases and outages end with no event to mark it.
            let _ = tokio::time::timeout(POLL_INTERVAL, progressed).await;
        }
    }
}

/// Makes the run's state machine. Waits for any module that is still on its way, and for the authority to register the
/// key of an added authenticator.
async fn begin(handle: &StreamHandle, signing_context: &SigningContext, run: RunId) -> Result<PublisherRun, Error> {
    let (agent, stream, deadline) = (&handle.agent, handle.stream, Instant::now() + handle.options.outage_timeout);
    let (mut snapshots, heard) = (agent.watch(), agent.home().heard_policy(stream));
    loop {
        let (issued, preparing) = (agent.snapshot(), signing_context.clone());
        let snapshot = PublishPolicy::applied_to(heard.as_ref(), &issued);
        signing_context.set_keys(PublisherKeys::new(&agent.keys(), &snapshot, stream));
        if signing_context.needs_preparing(&snapshot, stream) {
            let snapshot = Snapshot::clone(&snapshot);
            blocking(move || preparing.prepare(&snapshot, stream)).await;
        }
        agent.send(signing_context.keys_to_register(&snapshot, stream));
        match PublisherRun::begin(
            agent.identity().id,
            signing_context.clone(),
            run,
            stream,
            (&issued, heard.clone()),
            agent.clock().now(),
        ) {
            Ok(machine) => return Ok(machine),
            Err(PublishError::Expired(expiry)) => {
                handle.check_right(Err(expiry))?;
                let _ = tokio::time::timeout(POLL_INTERVAL, snapshots.changed()).await;
            }
            Err(PublishError::Module(unusable)) => {
                let may_come = unusable.obstacle == LoadError::Awaited && agent.check_link().is_ok();
                if !may_come || tokio::time::timeout_at(deadline, snapshots.changed()).await.is_err() {
                    return Err(handle.module_error(&unusable));
                }
            }
            Err(_) => unreachable!("no event was offered"),
        }
    }
}
