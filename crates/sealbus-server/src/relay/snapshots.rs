//! Applying each snapshot from the authority to a running relay.

use std::sync::Arc;

use sealbus_model::{StreamId, Time};
use sealbus_net::tls::Credentials;
use sealbus_net::{OwnedTask, blocking};
use sealbus_node::Participant;
use sealbus_proto::wire::management::{Report, ToAuthority};
use sealbus_proto::wire::snapshot::{RelayAssignment, Snapshot};

use super::broker_context::BrokerContext;
use super::carried::CarriedStream;
use super::service::Service;
use super::trust::TrustedRoots;

impl Participant for Service {
    fn apply(&self, snapshot: &Snapshot, now: Time) -> Vec<ToAuthority> {
        let (identity, config, clock) = (self.agent.identity(), &snapshot.config, self.agent.clock());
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
        self.streams.lock().iter().filter(|(id, _)| !is_carried(id)).for_each(|(_, (carried, _))| carried.withdraw());

        let mut messages = vec![ToAuthority::Listening { address: self.address.clone() }];
        for assignment in &config.carried {
            match self.carry(assignment, snapshot, now) {
                Ok(reports) => messages.extend(reports),
                Err(error) => tracing::error!("cannot use the log of {}: {error}", assignment.stream.name.local()),
            }
        }
        self.set_policies(snapshot, now);
        messages
    }

    fn describe(&self, report: &mut Report) {
        report.links = Some(self.link_reports());
    }
}

impl Service {
    /// Opens the log of an assigned stream, or updates one that is open. Returns the reports to send to the authority.
    fn carry(&self, assignment: &RelayAssignment, snapshot: &Snapshot, now: Time) -> std::io::Result<Vec<ToAuthority>> {
        let id = assignment.stream.id;
        if let Some(carried) = self.stream(id) {
            return carried.update(assignment, snapshot, now);
        }
        let name = assignment.stream.name.seen_from(self.agent.identity().name.domain());
        let carried = Arc::new(CarriedStream::open(self.agent.home().log_disk(id), name, assignment, snapshot)?);
        carried.machine.lock().note_set_back(self.agent.clock().set_back());
        self.streams.lock().insert(id, (carried.clone(), carried.spawn_log_tasks(self.agent.clock(), &self.failures)));
        tracing::info!(event = "carrying", stream = carried.name, "carrying {}", carried.name);
        carried.update(assignment, snapshot, now)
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
