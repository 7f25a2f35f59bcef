//! A run in a mesh.

use std::sync::Arc;

use sealbus_crypto::module::Obstacle;
use sealbus_crypto::{SigningKeys, SystemEntropy};
use sealbus_model::Event;
use sealbus_net::{OwnedTask, blocking};
use sealbus_proto::mesh::{Attempt, CapsuleJob, Machine, Source};
use sealbus_proto::wire::management::RunStage;

use super::{Progress, Tally, refusal};
use crate::Error;
use crate::mesh::{Node, Running};
use crate::transport::Target;

pub(super) struct Meshed {
    running: Running<Source>,
    _preparer: OwnedTask,
}

impl Meshed {
    pub(super) async fn start(target: Target) -> Result<Self, Error> {
        let (keys, library) = (SigningKeys::generate(&mut SystemEntropy), target.agent.library());
        let running =
            Running::start(target, |own, snapshot, now| Source::begin(own, &keys, Some(library), snapshot, now))
                .await?;
        let this = Self { _preparer: OwnedTask::spawn(prepare(running.node.clone())), running };
        let obstacle =
            |source: &Source| source.unusable_module().filter(|one| one.obstacle != Obstacle::Awaited).cloned();
        this.wait_until(|source| source.stage() != RunStage::Starting || obstacle(source).is_some()).await?;
        match this.running.node.with(|source, _| obstacle(source)) {
            Some(unusable) => Err(this.running.node.target.purpose.unusable(&unusable)),
            None => Ok(this),
        }
    }

    pub(super) async fn publish(&self, mut event: Event) -> Result<(), Error> {
        let node = &self.running.node;
        loop {
            let attempt = node.with(|source, now| {
                let had_unsealed = source.has_unsealed();
                let attempt = source.base().check(now).map(|()| source.publish(event, now));
                // There is news only when an event is the first of a batch, or has filled one.
                if !had_unsealed || !source.has_unsealed() {
                    node.poll_soon();
                }
                attempt
            });
            event = match attempt {
                Err(halt) => return Err(node.give_up(halt).await),
                Ok(Err(error)) => {
                    return Err(refusal(error, &node.target.purpose, || {
                        node.with(|source, _| source.allowed().clone())
                    }));
                }
                Ok(Ok(Attempt::Taken)) => return Ok(()),
                Ok(Ok(Attempt::NeedsCapsules(event, jobs))) => {
                    make_capsules(node, jobs).await;
                    event
                }
                Ok(Ok(Attempt::MustWait(event))) => {
                    node.polled.notified().await;
                    node.wait_until(|source| source.may_take_events(), |source, now| source.awaits_authority(now))
                        .await?;
                    event
                }
            };
        }
    }

    pub(super) async fn flush(&self) -> Result<(), Error> {
        let published = self.running.node.change(|source, now| {
            source.hurry(now);
            source.accepted_events()
        });
        self.running.node.wait_until(|source| source.acknowledged_events() >= published, |_, _| false).await
    }

    pub(super) async fn finish(&self) -> Result<Tally, Error> {
        self.running.node.change(Source::end);
        self.wait_until(|source| source.stage().is_finished()).await?;
        Ok(self
            .running
            .node
            .with(|source, _| Tally { views: source.tally(), capsules: source.base().counters().capsules }))
    }

    pub(super) async fn lapsed(&self) -> Error {
        self.running.node.wait_until(|_| false, |_, _| false).await.expect_err("only an error ends that wait")
    }

    pub(super) fn progress(&self) -> Progress {
        self.running.node.with(|source, _| {
            let (accepted, acknowledged, (lost, first_loss)) =
                (source.accepted_events(), source.acknowledged_events(), source.losses());
            Progress { run: source.run(), accepted, acknowledged, lost, first_loss, rate: source.rate() }
        })
    }

    async fn wait_until(&self, is_done: impl Fn(&mut Source) -> bool) -> Result<(), Error> {
        self.running.node.wait_until(is_done, |source, now| source.awaits_authority(now)).await
    }
}

async fn make_capsules(node: &Node<Source>, jobs: Vec<CapsuleJob>) {
    let sealed: Vec<_> = blocking(move || jobs.into_iter().map(|job| job.run(&mut SystemEntropy)).collect()).await;
    node.with(|source, _| sealed.into_iter().for_each(|capsule| source.add_capsule(capsule)));
}

async fn prepare(node: Arc<Node<Source>>) {
    loop {
        match node.with(Source::poll_preparation) {
            Some(job) => make_capsules(&node, vec![job]).await,
            None => tokio::time::sleep(sealbus_proto::mesh::TICK).await,
        }
    }
}
