//! A simulated domain with one stream, perhaps a peer, and all that a test can do to it.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use sealbus_authority::{Draft, GrantRequest, NewKeys, Node, Observation, PolicyError, State, StreamOptions};
use sealbus_crypto::batch::Batch;
use sealbus_crypto::stack::Modules;
use sealbus_model::{Action, Event, Filter, NodeId, Principal, RoleName, Scope, StreamId, StreamName, Time, View};
use sealbus_proto::publish::PublishError;
use sealbus_proto::subscribe::{Delivery, Position, Selection};
use sealbus_proto::wire::enrol::{Identity, LinkPad, NodeKind};
use sealbus_proto::wire::management::Report;
use sealbus_proto::wire::snapshot::{Expiry, HeldKey, Snapshot};

use crate::adversary::{Adversary, Attack, Forger};
use crate::agent::Agent;
use crate::authority::{Authority, Backup};
use crate::check::{self, DeliveryStats};
use crate::disk::MemoryDisk;
use crate::member::Member;
use crate::names::{is_foreign, name};
use crate::network::Environment;
use crate::peer_domain::PeerDomain;
use crate::relay::Relay;

/// The name of the stream's own relay.
pub(crate) const RELAY: &str = "relay";

/// How long a member is given to get ready for an event, or for a start from now.
const PATIENCE: Duration = Duration::from_secs(5);

/// A simulated domain `sim` with one stream in relay mode, its relays and its members.
pub struct World {
    seed: u64,
    pub(crate) env: Environment,
    pub(crate) authority: Authority,
    /// The relays of both domains, by name.
    pub(crate) relays: BTreeMap<String, Relay>,
    /// Further relays, which stay connected to the authority and carry nothing.
    idle_relays: Vec<Agent>,
    /// The peer domain. `None` until the first name that ends in `@clinic` is granted something.
    pub(crate) peer_domain: Option<PeerDomain>,
    pub(crate) members: BTreeMap<String, Member>,

    pub(crate) stream: (StreamId, StreamName),
    /// What each member's grants added up to, from each policy version on.
    pub(crate) views: BTreeMap<String, BTreeMap<u64, Option<View>>>,
}

impl World {
    pub fn new(seed: u64, options: &StreamOptions) -> Self {
        let mut env = Environment::new(seed);
        let mut authority = Authority::create_domain("sim", &mut env);

        let stream: StreamName = "events@sim".parse().expect("a valid name");
        let id = authority.change(&mut env, |draft| draft.add_stream(&stream, options)).expect("valid options");
        let mut world = Self {
            seed,
            env,
            authority,
            relays: BTreeMap::new(),
            idle_relays: Vec::new(),
            peer_domain: None,

            members: BTreeMap::new(),
            stream: (id, stream),
            views: BTreeMap::new(),
        };
        world.add_relay(RELAY);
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
            self.step(longest);
        }
    }

    /// Runs until `is_done`, but for no longer than `limit`. Returns whether it is.
    pub(crate) fn run_until(&mut self, limit: Duration, mut is_done: impl FnMut(&mut Self) -> bool) -> bool {
        let began = self.env.now;
        while !is_done(self) {
            if self.env.now >= began + limit {
                return false;
            }
            self.step((self.env.now.since(began).as_micros() as u64 / 10).max(8000));
        }
        true
    }

    /// Lets up to `longest` microseconds pass, and gives every node a turn.
    fn step(&mut self, longest: u64) {
        let Self { env, authority, peer_domain, .. } = self;
        env.now = env.now + Duration::from_micros(env.rng.u64(1..longest));
        authority.step(env);
        for (name, relay) in &mut self.relays {
            relay.step(authority_of(name, authority, peer_domain), env);
        }
        for agent in &mut self.idle_relays {
            agent.step(Report { links: Some(Vec::new()), ..Report::default() }, Vec::new(), authority, env);
        }
        peer_domain.iter_mut().for_each(|peer_domain| peer_domain.step(authority, env));
        for (name, member) in &mut self.members {
            member.step(authority_of(name, authority, peer_domain), env);
        }
    }

    /// Runs for long enough that a change reaches everyone who is connected.
    pub fn settle(&mut self) {
        self.run_for(Duration::from_millis(800));
    }

    pub(crate) fn member(&mut self, member: &str) -> &mut Member {
        self.members.get_mut(member).expect("a member that was granted something")
    }

    pub(crate) fn relay(&mut self, relay: &str) -> &mut Relay {
        self.relays.get_mut(relay).expect("a relay that was added")
    }

    /// The agent of a member or a relay. The name `clinic` means the peer domain's authority.
    pub(crate) fn agent(&mut self, node: &str) -> &mut Agent {
        match node {
            "clinic" => &mut self.peer_domain.as_mut().expect("it has members").uplink,
            _ if self.relays.contains_key(node) => &mut self.relay(node).agent,
            _ => &mut self.member(node).agent,
        }
    }

    /// Has a node join its own domain.
    fn enrol(&mut self, node: &str, kind: NodeKind, roles: &[&str]) -> Agent {
        if is_foreign(node) && self.peer_domain.is_none() {
            self.peer_domain = Some(PeerDomain::peer_with(&mut self.authority, &mut self.env));
            self.add_relay("relay@clinic");
        }
        let authority = authority_of(node, &mut self.authority, &mut self.peer_domain);
        let roles = roles.iter().map(|role| RoleName::parse_in(role, authority.state.domain()).expect("a valid name"));
        Agent::new(authority.enrol_with(name(node), kind, roles.collect(), &mut self.env), authority)
    }
}

/// The authority of a node's own domain.
pub(crate) fn authority_of<'a>(
    node: &str,
    own: &'a mut Authority,
    peer_domain: &'a mut Option<PeerDomain>,
) -> &'a mut Authority {
    peer_domain.as_mut().filter(|_| is_foreign(node)).map_or(own, |peer_domain| &mut peer_domain.authority)
}

/// The administrator.
impl World {
    pub fn change(&mut self, decide: impl FnOnce(&mut Draft<'_>, &StreamName) -> Result<(), PolicyError>) {
        self.authority.change(&mut self.env, |draft| decide(draft, &self.stream.1)).expect("a change that is allowed");
        let state = &self.authority.state;
        let policy = state.stream(self.stream.0).expect("the stream").policy;
        for (member, own) in &self.members {
            let view = (state.node(own.agent.identity.id).filter(|node| node.revoked_at.is_none()))
                .and_then(|node| state.access(node.as_member(), Action::Subscribe, &self.stream.1, self.env.now));
            self.views.entry(member.clone()).or_default().insert(policy, view);
        }
    }

    /// Like `change`, for one that may be refused. That then changes nothing.
    pub fn try_change(&mut self, decide: impl Fn(&mut Draft<'_>, &StreamName) -> Result<(), PolicyError>) {
        let (state, now) = (self.state().clone(), self.now());
        if decide(&mut Draft::new(&state, now, &mut self.env), &self.stream.1).is_ok() {
            self.change(decide);
        }
    }

    /// Adds a grant, and enrols the member if it is new. `adjust` can add history, an end or replacement to it.
    pub fn grant_with(&mut self, member: &str, action: Action, scope: Scope, adjust: impl FnOnce(&mut GrantRequest)) {
        self.add_member(member, &[]);
        let (who, stream) = (Principal::Member(name(member)), self.stream.1.clone());
        let mut request =
            GrantRequest { who, action, stream, scope, until: None, history: false, pin: None, replace: false };
        adjust(&mut request);
        self.change(|draft, _| draft.grant(request).map(drop));
    }

    pub fn grant(&mut self, member: &str, action: Action, scope: Scope) {
        self.grant_with(member, action, scope, |_| {});
    }

    /// Enrols a member with these roles, unless that has been done.
    pub fn add_member(&mut self, member: &str, roles: &[&str]) {
        if !self.members.contains_key(member) {
            let agent = self.enrol(member, NodeKind::Member, roles);
            self.members.insert(member.to_owned(), Member::new(agent, self.stream.0));
        }
    }

    pub fn add_relay(&mut self, relay: &str) {
        let agent = self.enrol(relay, NodeKind::Relay, &[]);
        self.relays.insert(relay.into(), Relay::new(agent, self.stream.0));
    }

    pub fn link(&mut self, one: &str, other: &str) {
        self.change(|draft, _| draft.add_link([&name(one), &name(other)], None, None).map(drop));
    }

    pub fn attach(&mut self, member: &str, relays: &[&str]) {
        self.change(|draft, _| draft.attach(&name(member), &Vec::from_iter(relays.iter().copied().map(name))));
    }

    pub fn confirm_recovery(&mut self) {
        self.change(|draft, _| draft.confirm_recovery());
    }

    /// Adds a relay that the authority takes to be up, but that does nothing.
    pub fn enrol_relay(&mut self, relay: &str) -> NodeId {
        let agent = self.enrol(relay, NodeKind::Relay, &[]);
        let relay = agent.identity.id;
        self.idle_relays.push(agent);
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

    /// Has a node's own authority order it to replace its keys.
    pub fn rekey(&mut self, node: &str) {
        self.order(node, |draft, id| draft.rekey_node(id, NewKeys::Signed));
    }

    /// Has a node's own authority order a new pad for it.
    pub fn refill_pad(&mut self, node: &str) {
        self.order(node, |draft, id| draft.refill_pad(id, Duration::from_secs(86_400)));
    }

    /// Has a node's own authority order a switch of its link.
    pub fn switch_link(&mut self, node: &str) {
        self.order(node, |draft, id| draft.switch_link(id, None, Duration::from_secs(86_400)));
    }

    /// A copy of a node's name and private keys.
    pub fn identity(&mut self, node: &str) -> Identity {
        self.agent(node).identity.clone()
    }

    /// The record of a node at its own authority. `None` if that does not know it.
    pub fn record_of(&self, node: &str) -> Option<&Node> {
        let peer = self.peer_domain.as_ref().filter(|_| is_foreign(node));
        let mut named = peer.map_or(&self.authority, |peer| &peer.authority).state.nodes_named(&name(node));
        named.find(|record| self.members.get(node).is_none_or(|own| own.agent.identity.id == record.id))
    }

    /// A node's pad, as its own authority has it.
    pub fn pad_of(&self, node: &str) -> Option<LinkPad> {
        let peer = self.peer_domain.as_ref().filter(|_| is_foreign(node));
        Some(peer.map_or(&self.authority, |peer| &peer.authority).pads(self.record_of(node)?.id)?.link.current)
    }

    /// How many snapshots and deltas a node of this domain has been sent that it had not asked for.
    pub fn pushes_to(&self, node: &str) -> usize {
        self.record_of(node).and_then(|record| self.authority.pushes.get(&record.id)).copied().unwrap_or(0)
    }

    /// Gives an order about a node, unless that has been revoked or lost in a restore.
    fn order(&mut self, node: &str, step: fn(&mut Draft<'_>, NodeId) -> Result<NodeId, PolicyError>) {
        if let Some(id) = self.record_of(node).filter(|record| record.is_home()).map(|record| record.id) {
            let authority = authority_of(node, &mut self.authority, &mut self.peer_domain);
            authority
                .change_with_pads(&[id], &mut self.env, |draft| step(draft, id))
                .expect("an order that is allowed");
        }
    }
}

/// Members.
impl World {
    /// Gives a member an event to publish, once it has a run that is ready for that.
    pub fn publish(&mut self, member: &str, event: Event) -> Result<(), PublishError> {
        self.offer(member, &event, PATIENCE).map(|is_taken| assert!(is_taken, "{member} cannot begin a run"))
    }

    /// Like `publish`, but returns false if the run is not ready in time.
    pub fn offer(&mut self, member: &str, event: &Event, patience: Duration) -> Result<bool, PublishError> {
        self.member(member).is_idle.then(|| self.restart_member(member));
        let mut outcome = Ok(false);
        self.run_until(patience, |world| {
            outcome = world.members.get_mut(member).expect("a publisher").publish(event, &mut world.env);
            outcome != Ok(false)
        });
        outcome
    }

    pub fn end_run(&mut self, member: &str) {
        self.member(member).end_run();
    }

    /// Ends a member's run, waits for that as `pub` does, and ends its process. It starts again to publish.
    pub fn exit(&mut self, member: &str) {
        self.end_run(member);
        self.run_until(Duration::from_millis(500), |world| !world.members[member].is_publishing());
        // `pub` also waits for the authority's answer. A home may do without, since it reports its runs again.
        self.run_for(Duration::from_millis(if self.members[member].invite.is_some() { 250 } else { 30 }));
        self.restart_member(member);
        self.member(member).is_idle = true;
    }

    /// Starts a subscription from now, by the member's own clock, and waits until it is ready.
    pub fn subscribe_from_now(&mut self, member: &str) {
        self.members.get_mut(member).expect("a member").subscribe(None, Selection::default(), 1, &self.env);
        assert!(self.run_until(PATIENCE, |world| world.members[member].is_placed()), "{member} found no place");
    }

    /// The last position that a member's subscription committed.
    pub fn position(&self, member: &str) -> &Position {
        self.members[member].position().expect("a subscription that has begun")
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
        assert!(!self.view_keys(member).is_empty(), "{member} has no grant to subscribe");
        self.members.get_mut(member).expect("a member").subscribe(Some(position), selection, paths, &self.env);
        self.run_until(PATIENCE, |world| world.members[member].is_placed());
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
        let authority = authority_of(member, &mut self.authority, &mut self.peer_domain);
        self.members.get_mut(member).expect("a member").restart(authority, &self.env);
    }

    pub fn drop_connections(&mut self, member: &str) {
        self.member(member).drop_connections();
    }

    /// Holds up every path of a subscriber but the first, for a while, with its connection open.
    pub fn stall_extra_paths(&mut self, member: &str, duration: Duration) {
        let until = self.now() + duration;
        self.member(member).stall_extra_paths(until);
    }

    pub fn set_stopped(&mut self, member: &str, is_stopped: bool) {
        self.member(member).is_stopped = is_stopped;
    }

    /// Cuts a member, a relay or `clinic` off from its authority only, or reconnects it.
    pub fn set_cut_off(&mut self, node: &str, is_cut_off: bool) {
        self.agent(node).is_cut_off = is_cut_off;
    }

    /// Loses the next delta that is sent to a node.
    pub fn lose_delta(&mut self, node: &str) {
        self.agent(node).misses_delta = true;
    }

    /// Keeps a member or a relay from reaching a relay.
    pub fn cut(&mut self, node: &str, relay: &str) {
        let ends = [node, relay].map(|end| self.agent(end).identity.id);
        self.env.cuts.push(ends);
    }

    pub fn mend_cuts(&mut self) {
        self.env.cuts.clear();
    }

    /// Sets a machine's clock forward, or back if `seconds` is negative. The name `authority` means the authority's.
    pub fn step_clock(&mut self, node: &str, seconds: i64) {
        let error =
            if node == "authority" { &mut self.authority.clock_error } else { &mut self.agent(node).clock_error };
        *error += seconds * 1_000_000_000;
    }

    /// Ends every outage, partition and freeze. A hostile relay stays hostile.
    pub(crate) fn heal(&mut self) {
        let peer_domain = self.peer_domain.as_mut().expect("it has members");
        peer_domain.uplink.is_cut_off = false;
        for authority in [&mut self.authority, &mut peer_domain.authority].into_iter().filter(|one| one.is_down()) {
            authority.restart(&mut self.env);
        }
        self.members.values_mut().for_each(|member| (member.is_stopped, member.agent.is_cut_off) = (false, false));
        self.relays
            .values_mut()
            .for_each(|relay| (relay.agent.is_cut_off, relay.disk.0.borrow_mut().is_full) = (false, false));
        self.mend_cuts();
        self.restart_relay();
    }

    /// Gives a member a spool of this size, from which it then makes its runs.
    pub fn give_spool(&mut self, member: &str, bytes: u64) {
        self.member(member).spool_setting = Some((MemoryDisk::default(), bytes));
        self.settle();
    }

    /// Gives a member's spool an event, and returns whether that had room. `None` if the spool is not ready for it.
    pub fn spool(&mut self, member: &str, event: Event) -> Option<bool> {
        self.members.get_mut(member)?.spool(event, &self.env)
    }

    /// Kills a member that has a spool, and starts it again.
    pub fn kill_spooled(&mut self, member: &str, with_power_cut: bool) {
        self.members[member]
            .spool_disk()
            .filter(|_| with_power_cut)
            .into_iter()
            .for_each(|disk| disk.cut_power(&mut self.env.rng));
        self.restart_member(member);
    }

    pub fn crash_authority(&mut self) {
        self.authority.crash();
    }

    pub fn restart_authority(&mut self) {
        self.authority.restart(&mut self.env);
    }

    pub fn back_up_authority(&mut self) -> Backup {
        self.authority.back_up(&mut self.env)
    }

    /// Restores a backup, as `restore` does.
    pub fn restore_authority(&mut self, backup: Backup) {
        self.authority.restore(backup, &mut self.env);
    }

    /// Puts back a copy of the authority's database, behind its back.
    pub fn roll_back_authority(&mut self, backup: Backup) {
        self.authority.roll_back(backup, &mut self.env);
    }

    pub fn crash_relay(&mut self, with_power_cut: bool) {
        self.crash_relay_named(RELAY, with_power_cut);
    }

    pub fn crash_relay_named(&mut self, name: &str, with_power_cut: bool) {
        let relay = self.relays.get_mut(name).expect("a relay");
        relay.crash(authority_of(name, &mut self.authority, &mut self.peer_domain), &mut self.env);
        with_power_cut.then(|| relay.disk.cut_power(&mut self.env.rng));
    }

    /// Starts every relay that is down.
    pub fn restart_relay(&mut self) {
        for (name, relay) in &mut self.relays {
            relay.restart(authority_of(name, &mut self.authority, &mut self.peer_domain), &self.env);
        }
    }

    /// Copies the relay's disk, and returns a function that restores the copy.
    pub fn copy_disk(&self) -> impl FnOnce() + use<> {
        self.relays[RELAY].disk.copy()
    }

    pub fn set_disk_full(&mut self, is_full: bool) {
        self.relays[RELAY].disk.0.borrow_mut().is_full = is_full;
    }
}

/// Attacks.
impl World {
    pub fn turn_relay_hostile(&mut self, attack: Attack) {
        self.relay(RELAY).adversary = Some(Adversary::new(attack));
    }

    /// How many batches the hostile relay has interfered with.
    pub fn tampered_batches(&self) -> usize {
        self.relays[RELAY].adversary.as_ref().map_or(0, |adversary| adversary.tampered_batches)
    }

    /// Has the relay send a batch to every subscriber, unchecked.
    pub fn inject(&mut self, batch: &Bytes) {
        self.relays.get_mut(RELAY).expect("the relay").inject(batch, &mut self.env);
    }

    /// Every batch that the relay was sent, with all its views.
    pub fn relayed(&self) -> &[Batch] {
        &self.relays[RELAY].seen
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
            let mut signers = self.members.values().filter(|member| member.agent.identity.id == header.signer);
            let authenticators = Modules::default().authenticators(&Default::default()).expect("built in");
            let verified = signers.find_map(|signer| signer.verify(batch, &authenticators)).expect("a real batch");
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
