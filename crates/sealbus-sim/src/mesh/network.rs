//! The simulated mesh: its processes, what is scheduled to happen to them, and the faults that a test can inject.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_authority::{Dispatch, State, StreamOptions};
use sealbus_crypto::Entropy;
use sealbus_crypto::certificate::CertifiedKeys;
use sealbus_model::mesh::Credential;
use sealbus_model::{NodeId, StreamId, StreamName, Time};
use sealbus_proto::mesh::LinkId;
use sealbus_proto::wire::management::{FromAuthority, ToAuthority};
use sealbus_proto::wire::mesh::{Entry, KeyServerRequest, MeshInfo};

use super::process::{Behaviour, LinkEnd, Process, ProcessId};
use super::timing::{Core, Timing};
use crate::authority::Authority;
use crate::network::Environment;
use crate::oracle::SentSnapshots;

/// A simulated domain with one stream in mesh mode.
pub struct Mesh {
    pub(super) env: Environment,
    pub(super) authority: Authority,
    /// The authority's sessions. `None` while the authority is down.
    pub(super) dispatch: Option<Dispatch>,
    pub(super) sent: SentSnapshots,
    pub(super) stream: (StreamId, StreamName),
    /// The certificate keys that all peers share. `None` until the first member is enrolled.
    pub(super) link_keys: Option<CertifiedKeys>,
    pub(super) processes: Vec<Process>,
    pub(super) by_peer: BTreeMap<NodeId, ProcessId>,
    /// What is still to happen, by time and then by the order in which it was scheduled.
    pub(super) queue: BTreeMap<(Time, u64), ScheduledEvent>,
    pub(super) scheduled: u64,
    /// Every frame sent, with its sender and its receiver, while this is `Some`.
    pub tapped: Option<Vec<(LinkEnd, LinkEnd, Bytes)>>,
    pub(super) timing: Timing,
    /// The part that new processes have in a link's delay. `None` for a random one.
    pub(super) distance: Option<Duration>,
    /// The core on which the authority makes keys.
    pub(super) key_server_core: Core,
}

/// Something that is scheduled to happen to a process or to the authority.
pub(super) enum ScheduledEvent {
    Wake(ProcessId),
    Dial(ProcessId, LinkId, NodeId),
    /// A link that the process dialled is established, with this far end.
    Connected(ProcessId, LinkId, LinkEnd),
    Frame(ProcessId, LinkId, Bytes),
    Closed(ProcessId, LinkId),
    ToAuthority(ProcessId, Vec<ToAuthority>),
    FromAuthority(ProcessId, FromAuthority),
    PollAuthority,
}

impl Mesh {
    pub fn new(seed: u64, index: &[&str], adjust: impl FnOnce(&mut StreamOptions)) -> Self {
        let mut options = StreamOptions::default();
        options.mesh.is_mesh = Some(true);
        options.mesh.index = Some(index.iter().map(|spec| spec.parse().expect("a valid attribute")).collect());
        adjust(&mut options);
        let (mut env, name) = (Environment::new(seed), "events@sim".parse().expect("a valid name"));
        let mut authority = Authority::create_domain("sim", &mut env);
        let id = authority.change(&mut env, |draft| draft.add_stream(&name, &options)).expect("valid options");
        let (link_keys, processes, by_peer, queue, scheduled, tapped) = Default::default();
        let dispatch = Some(Dispatch::default());
        let mut mesh = Self {
            env,
            authority,
            dispatch,
            sent: SentSnapshots::default(),
            stream: (id, name),
            link_keys,
            processes,
            by_peer,
            queue,
            scheduled,
            tapped,
            timing: Timing::default(),
            distance: None,
            key_server_core: Core::default(),
        };
        mesh.schedule(Duration::ZERO, ScheduledEvent::PollAuthority);
        mesh
    }

    pub fn now(&self) -> Time {
        self.env.now
    }

    pub fn rng(&mut self) -> &mut fastrand::Rng {
        &mut self.env.rng
    }

    pub fn entropy(&mut self) -> &mut dyn Entropy {
        &mut self.env
    }

    pub fn stream(&self) -> StreamId {
        self.stream.0
    }

    pub fn state(&self) -> &State {
        &self.authority.state
    }

    pub fn facts(&self) -> Arc<MeshInfo> {
        self.state().stream(self.stream.0).and_then(|stream| stream.facts().mesh).expect("a mesh")
    }

    /// Runs until `is_done` holds. Panics if that takes more than two minutes of virtual time.
    pub fn run_until(&mut self, is_done: impl Fn(&mut Self) -> bool) {
        let deadline = self.now() + Duration::from_secs(120);
        while !is_done(self) {
            assert!(self.now() < deadline, "it never happened");
            self.run_for(Duration::from_millis(10));
        }
    }
}

/// Faults.
impl Mesh {
    pub fn set_behaviour(&mut self, process: ProcessId, behaviour: Behaviour) {
        self.processes[process].behaviour = behaviour;
        if behaviour == Behaviour::Honest {
            self.step(process);
        }
    }

    /// Ends a process, and closes its connections.
    pub fn kill(&mut self, process: ProcessId) {
        self.processes[process].behaviour = Behaviour::Dead;
        self.processes[process].link_ids().into_iter().for_each(|link| self.close(process, link));
        self.dispatch.iter_mut().for_each(|dispatch| dispatch.close(process as u64));
        self.sent.forget(process as u64);
    }

    /// Drops all later messages from the authority to this process.
    pub fn cut_off_from_authority(&mut self, process: ProcessId) {
        self.processes[process].is_cut_off = true;
    }

    pub fn are_linked(&self, one: ProcessId, other: ProcessId) -> bool {
        let has_link = |from: ProcessId, to| self.processes[from].links.values().any(|(far, _)| *far == to);
        has_link(one, other) && has_link(other, one)
    }

    pub fn crash_authority(&mut self) {
        (self.dispatch, self.sent) = Default::default();
    }

    /// Starts the authority afresh, and has every live process connect to it and report.
    pub fn restart_authority(&mut self) {
        self.crash_authority();
        let dispatch = self.dispatch.insert(Dispatch::default());
        for (process, own) in self.processes.iter_mut().enumerate().filter(|(_, own)| own.behaviour != Behaviour::Dead)
        {
            dispatch.open(process as u64, own.member.into(), 0, self.env.now);
            dispatch.handle(process as u64, ToAuthority::Head(None));
            dispatch.handle(process as u64, ToAuthority::Report(own.reported.clone()));
        }
    }

    /// Asks for a directory in a subscriber's name, as if it had these credentials, and returns the entries.
    pub fn ask_for_entries(&mut self, process: ProcessId, credentials: Vec<Credential>) -> Vec<Entry> {
        let nonce = self.processes[process].reported.peers[0].nonce;
        let question = ToAuthority::Mesh(KeyServerRequest::Directory { nonce, number: 0, credentials });
        self.schedule(Duration::ZERO, ScheduledEvent::ToAuthority(process, vec![question]));
        self.processes[process].entries.clear();
        self.run_for(Duration::from_millis(100));
        self.processes[process].entries.clone()
    }

    /// Delivers a frame to `to` on every link between the two, as if `from` had sent it.
    pub fn inject(&mut self, from: ProcessId, to: ProcessId, frame: &Bytes) {
        let links: Vec<LinkId> =
            self.processes[from].links.values().filter(|(far, _)| *far == to).map(|(_, link)| *link).collect();
        assert!(!links.is_empty(), "the two are not linked");
        let latency = self.latency(from, to);
        links.into_iter().for_each(|link| self.schedule(latency, ScheduledEvent::Frame(to, link, frame.clone())));
    }
}
