//! What a test does to a mesh as its administrator and as its members, and what it can read back.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use sealbus_authority::{Draft, GrantRequest, PolicyError};
use sealbus_crypto::{Entropy, SigningKeys};
use sealbus_model::{Action, Event, Filter, FixedBytes, Principal, Scope, StreamName, Time};
use sealbus_proto::mesh::{Attempt, Halt, Introduction, Peer, Reader, Source};
use sealbus_proto::publish::PublishError;
use sealbus_proto::subscribe::{Delivery, Notice};
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::mesh::{
    Answer, Counters, Issue, KeyRefusal, KeyRequest, VirtualPeerReport, Wish, publisher_nonce,
};

use super::network::Mesh;
use super::process::{Handle, Role};
use crate::names::name;

/// The administrator.
impl Mesh {
    pub fn change<T>(
        &mut self,
        decide: impl FnOnce(&mut Draft<'_>, &StreamName) -> Result<T, PolicyError>,
    ) -> Result<T, PolicyError> {
        self.authority.try_change(&mut self.env, |draft| decide(draft, &self.stream.1))
    }

    /// Enrols the member if it is new.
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

    /// What the key server gives a member that asks for this directly.
    pub fn issue(&mut self, member: &str, wish: Wish) -> Result<Arc<Issue>, KeyRefusal> {
        let Introduction { member, stream, nonce, address, link_keys } = self.introduction(member);
        let nonce = if let Wish::Tickets { key, salt, .. } = &wish { publisher_nonce(salt, key) } else { nonce };
        let request = Arc::new(KeyRequest { nonce, number: 1, stream, address, link_keys, wish });
        match self.state().order(member, &request, self.now())?.fill(&mut self.env) {
            Answer::Keys { issue, .. } => issue,
            _ => unreachable!("an order is for keys"),
        }
    }
}

/// Members.
impl Mesh {
    /// Returns at once, while the peer has yet to join.
    pub fn start_subscriber(&mut self, member: &str, filter: &str) -> Handle {
        let (introduction, filters) = (self.introduction(member), Vec::from_iter(crate::scope(filter, "").filter));
        let (id, now) = (introduction.member, self.now());
        let snapshot = self.state().snapshot(id, now).expect("a member");
        let peer = Peer::begin(introduction, filters.clone(), None, &snapshot, now).expect("a subscriber");
        self.add(id, Role::Subscriber(peer.into(), Reader::new(now), filters))
    }

    pub fn subscribe(&mut self, member: &str, filter: &str) -> Handle {
        let peer = self.start_subscriber(member, filter);
        self.run_until(|mesh| mesh.peer(peer).is_ready());
        peer
    }

    pub fn set_filters(&mut self, peer: Handle, new: Vec<Filter>) {
        let Role::Subscriber(machine, _, filters) = &mut self.nodes[peer].role else { panic!("not a subscriber") };
        *filters = new.clone();
        machine.set_filters(new, self.env.now);
        self.run_until(|mesh| mesh.peer(peer).is_ready());
    }

    pub fn begin_run(&mut self, member: &str) -> Handle {
        let keys = SigningKeys::generate(&mut self.env);
        self.begin_run_with(member, &keys)
    }

    pub fn begin_run_with(&mut self, member: &str, keys: &SigningKeys) -> Handle {
        let (introduction, now) = (self.introduction(member), self.now());
        let id = introduction.member;
        let snapshot = self.state().snapshot(id, now).expect("a member");
        let source = self.add(
            id,
            Role::Publisher(Source::begin(introduction, keys, None, &snapshot, now).expect("a publisher").into()),
        );
        self.run_until(|mesh| !mesh.source(source).awaits_authority(now));
        source
    }

    /// Panics if the run has halted.
    pub fn publish(&mut self, source: Handle, mut event: Event) -> Result<(), PublishError> {
        loop {
            assert_eq!(self.halt(source), None);
            let now = self.now();
            event = match self.source(source).publish(event, now)? {
                Attempt::Taken => break,
                Attempt::MustWait(event) => {
                    self.run_for(Duration::from_millis(10));
                    event
                }
                Attempt::NeedsCapsules(event, jobs) => {
                    let sealed: Vec<_> = jobs.into_iter().map(|job| job.run(&mut self.env)).collect();
                    sealed.into_iter().for_each(|capsule| self.source(source).add_capsule(capsule));
                    event
                }
            };
        }
        self.step(source);
        Ok(())
    }

    pub fn flush(&mut self, source: Handle) {
        self.run_until(|mesh| mesh.source(source).acknowledged_events() == mesh.source(source).accepted_events());
    }

    /// Ends the run, and the process as soon as all is acknowledged.
    pub fn finish(&mut self, source: Handle) {
        let now = self.now();
        self.source(source).end(now);
        self.run_until(|mesh| mesh.source(source).stage().is_finished());
        self.run_for(Duration::from_millis(50));
        self.kill(source);
    }

    pub fn source(&mut self, node: Handle) -> &mut Source {
        let Role::Publisher(source) = &mut self.nodes[node].role else { panic!("not a publisher") };
        source
    }

    pub fn peer(&mut self, node: Handle) -> &mut Peer {
        let Role::Subscriber(peer, ..) = &mut self.nodes[node].role else { panic!("not a subscriber") };
        peer
    }

    pub(crate) fn deliveries(&self, node: Handle) -> Vec<Delivery> {
        self.nodes[node].deliveries.iter().map(|(_, delivery)| delivery.clone()).collect()
    }

    pub fn events(&self, node: Handle) -> Vec<Event> {
        let event =
            |(_, one): &(Time, Delivery)| if let Delivery::Event(one) = one { Some(one.event.clone()) } else { None };
        self.nodes[node].deliveries.iter().filter_map(event).collect()
    }

    pub fn notices(&self, node: Handle) -> Vec<Notice> {
        let notice =
            |(_, one): &(Time, Delivery)| if let Delivery::Notice(one) = one { Some(one.clone()) } else { None };
        self.nodes[node].deliveries.iter().filter_map(notice).collect()
    }

    pub fn halt(&mut self, node: Handle) -> Option<Halt> {
        self.nodes[node].role.machine().base().check(self.env.now).err()
    }

    pub fn counters(&mut self, node: Handle) -> Counters {
        self.nodes[node].role.machine().base().counters()
    }

    pub fn virtual_peers(&self, node: Handle) -> &[VirtualPeerReport] {
        self.nodes[node].reported.peers.first().map_or(&[], |report| &report.virtual_peers)
    }

    pub fn parents(&self, node: Handle) -> BTreeSet<Handle> {
        self.virtual_peers(node).iter().filter_map(|seat| Some(self.by_peer[&seat.parent?])).collect()
    }

    /// All that the key server has given this process.
    pub fn issues(&self, node: Handle) -> &[Arc<Issue>] {
        &self.nodes[node].issues
    }

    fn introduction(&mut self, member: &str) -> Introduction {
        let name = name(member);
        let node = self.state().nodes().find(|node| node.name == name).expect("a member").id;
        let (nonce, link_keys) = (FixedBytes(self.env.id()), self.link_keys.clone().expect("a member has joined"));
        Introduction {
            member: node,
            stream: self.stream.0,
            nonce,
            address: format!("peer:{}", self.nodes.len()),
            link_keys,
        }
    }
}
