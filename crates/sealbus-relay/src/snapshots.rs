//! Applying each snapshot from the authority to a running relay.

use std::sync::Arc;

use sealbus_model::{StreamId, Time};
use sealbus_net::tls::Credentials;
use sealbus_net::{OwnedTask, blocking};
use sealbus_node::Participant;
use sealbus_proto::wire::management::{LogReport, Report, ToAuthority};
use sealbus_proto::wire::snapshot::Snapshot;

use super::broker_context::BrokerContext;
use super::carried::CarriedStream;
#[cfg(feature = "full")]
use super::copying::Repairer;
use super::service::Service;
use super::trust::TrustedRoots;

impl Participant for Service {
    fn apply(&self, snapshot: &Snapshot, now: Time) -> Vec<ToAuthority> {
        let (identity, config, clock) = (&*self.agent.keys(), &snapshot.config, self.agent.clock());
        match Credentials::of_node(identity, config, clock).acceptor() {
            // A broker that has no provisioning bundle trusts nobody.
            _ if config.roots.certificates.is_empty() => *self.acceptor.lock() = None,
            Ok(acceptor) => *self.acceptor.lock() = Some(acceptor),
            Err(error) => tracing::error!("cannot use the certificate that the authority sent: {error}"),
        }
        let trusted = Arc::new(TrustedRoots::new(config, now));
        self.trust.send_if_modified(|trust| std::mem::replace(trust, trusted.clone()) != trusted);
        self.this.upgrade().inspect(|this| this.set_neighbours(&config.neighbours));
        let overlaps = config.foreign_roots.values().chain([&config.roots]).filter_map(|roots| roots.overlap_until);
        *self.overlap.lock() = overlaps.filter(|until| now < *until).min().map(|until| {
            let agent = self.agent.clone();
            OwnedTask::spawn(async move {
                tokio::time::sleep(until.since(now)).await;
                blocking(move || agent.reapply()).await;
            })
        });
        let is_carried = |id: &StreamId| config.carried.iter().any(|assignment| assignment.stream.id == *id);

        let left = self.agent.home().logs().into_iter().chain(self.streams.lock().keys().copied().collect::<Vec<_>>());
        for id in left.filter(|id| !is_carried(id)) {
            self.open(id).iter().for_each(|stream| stream.withdraw(snapshot));
        }
        let gone: Vec<_> = self.unusable.lock().extract_if(.., |id, _| !is_carried(id)).collect();
        gone.iter().for_each(|(id, _)| _ = self.timer.schedule.lock().set_log(*id, None));

        let mut messages = vec![ToAuthority::Listening { address: self.address.clone() }];
        for assignment in &config.carried {
            let (id, name) = (assignment.stream.id, assignment.stream.name.seen_from(identity.name.domain()));
            match self.open(id).and_then(|stream| stream.update(name.clone(), assignment, snapshot, now)) {
                Ok(reports) => {
                    messages.extend(reports);
                    self.unusable.lock().remove(&id);
                }
                Err(error) => {
                    let problem = format!("cannot use the log of {name}: {error}");
                    tracing::error!("{problem}");
                    self.unusable.lock().insert(id, problem);
                    if self.stream(id).is_none() {
                        self.timer.schedule.lock().set_log(id, Some(LogReport::unusable(id)));
                    }
                }
            }
        }
        self.streams.lock().retain(|_, (stream, _)| !stream.machine.lock().is_spent());
        self.timer.publish(|schedule| schedule.renew(snapshot));
        self.set_policies(snapshot, now);
        messages
    }

    fn describe(&self, report: &mut Report) {
        (report.links, report.storage) = (Some(self.link_reports()), Some(self.storage.lock().clone()));
    }
}

impl Service {
    /// Opens a stream's log and starts its tasks, unless it is open.
    fn open(&self, id: StreamId) -> std::io::Result<Arc<CarriedStream>> {
        if let Some(stream) = self.stream(id) {
            return Ok(stream);
        }
        let disk = self.agent.home().log_disk(id);
        let stream = Arc::new(CarriedStream::open(disk, id, self.agent.clock(), self.timer.clone())?);
        let (own, clock, failures) = (stream.clone(), self.agent.clock().clone(), self.failures.clone());
        #[cfg(feature = "full")]
        let repairing = sealbus_net::in_background(Repairer::new(self.this.clone(), stream.clone()).run());
        #[cfg(not(feature = "full"))]
        let repairing = async {};
        // The tasks may ask for a tick, which must find the stream.
        let mut streams = self.streams.lock();
        let tasks = OwnedTask::spawn(async move {
            tokio::join!(own.keep_written(&clock, &failures), own.keep_checked(&clock), repairing);
        });
        streams.insert(id, (stream.clone(), tasks));
        Ok(stream)
    }

    /// Applies a broker's policies. A stream that no longer has one loses its state machine, and with it its keys and
    /// its subscribers' filters.
    fn set_policies(&self, snapshot: &Snapshot, now: Time) {
        let policies =
            snapshot.config.broker_assignment.as_ref().map_or(&[][..], |assignment| &assignment.broker_policies);
        let is_gone = |id: &StreamId| policies.iter().all(|policy| policy.stream.id != *id);
        let gone: Vec<_> = self.brokers.lock().extract_if(.., |id, _| is_gone(id)).collect();
        gone.iter().for_each(|(_, (context, _))| context.withdraw());
        let mut bundle = None;
        for (policy, log) in policies.iter().filter_map(|policy| Some((policy, self.stream(policy.stream.id)?))) {
            let context = self
                .brokers
                .lock()
                .entry(log.id)
                .or_insert_with(|| BrokerContext::spawn(log, self.agent.clone()))
                .0
                .clone();
            context.update(bundle.get_or_insert_with(|| Arc::new(snapshot.clone())), policy, now);
        }
    }
}
