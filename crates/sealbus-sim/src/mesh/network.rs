//! The mesh's event loop: its clock, the links between its processes, and the faults that a test can inject.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_authority::{Dispatch, State, StreamOptions};
use sealbus_crypto::Entropy;
use sealbus_crypto::certificate::CertifiedKeys;
use sealbus_model::{NodeId, StreamId, StreamName, Time};
use sealbus_proto::mesh::{DriverAction, LinkId, SendStep};
use sealbus_proto::wire::management::{FromAuthority, Report, ToAuthority};
use sealbus_proto::wire::mesh::{KeyServerReply, MeshInfo};

use super::process::{Behaviour, Process, ProcessId, ProcessRole};
use crate::authority::Authority;
use crate::network::Environment;

/// The longest that a process sleeps. It exceeds a real driver's tick, which keeps a thousand peers cheap. Frames are
/// still handled as they arrive.
const TICK: Duration = Duration::from_millis(200);
const AUTHORITY_POLL: Duration = Duration::from_millis(25);
const AUTHORITY_LATENCY: Duration = Duration::from_millis(15);
const REFRESH: Duration = Duration::from_secs(30);

/// A simulated domain with one stream in mesh mode.
pub struct Mesh {
    pub(super) env: Environment,
    pub(super) authority: Authority,
    /// The authority's sessions. `None` while the authority is down.
    dispatch: Option<Dispatch>,
    pub(super) stream: (StreamId, StreamName),
    /// The certificate keys that all peers share. `None` until the first member is enrolled.
    pub(super) link_keys: Option<CertifiedKeys>,
    pub(super) processes: Vec<Process>,
    pub(super) by_peer: BTreeMap<NodeId, ProcessId>,
    /// What is still to happen, by time and then by the order in which it was scheduled.
    queue: BTreeMap<(Time, u64), ScheduledEvent>,
    scheduled: u64,
    /// Every frame sent, with its sender and its receiver, while this is `Some`.
    pub tapped: Option<Vec<(ProcessId, ProcessId, Bytes)>>,
}

/// Something that is scheduled to happen to a process or to the authority.
enum ScheduledEvent {
    Wake(ProcessId),
    Dial(ProcessId, LinkId, NodeId),
    /// A link that the process dialled is established, with this far end.
    Connected(ProcessId, LinkId, (ProcessId, LinkId)),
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
            stream: (id, name),
            link_keys,
            processes,
            by_peer,
            queue,
            scheduled,
            tapped,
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
        self.processes[process]
            .links
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|link| self.close(process, link));
        self.dispatch.iter_mut().for_each(|dispatch| dispatch.close(process as u64));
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
        self.dispatch = None;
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

/// The event loop.
impl Mesh {
    pub fn run_for(&mut self, duration: Duration) {
        let end = self.env.now + duration;
        while let Some(next) = self.queue.first_entry().filter(|next| next.key().0 <= end) {
            let ((at, _), event) = next.remove_entry();
            self.env.now = at;
            self.handle_event(event);
        }
        self.env.now = end;
    }

    fn schedule(&mut self, after: Duration, event: ScheduledEvent) {
        self.scheduled += 1;
        self.queue.insert((self.env.now + after, self.scheduled), event);
    }

    pub(super) fn add(&mut self, member: NodeId, mut role: ProcessRole) -> ProcessId {
        let (process, now) = (self.processes.len(), self.env.now);
        self.by_peer.insert(role.machine().base().id(), process);
        if let Some(dispatch) = &mut self.dispatch {
            dispatch.open(process as u64, member, 0, now);
            dispatch.handle(process as u64, ToAuthority::Head(None));
        }
        let (deliveries, issues, reported, ready_at, links, is_cut_off, revision) = Default::default();
        let (behaviour, distance) = (Behaviour::Honest, Duration::from_micros(self.env.rng.u64(2500..12_500)));
        let (refreshed_at, wakes_at) = (Time::MIN, Time::MAX);
        self.processes.push(Process {
            role,
            behaviour,
            deliveries,
            issues,
            reported,
            started_at: now,
            ready_at,
            distance,
            links,
            is_cut_off,
            revision,
            refreshed_at,
            wakes_at,
        });
        self.step(process);
        process
    }

    fn handle_event(&mut self, event: ScheduledEvent) {
        let now = self.env.now;
        let process = match event {
            ScheduledEvent::PollAuthority => return self.poll_authority(),
            ScheduledEvent::ToAuthority(process, messages) => {
                let Some(dispatch) = &mut self.dispatch else { return };
                return messages.into_iter().for_each(|message| dispatch.handle(process as u64, message));
            }
            ScheduledEvent::Dial(process, link, peer) => return self.dial(process, link, self.by_peer[&peer]),
            ScheduledEvent::FromAuthority(process, _) if self.processes[process].is_cut_off => return,
            ScheduledEvent::Wake(process) if self.processes[process].wakes_at != now => return,
            ScheduledEvent::Connected(process, link, far) if self.processes[process].behaviour == Behaviour::Dead => {
                self.processes[process].links.insert(link, far);
                return self.close(process, link);
            }
            ScheduledEvent::Wake(process)
            | ScheduledEvent::Connected(process, ..)
            | ScheduledEvent::Frame(process, ..)
            | ScheduledEvent::Closed(process, _)
            | ScheduledEvent::FromAuthority(process, _) => process,
        };
        let own = &mut self.processes[process];
        match event {
            _ if matches!(own.behaviour, Behaviour::Frozen | Behaviour::Dead) => return,
            ScheduledEvent::Connected(_, link, far) => _ = own.links.insert(link, far),
            ScheduledEvent::Frame(_, link, frame) => own.role.machine().handle_frame(link, frame, now),
            ScheduledEvent::Closed(_, link) => own.role.machine().base().handle_closed(link),
            ScheduledEvent::FromAuthority(_, FromAuthority::Snapshot { snapshot, .. }) => {
                own.revision = snapshot.revision;
                own.role.machine().update(&snapshot, now);
            }
            ScheduledEvent::FromAuthority(_, FromAuthority::Mesh(answer)) => {
                own.issues.extend(if let KeyServerReply::Keys { issue: Ok(issue), .. } = &answer {
                    Some(issue.clone())
                } else {
                    None
                });
                own.role.machine().handle_answer(&answer, now);
            }
            _ => {}
        }
        self.step(process);
    }

    /// Does what a real driver does after every input: polls the machine, runs its actions and sends its frames.
    pub(super) fn step(&mut self, process: ProcessId) {
        let (now, own) = (self.env.now, &mut self.processes[process]);
        let wait = own.role.machine().poll(now);
        let wait = if wait < sealbus_proto::mesh::TICK { wait } else { TICK };
        match &mut own.role {
            ProcessRole::Subscriber(peer, reader, filters) => {
                own.ready_at = own.ready_at.or(peer.is_ready().then_some(now));
                let (mut out, reads) = (Vec::new(), own.behaviour != Behaviour::DoesNotRead);
                std::iter::from_fn(|| reads.then(|| peer.poll_arrival()).flatten())
                    .for_each(|one| reader.handle(one, filters, &mut out));
                own.deliveries.extend(out.into_iter().map(|delivery| (now, delivery)));
            }
            ProcessRole::Publisher(source) => {
                let prepared = source.poll_preparation(now).map(|job| job.run(&mut self.env));
                prepared.into_iter().for_each(|capsule| source.add_capsule(capsule));
            }
        }
        if own.wakes_at <= now || now + wait < own.wakes_at {
            own.wakes_at = now + wait;
            self.schedule(wait, ScheduledEvent::Wake(process));
        }
        self.run_actions(process);
        self.processes[process]
            .links
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|link| self.send(process, link));
    }

    fn run_actions(&mut self, process: ProcessId) {
        let (now, own) = (self.env.now, &mut self.processes[process]);
        let (actions, mut messages) = (own.role.machine().base().take_actions(), Vec::new());
        let is_due =
            now.distance(own.refreshed_at) >= REFRESH || actions.iter().any(|one| matches!(one, DriverAction::Refresh));
        if is_due || !actions.is_empty() || own.revision != own.reported.revision {
            let mut report = Report { revision: own.revision, ..Report::default() };
            own.role.machine().describe(&mut report);
            if report != own.reported {
                own.reported = report.clone();
                messages.push(ToAuthority::Report(report));
            }
        }
        if is_due {
            own.refreshed_at = now;
            messages.push(ToAuthority::Refresh { request: 1 });
        }
        for action in actions {
            match action {
                DriverAction::Ask(question) => messages.push(ToAuthority::Mesh(question)),
                // TCP and TLS take a round trip each, and the far end has the client's certificate half of one later.
                DriverAction::Dial(link, contact) => {
                    let handshake = 3 * self.latency(process, self.by_peer[&contact.id]);
                    self.schedule(handshake, ScheduledEvent::Dial(process, link, contact.id));
                }
                DriverAction::Report | DriverAction::Refresh | DriverAction::Unreachable(_) => {}
            }
        }
        if !messages.is_empty() {
            self.schedule(AUTHORITY_LATENCY, ScheduledEvent::ToAuthority(process, messages));
        }
    }

    fn dial(&mut self, process: ProcessId, link: LinkId, far: ProcessId) {
        let (id, latency) = (self.processes[process].role.machine().base().id(), self.latency(process, far));
        let accepted = match self.processes[far].behaviour {
            Behaviour::Frozen => return,
            Behaviour::Dead => None,
            _ => self.processes[far].role.machine().base().accept(id, self.env.now),
        };
        let Some(far_link) = accepted else {
            return self.schedule(Duration::ZERO, ScheduledEvent::Closed(process, link));
        };
        self.processes[far].links.insert(far_link, (process, link));
        self.schedule(latency, ScheduledEvent::Connected(process, link, (far, far_link)));
    }

    fn send(&mut self, process: ProcessId, link: LinkId) {
        let (far, far_link) = self.processes[process].links[&link];
        loop {
            let frame = match self.processes[process].role.machine().base().poll_send(link, self.env.now) {
                SendStep::Frame(frame) => frame,
                SendStep::Nothing => return,
                SendStep::Close => return self.close(process, link),
            };
            for frame in self.processes[process].behaviour.tamper(frame) {
                self.tapped.iter_mut().for_each(|tapped| tapped.push((process, far, frame.clone())));
                self.schedule(self.latency(process, far), ScheduledEvent::Frame(far, far_link, frame));
            }
        }
    }

    fn close(&mut self, process: ProcessId, link: LinkId) {
        if let Some((far, far_link)) = self.processes[process].links.remove(&link) {
            self.schedule(self.latency(process, far), ScheduledEvent::Closed(far, far_link));
        }
    }

    fn latency(&self, one: ProcessId, other: ProcessId) -> Duration {
        self.processes[one].distance + self.processes[other].distance
    }

    fn poll_authority(&mut self) {
        self.schedule(AUTHORITY_POLL, ScheduledEvent::PollAuthority);
        let Some(dispatch) = &mut self.dispatch else { return };
        let observations = dispatch.take_observations(&self.authority.state, self.env.now);
        if !observations.is_empty() {
            self.authority.change(&mut self.env, |draft| observations.iter().for_each(|one| draft.observe(one)));
        }
        let outbox = dispatch.poll(&self.authority.state, self.env.now);
        let filled = outbox.orders.into_iter().map(|(to, order)| (to, FromAuthority::Mesh(order.fill(&mut self.env))));
        for (session, message) in outbox.messages.into_iter().chain(filled).collect::<Vec<_>>() {
            self.schedule(AUTHORITY_LATENCY, ScheduledEvent::FromAuthority(session as ProcessId, message));
        }
    }
}
