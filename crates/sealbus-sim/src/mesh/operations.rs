//! What a test does to a mesh as its administrator and as its members, and what it can read back.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use sealbus_authority::{Draft, GrantRequest, PolicyError};
use sealbus_crypto::{Entropy, SigningKeys};
use sealbus_model::{Action, Event, Filter, FixedBytes, Principal, Scope, StreamName, Time};
use sealbus_proto::mesh::{Halt, Introduction, MeshReader, MeshRun, Peer, PublishAttempt};
use sealbus_proto::publish::PublishError;
use sealbus_proto::subscribe::{Delivery, Notice};
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::mesh::{
    Counters, IssuedKeys, KeyRefusal, KeyRequest, KeyServerReply, VirtualPeerReport, WantedKeys, publisher_nonce,
};

use super::network::Mesh;
use super::process::{ProcessId, ProcessRole};
use crate::names::name;

/// The administrator.
impl Mesh {
    pub fn change<T>(
        &mut self,
        decide: impl FnOnce(&mut Draft<'_>, &StreamName) -> Result<T, PolicyError>,
    ) -> Result<T, PolicyError> {
        self.authority.try_change(&[], &mut self.env, |draft| decide(draft, &self.stream.1))
    }

    /// Adds a grant, and enrols the member if it is new.
    pub fn try_grant(&mut self, member: &str, action: Action, scope: Scope, replace: bool) -> Result<(), PolicyError> {
        if self.state().node_named(&name(member)).is_none() {
            let identity = self.authority.enrol(name(member), NodeKind::Member, &mut self.env);
            // No link here checks a certificate, so all peers can have the same keys.
            self.link_keys.get_or_insert_with(|| identity.certificate_key.public());
        }
        let (who, stream) = (Principal::Member(name(member)), self.stream.1.clone());
        let request = GrantRequest { who, action, stream, scope, until: None, history: false, pin: None, replace };
        self.change(|draft, _| draft.grant(request).map(drop))
    }

    pub fn grant(&mut self, member: &str, action: Action, filter: &str) {
        self.try_grant(member, action, crate::scope(filter, ""), false).expect("a grant that the index can express");
    }

    pub fn revoke(&mut self, member: &str) {
        self.change(|draft, _| draft.revoke_node(&name(member))).expect("a member");
    }

    /// Sends the key server a request in a member's name, with no peer involved, and returns its answer.
    pub fn issue(&mut self, member: &str, wanted: WantedKeys) -> Result<Arc<IssuedKeys>, KeyRefusal> {
        let Introduction { member, stream, nonce, address, link_keys } = self.introduction(member);
        let nonce =
            if let WantedKeys::Tickets { key, salt, .. } = &wanted { publisher_nonce(salt, key) } else { nonce };
        let request = Arc::new(KeyRequest { nonce, number: 1, stream, address, link_keys, wanted });
        match self.state().authorise_key_request(member, &request, self.now())?.fill(&mut self.env) {
            KeyServerReply::Keys { issue, .. } => issue,
            _ => unreachable!("an order is for keys"),
        }
    }
}

/// Members.
impl Mesh {
    /// Starts a subscriber, and returns before it has joined the overlay.
    pub fn start_subscriber(&mut self, member: &str, filter: &str) -> ProcessId {
        let (introduction, filters) = (self.introduction(member), Vec::from_iter(crate::scope(filter, "").filter));
        let (id, now) = (introduction.member, self.now());
        let snapshot = self.state().snapshot(id, now).expect("a member");
        let peer = Peer::begin(introduction, filters.clone(), None, &snapshot, now).expect("a subscriber");
        self.add(id, ProcessRole::Subscriber(peer.into(), MeshReader::new(now), filters))
    }

    /// Starts a subscriber, and waits until it has joined the overlay.
    pub fn subscribe(&mut self, member: &str, filter: &str) -> ProcessId {
        let peer = self.start_subscriber(member, filter);
        self.run_until(|mesh| mesh.peer(peer).is_ready());
        peer
    }

    pub fn set_filters(&mut self, peer: ProcessId, new: Vec<Filter>) {
        let ProcessRole::Subscriber(machine, _, filters) = &mut self.processes[peer].role else {
            panic!("not a subscriber")
        };
        *filters = new.clone();
        machine.set_filters(new, self.env.now);
        self.run_until(|mesh| mesh.peer(peer).is_ready());
    }

    pub fn begin_run(&mut self, member: &str) -> ProcessId {
        let keys = SigningKeys::generate(&mut self.env);
        self.begin_run_with(member, &keys)
    }

    pub fn begin_run_with(&mut self, member: &str, keys: &SigningKeys) -> ProcessId {
        let (introduction, now) = (self.introduction(member), self.now());
        let id = introduction.member;
        let snapshot = self.state().snapshot(id, now).expect("a member");
        let source = self.add(
            id,
            ProcessRole::Publisher(
                MeshRun::begin(introduction, keys, None, &snapshot, now).expect("a publisher").into(),
            ),
        );
        self.run_until(|mesh| !mesh.source(source).awaits_authority(now));
        source
    }

    /// Publishes an event, and waits or makes capsules as needed. Panics if the run has halted.
    pub fn publish(&mut self, source: ProcessId, mut event: Event) -> Result<(), PublishError> {
        loop {
            assert_eq!(self.halt(source), None);
            let now = self.now();
            event = match self.source(source).publish(event, now)? {
                PublishAttempt::Taken => break,
                PublishAttempt::MustWait(event) => {
                    self.run_for(Duration::from_millis(10));
                    event
                }
                PublishAttempt::NeedsCapsules(event, jobs) => {
                    let sealed: Vec<_> = jobs.into_iter().map(|job| job.run(&mut self.env)).collect();
                    sealed.into_iter().for_each(|capsule| self.source(source).add_capsule(capsule));
                    event
                }
            };
        }
        self.step(source);
        Ok(())
    }

    pub fn flush(&mut self, source: ProcessId) {
        self.run_until(|mesh| mesh.source(source).acknowledged_events() == mesh.source(source).accepted_events());
    }

    /// Ends the run, waits until all of it is acknowledged, and ends the process.
    pub fn finish(&mut self, source: ProcessId) {
        let now = self.now();
        self.source(source).end(now);
        self.run_until(|mesh| mesh.source(source).stage().is_finished());
        self.run_for(Duration::from_millis(50));
        self.kill(source);
    }

    pub fn source(&mut self, process: ProcessId) -> &mut MeshRun {
        let ProcessRole::Publisher(source) = &mut self.processes[process].role else { panic!("not a publisher") };
        source
    }

    pub fn peer(&mut self, process: ProcessId) -> &mut Peer {
        let ProcessRole::Subscriber(peer, ..) = &mut self.processes[process].role else { panic!("not a subscriber") };
        peer
    }

    pub(crate) fn deliveries(&self, process: ProcessId) -> Vec<Delivery> {
        self.processes[process].deliveries.iter().map(|(_, delivery)| delivery.clone()).collect()
    }

    pub fn events(&self, process: ProcessId) -> Vec<Event> {
        let event =
            |(_, one): &(Time, Delivery)| if let Delivery::Event(one) = one { Some(one.event.clone()) } else { None };
        self.processes[process].deliveries.iter().filter_map(event).collect()
    }

    pub fn notices(&self, process: ProcessId) -> Vec<Notice> {
        let notice =
            |(_, one): &(Time, Delivery)| if let Delivery::Notice(one) = one { Some(one.clone()) } else { None };
        self.processes[process].deliveries.iter().filter_map(notice).collect()
    }

    pub fn halt(&mut self, process: ProcessId) -> Option<Halt> {
        self.processes[process].role.machine().base().check(self.env.now).err()
    }

    pub fn counters(&mut self, process: ProcessId) -> Counters {
        self.processes[process].role.machine().base().counters()
    }

    pub fn virtual_peers(&self, process: ProcessId) -> &[VirtualPeerReport] {
        self.processes[process].reported.peers.first().map_or(&[], |report| &report.virtual_peers)
    }

    pub fn parents(&self, process: ProcessId) -> BTreeSet<ProcessId> {
        self.virtual_peers(process)
            .iter()
            .filter_map(|virtual_peer| Some(self.by_peer[&virtual_peer.parent?]))
            .collect()
    }

    /// All that the key server has given this process.
    pub fn issues(&self, process: ProcessId) -> &[Arc<IssuedKeys>] {
        &self.processes[process].issues
    }

    fn introduction(&mut self, member: &str) -> Introduction {
        let name = name(member);
        let node = self.state().nodes().find(|node| node.name == name).expect("a member").id;
        let (nonce, link_keys) = (FixedBytes(self.env.id()), self.link_keys.clone().expect("a member has joined"));
        Introduction {
            member: node,
            stream: self.stream.0,
            nonce,
            address: format!("peer:{}", self.processes.len()),
            link_keys,
        }
    }
}
