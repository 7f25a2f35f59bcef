//! A simulated domain with one stream, perhaps a peer, and all that a test can do to it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use sealbus_authority::{Draft, GrantRequest, Observation, PolicyError, State, StreamOptions};
use sealbus_crypto::batch::Batch;
use sealbus_crypto::stack::Modules;
use sealbus_model::{Action, Event, Filter, NodeId, Principal, Scope, StreamId, StreamName, Time, View};
use sealbus_proto::publish::PublishError;
use sealbus_proto::subscribe::{Delivery, Position, Selection};
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::management::Report;
use sealbus_proto::wire::snapshot::{Expiry, HeldKey, Snapshot};

use crate::adversary::{Adversary, Attack, Forger};
use crate::authority::{Agent, Authority, Backup};
use crate::check::{self, DeliveryStats};
use crate::member::{Member, RelayPath};
use crate::names::{is_foreign, name};
use crate::network::Environment;
use crate::peer_domain::PeerDomain;
use crate::relay::Relay;

/// A simulated domain `sim` with one stream in relay mode, its relay and its members.
pub struct World {
    seed: u64,
    pub(crate) env: Environment,
    pub(crate) authority: Authority,
    pub(crate) relay: Relay,
    /// Further relays, which stay connected to the authority and carry nothing.
    idle_relays: Vec<Agent>,
    /// The peer domain. `None` until the first name that ends in `@clinic` is granted something.
    pub(crate) peer_domain: Option<PeerDomain>,
    pub(crate) members: BTreeMap<String, Member>,
    /// The members that cannot reach the relay.
    pub(crate) partitioned: BTreeSet<String>,
    pub(crate) stream: (StreamId, StreamName),
    /// What each member's grants added up to, from each policy version on.
    views: BTreeMap<String, BTreeMap<u64, Option<View>>>,
}

impl World {
    pub fn new(seed: u64, options: &StreamOptions) -> Self {
        let mut env = Environment::new(seed);
        let mut authority = Authority::create_domain("sim", &mut env);
        let relay = Relay::new(Agent::new(authority.enrol(name("relay"), NodeKind::Relay, &mut env)));
        let stream: StreamName = "events@sim".parse().expect("a valid name");
        let id = authority.change(&mut env, |draft| draft.add_stream(&stream, options)).expect("valid options");
        let mut world = Self {
            seed,
            env,
            authority,
            relay,
            idle_relays: Vec::new(),
            peer_domain: None,
            partitioned: BTreeSet::new(),
            members: BTreeMap::new(),
            stream: (id, stream),
            views: BTreeMap::new(),
        };
        world.settle();
        world
    }

    pub fn rng(&mut self) -> &mut fastrand::Rng {
        &mut self.env.rng
    }

    pub fn now(&self) -> Time {
        self.env.now
    }

    pub fn state(&self) -> &State {
        &self.authority.state
    }

    /// Runs everything for this long. A longer wait takes longer steps, which keeps hours cheap.
    pub fn run_for(&mut self, duration: Duration) {
        let (end, longest) = (self.env.now + duration, (duration.as_micros() as u64 / 100).clamp(8000, 400_000));
        while self.env.now < end {
            self.env.now = self.env.now + Duration::from_micros(self.env.rng.u64(1..longest));
            self.authority.step(&mut self.env);
            self.relay.step(&mut self.authority, &mut self.env);
            for agent in &mut self.idle_relays {
                let report = Report { links: Some(Vec::new()), ..Report::default() };
                agent.step(report, Vec::new(), &mut self.authority, &mut self.env);
            }
            self.peer_domain.iter_mut().for_each(|peer_domain| peer_domain.step(&mut self.authority, &mut self.env));
            for (name, member) in &mut self.members {
                let (id, origin) = (member.agent.identity.id, self.relay.agent.identity.id);
                let (relay_path, authority) = match self.peer_domain.as_mut().filter(|_| is_foreign(name)) {
                    Some(peer_domain) => (peer_domain.relay_path(id, origin, self.env.now), &mut peer_domain.authority),
                    None => (RelayPath::Direct, &mut self.authority),
                };
                member.set_relay_path(
                    if self.partitioned.contains(name) { RelayPath::Blocked } else { relay_path },
                    &mut self.relay,
                );
                member.step(&mut self.relay, authority, &mut self.env);
            }
        }
    }

    /// Runs for long enough that a change reaches everyone who is connected.
    pub fn settle(&mut self) {
        self.run_for(Duration::from_millis(800));
    }

    pub(crate) fn member(&mut self, member: &str) -> &mut Member {
        self.members.get_mut(member).expect("a member that was granted something")
    }
}

/// The administrator.
impl World {
    pub fn change(&mut self, decide: impl FnOnce(&mut Draft<'_>, &StreamName) -> Result<(), PolicyError>) {
        self.authority.change(&mut self.env, |draft| decide(draft, &self.stream.1)).expect("a change that is allowed");
        let state = &self.authority.state;
        let policy = state.stream(self.stream.0).expect("the stream").policy;
        for member in self.members.keys() {
            let view = state
                .node_named(&name(member))
                .and_then(|node| state.access(node.as_member(), Action::Subscribe, &self.stream.1, self.env.now));
            self.views.entry(member.clone()).or_default().insert(policy, view);
        }
    }

    /// Adds a grant, and enrols the member if it is new. `adjust` can add history, an end or replacement to it.
    pub fn grant_with(&mut self, member: &str, action: Action, scope: Scope, adjust: impl FnOnce(&mut GrantRequest)) {
        if !self.members.contains_key(member) {
            let (owner, env) = (&mut self.authority, &mut self.env);
            let authority = match is_foreign(member) {
                true => &mut self.peer_domain.get_or_insert_with(|| PeerDomain::peer_with(owner, env)).authority,
                false => owner,
            };
            let agent = Agent::new(authority.enrol(name(member), NodeKind::Member, env));
            self.members.insert(member.to_owned(), Member::new(agent, self.stream.0));
        }
        let (who, stream) = (Principal::Member(name(member)), self.stream.1.clone());
        let mut request =
            GrantRequest { who, action, stream, scope, until: None, history: false, pin: None, replace: false };
        adjust(&mut request);
        self.change(|draft, _| draft.grant(request).map(drop));
    }

    pub fn grant(&mut self, member: &str, action: Action, scope: Scope) {
        self.grant_with(member, action, scope, |_| {});
    }

    /// Adds a relay that the authority takes to be up, but that does nothing.
    pub fn enrol_relay(&mut self, relay: &str) -> NodeId {
        let identity = self.authority.enrol(name(relay), NodeKind::Relay, &mut self.env);
        let relay = identity.id;
        self.idle_relays.push(Agent::new(identity));
        self.observe(&Observation::Listening { relay, address: Some("idle:1".into()) });

        relay
    }

    pub fn observe(&mut self, observation: &Observation) {
        self.authority.change(&mut self.env, |draft| draft.observe(observation));
    }

    pub fn revoke(&mut self, member: &str) {
        self.change(|draft, _| draft.revoke_node(&name(member)).map(drop));
    }

    pub fn rotate(&mut self) {
        self.change(|draft, stream| draft.rotate(stream));
    }
}

/// Members.
impl World {
    /// Gives a member an event to publish, and begins a run if it has none.
    pub fn publish(&mut self, member: &str, event: Event) -> Result<(), PublishError> {
        self.members.get_mut(member).expect("a publisher").publish(event, &mut self.env)
    }

    pub fn end_run(&mut self, member: &str) {
        self.members.get_mut(member).expect("a publisher").end_run(&self.env);
    }

    pub fn subscribe(&mut self, member: &str, position: Position, filter: Option<Filter>) {
        self.subscribe_with(
            member,
            position,
            Selection { filters: filter.into_iter().collect(), ..Selection::default() },
            1,
        );
    }

    /// Starts a subscription. Each of its `paths` is a connection to the one relay, and a hostile relay lies only on
    /// the first.
    pub fn subscribe_with(&mut self, member: &str, position: Position, selection: Selection, paths: u8) {
        let now = self.env.now;
        assert!(!self.view_keys(member).is_empty(), "{member} has no grant to subscribe");
        self.member(member).subscribe(position, selection, paths, now);
    }

    pub fn deliveries(&self, member: &str) -> &[Delivery] {
        &self.members[member].deliveries
    }

    /// Why a member's subscription has ended, if it has.
    pub fn expiry(&self, member: &str) -> Option<Expiry> {
        self.members[member].expiry(&self.env)
    }

    pub fn snapshot(&self, member: &str) -> &Snapshot {
        self.members[member].agent.snapshot().expect("a member that has reached the authority")
    }

    /// Checks the deliveries of a subscriber that began at the start, with no filter of its own and no history. Panics,
    /// with the seed, if it got anything that it should not have.
    pub fn check_deliveries(&self, member: &str) -> DeliveryStats {
        let runs = self.members.values().flat_map(|member| &member.runs);
        check::check_deliveries(runs, &self.views[member], self.deliveries(member))
            .unwrap_or_else(|fault| panic!("seed {}: {member}: {fault}", self.seed))
    }
}

/// Faults.
impl World {
    pub fn restart_member(&mut self, member: &str) {
        let peer_domain = self.peer_domain.as_mut().filter(|_| is_foreign(member));
        let authority = peer_domain.map_or(&mut self.authority, |peer_domain| &mut peer_domain.authority);
        self.members.get_mut(member).expect("a member").restart(&mut self.relay, authority, self.env.now);
    }

    pub fn drop_connections(&mut self, member: &str) {
        self.members.get_mut(member).expect("a member").drop_connections(&mut self.relay);
    }

    pub fn set_stopped(&mut self, member: &str, is_stopped: bool) {
        self.member(member).is_stopped = is_stopped;
    }

    /// Cuts a node off from the authority only, or reconnects it. The name `relay` means the relay, and `clinic` the
    /// peer domain's authority.
    pub fn set_cut_off(&mut self, node: &str, is_cut_off: bool) {
        let agent = match node {
            "relay" => &mut self.relay.agent,
            "clinic" => &mut self.peer_domain.as_mut().expect("it has members").uplink,
            member => &mut self.member(member).agent,
        };
        agent.is_cut_off = is_cut_off;
    }

    pub fn set_clock_lead(&mut self, member: &str, lead: Duration) {
        self.member(member).agent.clock_error = lead.as_nanos() as i64;
    }

    pub fn set_clock_lag(&mut self, member: &str, lag: Duration) {
        self.member(member).agent.clock_error = -(lag.as_nanos() as i64);
    }

    pub fn crash_authority(&mut self) {
        self.authority.crash();
    }

    pub fn restart_authority(&mut self) {
        self.authority.restart(&mut self.env);
    }

    pub fn back_up_authority(&self) -> Backup {
        self.authority.back_up()
    }

    pub fn restore_authority(&mut self, backup: Backup) {
        self.authority.restore(backup, &mut self.env);
    }

    pub fn crash_relay(&mut self, with_power_cut: bool) {
        self.relay.crash(&mut self.authority);
        if with_power_cut {
            self.relay.disk.cut_power(&mut self.env.rng);
        }
    }

    pub fn restart_relay(&mut self) {
        self.relay.is_down = false;
    }

    /// Copies the relay's disk, and returns a function that restores the copy.
    pub fn copy_disk(&self) -> impl FnOnce() + use<> {
        self.relay.disk.copy()
    }

    pub fn set_disk_full(&mut self, is_full: bool) {
        self.relay.disk.0.borrow_mut().is_full = is_full;
    }
}

/// Attacks.
impl World {
    pub fn turn_relay_hostile(&mut self, attack: Attack) {
        self.relay.adversary = Some(Adversary::new(attack));
    }

    /// How many batches the hostile relay has interfered with.
    pub fn tampered_batches(&self) -> usize {
        self.relay.adversary.as_ref().map_or(0, |adversary| adversary.tampered_batches)
    }

    /// Has the relay send a batch to every subscriber, unchecked.
    pub fn inject(&mut self, batch: &Bytes) {
        self.relay.inject(batch, &mut self.env);
    }

    /// Every batch that the relay was sent, with all its views.
    pub fn relayed(&self) -> &[Batch] {
        &self.relay.seen
    }

    pub fn view_keys(&self, member: &str) -> Vec<HeldKey> {
        self.snapshot(member)
            .config
            .streams
            .iter()
            .flat_map(|access| &access.read)
            .flat_map(|read| read.keys.clone())
            .collect()
    }

    /// Makes an attacker with the view keys of `reader` and the signing key of `signer`.
    pub fn forger(&self, reader: &str, signer: &str) -> Forger {
        Forger { keys: self.view_keys(reader), signing: self.members[signer].agent.identity.signing_keys.clone() }
    }

    /// How many of the chunks in `batches` decrypt under any of `keys`, whatever view or version they claim.
    pub fn chunks_opened(&self, keys: &[HeldKey], batches: &[Batch]) -> usize {
        let opened = |batch: &Batch| {
            let header = batch.header();
            let signer = self.members.values().find(|member| member.agent.identity.id == header.signer);
            let authenticators = Modules::default().authenticators(&Default::default()).expect("built in");
            let verified =
                batch.verify(signer.expect("a member").public_keys(), &authenticators).expect("a real batch");
            let opens = |view, key: &HeldKey| {
                let transforms = Modules::default().transforms(&key.stack).expect("built in");
                let cipher =
                    key.key.as_ref().map(|key| key.for_publisher(header.signer).for_run(header.run, &transforms));
                cipher.is_some_and(|mut cipher| verified.open(view, &mut cipher).is_ok())
            };
            batch.chunks().filter(|chunk| keys.iter().any(|key| opens(chunk.header().view, key))).count()
        };
        batches.iter().map(opened).sum()
    }
}
