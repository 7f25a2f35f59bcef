//! A storm in a mesh, whose peers come, go, freeze and lie.

use std::time::Duration;

use sealbus_model::{Action, Time};
use sealbus_proto::mesh::MeshMachine;
use sealbus_proto::wire::management::Report;
use sealbus_proto::wire::mesh::Strategy;

use super::choices::{STACKS, pick, with_stack};
use super::deliveries::{DeliveryCheck, Guarantee};
use super::model::{Model, ModelFilter, ModelGrant, Published, require_sealed};
use super::report::StormReport;
use crate::mesh::{Behaviour, Mesh, ProcessId};

const READERS: [&str; 7] = ["ada", "bo", "cy", "di", "ed", "flo", "gus"];
const ROUNDS: usize = 10;
/// How long before or after a change of policy an event may fall under either version.
const SPREAD: Duration = Duration::from_secs(1);

/// A subscriber in a mesh storm, and what it can expect.
struct Subscriber {
    member: &'static str,
    process: ProcessId,
    filter: ModelFilter,
    /// The id of the first event that was published after it joined.
    first_id: usize,
    guarantee: Guarantee,
}

/// The state of a storm in mesh mode.
struct MeshStorm<'a> {
    mesh: Mesh,
    model: Model,
    report: &'a mut StormReport,
    source: ProcessId,
    subscribers: Vec<Subscriber>,
    /// When each event was published, by id.
    published_at: Vec<Time>,
    /// When the policy last changed, and what it had been.
    changed: (Time, u64),
    /// Whether some peer has died, frozen, lied or been revoked.
    has_failed_peer: bool,
}

pub(super) fn run(seed: u64, report: &mut StormReport) -> Result<(), String> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let strategy = pick(&mut rng, &[Strategy::Flooding, Strategy::MultiCredential]);
    let epoch = Duration::from_secs(pick(&mut rng, &[15, 3600]));
    let mut mesh = Mesh::new(seed, &["kv=int:0..4"], |options| {
        (options.mesh.strategy, options.mesh.epoch) = (Some(strategy), Some(epoch));
    });
    report.note(mesh.now(), "mesh mode", (strategy, epoch));
    mesh.grant("meter", Action::Publish, "");
    mesh.tapped = Some(Vec::new());
    let source = mesh.begin_run("meter");
    let (model, subscribers, published_at) = Default::default();
    let mut storm = MeshStorm {
        mesh,
        model,
        report,
        source,
        subscribers,
        published_at,
        changed: (Time::MIN, 0),
        has_failed_peer: false,
    };
    (0..4).for_each(|_| storm.add_subscriber());
    for _ in 0..ROUNDS {
        storm.publish_burst();
        storm.inject_fault();
    }
    storm.finish_run();
    storm.mesh.run_for(Duration::from_secs(50));
    let MeshStorm { mesh, model, report, subscribers, has_failed_peer, .. } = storm;
    for Subscriber { member, process, filter, first_id, guarantee } in subscribers {
        let guarantee = if has_failed_peer { guarantee.max(Guarantee::LossReported) } else { guarantee };
        let (deliveries, span) = (&mesh.deliveries(process), first_id..usize::MAX);
        DeliveryCheck { member, filter: &filter, deliveries, guarantee, span, is_by_cell: true, is_late: false }
            .check(&model, report)?;
    }
    mesh.tapped.iter().flatten().try_for_each(|(.., frame)| require_sealed(frame))
}

impl MeshStorm<'_> {
    fn note(&mut self, kind: &'static str, detail: impl std::fmt::Debug) {
        self.report.note(self.mesh.now(), kind, (detail, self.policy(), self.model.published.len()));
    }

    fn policy(&self) -> u64 {
        self.mesh.state().stream(self.mesh.stream()).expect("the stream").policy
    }

    /// Changes the policy, lets recent events fall under the new version too, and returns that version.
    fn change(&mut self, act: impl FnOnce(&mut Mesh)) -> u64 {
        let (now, before) = (self.mesh.now(), self.policy());
        act(&mut self.mesh);
        self.changed = (now, if now < self.changed.0 + SPREAD { self.changed.1 } else { before });
        let policy = self.policy();
        let recent = self.model.published.iter_mut().zip(&self.published_at).filter(|(_, at)| now < **at + SPREAD);
        recent.for_each(|(published, _)| published.policies = *published.policies.start()..=policy);
        policy
    }

    fn grant(&mut self, member: &'static str) {
        let (grant, replace) = (ModelGrant::indexable(self.mesh.rng()), self.mesh.rng().bool());
        let policy = self.change(|mesh| {
            mesh.try_grant(member, Action::Subscribe, grant.scope(), replace).expect("the index can express it");
        });
        self.note("grant", (member, &grant, replace));
        self.model.grant(member, policy, grant, replace);
    }

    fn add_subscriber(&mut self) {
        let (member, filter) = (READERS[self.subscribers.len()], ModelFilter::random(self.mesh.rng()));
        self.grant(member);
        let process = self.mesh.subscribe(member, &filter.text());
        self.note("subscription", (member, &filter));
        let first_id = self.model.published.len();
        self.subscribers.push(Subscriber { member, process, filter, first_id, guarantee: Guarantee::Complete });
    }

    fn publish_burst(&mut self) {
        for _ in 0..self.mesh.rng().u8(2..12) {
            let reading = self.model.next_reading(self.mesh.rng());
            self.mesh.publish(self.source, reading.event()).expect("it has a grant");
            let mut report = Report::default();
            self.mesh.source(self.source).describe(&mut report);
            let (now, run) = (self.mesh.now(), report.publishing[0].run);
            let policies = if now < self.changed.0 + SPREAD { self.changed.1 } else { self.policy() }..=self.policy();
            self.model.published.push(Published { reading, run, policies, is_owed: false });
            self.published_at.push(now);
            let pause = pick(self.mesh.rng(), &[0, 10, 100, 900]);
            self.mesh.run_for(Duration::from_millis(pause));
        }
    }

    fn finish_run(&mut self) {
        self.mesh.finish(self.source);
        self.model.published.iter_mut().for_each(|published| published.is_owed = true);
    }

    fn inject_fault(&mut self) {
        let index = self.mesh.rng().usize(..self.subscribers.len());
        let Subscriber { member, process, guarantee, .. } = self.subscribers[index];
        let kind = match self.mesh.rng().u8(..12) {
            0 | 1 if self.subscribers.len() < READERS.len() => return self.add_subscriber(),
            2 | 3 if self.model.has_grant(member) => return self.grant(member),
            4 if self.model.has_grant(member) => {
                let policy = self.change(|mesh| mesh.revoke(member));
                self.model.revoke(member, policy);
                self.subscribers[index].guarantee = Guarantee::SafetyOnly;
                "revoked reader"
            }
            5 => {
                self.change(|mesh| mesh.change(|draft, stream| draft.rotate(stream)).expect("the stream"));
                "rotation"
            }
            6 => {
                let options = with_stack(pick(self.mesh.rng(), &STACKS[..3]));
                self.change(|mesh| {
                    _ = mesh.change(|draft, stream| draft.set_stream(stream, &options)).expect("built in")
                });
                "stack"
            }
            7 => {
                self.finish_run();
                self.source = self.mesh.begin_run("meter");
                "new run"
            }
            8 if guarantee != Guarantee::SafetyOnly => {
                self.mesh.kill(process);
                self.subscribers[index].guarantee = Guarantee::SafetyOnly;
                "peer dies"
            }
            9.. if guarantee != Guarantee::SafetyOnly => {
                let behaviours = [
                    ("peer freezes", Behaviour::Frozen),
                    ("peer drops batches", Behaviour::DropsBatches),
                    ("peer drops all", Behaviour::DropsAll),
                    ("peer repeats", Behaviour::Repeats),
                    ("peer corrupts", Behaviour::Corrupts),
                ];
                let (kind, behaviour) = pick(self.mesh.rng(), &behaviours);
                self.mesh.set_behaviour(process, behaviour);
                self.subscribers[index].guarantee =
                    if behaviour == Behaviour::Frozen { Guarantee::SafetyOnly } else { guarantee };
                kind
            }
            _ => return,
        };
        self.has_failed_peer |= kind.starts_with("peer") || kind == "revoked reader";
        self.note(kind, member);
    }
}
