//! A member, with a publisher, a subscription or both, and a record of what each did.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use sealbus_crypto::{Entropy, PublicKeys};
use sealbus_model::{Event, NodeId, RunId, StreamId, Time, ViewId};
use sealbus_proto::link::Lease;
use sealbus_proto::publish::{PublishError, PublisherRun, SigningContext};
use sealbus_proto::subscribe::{Delivery, PollResult, Position, RouteAction, RouteId, Selection, SubscriberState};
use sealbus_proto::wire::data::{RelayFrame, Signal, SubscribeRequest};
use sealbus_proto::wire::demand::Demand;
use sealbus_proto::wire::management::{Report, SubscriptionReport};
use sealbus_proto::wire::routing::{Route, RouteRequirements};
use sealbus_proto::wire::snapshot::{Expiry, HeldKey};
use sealbus_proto::wire::stored::Stored;

use crate::authority::{Agent, Authority};
use crate::network::{ConnectionId, Environment};
use crate::relay::Relay;

/// A simulated member, which can publish and subscribe, and records what it sent and received.
pub(crate) struct Member {
    pub(crate) agent: Agent,
    pub(crate) runs: Vec<RunRecord>,
    pub(crate) deliveries: Vec<Delivery>,
    /// Whether its process is frozen, as by SIGSTOP.
    pub(crate) is_stopped: bool,
    /// Whether to kill it between a commit and the next notice. Random crashes hardly ever hit that moment.
    pub(crate) dies_before_notice: bool,
    /// Every view key that it has ever been given, by view and version.
    pub(crate) keys: BTreeMap<(ViewId, u32), HeldKey>,
    public_keys: OnceCell<PublicKeys>,
    relay_path: RelayPath,
    stream: StreamId,
    publishing: Option<(PublisherRun, Option<ConnectionId>)>,
    subscribing: Option<Subscriber>,
    durable: Option<DurableSubscription>,
}

/// The path by which a member reaches the stream's relay.
#[derive(PartialEq)]
pub(crate) enum RelayPath {
    Direct,
    /// Through its own domain's relay, which sends this demand on its behalf.
    Through(NodeId, Arc<Demand>),
    Blocked,
}

/// A subscription's settings and committed position, which survive a restart.
#[derive(Clone)]
struct DurableSubscription {
    selection: Selection,
    paths: u8,
    position: Position,
    /// How many deliveries the position covers.
    covered: usize,
}

impl DurableSubscription {
    fn commit(&mut self, machine: &SubscriberState, covered: usize) {
        (self.position, self.covered) = (machine.position(), covered);
    }
}

/// Whether a member's process survived a step.
#[derive(PartialEq)]
enum Survival {
    Alive,
    Killed,
}

/// A copy of a member's home.
pub(crate) struct HomeCopy(Option<Lease>, Option<DurableSubscription>);

/// The plaintext of the events that one run published.
pub(crate) struct RunRecord {
    pub(crate) run: RunId,
    /// Each event, with the policy version in force at its publisher.
    pub(crate) events: Vec<(Event, u64)>,
    /// How many of the events the relay has acknowledged.
    pub(crate) acknowledged: usize,
}

/// A running subscription, and its connections.
struct Subscriber {
    machine: SubscriberState,
    /// For each route, where to resume reading, and its connection if it has one.
    routes: BTreeMap<RouteId, (SubscribeRequest, Option<ConnectionId>)>,
    /// When it last got a frame other than an idle signal.
    heard_at: Time,
}

impl Member {
    pub(crate) fn new(agent: Agent, stream: StreamId) -> Self {
        Self {
            agent,
            runs: Vec::new(),
            deliveries: Vec::new(),
            is_stopped: false,
            dies_before_notice: false,
            keys: BTreeMap::new(),
            public_keys: OnceCell::new(),
            relay_path: RelayPath::Direct,
            durable: None,
            stream,
            publishing: None,
            subscribing: None,
        }
    }

    pub(crate) fn publish(&mut self, event: Event, env: &mut Environment) -> Result<(), PublishError> {
        let now = self.agent.now(env);
        if self.publishing.is_none() {
            let (identity, run) = (&self.agent.identity, RunId::from_bytes(env.id()));
            let snapshot = self.agent.snapshot().ok_or(PublishError::Expired(Expiry::Revoked))?;
            let machine = PublisherRun::begin(
                identity.id,
                SigningContext::new(identity.signing_keys.clone(), None),
                run,
                self.stream,
                snapshot,
                now,
            );
            self.publishing = Some((machine?, None));
            self.runs.push(RunRecord { run, events: Vec::new(), acknowledged: 0 });
        }
        let (Some((machine, _)), Some(record)) = (&mut self.publishing, self.runs.last_mut()) else { unreachable!() };
        let event = if event.time().is_some() { event } else { event.with_time(now) };
        machine.publish(event.clone(), now)?;
        record.events.push((event, machine.report().policy));
        Ok(())
    }

    /// The keys that verify this member's batches. They are derived once, since that runs ML-DSA key generation.
    pub(crate) fn public_keys(&self) -> &PublicKeys {
        self.public_keys.get_or_init(|| self.agent.identity.signing_keys.public())
    }

    pub(crate) fn is_publishing(&self) -> bool {
        self.publishing.is_some()
    }

    pub(crate) fn end_run(&mut self, env: &Environment) {
        let now = self.agent.now(env);
        self.publishing.iter_mut().for_each(|(machine, _)| machine.end(now));
    }

    pub(crate) fn subscribe(&mut self, position: Position, selection: Selection, paths: u8, now: Time) {
        let covered = self.deliveries.len();
        self.durable = Some(DurableSubscription { selection, paths, position, covered });
        self.subscribing = self.resume(now);
        // The client library also commits before it reports that the subscription has begun.
        if let (Some(durable), Some(subscriber)) = (&mut self.durable, &self.subscribing) {
            durable.commit(&subscriber.machine, covered);
        }
    }

    /// Starts the subscription from its last commit. Returns `None` while the member has no grant or no route.
    fn resume(&self, now: Time) -> Option<Subscriber> {
        let (snapshot, home) = (self.agent.snapshot()?, self.agent.identity.name.domain().clone());
        let planned = snapshot.stream(self.stream)?.plans.first()?.routes.first()?;
        let DurableSubscription { selection, paths, position, .. } = self.durable.clone()?;
        // A real process resumes from the stored form.
        let position = Position::from_stored(&position.to_stored()).expect("what was stored can be read");
        let mut machine = SubscriberState::begin(home, self.stream, snapshot, position, selection, None, now).ok()?;
        let from_another_origin = |path: u8| Route {
            upstream: vec![(NodeId::from_bytes([path; 16]), self.agent.identity.name.clone())],
            ..planned.clone()
        };
        machine
            .set_routes(&[planned.clone()].into_iter().chain((1..paths).map(from_another_origin)).collect::<Vec<_>>());
        Some(Subscriber { machine, routes: BTreeMap::new(), heard_at: now })
    }

    pub(crate) fn set_relay_path(&mut self, relay_path: RelayPath, relay: &mut Relay) {
        if relay_path != self.relay_path {
            self.relay_path = relay_path;
            self.drop_connections(relay);
        }
    }

    pub(crate) fn copy_home(&self) -> HomeCopy {
        HomeCopy(self.agent.lease.clone(), self.durable.clone())
    }

    /// Puts back a copy of the home. Call `restart` afterwards.
    pub(crate) fn restore_home(&mut self, HomeCopy(lease, durable): HomeCopy) {
        (self.agent.lease, self.durable) = (lease, durable);
    }

    pub(crate) fn expiry(&self, env: &Environment) -> Option<Expiry> {
        self.subscribing.as_ref()?.machine.check(self.agent.now(env)).err()
    }

    pub(crate) fn drop_connections(&mut self, relay: &mut Relay) {
        relay.close(self.publishing.as_mut().and_then(|(_, connection)| connection.take()));
        let routes = self.subscribing.iter_mut().flat_map(|subscriber| subscriber.routes.values_mut());
        routes.for_each(|(_, connection)| relay.close(connection.take()));
    }

    /// Kills the process and starts it again. The run is abandoned, and the subscription resumes from its last commit.
    pub(crate) fn restart(&mut self, relay: &mut Relay, authority: &mut Authority, now: Time) {
        self.drop_connections(relay);
        self.agent.disconnect(authority);
        self.publishing = None;
        self.durable.iter().for_each(|durable| self.deliveries.truncate(durable.covered));
        self.subscribing = self.resume(now);
    }

    pub(crate) fn step(&mut self, relay: &mut Relay, authority: &mut Authority, env: &mut Environment) {
        if self.is_stopped {
            return;
        }
        let publishing =
            self.publishing.iter().filter(|(machine, _)| !machine.is_stopped()).map(|(machine, _)| machine.report());
        let report = Report {
            revision: 0,
            links: None,
            peers: Vec::new(),
            publishing: publishing.collect(),
            subscribing: self
                .subscribing
                .iter()
                .map(|_| SubscriptionReport {
                    foreign_messages: 0,
                    stream: self.stream,
                    stack: None,
                    key: None,
                    need: RouteRequirements::default(),
                    paths: Vec::new(),
                })
                .collect(),
        };
        if let Some((snapshot, is_answer)) = self.agent.step(report, Vec::new(), authority, env) {
            self.publishing.iter_mut().for_each(|(machine, _)| machine.update(&snapshot, self.agent.now(env)));
            self.subscribing.iter_mut().for_each(|subscriber| subscriber.machine.update(&snapshot, is_answer));
            self.subscribing = self.subscribing.take().or_else(|| self.resume(env.now));
            let keys = snapshot.config.streams.iter().flat_map(|access| &access.read).flat_map(|read| &read.keys);
            self.keys.extend(keys.filter(|held| held.key.is_some()).map(|key| ((key.view, key.version), key.clone())));
        }
        self.step_publisher(relay, env);
        if self.step_subscriber(relay, env) == Survival::Killed {
            self.restart(relay, authority, env.now);
        }
    }

    fn step_publisher(&mut self, relay: &mut Relay, env: &mut Environment) {
        let (Some((machine, id)), Some(record)) = (&mut self.publishing, self.runs.last_mut()) else { return };
        let relay_id = relay.agent.identity.id;
        let Some(connection) = relay.connection(*id) else {
            *id = (self.relay_path == RelayPath::Direct)
                .then(|| relay.connect(self.agent.identity.id, None, env))
                .flatten();
            return machine.handle_connected(relay_id);
        };
        while let Some(frame) = connection.receive(env.now) {
            if let RelayFrame::Signal(Signal::Acknowledged { batch }) = frame {
                machine.handle_acknowledgement(relay_id, batch, env.now);
            }
        }
        record.acknowledged = machine.acknowledged_events() as usize;
        while let Some(batch) = machine.poll_send(relay_id, self.agent.now(env)) {
            connection.up.send(batch, env);
        }
    }

    fn step_subscriber(&mut self, relay: &mut Relay, env: &mut Environment) -> Survival {
        let now = self.agent.now(env);
        let Some(subscriber) = self.subscribing.as_mut().filter(|subscriber| subscriber.machine.check(now).is_ok())
        else {
            return Survival::Alive;
        };
        // A limited number of turns, so that commits and crashes fall in the middle of chunks too.
        let most_turns = [4, 200][env.rng.usize(..2)];
        for _ in 0..env.rng.u32(1..most_turns) {
            if let Some(durable) = self.durable.as_mut().filter(|_| self.dies_before_notice) {
                durable.commit(&subscriber.machine, self.deliveries.len());
            }
            let frame = match subscriber.machine.poll() {
                PollResult::Delivery(Delivery::Notice(_)) if self.dies_before_notice => {
                    self.dies_before_notice = false;
                    return Survival::Killed;
                }
                PollResult::Delivery(delivery) => {
                    self.deliveries.push(delivery);
                    continue;
                }
                PollResult::NeedsAuthority => {
                    if subscriber.machine.needs_new_snapshot() {
                        self.agent.forget_refresh();
                    }
                    self.agent.refresh();
                    subscriber.receive(self.agent.identity.id, &self.relay_path, relay, env)
                }
                PollResult::NeedsInput => {
                    self.agent.forget_refresh();
                    subscriber.receive(self.agent.identity.id, &self.relay_path, relay, env)
                }
            };
            let Some((route_id, frame)) = frame else {
                subscriber.machine.review_routes(now);
                if env.now.since(subscriber.heard_at).as_secs() >= 1 {
                    subscriber.machine.handle_waiting(now);
                }
                break;
            };
            subscriber.heard_at =
                if matches!(frame, RelayFrame::Signal(Signal::Idle { .. })) { subscriber.heard_at } else { env.now };
            subscriber.machine.handle(route_id, frame, now);
        }
        if let Some(durable) = self.durable.as_mut().filter(|_| env.rng.u8(..10) == 0) {
            durable.commit(&subscriber.machine, self.deliveries.len());
        }
        Survival::Alive
    }
}

impl Subscriber {
    /// Returns the next frame from any route, and reconnects routes as needed.
    fn receive(
        &mut self,
        member: NodeId,
        relay_path: &RelayPath,
        relay: &mut Relay,
        env: &mut Environment,
    ) -> Option<(RouteId, RelayFrame)> {
        while let Some(RouteAction::Open { id: route_id, start, .. }) = self.machine.poll_route_action() {
            self.routes.insert(route_id, (SubscribeRequest { upstream: Vec::new(), ..*start }, None));
        }
        let (asker, demand) = match relay_path {
            RelayPath::Direct => (member, None),
            RelayPath::Through(relay, demand) => (*relay, Some(&**demand)),
            RelayPath::Blocked => return None,
        };
        let first = if self.routes.len() > 1 { env.rng.usize(..self.routes.len()) } else { 0 };
        let mut routes: Vec<_> =
            self.routes.iter_mut().filter(|(route_id, _)| self.machine.accepts(**route_id)).collect();
        let turn = first.min(routes.len());
        routes.rotate_left(turn);
        routes.into_iter().find_map(|(route_id, (start, id))| {
            if relay.connection(*id).is_none() {
                *id = relay.connect(asker, Some(SubscribeRequest { demand: demand.cloned(), ..start.clone() }), env);
            }
            let connection = relay.connection(*id)?;
            connection.is_spared = *route_id > 0;
            let frame = connection.receive(env.now)?;
            start.note(&frame);
            Some((*route_id, frame))
        })
    }
}
