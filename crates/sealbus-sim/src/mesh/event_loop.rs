//! The mesh's event loop, which does for every process and for the authority what their drivers do.

use std::time::Duration;

use sealbus_model::{NodeId, Time};
use sealbus_proto::mesh::{DriverAction, LinkId, SendStep};
use sealbus_proto::wire::management::{FromAuthority, Report, ToAuthority};
use sealbus_proto::wire::mesh::{KeyServerReply, KeyServerRequest};

use super::network::{Mesh, ScheduledEvent};
use super::process::{Behaviour, Process, ProcessId, ProcessRole};
use super::timing::{Core, Timing, Work};

/// The longest that a process sleeps. It exceeds a real driver's tick, which keeps a thousand peers cheap. Frames are
/// still handled as they arrive.
const TICK: Duration = Duration::from_millis(200);
const AUTHORITY_POLL: Duration = Duration::from_millis(25);
const AUTHORITY_LATENCY: Duration = Duration::from_millis(15);
const REFRESH: Duration = Duration::from_secs(30);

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

    pub(super) fn schedule(&mut self, after: Duration, event: ScheduledEvent) {
        self.scheduled += 1;
        self.queue.insert((self.env.now + after, self.scheduled), event);
    }

    /// Schedules the far effect of something that a process does, `delay` after the process has done its work so far.
    fn emit(&mut self, process: ProcessId, delay: Duration, event: ScheduledEvent) {
        self.schedule(self.processes[process].core.backlog(self.env.now) + delay, event);
    }

    pub(super) fn add(&mut self, member: NodeId, mut role: ProcessRole) -> ProcessId {
        let (process, now) = (self.processes.len(), self.env.now);
        self.by_peer.insert(role.machine().base().id(), process);
        if let Some(dispatch) = &mut self.dispatch {
            dispatch.open(process as u64, member.into(), 0, now);
            dispatch.handle(process as u64, ToAuthority::Head(None));
        }
        let (deliveries, issues, reported, ready_at, links, is_cut_off, revision) = Default::default();
        let distance = self.distance.unwrap_or_else(|| Duration::from_micros(self.env.rng.u64(2500..12_500)));
        let (refreshed_at, wakes_at) = (Time::MIN, Time::MAX);
        self.processes.push(Process {
            member,
            role,
            behaviour: Behaviour::Honest,
            deliveries,
            issues,
            entries: Vec::new(),
            reported,
            started_at: now,
            ready_at,
            distance,
            links,
            is_cut_off,
            revision,
            refreshed_at,
            wakes_at,
            core: Core::default(),
            reader_core: Core::default(),
        });
        self.step(process);
        process
    }

    fn handle_event(&mut self, event: ScheduledEvent) {
        let now = self.env.now;
        let process = match event {
            ScheduledEvent::PollAuthority => {
                self.schedule(AUTHORITY_POLL, ScheduledEvent::PollAuthority);
                return self.poll_authority();
            }
            ScheduledEvent::ToAuthority(process, messages) => {
                let Some(dispatch) = &mut self.dispatch else { return };
                let is_timed = !matches!(self.timing, Timing::RoundTrips)
                    && messages.iter().any(|message| matches!(message, ToAuthority::Mesh(_)));
                messages.into_iter().for_each(|message| dispatch.handle(process as u64, message));
                // A real authority answers at once, so the wait for its next poll must not count as a delay.
                return if is_timed {
                    self.poll_authority()
                };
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
            ScheduledEvent::Connected(_, link, far) => {
                own.core.charge(Work::HANDSHAKE, self.timing, now);
                own.links.insert(link, far);
            }
            ScheduledEvent::Frame(_, link, frame) => {
                own.core.receive(&frame, self.timing, now);
                own.role.machine().handle_frame(link, frame, now);
            }
            ScheduledEvent::Closed(_, link) => own.role.machine().base().handle_closed(link),
            ScheduledEvent::FromAuthority(_, FromAuthority::Snapshot { snapshot, .. }) => {
                own.revision = snapshot.revision;
                own.role.machine().update(&snapshot, now);
            }
            ScheduledEvent::FromAuthority(_, FromAuthority::Mesh(answer)) => {
                match &answer {
                    KeyServerReply::Keys { issue: Ok(issue), .. } => own.issues.push(issue.clone()),
                    KeyServerReply::Directory { directory, .. } => own.entries.extend_from_slice(&directory.entries),
                    _ => {}
                }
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
        own.core.charge(Work::default(), self.timing, now);
        let done_at = now + own.core.backlog(now);
        match &mut own.role {
            ProcessRole::Subscriber(peer, reader, filters) => {
                own.ready_at = own.ready_at.or(peer.is_ready().then_some(done_at));
                let (mut out, reads) = (Vec::new(), own.behaviour != Behaviour::DoesNotRead);
                std::iter::from_fn(|| reads.then(|| peer.poll_arrival()).flatten())
                    .for_each(|one| reader.handle(one, filters, &mut out));
                own.reader_core.charge(Work::default(), self.timing, done_at);
                let read_at = done_at + own.reader_core.backlog(done_at);
                own.deliveries.extend(out.into_iter().map(|delivery| (read_at, delivery)));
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
        self.processes[process].link_ids().into_iter().for_each(|link| self.send(process, link));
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
        let (is_plain, mut latency) = (matches!(self.timing, Timing::Plain), AUTHORITY_LATENCY);
        for action in actions {
            match action {
                DriverAction::Ask(question @ KeyServerRequest::Keys(_)) if is_plain => {
                    latency = Duration::ZERO;
                    messages.push(ToAuthority::Mesh(question));
                }
                DriverAction::Ask(question) => messages.push(ToAuthority::Mesh(question)),
                // TCP and TLS take a round trip each, and the far end has the client's certificate half of one later.
                DriverAction::Dial(link, contact) => {
                    let handshake = if is_plain { 1 } else { 3 } * self.latency(process, self.by_peer[&contact.id]);
                    self.emit(process, handshake, ScheduledEvent::Dial(process, link, contact.id));
                }
                DriverAction::Report | DriverAction::Refresh | DriverAction::Unreachable(_) => {}
            }
        }
        if !messages.is_empty() {
            self.emit(process, latency, ScheduledEvent::ToAuthority(process, messages));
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
        self.processes[far].core.charge(Work::HANDSHAKE, self.timing, self.env.now);
        self.emit(far, latency, ScheduledEvent::Connected(process, link, (far, far_link)));
    }

    fn send(&mut self, process: ProcessId, link: LinkId) {
        let (far, far_link) = self.processes[process].links[&link];
        loop {
            let frame = match self.processes[process].role.machine().base().poll_send(link, self.env.now) {
                SendStep::Frame(frame) => frame,
                SendStep::Nothing => {
                    return self.processes[process].core.charge(Work::default(), self.timing, self.env.now);
                }
                SendStep::Close => return self.close(process, link),
            };
            let own = &mut self.processes[process];
            own.core.send(&frame, matches!(own.role, ProcessRole::Publisher(_)), self.timing, self.env.now);
            for frame in own.behaviour.tamper(frame) {
                self.tapped
                    .iter_mut()
                    .for_each(|tapped| tapped.push(((process, link), (far, far_link), frame.clone())));
                self.emit(process, self.latency(process, far), ScheduledEvent::Frame(far, far_link, frame));
            }
        }
    }

    pub(super) fn close(&mut self, process: ProcessId, link: LinkId) {
        if let Some((far, far_link)) = self.processes[process].links.remove(&link) {
            self.emit(process, self.latency(process, far), ScheduledEvent::Closed(far, far_link));
        }
    }

    pub(super) fn latency(&self, one: ProcessId, other: ProcessId) -> Duration {
        self.processes[one].distance + self.processes[other].distance
    }

    fn poll_authority(&mut self) {
        let Some(dispatch) = &mut self.dispatch else { return };
        let observations = dispatch.take_observations(&self.authority.state, self.env.now);
        if !observations.is_empty() {
            self.authority.change(&mut self.env, |draft| observations.iter().for_each(|one| draft.observe(one)));
        }
        let outbox = dispatch.poll(&self.authority.state, self.env.now);
        let is_settled = !dispatch.is_holding_back();
        for (session, message) in outbox.messages {
            let snapshot = self.sent.note(session, self.processes[session as ProcessId].member, &message);
            let message = snapshot.map_or(message, |snapshot| FromAuthority::Snapshot { snapshot, answers: None });
            self.schedule(AUTHORITY_LATENCY, ScheduledEvent::FromAuthority(session as ProcessId, message));
        }
        if self.authority.is_checked {
            self.sent.check(&self.authority.state, is_settled);
        }
        for (session, order) in outbox.orders {
            let (answer, now) = (order.fill(&mut self.env), self.env.now);
            if let KeyServerReply::Keys { issue: Ok(issue), .. } = &answer {
                self.key_server_core.charge(Work::issuing(issue), self.timing, now);
            }
            let delay = match self.timing {
                Timing::Plain => Duration::ZERO,
                _ => self.key_server_core.backlog(now) + AUTHORITY_LATENCY,
            };
            self.schedule(delay, ScheduledEvent::FromAuthority(session as ProcessId, FromAuthority::Mesh(answer)));
        }
    }
}
