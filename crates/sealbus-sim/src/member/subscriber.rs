//! A member's subscription, and its connections to relays.

use std::collections::BTreeMap;

use sealbus_model::{NodeId, StreamId, Time};
use sealbus_proto::subscribe::{Delivery, PollResult, Position, RouteAction, RouteId, Selection, SubscriberState};
use sealbus_proto::wire::data::{Intent, RelayFrame, Signal, SubscribeRequest};
use sealbus_proto::wire::routing::Route;
use sealbus_proto::wire::snapshot::Snapshot;
use sealbus_proto::wire::stored::Stored;

use crate::agent::Agent;
use crate::network::{Environment, Socket};

/// A subscription's settings and committed position, which survive a restart.
#[derive(Clone)]
pub(super) struct DurableSubscription {
    pub(super) selection: Selection,
    /// How many connections it makes along its first route. A hostile relay lies only on the first.
    pub(super) paths: u8,
    /// `None` for a start from now that has yet to find its place.
    pub(super) position: Option<Position>,
    /// How many deliveries the position covers.
    pub(super) covered: usize,
}

/// Whether a member's process survived a step.
#[derive(PartialEq)]
pub(super) enum Survival {
    Alive,
    Killed,
}

/// A running subscription.
pub(super) struct Subscriber {
    pub(super) machine: SubscriberState,
    stream: StreamId,
    paths: u8,
    routes: BTreeMap<RouteId, Connection>,
}

/// The connection of one open route.
struct Connection {
    relay: NodeId,
    /// Where to resume reading.
    start: SubscribeRequest,
    /// Whether it is one of the further connections along the first route.
    is_extra: bool,
    socket: Option<Socket>,
    retry_at: Time,
}

impl DurableSubscription {
    fn commit(&mut self, machine: &SubscriberState, covered: usize) {
        if machine.is_placed() {
            (self.position, self.covered) = (Some(machine.position()), covered);
        }
    }
}

impl Subscriber {
    /// Starts the subscription from its last commit. `None` while the member has no grant.
    pub(super) fn resume(
        agent: &Agent,
        stream: StreamId,
        durable: &mut DurableSubscription,
        env: &Environment,
    ) -> Option<Self> {
        let (snapshot, home, now) = (agent.usable_snapshot(env)?, agent.identity.name.domain().clone(), agent.now(env));
        snapshot.stream(stream)?.read.as_ref()?;
        // A real process resumes from the stored form.
        let stored =
            |position: &Position| Position::from_stored(&position.to_stored()).expect("what was stored can be read");
        let position = durable.position.as_ref().map_or_else(|| Position::from_now(now), stored);
        let machine =
            SubscriberState::begin(home, stream, snapshot, position, durable.selection.clone(), None, now).ok()?;
        // The client library also commits before it reports that the subscription has begun.
        durable.commit(&machine, durable.covered);
        let mut this = Self { machine, stream, paths: durable.paths, routes: BTreeMap::new() };
        this.set_routes(snapshot);
        Some(this)
    }

    pub(super) fn update(&mut self, snapshot: &Snapshot, is_answer: bool) {
        self.machine.update(snapshot, is_answer);
        self.set_routes(snapshot);
    }

    fn set_routes(&mut self, snapshot: &Snapshot) {
        let plan = snapshot.stream(self.stream).and_then(|access| access.plans.first());
        let mut routes = plan.map(|plan| plan.routes.clone()).unwrap_or_default();
        if let Some(first) = routes.first().cloned() {
            let extra =
                |path| Route { upstream: vec![(extra_origin(path), first.path.name().clone())], ..first.clone() };
            routes.extend((1..self.paths).map(extra));
        }
        self.machine.set_routes(&routes);
    }

    pub(super) fn drop_connections(&mut self) {
        self.routes.values_mut().for_each(|connection| connection.socket = None);
    }

    /// Has the further connections bring nothing until then, without failing.
    pub(super) fn stall_extra_paths(&mut self, until: Time) {
        self.routes.values_mut().filter(|one| one.is_extra).for_each(|connection| connection.retry_at = until);
    }

    pub(super) fn step(
        &mut self,
        agent: &mut Agent,
        durable: &mut DurableSubscription,
        deliveries: &mut Vec<Delivery>,
        dies_before_notice: bool,
        env: &mut Environment,
    ) -> Survival {
        let now = agent.now(env);
        if self.machine.check(now).is_err() {
            return Survival::Alive;
        }
        // A limited number of turns, so that commits and crashes fall in the middle of chunks too.
        let most_turns = [4, 200][env.rng.usize(..2)];
        for _ in 0..env.rng.u32(1..most_turns) {
            if dies_before_notice || !durable.position.as_ref().is_some_and(Position::is_placed) {
                durable.commit(&self.machine, deliveries.len());
            }
            // An application is given nothing before the subscription has its place.
            match if self.machine.is_placed() { self.machine.poll() } else { PollResult::NeedsInput } {
                PollResult::Delivery(Delivery::Notice(_)) if dies_before_notice => return Survival::Killed,
                PollResult::Delivery(delivery) => {
                    deliveries.push(delivery);
                    continue;
                }
                PollResult::NeedsAuthority => {
                    self.machine.needs_new_snapshot().then(|| agent.forget_refresh());
                    agent.refresh();
                }
                PollResult::NeedsInput | PollResult::Ended => agent.forget_refresh(),
            }
            match self.receive(agent.identity.id, env) {
                Some((route, Some(frame))) => self.machine.handle(route, frame, now),
                Some((route, None)) => self.machine.handle_down(route, now),
                None => break,
            }
        }
        self.machine.handle_tick(now);
        if env.rng.u8(..10) == 0 {
            durable.commit(&self.machine, deliveries.len());
        }
        Survival::Alive
    }

    /// Returns the next frame from any route, or `None` in its place if the route has failed. It connects as needed.
    fn receive(&mut self, member: NodeId, env: &mut Environment) -> Option<(RouteId, Option<RelayFrame>)> {
        while let Some(action) = self.machine.poll_route_action() {
            match action {
                RouteAction::Open { id, route, mut start } => {
                    let is_extra = start
                        .upstream
                        .pop_if(|origin| (1..self.paths).any(|path| *origin == extra_origin(path)))
                        .is_some();
                    let relay = route.path.relay();
                    self.routes
                        .insert(id, Connection { relay, start: *start, is_extra, socket: None, retry_at: Time::MIN });
                }
                RouteAction::Close { id } => _ = self.routes.remove(&id),
            }
        }
        let mut routes: Vec<_> =
            self.routes.iter_mut().filter(|(id, one)| one.retry_at <= env.now && self.machine.accepts(**id)).collect();
        let turn = if routes.len() > 1 { env.rng.usize(..routes.len()) } else { 0 };
        routes.rotate_left(turn);
        for (id, connection) in routes {
            match connection.receive(member, env) {
                Some(frame) => return Some((*id, frame)),
                None => self.machine.handle_drained(*id),
            }
        }
        None
    }
}

impl Connection {
    fn receive(&mut self, member: NodeId, env: &mut Environment) -> Option<Option<RelayFrame>> {
        if self.socket.is_none() {
            self.socket = env.dial(member, self.relay, Intent::Subscribe(self.start.clone()));
            self.socket.iter().filter(|_| self.is_extra).for_each(Socket::spare);
        }
        let frame = match self.socket.as_ref().filter(|socket| !socket.is_closed(env)) {
            Some(socket) => Some(socket.receive_frame(env.now)?)
                .filter(|frame| !matches!(frame, RelayFrame::Signal(Signal::Refused(_)))),
            None => None,
        };
        match &frame {
            Some(frame) => _ = self.start.note(frame),
            None => (self.socket, self.retry_at) = (None, env.after_pause()),
        }
        Some(frame)
    }
}

/// The id that stands for the origin of a further connection, so that the machine takes it for another route.
fn extra_origin(path: u8) -> NodeId {
    NodeId::from_bytes([path; 16])
}
