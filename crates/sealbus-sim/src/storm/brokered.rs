//! A storm in broker mode, with a host that cuts connections, withholds snapshots and tampers with the log.

use std::time::Duration;

use sealbus_authority::{BrokerOptions, StreamOptions};
use sealbus_model::{Action, Principal};
use sealbus_proto::subscribe::Position;
use sealbus_proto::wire::attest::Platform;

use super::choices::{STACKS, pick, with_stack};
use super::deliveries::{DeliveryCheck, Guarantee};
use super::model::{Model, ModelFilter, ModelGrant, require_sealed};
use super::report::StormReport;
use crate::BrokerWorld;
use crate::names::name;

/// The readers, in the order of their connections.
const READERS: [&str; 4] = ["ada@sim", "bo@sim", "cy@sim", "nurse@clinic"];
const ROUNDS: usize = 30;

/// The state of a storm in broker mode.
struct BrokerStorm<'a> {
    world: BrokerWorld,
    model: Model,
    report: &'a mut StormReport,
    /// Whether this storm may roll the log back, and so lose events.
    may_lose: bool,
    /// What each reader can still expect.
    guarantees: [Guarantee; READERS.len()],
    /// A function that restores an earlier copy of the disk, to call at the next crash.
    disk_copy: Option<Box<dyn FnOnce()>>,
}

pub(super) fn run(seed: u64, report: &mut StormReport) -> Result<(), String> {
    // The shape is so narrow that reports are held back, and wide enough that nothing overflows.
    let shape = fastrand::Rng::with_seed(!seed).bool().then(|| "256B@20Hz".parse().expect("a valid shape"));
    let broker = BrokerOptions { shape: Some(shape), ..BrokerOptions::default() };
    let mut world = BrokerWorld::new(seed, &StreamOptions { broker, ..StreamOptions::default() });
    let may_lose = world.env.rng.bool();
    report.note(world.now(), "broker mode", (may_lose, shape));
    let guarantees = [Guarantee::CompleteWithoutNotices; READERS.len()];
    let mut storm = BrokerStorm { world, model: Model::default(), report, may_lose, guarantees, disk_copy: None };
    let filters = READERS.map(|reader| {
        storm.world.add_member(reader, &[]);
        storm.grant(reader);
        let filter = ModelFilter::random(&mut storm.world.env.rng);
        storm.world.subscribe(reader, Position::from_start(), &filter.text());
        filter
    });
    storm.world.run_for(Duration::from_secs(1));
    for _ in 0..ROUNDS {
        storm.publish_burst();
        storm.inject_fault();
    }
    storm.heal();
    storm.world.run_for(Duration::from_secs(40));
    storm.model.take_acknowledgements(&storm.world.runs);
    storm.model.take_policies(&storm.world.runs)?;
    let BrokerStorm { world, model, report, guarantees, .. } = storm;
    for (index, member) in READERS.into_iter().enumerate() {
        let (filter, deliveries) = (&filters[index], &world.connections[index].deliveries);
        let guarantee = if model.has_grant(member) { guarantees[index] } else { Guarantee::SafetyOnly };
        DeliveryCheck { member, filter, deliveries, guarantee, span: 0..usize::MAX, is_by_cell: false, is_late: false }
            .check(&model, report)?;
    }
    world.disk.0.borrow().files.values().try_for_each(|(bytes, _)| require_sealed(bytes))
}

impl BrokerStorm<'_> {
    fn note(&mut self, kind: &'static str, detail: impl std::fmt::Debug) {
        self.report.note(self.world.now(), kind, (detail, self.policy(), self.model.published.len()));
    }

    fn policy(&self) -> u64 {
        self.world.state().stream(self.world.stream()).expect("the stream").policy
    }

    fn grant(&mut self, reader: &str) {
        let (grant, replace) = (ModelGrant::random(&mut self.world.env.rng), self.world.env.rng.u8(..3) > 0);
        self.world.grant(reader, Action::Subscribe, grant.scope(), replace);
        self.note("grant", (reader, &grant, replace));
        self.model.grant(reader, self.policy(), grant, replace);
    }

    fn publish_burst(&mut self) {
        for _ in 0..self.world.env.rng.u8(1..12) {
            let reading = self.model.next_reading(&mut self.world.env.rng);
            if self.world.try_publish(reading.event()) {
                self.model.note_published(reading, &self.world.runs);
            }
        }
        let pause = pick(&mut self.world.env.rng, &[0, 50, 50, 100, 200, 1000, 6000]);
        self.world.run_for(Duration::from_millis(pause));
    }

    fn inject_fault(&mut self) {
        let index = self.world.env.rng.usize(..READERS.len());
        let (reader, stream) = (READERS[index], "events@sim".parse().expect("a valid name"));
        let kind = match self.world.env.rng.u8(..18) {
            0..3 => return self.grant(reader),
            3 if self.model.has_grant(reader) => {
                let who = Principal::Member(name(reader));
                self.world.change(|draft| draft.revoke_grants_of(&who, None)).expect("it has a grant");
                self.model.revoke(reader, self.policy());
                self.guarantees[index] = Guarantee::LossReported;
                "revoked reader"
            }
            4 => {
                self.world.change(|draft| draft.rotate(&stream)).expect("the stream");
                "rotation"
            }
            5 => {
                let options = with_stack(pick(&mut self.world.env.rng, &STACKS[..4]));
                self.world.change(|draft| draft.set_stream(&stream, &options)).expect("a built-in stack");
                "stack"
            }
            6 | 7 => {
                self.world.connections[index].is_stalled = true;
                "frozen member"
            }
            8 | 9 => {
                self.world.connections[index].hang_up();
                "lost connection"
            }
            10 => {
                self.world.is_cut_off = true;
                "withheld bundle"
            }
            11 => {
                self.world.abandon_run();
                "member crash"
            }
            12 | 13 => return self.restart_broker(),
            14 if self.may_lose => {
                self.disk_copy = Some(Box::new(self.world.copy_disk()));
                "copied log"
            }
            _ => {
                self.heal();
                "mended"
            }
        };
        self.note(kind, reader);
    }

    fn restart_broker(&mut self) {
        self.world.stop_broker(Platform::Trusted);
        self.world.disk.cut_power(&mut self.world.env.rng);
        self.note("broker crash", ());
        if let Some(restore) = self.disk_copy.take() {
            restore();
            self.guarantees.fill(Guarantee::LossReported);
            self.note("restored log", ());
        }
        self.publish_burst();
        self.world.is_cut_off = false;
        self.world.start_broker();
    }

    fn heal(&mut self) {
        self.world.connections.iter_mut().for_each(|connection| connection.is_stalled = false);
        self.world.is_cut_off = false;
        self.world.hand_out_snapshots();
    }
}
