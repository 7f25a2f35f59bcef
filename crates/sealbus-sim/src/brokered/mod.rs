//! One stream in broker mode, on a clock that ticks, with a record of all that the broker's host could see.

mod connection;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::DerefMut;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sealbus_authority::{BrokerOptions, Draft, GrantRequest, Observation, State, StreamOptions};
use sealbus_crypto::Entropy;
use sealbus_crypto::batch::Batch;
use sealbus_model::{
    Action, Event, FixedBytes, NodeId, Principal, RunId, Scope, StreamId, StreamName, Time, TrafficShape,
};
use sealbus_proto::broker::{Broker, Enclave};
use sealbus_proto::publish::{PublisherRun, RunLedger, SigningContext};
use sealbus_proto::relay::{Ingested, Ingress, LogHandle, StreamRelay};
use sealbus_proto::subscribe::Position;
use sealbus_proto::wire;
use sealbus_proto::wire::attest::{AttestationClaim, Platform, VerifiedEvidence};
use sealbus_proto::wire::data::RelayError;
use sealbus_proto::wire::enrol::{Identity, Invite, NodeKind};
use sealbus_proto::wire::partner::{FederationUpdate, ReportContent, SharedBroker, SharedMember, StreamReport};
use sealbus_proto::wire::snapshot::Snapshot;

use crate::authority::Authority;
use crate::disk::MemoryDisk;
use crate::network::Environment;
use crate::run_record::RunRecord;

pub use connection::BrokerConnection;

const TICK: Duration = Duration::from_millis(50);
/// The id of the broker of the domain `clinic`.
const PEER_BROKER: NodeId = NodeId::from_bytes([0xb0; 16]);

/// A simulated domain `sim` with one stream in broker mode, the publisher `meter`, and the peer domain `clinic`.
pub struct BrokerWorld {
    /// Everything that the broker's host could observe, each with the tick on which it happened.
    pub trace: Vec<(u64, String)>,
    pub connections: Vec<BrokerConnection>,
    pub enclave: Enclave,
    /// Whether the host withholds the authority's snapshots from the broker.
    pub is_cut_off: bool,
    pub(crate) env: Environment,
    ticks: u64,
    authority: Authority,
    stream: (StreamId, StreamName),
    pub(crate) disk: MemoryDisk,
    /// The broker and its log. `None` while it is stopped.
    running: Option<(Broker, MemoryLog)>,
    meter: Identity,
    /// The publisher's run, if one has begun, and the broker's side of its connection, if it is connected.
    run: Option<(PublisherRun, Option<Ingress>)>,
    ledger: RunLedger,
    pub(crate) runs: Vec<RunRecord>,
    /// The invite with which `clinic` joined, and the federation update that it sends.
    peer: (Invite, FederationUpdate),
    members: BTreeMap<String, NodeId>,
}

/// The broker's log, on a disk in memory.
struct MemoryLog(RefCell<StreamRelay<MemoryDisk>>);

impl LogHandle for MemoryLog {
    type Disk = MemoryDisk;

    fn lock(&self) -> impl DerefMut<Target = StreamRelay<MemoryDisk>> {
        self.0.borrow_mut()
    }
}

impl BrokerWorld {
    /// Starts a world whose broker has attested on the `trusted` platform.
    pub fn new(seed: u64, options: &StreamOptions) -> Self {
        let mut env = Environment::new(seed);
        let mut authority = Authority::create_domain("sim", &mut env);
        let [meter, broker] = [("meter@sim", NodeKind::Member), ("broker@sim", NodeKind::Broker)]
            .map(|(name, kind)| authority.enrol(name.parse().expect("a valid name"), kind, &mut env));
        let invite = authority.invite("clinic@sim".parse().expect("a valid name"), NodeKind::Peer, [].into(), &mut env);
        let name = "broker@clinic".parse().expect("a valid name");
        let brokers = vec![SharedBroker {
            id: PEER_BROKER,
            name,
            platform: Platform::Sgx,
            keys: FixedBytes([0; 32]),
            until: Time::MAX,
            address: None,
        }];
        let stream: StreamName = "events@sim".parse().expect("a valid name");
        let broker_options =
            BrokerOptions { is_brokered: Some(true), accepts_trusted: Some(true), ..options.broker.clone() };
        let id = authority.change(&mut env, |draft| {
            draft.observe(&Observation::Listening { relay: broker.id, address: Some("broker:1".into()) });
            draft.add_stream(&stream, &StreamOptions { broker: broker_options, ..options.clone() })
        });
        let (trace, connections, disk, members) = Default::default();
        let mut this = Self {
            enclave: Enclave::new(broker, Platform::Trusted, &mut env),
            stream: (id.expect("valid options"), stream),
            peer: (invite, FederationUpdate { brokers, ..FederationUpdate::default() }),
            is_cut_off: false,
            ticks: 0,
            running: None,
            run: None,
            ledger: RunLedger::default(),
            runs: Vec::new(),
            trace,
            connections,
            env,
            authority,
            disk,
            meter,
            members,
        };
        this.grant("meter", Action::Publish, Scope::default(), false);
        this.start_broker();
        this
    }

    pub fn now(&self) -> Time {
        self.env.now
    }

    pub fn state(&self) -> &State {
        &self.authority.state
    }

    pub fn stream(&self) -> StreamId {
        self.stream.0
    }

    /// The snapshot that the authority would send the broker's host. The sealed provisioning bundle is inside it.
    pub fn outer_snapshot(&self) -> Snapshot {
        self.state().snapshot(self.enclave.identity().id, self.now()).expect("it has joined")
    }

    /// Commits a change at the authority, and hands out the new snapshots.
    pub fn change<T>(&mut self, decide: impl FnOnce(&mut Draft<'_>) -> T) -> T {
        let outcome = self.authority.change(&mut self.env, decide);
        self.hand_out_snapshots();
        outcome
    }

    /// Enrols a member. A name that ends in `@clinic` joins the peer domain.
    pub fn add_member(&mut self, name: &str, roles: &[&str]) {
        let roles = roles.iter().map(|role| role.parse().expect("a valid role")).collect();
        let (id, full_name) = (NodeId::from_bytes(self.env.id()), name.parse().expect("a name with its domain"));
        if name.ends_with("@clinic") {
            let keys = Identity::generate(&self.peer.0, &mut self.env).public_keys();
            self.peer.1.members.push(SharedMember {
                id,
                name: full_name,
                roles,
                keys: Some(keys),
                at: [].into(),
                first_node: None,
            });
            let (link, update) = (self.peer.0.id, self.peer.1.clone());
            self.change(|draft| draft.import_update(link, Some(&update)));
            self.members.insert(name.into(), id);
        } else {
            let identity = self.authority.enrol_with(full_name, NodeKind::Member, roles, &mut self.env);
            self.members.insert(name.into(), identity.id);
            self.hand_out_snapshots();
        }
    }

    pub fn grant(&mut self, who: &str, action: Action, scope: Scope, replace: bool) {
        let (who, stream) =
            (Principal::parse_in(who, self.state().domain()).expect("a valid name"), self.stream.1.clone());
        let request = GrantRequest { who, action, stream, scope, until: None, history: false, pin: None, replace };
        self.change(|draft| draft.grant(request)).expect("a grant that is allowed");
    }

    /// Adds a connection for a member, and returns its index in `connections`.
    pub fn subscribe(&mut self, member: &str, start: Position, filter: &str) -> usize {
        let id = self.members[member];
        let parties = [if member.ends_with("@clinic") { self.peer.1.brokers[0].process() } else { id }, id];
        self.connections.push(BrokerConnection::new(parties, start, crate::scope(filter, "").filter, self.shape()));
        self.connections.len() - 1
    }

    /// Gives the publisher an event, and begins a run if there is none. That takes a running broker.
    pub fn publish(&mut self, event: Event) {
        assert!(self.try_publish(event), "no run can begin");
    }

    pub(crate) fn try_publish(&mut self, event: Event) -> bool {
        self.run.is_none().then(|| self.begin_run());
        let (now, Some((machine, _)), Some(record)) = (self.now(), &mut self.run, self.runs.last_mut()) else {
            return false;
        };
        machine.publish(event.clone(), now).expect("an event that is allowed");
        record.note_accepted(event, machine.report().policy, 0);
        true
    }

    fn begin_run(&mut self) -> Option<()> {
        let (now, run, meter) = (self.now(), RunId::from_bytes(self.env.id()), self.meter.id);
        let offer = self.running.as_ref()?.1.lock().offer_for(meter, now).expect("a grant");
        let snapshot = self.authority.state.snapshot(meter, now).expect("it has joined");
        let keys = SigningContext::new(self.meter.signing_keys.clone(), None);
        let mut machine =
            PublisherRun::begin(meter, keys, run, self.stream.0, (&snapshot, None), now).expect("a grant");
        machine.handle_offer(self.enclave.identity().id, offer, &snapshot, now).expect("it has the newest policy");
        machine.start(&mut self.ledger, now);
        self.runs.push(RunRecord::new(run));
        self.run = Some((machine, None));
        let first = self.seal();
        self.serve(first);
        self.report_run(true)
    }

    /// Records the run in the publisher's home, and tells the authority of it.
    fn report_run(&mut self, is_connected: bool) -> Option<()> {
        let (machine, _) = self.run.as_ref()?;
        machine.record(&mut self.ledger);
        let content = ReportContent::Run { report: machine.report(), is_connected };
        let report = StreamReport { reporter: self.meter.id, stream: self.stream.0, content };
        self.authority.change(&mut self.env, |draft| draft.observe(&Observation::StreamReport(report)));
        Some(())
    }

    /// Kills the publisher, as `kill -9` would.
    pub(crate) fn abandon_run(&mut self) {
        self.report_run(false);
        self.run = None;
    }

    /// Disconnects the publisher while `meanwhile` runs. Its run continues afterwards.
    pub fn with_publisher_away<T>(&mut self, meanwhile: impl FnOnce(&mut Self) -> T) -> T {
        let run = self.run.take();
        let outcome = meanwhile(self);
        self.run = run.map(|(machine, _)| (machine, None));
        self.hand_out_snapshots();
        outcome
    }

    pub fn run_for(&mut self, duration: Duration) {
        for _ in 0..duration.as_millis() / TICK.as_millis() {
            (self.ticks, self.env.now) = (self.ticks + 1, self.env.now + TICK);
            let batches = self.seal();
            self.serve(batches);
            let Some((core, store)) = &mut self.running else { continue };
            if store.lock().deadline() <= self.env.now {
                store.lock().handle_tick(self.env.now);
            }
            if core.wants_ticks(self.env.now) {
                core.handle_tick(store, self.env.now);
            }
            for (index, connection) in self.connections.iter_mut().enumerate() {
                let id = (self.ticks << 20) + index as u64;
                let seen = connection.tick(id, core, store, self.env.now);
                self.trace.extend(seen.into_iter().map(|what| (self.ticks, format!("connection {index}: {what}"))));
            }
            let operations = std::mem::take(&mut self.disk.0.borrow_mut().reads);
            self.trace.extend(operations.into_iter().map(|read| (self.ticks, format!("disk: read {read:?}"))));
        }
    }

    /// Advances the clock by a millisecond, and returns the batches that the publisher then sends.
    pub fn seal(&mut self) -> Vec<Bytes> {
        self.env.now = self.env.now + Duration::from_millis(1);
        let (broker, now) = (self.enclave.identity().id, self.now());
        let Some((machine, ingress)) = self.run.as_mut().filter(|_| self.running.is_some()) else { return Vec::new() };
        ingress.is_none().then(|| machine.handle_connected(broker));
        let note = |batch: &Bytes| self.runs.last_mut().into_iter().for_each(|record| record.note_sent(batch));
        std::iter::from_fn(|| machine.poll_send(broker, now)).inspect(note).collect()
    }

    /// Has the broker store and acknowledge these batches, and do all the matching that it then can.
    pub fn serve(&mut self, batches: Vec<Bytes>) {
        let now = self.now();
        let Some((core, store)) = &mut self.running else { return };
        if let Some((machine, ingress)) = &mut self.run {
            let mut log = store.lock();
            let ingress = ingress.get_or_insert_with(|| log.accept_publisher(self.meter.id, now).expect("a grant"));
            for batch in batches {
                self.trace.push((self.ticks, format!("publisher: in {}", batch.len())));
                write_all(&mut log, now);
                let taken = log.ingest(ingress, Batch::decode(batch).expect("a real batch"), now);
                assert!(matches!(taken, Ok(Ingested::Taken)), "{taken:?}");
            }
            write_all(&mut log, now);
            if let Some(batch) = log.poll_acknowledgement(ingress).expect("the disk is not full") {
                machine.handle_acknowledgement(self.enclave.identity().id, batch, now);
                self.runs
                    .last_mut()
                    .into_iter()
                    .for_each(|record| record.acknowledged = machine.acknowledged_events() as usize);
                self.trace.push((self.ticks, format!("publisher: acknowledged {batch}")));
            }
        }
        while core.step(store, now).expect("its lease holds") {}
    }

    /// Gives the broker an encoded change of filters from this connection.
    pub fn request(&mut self, connection: usize, message: &[u8]) {
        let (core, store) = self.running.as_mut().expect("the broker runs");
        self.connections[connection].request(wire::decode(message).expect("a change"), core, store);
    }

    /// How many subscriptions have caught up, and so share the broker's one cursor at the end of the log.
    pub fn live_subscriptions(&self) -> usize {
        self.running.as_ref().map_or(0, |(core, _)| core.live_subscriptions())
    }

    /// Kills the broker, as `kill -9` would. Its next process runs on `platform`, with new keys.
    pub fn stop_broker(&mut self, platform: Platform) {
        self.running = None;
        self.run.iter_mut().for_each(|(_, ingress)| *ingress = None);
        self.connections.iter_mut().for_each(BrokerConnection::hang_up);
        self.enclave = Enclave::new(self.enclave.identity().clone(), platform, &mut self.env);
    }

    pub fn start_broker(&mut self) {
        let claim = self.challenge();
        self.answer(&claim, Ok(None)).expect("a trusted broker passes");
    }

    /// Has the authority challenge the broker to attest, and returns the broker's claim.
    pub fn challenge(&mut self) -> AttestationClaim {
        let (broker, token) = (self.enclave.identity().id, FixedBytes(self.env.id()));
        self.change(|draft| draft.observe(&Observation::Challenge { broker, token }));
        let outer = self.outer_snapshot();
        self.enclave.admit(&outer, self.env.now);
        self.enclave.claim(outer.config.provisioning.as_ref().expect("it is a broker")).expect("it has been challenged")
    }

    /// Gives the authority a claim, with `proof` as the result of verifying its evidence. The error is the authority's
    /// reason for refusing it.
    pub fn answer(
        &mut self,
        claim: &AttestationClaim,
        proof: Result<Option<VerifiedEvidence>, String>,
    ) -> Result<(), String> {
        let broker = self.enclave.identity().id;
        self.change(|draft| draft.observe(&Observation::Verified { broker, claim: claim.clone().into(), proof }));
        self.state().attestation(broker).and_then(|known| known.failure.clone()).map_or(Ok(()), Err)
    }

    /// Copies the broker's disk, and returns a function that restores the copy.
    pub fn copy_disk(&self) -> impl FnOnce() + use<> {
        self.disk.copy()
    }

    fn shape(&self) -> Option<TrafficShape> {
        self.state().stream(self.stream.0)?.settings.broker?.mode.shape
    }

    /// Gives the publisher and the broker their current snapshots. The broker starts, updates or stops to match.
    pub fn hand_out_snapshots(&mut self) {
        let (now, outer) = (self.now(), self.outer_snapshot());
        if let Some((machine, _)) = &mut self.run {
            machine.update(&self.authority.state.snapshot(self.meter.id, now).expect("it has joined"), now);
        }
        if self.is_cut_off {
            return;
        }
        let sealed = outer.config.provisioning.as_ref().and_then(|provisioning| provisioning.bundle.as_ref().ok());
        self.trace
            .push((self.ticks, format!("authority: bundle {:?}", sealed.map(|sealed| wire::encode(sealed).len()))));
        let bundle = Arc::new(self.enclave.admit(&outer, now));
        let Some(policy) =
            bundle.config.broker_assignment.as_ref().and_then(|assigned| assigned.broker_policies.first())
        else {
            return self
                .running
                .take()
                .into_iter()
                .for_each(|(core, store)| core.close(RelayError::NotCarried, &store));
        };
        let assignment = &bundle.config.carried[0];
        if let Some((core, store)) = &mut self.running {
            store.lock().update(assignment, &bundle);
            return core.update(&bundle, policy, store, now);
        }
        let log = StreamRelay::open(self.disk.clone(), FixedBytes(self.env.id()), assignment.stream.id);
        let store = MemoryLog(log.expect("the disk can be read").into());
        store.lock().update(assignment, &bundle);
        let core = Broker::open(self.enclave.identity().id, &bundle, policy, None, &store, now)
            .expect("a valid broker policy");
        self.running = Some((core, store));
    }
}

/// Does all the work that a log has for its disk.
fn write_all(log: &mut StreamRelay<MemoryDisk>, now: Time) {
    while let Some(job) = log.poll_write(now) {
        log.handle_written(job.run()).expect("the disk is not full");
    }
}
