//! Publishing.

mod driver;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use driver::Shared;
use sealbus_crypto::module::Obstacle;
use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::{Event, Rate, RunId};
use sealbus_net::{Attachment, OwnedTask, blocking};
use sealbus_proto::publish::{Equipment, PublishError, Publishing};
use sealbus_proto::wire::management::RunStage;
use sealbus_proto::wire::snapshot::Lapse;
use tokio::time::Instant;

use crate::Error;
use crate::transport::{FIRST_CONNECTION_LIMIT, OUTAGE_LIMIT, Target};

/// One run on one stream. Subscribers get its events once each, in the order in which they were published.
///
/// End it with [`Publisher::finish`]. Dropping it abandons what is unacknowledged, and its subscribers are told that
/// it fell silent.
pub struct Publisher {
    shared: Arc<Shared>,
    run: RunId,
    reported_losses: AtomicU64,
    _attachment: Attachment,
    _driver: OwnedTask,
}

/// What a finished run published.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct PublishSummary {
    /// Events published, all of them acknowledged.
    pub events: u64,
    /// Each view that the run sealed, the full view first.
    pub views: Vec<ViewSummary>,
    /// How long the relay keeps events. Zero if the stream has no log.
    pub retained_for: Duration,
}

/// One view's share of a run.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ViewSummary {
    /// The view's number in its stream.
    pub id: u32,
    /// What it lets through, in words.
    pub description: String,
    /// How many events it let through.
    pub events: u64,
}

impl Publisher {
    pub(crate) async fn start(target: Target) -> Result<Self, Error> {
        let (agent, run) = (target.agent.clone(), RunId::from_bytes(SystemEntropy.id()));
        let equipment = Equipment::new(agent.identity().signing_keys.clone(), Some(agent.library()));
        let shared = Arc::new(Shared::new(begin(&target, &equipment, run).await?, target, equipment));
        let _attachment = agent.attach(shared.clone());
        let publisher = Self {
            _driver: OwnedTask::spawn(shared.clone().drive()),
            shared,
            run,
            reported_losses: AtomicU64::new(0),
            _attachment,
        };
        publisher.wait_until(|machine| machine.stage() != RunStage::Starting).await?;
        Ok(publisher)
    }

    /// Seals an event and queues it. It is not yet safe when this returns: see [`Publisher::flush`].
    ///
    /// This waits while 8 MiB are unacknowledged. If it fails or is cancelled the event was not taken, and the
    /// publisher can still be used.
    pub async fn publish(&self, event: Event) -> Result<(), Error> {
        let Target { agent, purpose, .. } = &self.shared.target;
        // A caller in a tight loop must still let the driver run, on a runtime with one thread.
        tokio::task::coop::consume_budget().await;
        let outcome = loop {
            if let Some(mut machine) = Some(self.shared.machine.lock()).filter(|machine| machine.has_room()) {
                let had_unsealed = machine.has_unsealed();
                let outcome = machine.publish(event, agent.clock().now());
                // The driver has news only when an event is the first of a batch, or has filled one.
                if !had_unsealed || !machine.has_unsealed() {
                    self.shared.has_work.notify_waiters();
                }
                break outcome;
            }
            self.wait_until(Publishing::has_room).await?;
        };
        match outcome {
            Ok(()) => Ok(()),
            Err(PublishError::Lapsed(lapse)) => Err(self.give_up(lapse).await),
            Err(PublishError::Module(unusable)) => Err(purpose.unusable(&unusable)),
            Err(PublishError::TooLarge { limit }) => Err(Error::Invalid(format!(
                "the modules of {} make data longer, so its events are limited to {limit} bytes",
                purpose.stream
            ))),
            Err(PublishError::SharesNeedBroker) => Err(Error::Invalid(format!(
                "only a broker can apply an event's shares, and {} is not in broker mode",
                purpose.stream
            ))),
            Err(PublishError::OutsideGrant) => Err(Error::OutsideGrant {
                member: purpose.member.clone(),
                stream: purpose.stream.clone(),
                allowed: self.shared.machine.lock().allowed().to_string(),
            }),
        }
    }

    /// Waits until every event published so far is on a relay's disk, or handed on if the stream has no log. A member
    /// that attaches at several relays waits for each that is keeping up.
    ///
    /// It fails after 30 seconds without a working relay. The events stay queued, so it can be called again.
    /// It also fails, once, with [`Error::ModuleFailed`] if a module has lost any of them.
    pub async fn flush(&self) -> Result<(), Error> {
        let published = self.shared.machine.lock().accepted_events();
        self.wait_until(|machine| machine.acknowledged_events() >= published).await?;
        self.report_losses()
    }

    /// Signs the end of the run, and waits until all of it is acknowledged.
    pub async fn finish(self) -> Result<PublishSummary, Error> {
        let agent = &self.shared.target.agent;
        self.shared.machine.lock().end(agent.clock().now());
        self.shared.has_work.notify_waiters();
        self.wait_until(|machine| machine.stage().is_finished()).await?;
        // Telling the authority lets subscribers notice a relay that hides this run. The events are safe without it.
        let _ = agent.refresh().await;
        self.report_losses()?;
        let retention = agent.snapshot().stream(self.shared.target.stream).map(|access| access.stream.retention.time);
        let machine = self.shared.machine.lock();
        let views = machine.tally().into_iter();
        Ok(PublishSummary {
            events: machine.accepted_events(),
            views: views
                .map(|view| ViewSummary { id: view.id.0, description: view.view.to_string(), events: view.events })
                .collect(),
            retained_for: retention.unwrap_or_default(),
        })
    }

    /// Returns when the member may no longer publish, with the reason. For programs that are idle for long.
    pub async fn lapsed(&self) -> Error {
        loop {
            match self.wait_until(|_| false).await {
                Err(Error::Unreachable(_)) | Ok(()) => {}
                Err(error) => return error,
            }
        }
    }

    /// How many events, from the first, have been acknowledged. It never passes [`Publisher::first_loss`].
    pub fn acknowledged(&self) -> u64 {
        let machine = self.shared.machine.lock();
        machine.acknowledged_events().min(machine.first_loss().unwrap_or(u64::MAX))
    }

    /// If a module has failed on some events, how many came safely before those.
    pub fn first_loss(&self) -> Option<u64> {
        self.shared.machine.lock().first_loss()
    }

    /// The stream's declared rate, if it has one. An event then belongs to the tick nearest to its time.
    pub fn rate(&self) -> Option<Rate> {
        self.shared.machine.lock().rate()
    }

    /// The random id of this run.
    pub fn run(&self) -> RunId {
        self.run
    }

    fn report_losses(&self) -> Result<(), Error> {
        let lost = self.shared.machine.lock().lost_events();
        match lost.saturating_sub(self.reported_losses.fetch_max(lost, Ordering::Relaxed)) {
            0 => Ok(()),
            events => Err(Error::ModuleFailed { stream: self.shared.target.purpose.stream.clone(), events }),
        }
    }

    /// The caller may exit on this error, and `revoke` should first learn that the run has stopped.
    async fn give_up(&self, lapse: Lapse) -> Error {
        if matches!(lapse, Lapse::Revoked | Lapse::Rewound) {
            let _ = self.shared.target.agent.refresh().await;
        }
        self.shared.target.purpose.lapsed(lapse)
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
                Some(Err(lapse)) => return Err(self.give_up(lapse).await),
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
async fn begin(target: &Target, equipment: &Equipment, run: RunId) -> Result<Publishing, Error> {
    let (agent, stream, deadline) = (&target.agent, target.stream, Instant::now() + OUTAGE_LIMIT);
    let mut snapshots = agent.watch();
    loop {
        let (snapshot, preparing) = (agent.snapshot(), equipment.clone());
        if equipment.needs_preparing(&snapshot, stream) {
            let snapshot = snapshot.clone();
            blocking(move || preparing.prepare(&snapshot, stream)).await;
        }
        agent.tell(equipment.keys_to_register(&snapshot, stream));
        match Publishing::begin(agent.identity().id, equipment.clone(), run, stream, &snapshot, agent.clock().now()) {
            Ok(machine) => return Ok(machine),
            Err(PublishError::Lapsed(lapse)) => return Err(target.purpose.lapsed(lapse)),
            Err(PublishError::Module(unusable)) => {
                let may_come = unusable.obstacle == Obstacle::Awaited && agent.check_link().is_ok();
                if !may_come || tokio::time::timeout_at(deadline, snapshots.changed()).await.is_err() {
                    return Err(target.purpose.unusable(&unusable));
                }
            }
            Err(PublishError::OutsideGrant | PublishError::SharesNeedBroker | PublishError::TooLarge { .. }) => {
                unreachable!("no event was offered")
            }
        }
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Publisher({}, run {})", self.shared.target.purpose.stream, self.run)
    }
}
