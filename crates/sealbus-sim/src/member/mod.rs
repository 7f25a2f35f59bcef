//! A member, with a publisher, a subscription or both, and a record of what each did.

mod publisher;
mod spooled;
mod subscriber;

use std::cell::RefCell;
use std::collections::BTreeMap;

use sealbus_crypto::batch::{Batch, VerifiedBatch};
use sealbus_crypto::builtin::pairwise::PairKey;
use sealbus_crypto::stack::Authenticators;
use sealbus_crypto::{KeyId, PublicKeys, SigningKeys};
use sealbus_model::{Event, StreamId, Time, ViewId};
use sealbus_proto::publish::PublishError;
use sealbus_proto::subscribe::{Delivery, Position, Selection};
use sealbus_proto::wire::enrol::Invite;
use sealbus_proto::wire::management::{Report, SubscriptionReport, ToAuthority};
use sealbus_proto::wire::routing::RouteRequirements;
use sealbus_proto::wire::snapshot::{Expiry, HeldKey};

use self::publisher::Publisher;
use self::spooled::Spooled;
use self::subscriber::{DurableSubscription, Subscriber, Survival};
use crate::agent::{Agent, Home};
use crate::authority::Authority;
use crate::disk::MemoryDisk;
use crate::network::Environment;
use crate::prefix_keys::HeldSecret;
use crate::run_record::RunRecord;

/// A simulated member, which can publish and subscribe, and records what it sent and received.
pub(crate) struct Member {
    pub(crate) agent: Agent,
    pub(crate) runs: Vec<RunRecord>,
    pub(crate) deliveries: Vec<Delivery>,
    /// Whether its process is frozen, as by SIGSTOP.
    pub(crate) is_stopped: bool,
    /// Whether it has no process.
    pub(crate) is_idle: bool,
    /// The reusable invite with which each of its processes joins, and whether the present one has yet to.
    pub(crate) invite: Option<Invite>,
    is_joining: bool,
    /// The key with which each of its earlier nodes in memory checked its own batches under `pairwise-mac`.
    ended_nodes: Vec<PairKey>,
    /// Whether to kill it between a commit and the next notice. Random crashes hardly ever hit that moment.
    pub(crate) dies_before_notice: bool,
    /// Every view key that it has ever been given, by view and version.
    pub(crate) keys: BTreeMap<(ViewId, u32), HeldKey>,
    /// The same for a partitioned stream, with the keys that it has had as a publisher.
    pub(crate) prefix_keys: Vec<HeldSecret>,
    /// The number of lanes at which its runs are full.
    pub(crate) max_lanes: usize,
    /// Its public keys, each derived once, since that runs ML-DSA key generation.
    public_keys: RefCell<Vec<(PairKey, PublicKeys)>>,
    stream: StreamId,
    publisher: Option<Publisher>,
    /// The disk and the size of its spool, if it has one, and that spool in its process.
    pub(crate) spool_setting: Option<(MemoryDisk, u64)>,
    spooled: Option<Spooled>,
    subscriber: Option<Subscriber>,
    durable: Option<DurableSubscription>,
    /// Messages that are waiting to be sent to the authority.
    messages: Vec<ToAuthority>,
}

/// A copy of a member's home, with the id of the keys in it.
pub(crate) struct HomeCopy {
    pub(crate) home: Home,
    pub(crate) keys: KeyId,
    durable: Option<DurableSubscription>,
}

impl Member {
    pub(crate) fn new(agent: Agent, stream: StreamId) -> Self {
        let (runs, deliveries, is_stopped, is_idle, dies_before_notice, keys) = Default::default();
        let (public_keys, publisher, spool_setting, spooled, subscriber, durable, messages) = Default::default();
        Self {
            agent,
            runs,
            deliveries,
            is_stopped,
            is_idle,
            invite: None,
            is_joining: false,
            ended_nodes: Vec::new(),
            dies_before_notice,
            keys,
            prefix_keys: Vec::new(),
            max_lanes: usize::MAX,
            public_keys,
            stream,
            publisher,
            spool_setting,
            spooled,
            subscriber,
            durable,
            messages,
        }
    }

    /// Offers an event, and begins a run if there is none. Returns false if the run is not ready for it.
    pub(crate) fn publish(&mut self, event: &Event, env: &mut Environment) -> Result<bool, PublishError> {
        let (false, Some(snapshot)) =
            (self.is_stopped || self.is_idle || self.is_joining, self.agent.usable_snapshot(env))
        else {
            return Ok(false);
        };
        if self.publisher.as_ref().is_none_or(Publisher::is_finished) {
            if self.agent.is_behind_recovery() {
                return Ok(false);
            }
            let mut publisher = Publisher::begin(&self.agent, self.stream, snapshot, env)?;
            publisher.machine.set_max_lanes(self.max_lanes);
            self.runs.push(RunRecord::new(publisher.machine.report().run));
            self.publisher = Some(publisher);
        }
        let (Some(publisher), Some(record)) = (&mut self.publisher, self.runs.last_mut()) else { unreachable!() };
        publisher.publish(event, record, self.agent.now(env))
    }

    /// Verifies a batch with any keys that this member has had.
    pub(crate) fn verify<'a>(&self, batch: &'a Batch, authenticators: &Authenticators) -> Option<VerifiedBatch<'a>> {
        let (identity, mut known) = (&self.agent.identity, self.public_keys.borrow_mut());
        let check =
            |public: &PublicKeys, pair_key: &_| batch.verify_as_reader(public, Some(pair_key), authenticators).ok();
        if let Some(instance) = &identity.instance {
            let present = identity.signing_keys.own_pair_key();
            return [&present]
                .into_iter()
                .chain(&self.ended_nodes)
                .find_map(|key| check(&instance.shared.authority, key));
        }
        let with_held = |keys: &SigningKeys| {
            let pair_key = keys.own_pair_key();
            if known.iter().all(|(other, _)| *other != pair_key) {
                known.push((pair_key.clone(), keys.public()));
            }
            check(&known.iter().find(|(other, _)| *other == pair_key)?.1, &pair_key)
        };
        let mut erased = identity.erased_signing_keys().iter();
        identity
            .held_signing_keys()
            .find_map(with_held)
            .or_else(|| erased.find_map(|keys| check(&keys.public, &keys.own_pair_key)))
    }

    /// Whether it has a run that could go on.
    pub(crate) fn is_publishing(&self) -> bool {
        self.publisher.as_ref().is_some_and(|publisher| !publisher.is_finished())
    }

    pub(crate) fn end_run(&mut self) {
        self.publisher.iter_mut().for_each(|publisher| publisher.is_ending = true);
    }

    /// Starts a subscription. With no position, it is from now by the member's own clock.
    pub(crate) fn subscribe(&mut self, position: Option<Position>, selection: Selection, paths: u8, env: &Environment) {
        self.durable = Some(DurableSubscription { selection, paths, position, covered: self.deliveries.len() });
        self.subscriber = None;
        self.resume(env);
    }

    /// Whether its subscription has committed its place in the log.
    pub(crate) fn is_placed(&self) -> bool {
        self.durable.as_ref().and_then(|durable| durable.position.as_ref()).is_some_and(Position::is_placed)
    }

    /// The last position that its subscription committed.
    pub(crate) fn position(&self) -> Option<&Position> {
        self.durable.as_ref()?.position.as_ref()
    }

    /// Starts the subscription from its last commit, unless it is running, or the member has no grant.
    fn resume(&mut self, env: &Environment) {
        if let (None, Some(durable)) = (&self.subscriber, &mut self.durable) {
            self.subscriber = Subscriber::resume(&self.agent, self.stream, durable, env);
        }
    }

    pub(crate) fn copy_home(&self) -> HomeCopy {
        HomeCopy {
            home: self.agent.home.clone(),
            keys: self.agent.identity.signing_keys.id(),
            durable: self.durable.clone(),
        }
    }

    /// Puts back a copy of the home. Call `restart` afterwards.
    pub(crate) fn restore_home(&mut self, HomeCopy { home, durable, .. }: HomeCopy) {
        (self.agent.home, self.durable) = (home, durable);
    }

    pub(crate) fn expiry(&self, env: &Environment) -> Option<Expiry> {
        self.subscriber.as_ref()?.machine.check(self.agent.now(env)).err()
    }

    pub(crate) fn drop_connections(&mut self) {
        self.publisher.iter_mut().for_each(Publisher::drop_connections);
        self.subscriber.iter_mut().for_each(Subscriber::drop_connections);
    }

    pub(crate) fn stall_extra_paths(&mut self, until: Time) {
        self.subscriber.iter_mut().for_each(|subscriber| subscriber.stall_extra_paths(until));
    }

    /// Kills the process and starts it again. The run is abandoned, and the subscription resumes from its last commit.
    pub(crate) fn restart(&mut self, authority: &mut Authority, env: &Environment) {
        self.agent.restart(authority, env);
        self.is_joining = self.invite.is_some();
        (self.publisher, self.spooled, self.subscriber, self.messages, self.is_idle) = Default::default();
        self.durable.iter().for_each(|durable| self.deliveries.truncate(durable.covered));
    }

    pub(crate) fn step(&mut self, authority: &mut Authority, env: &mut Environment) {
        if self.is_stopped || self.is_idle {
            return;
        }
        if let Some(invite) = self.invite.as_ref().filter(|_| self.is_joining) {
            let ended = self.agent.identity.signing_keys.own_pair_key();
            let Some(()) = self.agent.join_again(invite, authority, env) else { return };
            self.ended_nodes.push(ended);
            self.is_joining = false;
        }
        let (report, messages) = (self.report(), std::mem::take(&mut self.messages));
        if let Some((snapshot, is_answer)) = self.agent.step(report, messages, authority, env) {
            self.publisher.iter_mut().for_each(|publisher| publisher.update(&self.agent, &snapshot, env));
            self.subscriber.iter_mut().for_each(|subscriber| subscriber.update(&snapshot, is_answer));
            let keys = snapshot.config.streams.iter().flat_map(|access| &access.read).flat_map(|read| &read.keys);
            self.keys.extend(keys.filter(|held| held.key.is_some()).map(|key| ((key.view, key.version), key.clone())));
            for secret in HeldSecret::all_in(&snapshot) {
                (!self.prefix_keys.contains(&secret)).then(|| self.prefix_keys.push(secret));
            }
        }
        self.resume(env);
        self.step_spool(env);
        if let (Some(publisher), Some(record)) = (&mut self.publisher, self.runs.last_mut()) {
            self.messages.extend(publisher.step(&mut self.agent, record, env));
        }
        if let (Some(subscriber), Some(durable)) = (&mut self.subscriber, &mut self.durable)
            && subscriber.step(&mut self.agent, durable, &mut self.deliveries, self.dies_before_notice, env)
                == Survival::Killed
        {
            self.dies_before_notice = false;
            self.restart(authority, env);
        }
    }

    /// Gives its spool an event, and returns whether that had room. `None` if the spool is not ready for it.
    pub(crate) fn spool(&mut self, event: Event, env: &Environment) -> Option<bool> {
        let (spooled, now) = (self.spooled.as_mut().filter(|spooled| spooled.machine.is_ready())?, self.agent.now(env));
        Some(spooled.machine.push(event.with_time(now), now).is_ok())
    }

    /// How many events its spool has yet to get acknowledged.
    pub(crate) fn pending_events(&self) -> usize {
        self.spooled.as_ref().map_or(0, |spooled| spooled.machine.pending_events(0) as usize)
    }

    pub(crate) fn spool_disk(&self) -> Option<&MemoryDisk> {
        self.spool_setting.as_ref().map(|(disk, _)| disk)
    }

    /// Does what the client library's tasks for a spool would.
    fn step_spool(&mut self, env: &mut Environment) {
        let Some(setting) = &self.spool_setting else { return };
        self.spooled = self.spooled.take().or_else(|| Spooled::open(setting, &self.agent, self.stream, env));
        let (Some(spooled), now) = (&mut self.spooled, self.agent.now(env)) else { return };
        spooled.write(self.agent.snapshot().and_then(|own| own.stream(self.stream)?.publish.as_ref()), now, env);
        self.publisher.take_if(|publisher| !spooled.feed(publisher, now));
        if self.publisher.is_none()
            && spooled.settle(&self.agent, self.stream, env)
            && let Some(snapshot) = self.agent.usable_snapshot(env)
        {
            self.publisher = Publisher::begin(&self.agent, self.stream, snapshot, env).ok();
            self.runs.extend(self.publisher.iter().map(|publisher| RunRecord::new(publisher.machine.report().run)));
        }
    }

    fn report(&self) -> Report {
        let running = self.publisher.iter().map(|publisher| &publisher.machine).filter(|machine| !machine.is_stopped());
        let (stream, need) = (self.stream, RouteRequirements::default());
        let subscription =
            |_| SubscriptionReport { foreign_messages: 0, stream, stack: None, key: None, need, paths: Vec::new() };
        Report {
            publishing: running.map(|machine| machine.report()).collect(),
            subscribing: self.subscriber.iter().map(subscription).collect(),
            ..Report::default()
        }
    }
}
