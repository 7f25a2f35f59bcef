//! Processes, their connections, and what can go wrong with both.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_authority::{Dispatch, State, StreamOptions};
use sealbus_crypto::Entropy;
use sealbus_crypto::certificate::CertifiedKeys;
use sealbus_model::{NodeId, StreamId, StreamName, Time};
use sealbus_proto::mesh::{DriverAction, LinkId, Sending};
use sealbus_proto::wire::management::{FromAuthority, Report, ToAuthority};
use sealbus_proto::wire::mesh::{Answer, MeshFacts};

use super::process::{Conduct, Handle, Node, Role};
use crate::authority::Authority;
use crate::network::Environment;

/// Longer than a driver's, which keeps a thousand peers cheap. Frames are still dealt with as they come.
const TICK: Duration = Duration::from_millis(200);
const AUTHORITY_POLL: Duration = Duration::from_millis(25);
const AUTHORITY_LATENCY: Duration = Duration::from_millis(15);
const REFRESH: Duration = Duration::from_secs(30);

pub struct Mesh {
    pub(super) env: Environment,
    pub(super) authority: Authority,
    /// `None` while the authority is down.
    dispatch: Option<Dispatch>,
    pub(super) stream: (StreamId, StreamName),
    pub(super) link_keys: Option<CertifiedKeys>,
    pub(super) nodes: Vec<Node>,
    pub(super) by_peer: BTreeMap<NodeId, Handle>,
    agenda: BTreeMap<(Time, u64), Happening>,
    scheduled: u64,
    /// Every frame sent, with its sender and its receiver, while this is `Some`.
    pub tapped: Option<Vec<(Handle, Handle, Bytes)>>,
}

enum Happening {
    Wakes(Handle),
    Dials(Handle, LinkId, NodeId),
    Connects(Handle, LinkId, (Handle, LinkId)),
    Receives(Handle, LinkId, Bytes),
    Closes(Handle, LinkId),
    Tells(Handle, Vec<ToAuthority>),
    Hears(Handle, FromAuthority),
    AuthorityPolls,
}

impl Mesh {
    pub fn new(seed: u64, index: &[&str], adjust: impl FnOnce(&mut StreamOptions)) -> Self {
        let mut options = StreamOptions::default();
        options.mesh.is_mesh = Some(true);
        options.mesh.index = Some(index.iter().map(|spec| spec.parse().expect("a valid attribute")).collect());
        adjust(&mut options);
        let (mut env, name) = (Environment::new(seed), "events@sim".parse().expect("a valid name"));
        let mut authority = Authority::found("sim", &mut env);
        let id = authority.change(&mut env, |draft| draft.add_stream(&name, &options)).expect("valid options");
        let (link_keys, nodes, by_peer, agenda, scheduled, tapped) = Default::default();
        let dispatch = Some(Dispatch::default());
        let mut mesh =
            Self { env, authority, dispatch, stream: (id, name), link_keys, nodes, by_peer, agenda, scheduled, tapped };
        mesh.schedule(Duration::ZERO, Happening::AuthorityPolls);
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

    pub fn facts(&self) -> Arc<MeshFacts> {
        self.state().stream(self.stream.0).and_then(|stream| stream.facts().mesh).expect("a mesh")
    }

    /// Panics if it takes more than two minutes.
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
    pub fn set_conduct(&mut self, node: Handle, conduct: Conduct) {
        self.nodes[node].conduct = conduct;
        if conduct == Conduct::Honest {
            self.step(node);
        }
    }

    /// Its connections close.
    pub fn kill(&mut self, node: Handle) {
        self.nodes[node].conduct = Conduct::Dead;
        self.nodes[node].links.keys().copied().collect::<Vec<_>>().into_iter().for_each(|link| self.close(node, link));
        self.dispatch.iter_mut().for_each(|dispatch| dispatch.close(node as u64));
    }

    /// Nothing more reaches it from the authority.
    pub fn set_deaf(&mut self, node: Handle) {
        self.nodes[node].is_deaf = true;
    }

    pub fn are_linked(&self, one: Handle, other: Handle) -> bool {
        let has_link = |from: Handle, to| self.nodes[from].links.values().any(|(far, _)| *far == to);
        has_link(one, other) && has_link(other, one)
    }

    pub fn crash_authority(&mut self) {
        self.dispatch = None;
    }

    /// On every link between the two, as if `from` had made it.
    pub fn inject(&mut self, from: Handle, to: Handle, frame: &Bytes) {
        let links: Vec<LinkId> =
            self.nodes[from].links.values().filter(|(far, _)| *far == to).map(|(_, link)| *link).collect();
        assert!(!links.is_empty(), "the two are not linked");
        let latency = self.latency(from, to);
        links.into_iter().for_each(|link| self.schedule(latency, Happening::Receives(to, link, frame.clone())));
    }
}

/// The event loop.
impl Mesh {
    pub fn run_for(&mut self, duration: Duration) {
        let end = self.env.now + duration;
        while let Some(next) = self.agenda.first_entry().filter(|next| next.key().0 <= end) {
            let ((at, _), happening) = next.remove_entry();
            self.env.now = at;
            self.happen(happening);
        }
        self.env.now = end;
    }

    fn schedule(&mut self, after: Duration, happening: Happening) {
        self.scheduled += 1;
        self.agenda.insert((self.env.now + after, self.scheduled), happening);
    }

    pub(super) fn add(&mut self, member: NodeId, mut role: Role) -> Handle {
        let (node, now) = (self.nodes.len(), self.env.now);
        self.by_peer.insert(role.machine().base().id(), node);
        self.dispatch.iter_mut().for_each(|dispatch| dispatch.open(node as u64, member, 0, now));
        let (deliveries, issues, reported, ready_at, links, is_deaf, revision) = Default::default();
        let (conduct, distance) = (Conduct::Honest, Duration::from_micros(self.env.rng.u64(2500..12_500)));
        let (refreshed_at, wakes_at) = (Time::MIN, Time::MAX);
        self.nodes.push(Node {
            role,
            conduct,
            deliveries,
            issues,
            reported,
            started_at: now,
            ready_at,
            distance,
            links,
            is_deaf,
            revision,
            refreshed_at,
            wakes_at,
        });
        self.step(node);
        node
    }

    fn happen(&mut self, happening: Happening) {
        let now = self.env.now;
        let node = match happening {
            Happening::AuthorityPolls => return self.poll_authority(),
            Happening::Tells(node, messages) => {
                let Some(dispatch) = &mut self.dispatch else { return };
                return messages.into_iter().for_each(|message| dispatch.handle(node as u64, message));
            }
            Happening::Dials(node, link, peer) => return self.dial(node, link, self.by_peer[&peer]),
            Happening::Hears(node, _) if self.nodes[node].is_deaf => return,
            Happening::Wakes(node) if self.nodes[node].wakes_at != now => return,
            Happening::Connects(node, link, far) if self.nodes[node].conduct == Conduct::Dead => {
                self.nodes[node].links.insert(link, far);
                return self.close(node, link);
            }
            Happening::Wakes(node)
            | Happening::Connects(node, ..)
            | Happening::Receives(node, ..)
            | Happening::Closes(node, _)
            | Happening::Hears(node, _) => node,
        };
        let own = &mut self.nodes[node];
        match happening {
            _ if matches!(own.conduct, Conduct::Frozen | Conduct::Dead) => return,
            Happening::Connects(_, link, far) => _ = own.links.insert(link, far),
            Happening::Receives(_, link, frame) => own.role.machine().handle_frame(link, frame, now),
            Happening::Closes(_, link) => own.role.machine().base().handle_closed(link),
            Happening::Hears(_, FromAuthority::Snapshot { snapshot, .. }) => {
                own.revision = snapshot.revision;
                own.role.machine().update(&snapshot, now);
            }
            Happening::Hears(_, FromAuthority::Mesh(answer)) => {
                own.issues.extend(if let Answer::Keys { issue: Ok(issue), .. } = &answer {
                    Some(issue.clone())
                } else {
                    None
                });
                own.role.machine().hear(&answer, now);
            }
            _ => {}
        }
        self.step(node);
    }

    /// What a driver does after every change.
    pub(super) fn step(&mut self, node: Handle) {
        let (now, own) = (self.env.now, &mut self.nodes[node]);
        let wait = own.role.machine().poll(now);
        let wait = if wait < sealbus_proto::mesh::TICK { wait } else { TICK };
        match &mut own.role {
            Role::Subscriber(peer, reader, filters) => {
                own.ready_at = own.ready_at.or(peer.is_ready().then_some(now));
                let (mut out, reads) = (Vec::new(), own.conduct != Conduct::DoesNotRead);
                std::iter::from_fn(|| reads.then(|| peer.poll_arrival()).flatten())
                    .for_each(|one| reader.handle(one, filters, &mut out));
                own.deliveries.extend(out.into_iter().map(|delivery| (now, delivery)));
            }
            Role::Publisher(source) => {
                let prepared = source.poll_preparation(now).map(|job| job.run(&mut self.env));
                prepared.into_iter().for_each(|capsule| source.add_capsule(capsule));
            }
        }
        if own.wakes_at <= now || now + wait < own.wakes_at {
            own.wakes_at = now + wait;
            self.schedule(wait, Happening::Wakes(node));
        }
        self.run_actions(node);
        self.nodes[node].links.keys().copied().collect::<Vec<_>>().into_iter().for_each(|link| self.send(node, link));
    }

    fn run_actions(&mut self, node: Handle) {
        let (now, own) = (self.env.now, &mut self.nodes[node]);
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
                    let handshake = 3 * self.latency(node, self.by_peer[&contact.id]);
                    self.schedule(handshake, Happening::Dials(node, link, contact.id));
                }
                DriverAction::Report | DriverAction::Refresh | DriverAction::Unreachable(_) => {}
            }
        }
        if !messages.is_empty() {
            self.schedule(AUTHORITY_LATENCY, Happening::Tells(node, messages));
        }
    }

    fn dial(&mut self, node: Handle, link: LinkId, far: Handle) {
        let (id, latency) = (self.nodes[node].role.machine().base().id(), self.latency(node, far));
        let accepted = match self.nodes[far].conduct {
            Conduct::Frozen => return,
            Conduct::Dead => None,
            _ => self.nodes[far].role.machine().base().accept(id, self.env.now),
        };
        let Some(far_link) = accepted else { return self.schedule(Duration::ZERO, Happening::Closes(node, link)) };
        self.nodes[far].links.insert(far_link, (node, link));
        self.schedule(latency, Happening::Connects(node, link, (far, far_link)));
    }

    fn send(&mut self, node: Handle, link: LinkId) {
        let (far, far_link) = self.nodes[node].links[&link];
        loop {
            let frame = match self.nodes[node].role.machine().base().poll_send(link, self.env.now) {
                Sending::Frame(frame) => frame,
                Sending::Nothing => return,
                Sending::Close => return self.close(node, link),
            };
            for frame in self.nodes[node].conduct.makes_of(frame) {
                self.tapped.iter_mut().for_each(|tapped| tapped.push((node, far, frame.clone())));
                self.schedule(self.latency(node, far), Happening::Receives(far, far_link, frame));
            }
        }
    }

    fn close(&mut self, node: Handle, link: LinkId) {
        if let Some((far, far_link)) = self.nodes[node].links.remove(&link) {
            self.schedule(self.latency(node, far), Happening::Closes(far, far_link));
        }
    }

    fn latency(&self, one: Handle, other: Handle) -> Duration {
        self.nodes[one].distance + self.nodes[other].distance
    }

    fn poll_authority(&mut self) {
        self.schedule(AUTHORITY_POLL, Happening::AuthorityPolls);
        let Some(dispatch) = &mut self.dispatch else { return };
        let observations = dispatch.take_observations(&self.authority.state, self.env.now);
        if !observations.is_empty() {
            self.authority.change(&mut self.env, |draft| observations.iter().for_each(|one| draft.observe(one)));
        }
        let outbox = dispatch.poll(&self.authority.state, self.env.now);
        let filled = outbox.orders.into_iter().map(|(to, order)| (to, FromAuthority::Mesh(order.fill(&mut self.env))));
        for (session, message) in outbox.messages.into_iter().chain(filled).collect::<Vec<_>>() {
            self.schedule(AUTHORITY_LATENCY, Happening::Hears(session as Handle, message));
        }
    }
}
