//! Applying each snapshot from the authority to a running relay. Only what it has changed is touched.

use std::collections::BTreeSet;
use std::sync::Arc;

use sealbus_model::{StreamId, Time};
use sealbus_net::tls::Credentials;
use sealbus_net::{OwnedTask, blocking};
use sealbus_node::Participant;
use sealbus_proto::wire::enrol::Identity;
use sealbus_proto::wire::management::{LogReport, Report, ToAuthority};
use sealbus_proto::wire::snapshot::{NodeConfig, PolicyHead, RelayAssignment, Snapshot};

use super::broker_context::BrokerContext;
use super::carried::CarriedStream;
#[cfg(feature = "full")]
use super::copying::Repairer;
use super::service::{Applied, Service};
use super::trust::TrustedRoots;

impl Participant for Service {
    fn apply(&self, snapshot: &Snapshot, now: Time) -> Vec<ToAuthority> {
        let mut applied = self.applied.lock();
        self.set_trust(&mut applied, &snapshot.config, now);
        // After a new connection or a recovery, the authority may not know the address.
        let told = Some((self.agent.whole_snapshots(), PolicyHead::rank_of(&snapshot.head).epoch));
        let is_afresh = std::mem::replace(&mut applied.told, told) != told;
        let listening = is_afresh.then(|| ToAuthority::Listening { address: self.address.clone() });
        self.withdraw_streams(&mut applied, snapshot, is_afresh);

        let (carried, earlier) = (&snapshot.config.carried, applied.carried());
        let mut due = std::mem::take(&mut applied.unsettled);
        due.extend(carried.not_shared_with(&earlier).map(|assignment| assignment.stream.id));
        let assignments = due.into_iter().filter_map(|id| carried.get(id));
        let cutoffs = assignments.flat_map(|assignment| self.carry(&mut applied, assignment, snapshot));
        let messages = listening.into_iter().chain(cutoffs).collect();
        self.timer.publish(|schedule| schedule.renew(snapshot));
        self.set_policies(snapshot, now);
        applied.config = Some(snapshot.config.clone());
        messages
    }

    fn describe(&self, report: &mut Report) {
        let mut reported = self.reported.lock();
        (reported.links, reported.has_new_storage) = (Some(self.link_reports()), false);
        (report.links, report.storage) = (reported.links.clone(), Some(reported.storage.clone()));
    }

    fn has_news(&self) -> bool {
        let (links, reported) = (self.link_reports(), self.reported.lock());
        let are_alike =
            |old: &Vec<_>| old.len() == links.len() && links.iter().zip(old).all(|(new, old)| new.is_like(old));
        reported.has_new_storage || !reported.links.as_ref().is_some_and(are_alike)
    }
}

impl Service {
    /// Brings the acceptor, the trusted roots and the links up to date.
    fn set_trust(&self, applied: &mut Applied, config: &NodeConfig, now: Time) {
        let overlaps = config.foreign_roots.values().chain([&config.roots]).filter_map(|roots| roots.overlap_until);
        let overlap_end = overlaps.filter(|until| now < *until).min();
        // The clock may have been set, so the wait is always measured again.
        applied.overlap = overlap_end.map(|until| {
            let agent = self.agent.clone();
            OwnedTask::spawn(async move {
                tokio::time::sleep(until.since(now)).await;
                blocking(move || agent.reapply()).await;
            })
        });
        let identity = self.agent.keys();
        let is_same = |(keys, end): (Arc<Identity>, _)| Arc::ptr_eq(&keys, &identity) && end == overlap_end;
        if applied.trusted_with.replace((identity.clone(), overlap_end)).is_some_and(is_same)
            && applied.config.as_ref().is_some_and(|earlier| trust_inputs(earlier) == trust_inputs(config))
        {
            return;
        }
        match Credentials::of_node(&identity, config, self.agent.clock()).acceptor() {
            // A broker that has no provisioning bundle trusts nobody.
            _ if config.roots.certificates.is_empty() => *self.acceptor.lock() = None,
            Ok(acceptor) => *self.acceptor.lock() = Some(acceptor),
            Err(error) => tracing::error!("cannot use the certificate that the authority sent: {error}"),
        }
        let trusted = Arc::new(TrustedRoots::new(config, now));
        self.trust.send_if_modified(|trust| std::mem::replace(trust, trusted.clone()) != trusted);
        self.this.upgrade().inspect(|this| this.set_neighbours(&config.neighbours));
    }

    /// Stops serving the streams that are no longer carried, and drops those of which nothing is left.
    fn withdraw_streams(&self, applied: &mut Applied, snapshot: &Snapshot, is_afresh: bool) {
        let (config, earlier) = (&snapshot.config, applied.carried());
        let mut left = BTreeSet::from_iter(earlier.not_shared_with(&config.carried).map(|old| old.stream.id));
        if is_afresh {
            left.extend(self.agent.home().logs());
        }
        if is_afresh || applied.config.as_ref().is_some_and(|earlier| earlier.removed != config.removed) {
            left.extend(&applied.withdrawn);
        }
        for id in left.into_iter().filter(|id| config.carried.get(*id).is_none()) {
            if self.unusable.lock().remove(&id).is_some() {
                self.timer.schedule.lock().set_log(id, None);
            }
            if let Ok(stream) = self.open(id) {
                stream.withdraw(snapshot);
                applied.withdrawn.insert(id);
            }
        }
        let mut streams = self.streams.lock();
        let is_spent = |id: &StreamId| streams.get(id).is_some_and(|(stream, _)| stream.machine.lock().is_spent());
        for id in Vec::from_iter(applied.withdrawn.extract_if(.., is_spent)) {
            streams.remove(&id);
            self.timer.schedule.lock().remove(id);
        }
    }

    /// Applies one assignment. Returns the reports of the cutoffs that it asks for.
    fn carry(&self, applied: &mut Applied, assignment: &RelayAssignment, snapshot: &Snapshot) -> Vec<ToAuthority> {
        let (id, name) = (assignment.stream.id, assignment.stream.name.seen_from(self.agent.identity().name.domain()));
        applied.withdrawn.remove(&id);
        let updated = self.open(id).and_then(|stream| stream.update(&name, assignment, snapshot, self.agent.clock()));
        if updated.is_err() || !assignment.cutoff_requests.is_empty() {
            applied.unsettled.insert(id);
        }
        self.unusable.lock().remove(&id);
        updated.unwrap_or_else(|error| {
            let problem = format!("cannot use the log of {name}: {error}");
            tracing::error!("{problem}");
            self.unusable.lock().insert(id, problem);
            if self.stream(id).is_none() {
                self.timer.schedule.lock().set_log(id, Some(LogReport::unusable(id)));
                self.timer.hastened.notify_one();
            }
            Vec::new()
        })
    }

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
        let served = BTreeSet::from_iter(policies.iter().map(|policy| policy.stream.id));
        let gone: Vec<_> = self.brokers.lock().extract_if(.., |id, _| !served.contains(id)).collect();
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

/// The parts of a config that say what the relay presents, whom it trusts, and to whom it has links.
fn trust_inputs(config: &NodeConfig) -> impl PartialEq {
    let NodeConfig { certificate, keys, refused_keys, issuers, roots, neighbours, foreign_roots, .. } = config;
    (certificate, keys, refused_keys, issuers, roots, neighbours, foreign_roots)
}
