//! A run whose batches go to relays, or to a broker.

mod driver;

use std::sync::Arc;
use std::time::Duration;

use driver::Shared;
use sealbus_crypto::module::Obstacle;
use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::{Event, RunId};
use sealbus_net::{OwnedTask, blocking};
use sealbus_node::Attachment;
use sealbus_proto::publish::{PublishError, Publishing, SigningContext};
use sealbus_proto::wire::management::RunStage;
use sealbus_proto::wire::snapshot::Expiry;
use tokio::time::Instant;

use super::{Progress, Tally, refusal};
use crate::Error;
use crate::transport::{FIRST_CONNECTION_LIMIT, OUTAGE_LIMIT, Target};

pub(super) struct Relayed {
    shared: Arc<Shared>,
    run: RunId,
    _attachment: Attachment,
    _driver: OwnedTask,
}

impl Relayed {
    pub(super) async fn start(target: Target) -> Result<Self, Error> {
        let (agent, run) = (target.agent.clone(), RunId::from_bytes(SystemEntropy.id()));
        let signing_context = SigningContext::new(agent.identity().signing_keys.clone(), Some(agent.library()));
        let shared = Arc::new(Shared::new(begin(&target, &signing_context, run).await?, target, signing_context));
        let _attachment = agent.attach(shared.clone());
        let this = Self { _driver: OwnedTask::spawn(shared.clone().drive()), shared, run, _attachment };
        this.wait_until(|machine| machine.stage() != RunStage::Starting).await?;
        Ok(this)
    }

    pub(super) async fn publish(&self, event: Event) -> Result<(), Error> {
        let Target { agent, purpose, .. } = &self.shared.target;
        let outcome = loop {
            if let Some(mut machine) = Some(self.shared.machine.lock()).filter(|machine| machine.has_room()) {
                let (had_unsealed, now) = (machine.has_unsealed(), agent.clock().now());
                let outcome = machine.publish(event, now);
                // The driver has news only when an event is the first of a batch, or has filled one.
                if !had_unsealed || !machine.has_unsealed() {
                    self.shared.has_work.notify_waiters();
                    machine.seal_if_lone(now);
                }
                break outcome;
            }
            self.wait_until(Publishing::has_room).await?;
        };
        match outcome {
            Ok(()) => Ok(()),
            Err(PublishError::Expired(expiry)) => Err(self.give_up(expiry).await),
            Err(error) => Err(refusal(error, purpose, || self.shared.machine.lock().allowed().clone())),
        }
    }

    pub(super) async fn flush(&self) -> Result<(), Error> {
        let published = self.shared.machine.lock().accepted_events();
        self.wait_until(|machine| machine.acknowledged_events() >= published).await
    }

    pub(super) async fn finish(&self) -> Result<Tally, Error> {
        self.shared.machine.lock().end(self.shared.target.agent.clock().now());
        self.shared.has_work.notify_waiters();
        self.wait_until(|machine| machine.stage().is_finished()).await?;
        Ok(Tally { views: self.shared.machine.lock().tally(), capsules: 0 })
    }

    pub(super) async fn lapsed(&self) -> Error {
        loop {
            match self.wait_until(|_| false).await {
                Err(Error::Unreachable(_)) | Ok(()) => {}
                Err(error) => return error,
            }
        }
    }

    pub(super) fn progress(&self) -> Progress {
        let machine = self.shared.machine.lock();
        Progress {
            run: self.run,
            accepted: machine.accepted_events(),
            acknowledged: machine.acknowledged_events(),
            lost: machine.lost_events(),
            first_loss: machine.first_loss(),
            rate: machine.rate(),
        }
    }

    /// The caller may exit on this error, and `revoke` should first learn that the run has stopped.
    async fn give_up(&self, expiry: Expiry) -> Error {
        if matches!(expiry, Expiry::Revoked | Expiry::Rewound) {
            let _ = self.shared.target.agent.refresh().await;
        }
        self.shared.target.purpose.lapsed(expiry)
    }

    async fn wait_until(&self, is_done: impl Fn(&Publishing) -> bool) -> Result<(), Error> {
        let (Shared { machine, target, .. }, started) = (&*self.shared, Instant::now());
        loop {
            let progressed = target.changed.notified();
            self.shared.account(Publishing::handle_waiting);
            let standing = Some(machine.lock())
                .filter(|machine| !is_done(machine))
                .map(|machine| machine.check(target.agent.clock().now()));
            match standing {
                None => return Ok(()),
                Some(Err(expiry)) => return Err(self.give_up(expiry).await),
                Some(Ok(())) => {}
            }
            if let Some(awaited) = machine.lock().awaited_module().filter(|_| started.elapsed() >= OUTAGE_LIMIT) {
                return Err(target.purpose.unusable(awaited));
            }
            let limit = if self.shared.has_connected() { OUTAGE_LIMIT } else { FIRST_CONNECTION_LIMIT };
            match self.shared.outage(started) {
                Some((since, Error::Unreachable(_)))
                    if since.elapsed() < limit || started.elapsed() < Duration::from_secs(1) => {}
                Some((_, reason)) => return Err(reason),
                None => {}
            }
            // Leases and outages end with no event to mark it.
            let _ = tokio::time::timeout(Duration::from_millis(250), progressed).await;
        }
    }
}

/// Waits for any module that is still on its way, and for the authority to take its key.
async fn begin(target: &Target, signing_context: &SigningContext, run: RunId) -> Result<Publishing, Error> {
    let (agent, stream, deadline) = (&target.agent, target.stream, Instant::now() + OUTAGE_LIMIT);
    let mut snapshots = agent.watch();
    loop {
        let (snapshot, preparing) = (agent.snapshot(), signing_context.clone());
        if signing_context.needs_preparing(&snapshot, stream) {
            let snapshot = snapshot.clone();
            blocking(move || preparing.prepare(&snapshot, stream)).await;
        }
        agent.tell(signing_context.keys_to_register(&snapshot, stream));
        match Publishing::begin(
            agent.identity().id,
            signing_context.clone(),
            run,
            stream,
            &snapshot,
            agent.clock().now(),
        ) {
            Ok(machine) => return Ok(machine),
            Err(PublishError::Expired(expiry)) => return Err(target.purpose.lapsed(expiry)),
            Err(PublishError::Module(unusable)) => {
                let may_come = unusable.obstacle == Obstacle::Awaited && agent.check_link().is_ok();
                if !may_come || tokio::time::timeout_at(deadline, snapshots.changed()).await.is_err() {
                    return Err(target.purpose.unusable(&unusable));
                }
            }
            Err(_) => unreachable!("no event was offered"),
        }
    }
}
