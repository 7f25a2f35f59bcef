//! The real machines behind each step. Every outcome is kept, so that a step is run once however often it is reached.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use sealbus_authority::{GrantRequest, Observation, StreamOptions};
use sealbus_crypto::batch::Batch;
use sealbus_crypto::stack::Modules;
use sealbus_crypto::{Entropy, PublicKeys};
use sealbus_model::{Action, Event, FixedBytes, Principal, RunId, StreamId, StreamName, Time};
use sealbus_proto::publish::{PublisherRun, RunLedger, SigningContext};
use sealbus_proto::relay::StreamRelay;
use sealbus_proto::wire::enrol::{Identity, NodeKind};
use sealbus_proto::wire::management::Report;
use sealbus_proto::wire::snapshot::{HeldKey, Snapshot};

use super::steps::{Flaw, Reach, Step};
use crate::agent::{Agent, Home};
use crate::authority::{Authority, Backup};
use crate::disk::MemoryDisk;
use crate::names::{name, scope};
use crate::network::Environment;

pub(super) type DatabaseId = usize;
pub(super) type HomeId = usize;
pub(super) type KeysId = usize;

const SECRET: &str = r#"{"n":1,"hidden":true}"#;

/// Longer than any message takes.
const TURN: Duration = Duration::from_millis(200);

const PUBLISHER: usize = 0;
const RELAY: usize = 1;
const READER: usize = 2;

/// The domain's nodes, and every database, home and set of keys that a search has reached.
pub(super) struct Machines {
    flaw: Option<Flaw>,
    stream: (StreamId, StreamName),
    identities: Vec<Identity>,
    publisher_keys: PublicKeys,
    backup: Backup,
    databases: Vec<Backup>,
    homes: Vec<(Provenance, Home)>,
    home_ids: HashMap<Provenance, HomeId>,
    key_sets: Vec<Vec<HeldKey>>,
    changes: HashMap<(DatabaseId, Step), DatabaseId>,
    contacts: HashMap<(DatabaseId, HomeId, Reach), (DatabaseId, HomeId)>,
    given: HashMap<DatabaseId, KeysId>,
    runs: HashMap<(HomeId, HomeId), Run>,
    leaks: HashMap<(HomeId, HomeId, KeysId), bool>,
}

/// The databases from which the parts of a home came. Two homes with the same provenance behave alike.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Provenance {
    node: usize,
    lease: DatabaseId,
    heard: Option<DatabaseId>,
    recovery_copies: BTreeMap<Time, DatabaseId>,
    generation: u32,
}

/// The outcome of one run.
#[derive(Clone)]
pub(super) struct Run {
    pub(super) home: HomeId,
    /// Whether it took the narrowing from its relay.
    pub(super) has_heard: bool,
    pub(super) batches: Arc<[Batch]>,
}

impl Machines {
    pub(super) fn new(flaw: Option<Flaw>) -> Self {
        let (env, stream) = (&mut Environment::new(1), "events@sim".parse().expect("a valid name"));
        let mut authority = Authority::create_domain("sim", env);
        let nodes = [
            ("meter", NodeKind::Member),
            ("relay", NodeKind::Relay),
            ("eve", NodeKind::Member),
            ("bob", NodeKind::Member),
        ];
        let identities = Vec::from(nodes.map(|(node, kind)| authority.enrol(name(node), kind, env)));
        let id = authority.change(env, |draft| {
            draft.observe(&Observation::Listening { relay: identities[RELAY].id, address: Some("relay:1".into()) });
            draft.add_stream(&stream, &StreamOptions::default()).expect("valid options")
        });
        for (member, action) in [("meter", Action::Publish), ("eve", Action::Subscribe), ("bob", Action::Subscribe)] {
            authority.change(env, |draft| draft.grant(request(member, action, &stream, ""))).expect("a grant");
        }
        let backup = authority.back_up(env);
        let (home_ids, key_sets, changes, contacts, given, runs, leaks) = Default::default();
        let mut this = Self {
            homes: (0..=READER)
                .map(|node| (Provenance { node, ..Provenance::default() }, Home::new(&identities[node], &authority)))
                .collect(),
            databases: vec![authority.copy(env)],
            publisher_keys: identities[PUBLISHER].signing_keys.public(),
            stream: (id, stream),
            flaw,
            identities,
            backup,
            home_ids,
            key_sets,
            changes,
            contacts,
            given,
            runs,
            leaks,
        };
        for node in [PUBLISHER, RELAY] {
            this.homes[node].1 = this.converse(0, node, Reach::Everything).1;
            this.home_ids.insert(this.homes[node].0.clone(), node);
        }
        this
    }

    /// The first database, and the first homes of the publisher and the relay.
    pub(super) fn start(&self) -> (DatabaseId, [HomeId; 2]) {
        (0, [PUBLISHER, RELAY])
    }

    pub(super) fn is_recovering(&self, database: DatabaseId) -> bool {
        self.databases[database].state.is_recovering()
    }

    pub(super) fn has_narrowed_lease(&self, home: HomeId) -> bool {
        self.is_narrowed(self.homes[home].0.lease)
    }

    fn is_narrowed(&self, database: DatabaseId) -> bool {
        let who = Principal::Member(name("eve"));
        !self.databases[database].state.grants(Time::MIN).any(|grant| grant.who == who && grant.scope.fields.is_none())
    }

    /// An environment that no other step has.
    fn environment(&self) -> Environment {
        let mut env = Environment::new((self.databases.len() + self.homes.len() + self.contacts.len()) as u64 + 2);
        env.now = env.now + Duration::from_secs(10);
        env
    }

    /// Does what the operator asks.
    pub(super) fn change(&mut self, database: DatabaseId, step: Step) -> DatabaseId {
        // What follows a loss does not depend on what was lost.
        let database = if matches!(step, Step::Restore | Step::RollBack) { 0 } else { database };
        if let Some(known) = self.changes.get(&(database, step)) {
            return *known;
        }
        let (env, stream) = (&mut self.environment(), &self.stream.1);
        let mut authority = Authority::open(self.databases[database].clone(), env);
        match step {
            Step::Narrow => {
                authority.change(env, |draft| draft.grant(request("eve", Action::Subscribe, stream, "n")).map(drop))
            }
            Step::Revoke => authority.change(env, |draft| draft.revoke_node(&name("eve")).map(drop)),
            Step::Rotate => (0..3).try_for_each(|_| authority.change(env, |draft| draft.rotate(stream))),
            Step::Confirm => authority.change(env, |draft| draft.confirm_recovery()),
            Step::Restore => {
                authority.restore(self.backup.clone(), env);
                Ok(())
            }
            _ => {
                authority.roll_back(self.backup.clone(), env);
                Ok(())
            }
        }
        .expect("a step that is possible");
        self.databases.push(authority.copy(env));
        *self.changes.entry((database, step)).or_insert(self.databases.len() - 1)
    }

    pub(super) fn connect(&mut self, database: DatabaseId, home: HomeId, reach: Reach) -> (DatabaseId, HomeId) {
        if let Some(known) = self.contacts.get(&(database, home, reach)) {
            return *known;
        }
        let ((copy, new), (mut provenance, old)) = (self.converse(database, home, reach), self.homes[home].clone());
        let mut after = database;
        if copy.state.revision() != self.databases[database].state.revision() {
            after = self.databases.len();
            self.databases.push(copy);
        }
        let snapshot = |home: &Home| home.lease.as_ref().map(|lease| Arc::as_ptr(&lease.snapshot));
        provenance.lease = if snapshot(&new) == snapshot(&old) { provenance.lease } else { after };
        let replaced = new.recovery_copies.iter().filter(|(epoch, copy)| old.recovery_copies.get(epoch) != Some(copy));
        provenance.recovery_copies.extend(replaced.map(|(epoch, _)| (*epoch, after)));
        provenance.generation = new.pad.pad.generation();
        let outcome = (after, self.add_home(provenance, new));
        *self.contacts.entry((database, home, reach)).or_insert(outcome)
    }

    /// Runs one connection, and returns the database and the home after it.
    fn converse(&self, database: DatabaseId, home: HomeId, reach: Reach) -> (Backup, Home) {
        let (copy, (Provenance { node, .. }, saved)) = (self.databases[database].clone(), self.homes[home].clone());
        let env = &mut self.environment();
        let (mut authority, mut agent) =
            (Authority::open(copy, env), Agent::in_home(saved.clone(), self.identities[node].clone()));
        if node == PUBLISHER && self.flaw == Some(Flaw::ShowsNoHead) {
            agent = Agent::in_home(Home { lease: None, heard: None, ..saved.clone() }, agent.identity);
        }
        let report = Report { links: (node == RELAY).then(Vec::new), ..Report::default() };
        let turns = match reach {
            Reach::Opening => 2,
            Reach::Answers => 3,
            Reach::Everything => 5,
        };
        for turn in 0..turns {
            env.now = env.now + TURN;
            match turn % 2 {
                0 => drop(agent.step(report.clone(), Vec::new(), &mut authority, env)),
                _ => authority.step(env),
            }
        }
        (authority.copy(env), Home { lease: agent.home.lease.or(saved.lease), heard: saved.heard, ..agent.home })
    }

    fn add_home(&mut self, provenance: Provenance, home: Home) -> HomeId {
        *self.home_ids.entry(provenance.clone()).or_insert_with(|| {
            self.homes.push((provenance, home));
            self.homes.len() - 1
        })
    }

    /// The keys that `eve` gets if she connects, with the home that she had when she joined.
    pub(super) fn keys_given(&mut self, database: DatabaseId) -> KeysId {
        if !self.given.contains_key(&database) {
            let lease = self.converse(database, READER, Reach::Answers).1.lease;
            let rights = lease.iter().flat_map(|lease| &lease.snapshot.config.streams).flat_map(|access| &access.read);
            let keys: Vec<HeldKey> =
                rights.flat_map(|read| &read.keys).filter(|held| held.key.is_some()).cloned().collect();
            let id = self.key_sets.iter().position(|known| *known == keys).unwrap_or(self.key_sets.len());
            self.key_sets.extend((id == self.key_sets.len()).then_some(keys));
            self.given.insert(database, id);
        }
        self.given[&database]
    }

    /// Has the publisher take the relay's offer, and seal one event if it then may.
    pub(super) fn publish(&mut self, publisher: HomeId, relay: HomeId) -> Run {
        if let Some(known) = self.runs.get(&(publisher, relay)) {
            return known.clone();
        }
        let ((mut provenance, mut home), (Provenance { lease: offered, .. }, at_relay)) =
            (self.homes[publisher].clone(), self.homes[relay].clone());
        let [own, carried] = [&home, &at_relay].map(|home| home.lease.clone().expect("it has connected").snapshot);
        let (env, id) = (&mut self.environment(), self.identities[PUBLISHER].id);
        let relay_id = self.identities[RELAY].id;
        let assignment = &carried.config.carried[0];
        let mut log = StreamRelay::open(MemoryDisk::default(), FixedBytes(env.id()), assignment.stream.id)
            .expect("an empty disk");
        log.update(assignment, &carried);
        let offer = log.offer_for(id, env.now).expect("it has a grant");
        let (mut own, mut heard) = (Snapshot::clone(&own), home.heard.clone());
        if self.flaw == Some(Flaw::IgnoresLineage) {
            let rights = own.config.streams.iter_mut().flat_map(|access| &mut access.publish);
            rights
                .chain(heard.iter_mut().map(|heard| &mut heard.rights))
                .for_each(|rights| rights.lineage = Default::default());
        }
        let (keys, run) =
            (SigningContext::new(self.identities[PUBLISHER].signing_keys.clone(), None), RunId::from_bytes(env.id()));
        let mut machine = PublisherRun::begin(id, keys, run, self.stream.0, (&own, heard), env.now).expect("a grant");
        let taken = machine.handle_offer(relay_id, offer, &own, env.now);
        let has_heard = matches!(taken, Ok(Some(_))) && self.is_narrowed(offered);
        if taken.is_ok() {
            machine.start(&mut RunLedger::default(), env.now);
            machine.publish(Event::json(SECRET).expect("valid JSON"), env.now).expect("it has a grant");
            machine.end(env.now);
        }
        if let (Ok(Some(policy)), false) = (taken, self.flaw == Some(Flaw::ForgetsOffer)) {
            (home.heard, provenance.heard) = (Some(policy), Some(offered));
        }
        let sent = std::iter::from_fn(|| machine.poll_send(relay_id, env.now));
        let batches = sent.map(|batch| Batch::decode(batch).expect("its own batch")).collect();
        let run = Run { home: self.add_home(provenance, home), has_heard, batches };
        self.runs.entry((publisher, relay)).or_insert(run).clone()
    }

    /// Whether any of these keys opens the whole of an event that the publisher seals at this relay.
    pub(super) fn leaks(&mut self, publisher: HomeId, relay: HomeId, keys: KeysId) -> bool {
        if !self.leaks.contains_key(&(publisher, relay, keys)) {
            let run = self.publish(publisher, relay);
            self.leaks.insert((publisher, relay, keys), self.opens(keys, &run));
        }
        self.leaks[&(publisher, relay, keys)]
    }

    fn opens(&self, keys: KeysId, run: &Run) -> bool {
        let modules = Modules::default();
        let opens = |batch: &Batch, held: &HeldKey| {
            let header = batch.header();
            batch.chunks().find(|chunk| {
                (chunk.header().view, chunk.header().key_version) == (held.view, held.version)
                    && chunk.header().count > 0
            })?;
            let verified = batch.verify(&self.publisher_keys, &modules.authenticators(&held.stack).ok()?).ok()?;
            let key = held.key.as_ref()?.for_publisher(header.signer);
            let events =
                verified.open(held.view, &mut key.for_run(header.run, &modules.transforms(&held.stack).ok()?)).ok()?;
            Some(events[0].content() == SECRET.as_bytes())
        };
        run.batches.iter().any(|batch| self.key_sets[keys].iter().any(|held| opens(batch, held) == Some(true)))
    }
}

fn request(member: &str, action: Action, stream: &StreamName, fields: &str) -> GrantRequest {
    let (who, stream, scope) = (Principal::Member(name(member)), stream.clone(), scope("", fields));
    GrantRequest { who, action, stream, scope, until: None, history: false, pin: None, replace: true }
}
