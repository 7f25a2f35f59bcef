//! A storm in a mesh, whose peers come, go, freeze and lie.

use std::collections::BTreeSet;
use std::time::Duration;

use sealbus_model::{Action, Time};
use sealbus_proto::mesh::Machine;
use sealbus_proto::wire::management::Report;
use sealbus_proto::wire::mesh::Strategy;

use super::choices::{STACKS, pick, with_stack};
use super::deliveries::{Case, Standard};
use super::model::{Limit, Model, Published, Rows, require_sealed};
use super::report::Record;
use crate::mesh::{Conduct, Handle, Mesh};

const READERS: [&str; 7] = ["ada", "bo", "cy", "di", "ed", "flo", "gus"];
const ROUNDS: usize = 10;
/// A change of policy may apply to what is published within this of it.
const SPREAD: Duration = Duration::from_secs(1);

struct Subscriber {
    member: &'static str,
    node: Handle,
    filter: Rows,
    first_id: usize,
    standard: Standard,
}

struct Storm<'a> {
    mesh: Mesh,
    model: Model,
    record: &'a mut Record,
    source: Handle,
    subscribers: Vec<Subscriber>,
    /// By id.
    published_at: Vec<Time>,
    /// When the policy last changed, and what it had been.
    changed: (Time, u64),
    /// Some peer has died, frozen, lied or been revoked.
    has_failed_peer: bool,
}

pub(super) fn run(seed: u64, record: &mut Record) -> Result<(), String> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let strategy = pick(&mut rng, &[Strategy::Flooding, Strategy::MultiCredential]);
    let epoch = Duration::from_secs(pick(&mut rng, &[15, 3600]));
    let mut mesh = Mesh::new(seed, &["kv=int:0..4"], |options| {
        (options.mesh.strategy, options.mesh.epoch) = (Some(strategy), Some(epoch));
    });
    record.note(mesh.now(), "mesh mode", (strategy, epoch));
    mesh.grant("meter", Action::Publish, "");
    mesh.tapped = Some(Vec::new());
    let source = mesh.begin_run("meter");
    let (model, subscribers, published_at) = Default::default();
    let mut storm = Storm {
        mesh,
        model,
        record,
        source,
        subscribers,
        published_at,
        changed: (Time::MIN, 0),
        has_failed_peer: false,
    };
    (0..4).for_each(|_| storm.add_subscriber());
    for _ in 0..ROUNDS {
        storm.flow();
        storm.disturb();
    }
    storm.finish_run();
    storm.mesh.run_for(Duration::from_secs(50));
    let Storm { mesh, model, record, subscribers, has_failed_peer, .. } = storm;
    for Subscriber { member, node, filter, first_id, standard } in subscribers {
        let standard = if has_failed_peer { standard.max(Standard::Accounted) } else { standard };
        let (deliveries, span, unlisted) = (&mesh.deliveries(node), first_id..usize::MAX, &BTreeSet::new());
        Case { member, filter: &filter, deliveries, standard, span, unlisted, is_by_cell: true, is_late: false }
            .judge(&model, record)?;
    }
    mesh.tapped.iter().flatten().try_for_each(|(.., frame)| require_sealed(frame))
}

impl Storm<'_> {
    fn note(&mut self, kind: &'static str, detail: impl std::fmt::Debug) {
        self.record.note(self.mesh.now(), kind, (detail, self.policy(), self.model.published.len()));
    }

    fn policy(&self) -> u64 {
        self.mesh.state().stream(self.mesh.stream()).expect("the stream").policy
    }

    /// Returns the new policy version.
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
        let (limit, replace) = (Limit::indexable(self.mesh.rng()), self.mesh.rng().bool());
        let policy = self.change(|mesh| {
            mesh.try_grant(member, Action::Subscribe, limit.scope(), replace).expect("the index can express it");
        });
        self.note("grant", (member, &limit, replace));
        self.model.grant(member, policy, limit, replace);
    }

    fn add_subscriber(&mut self) {
        let (member, filter) = (READERS[self.subscribers.len()], Rows::random(self.mesh.rng()));
        self.grant(member);
        let node = self.mesh.subscribe(member, &filter.text());
        self.note("subscription", (member, &filter));
        let first_id = self.model.published.len();
        self.subscribers.push(Subscriber { member, node, filter, first_id, standard: Standard::Complete });
    }

    fn flow(&mut self) {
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

    fn disturb(&mut self) {
        let index = self.mesh.rng().usize(..self.subscribers.len());
        let Subscriber { member, node, standard, .. } = self.subscribers[index];
        let kind = match self.mesh.rng().u8(..12) {
            0 | 1 if self.subscribers.len() < READERS.len() => return self.add_subscriber(),
            2 | 3 if self.model.has_grant(member) => return self.grant(member),
            4 if self.model.has_grant(member) => {
                let policy = self.change(|mesh| mesh.revoke(member));
                self.model.revoke(member, policy);
                self.subscribers[index].standard = Standard::Safe;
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
            8 if standard != Standard::Safe => {
                self.mesh.kill(node);
                self.subscribers[index].standard = Standard::Safe;
                "peer dies"
            }
            9.. if standard != Standard::Safe => {
                let conducts = [
                    ("peer freezes", Conduct::Frozen),
                    ("peer drops batches", Conduct::DropsBatches),
                    ("peer drops all", Conduct::DropsAll),
                    ("peer repeats", Conduct::Repeats),
                    ("peer corrupts", Conduct::Corrupts),
                ];
                let (kind, conduct) = pick(self.mesh.rng(), &conducts);
                self.mesh.set_conduct(node, conduct);
                self.subscribers[index].standard = if conduct == Conduct::Frozen { Standard::Safe } else { standard };
                kind
            }
            _ => return,
        };
        self.has_failed_peer |= kind.starts_with("peer") || kind == "revoked reader";
        self.note(kind, member);
    }
}
