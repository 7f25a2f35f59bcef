//! A run in a mesh.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use sealbus_crypto::module::LoadError;
use sealbus_crypto::{SigningKeys, SystemEntropy};
use sealbus_model::Event;
use sealbus_net::{OwnedTask, blocking};
use sealbus_proto::mesh::{CapsuleJob, MeshMachine, MeshRun, PublishAttempt};
use sealbus_proto::wire::management::RunStage;

use super::progress::{RunProgress, RunTally, publish_error};
use crate::error::Error;
use crate::handle::StreamHandle;
use crate::mesh::{MeshNode, RunningNode};

/// The driver of a run in a mesh.
pub(super) struct MeshPublisher {
    node: Arc<MeshNode<MeshRun>>,
    /// Whether `finish` was called. `publish` checks it with the machine locked, so no event follows the run's end.
    is_ending: AtomicBool,
    /// The peer's tasks, and the one that prepares capsules. `None` once the run is finished.
    driver: Mutex<Option<(RunningNode<MeshRun>, OwnedTask)>>,
}

impl MeshPublisher {
    pub(super) async fn start(handle: StreamHandle) -> Result<Self, Error> {
        let (keys, library) = (SigningKeys::generate(&mut SystemEntropy), handle.agent.library());
        let running =
            RunningNode::start(handle, |own, snapshot, now| MeshRun::begin(own, &keys, Some(library), snapshot, now))
                .await?;
        let (node, preparer) = (running.node.clone(), OwnedTask::spawn(prepare(running.node.clone())));
        node.with(|source, _| source.set_window_bytes(node.handle.options.publish_buffer));
        let this = Self { node, is_ending: AtomicBool::new(false), driver: Mutex::new(Some((running, preparer))) };
        let obstacle =
            |source: &MeshRun| source.unusable_module().filter(|one| one.obstacle != LoadError::Awaited).cloned();
        this.wait_until(|source| source.stage() != RunStage::Starting || obstacle(source).is_some()).await?;
        match this.node.with(|source, _| obstacle(source)) {
            Some(unusable) => Err(this.node.handle.module_error(&unusable)),
            None => Ok(this),
        }
    }

    pub(super) async fn publish(&self, mut event: Event) -> Result<(), Error> {
        let node = &self.node;
        loop {
            let attempt = node.with(|source, now| {
                if self.is_ending.load(Relaxed) {
                    return None;
                }
                let had_unsealed = source.has_unsealed();
                let attempt = match source.base().check(now) {
                    Ok(()) => Ok(source.publish(event, now)),
                    Err(_) => Err(event),
                };
                // The machine needs polling only when an event is the first of a batch, or has filled one.
                if !had_unsealed || !source.has_unsealed() {
                    node.poll_soon();
                }
                Some(attempt)
            });
            event = match attempt.ok_or_else(|| node.handle.usage.finished())? {
                Err(event) => {
                    self.wait_until(|source| source.base().check(node.handle.agent.clock().now()).is_ok()).await?;
                    event
                }
                Ok(Err(error)) => {
                    return Err(publish_error(error, &node.handle, || node.with(|source, _| source.allowed().clone())));
                }
                Ok(Ok(PublishAttempt::Taken)) => return Ok(()),
                Ok(Ok(PublishAttempt::NeedsCapsules(event, jobs))) => {
                    make_capsules(node, jobs).await;
                    event
                }
                Ok(Ok(PublishAttempt::MustWait(event))) => {
                    // A run that another clone has finished is polled no more.
                    let polled = node.polled.notified();
                    if !self.is_ending.load(Relaxed) {
                        polled.await;
                    }
                    self.wait_until(|source| source.may_take_events() || self.is_ending.load(Relaxed)).await?;
                    event
                }
            };
        }
    }

    pub(super) async fn flush(&self) -> Result<(), Error> {
        let published = self.node.change(|source, now| {
            source.hurry(now);
            source.accepted_events()
        });
        self.node.wait_until(|source| source.acknowledged_events() >= published, |_, _| false).await
    }

    pub(super) async fn finish(&self) -> Result<RunTally, Error> {
        self.is_ending.store(true, Relaxed);
        self.node.change(MeshRun::end);
        self.wait_until(|source| source.stage().is_finished()).await?;
        Ok(self.node.with(|source, _| RunTally {
            spooled: 0,
            views: source.view_counts(),
            capsules: source.base().counters().capsules,
        }))
    }

    /// Leaves the mesh, although clones of the publisher may live on.
    pub(super) fn disconnect(&self) {
        *self.driver.lock() = None;
        self.node.polled.notify_waiters();
    }

    pub(super) async fn lapsed(&self) -> Error {
        let ended = self.node.wait_until(|_| self.is_ending.load(Relaxed), |_, _| false).await;
        ended.err().unwrap_or_else(|| self.node.handle.usage.finished())
    }

    pub(super) fn progress(&self) -> RunProgress {
        self.node.with(|source, _| {
            let (accepted, acknowledged, (lost, first_loss)) =
                (source.accepted_events(), source.acknowledged_events(), source.losses());
            RunProgress { run: source.run(), accepted, acknowledged, lost, first_loss, rate: source.rate() }
        })
    }

    async fn wait_until(&self, is_done: impl Fn(&mut MeshRun) -> bool) -> Result<(), Error> {
        self.node.wait_until(is_done, |source, now| source.awaits_authority(now)).await
    }
}

/// Makes capsules on a blocking thread, since each costs pairings, and gives them to the machine.
async fn make_capsules(node: &MeshNode<MeshRun>, jobs: Vec<CapsuleJob>) {
    let sealed: Vec<_> = blocking(move || jobs.into_iter().map(|job| job.run(&mut SystemEntropy)).collect()).await;
    node.with(|source, _| sealed.into_iter().for_each(|capsule| source.add_capsule(capsule)));
}

/// Makes the capsules that the machine expects to need, ahead of their events.
async fn prepare(node: Arc<MeshNode<MeshRun>>) {
    loop {
        match node.with(MeshRun::poll_preparation) {
            Some(job) => make_capsules(&node, vec![job]).await,
            None => tokio::time::sleep(sealbus_proto::mesh::TICK).await,
        }
    }
}
