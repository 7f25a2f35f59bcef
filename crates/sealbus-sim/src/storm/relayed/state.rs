//! The state of a storm in relay mode, and the steps that keep its world and its model in agreement.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sealbus_authority::StreamOptions;
use sealbus_model::{Action, Time};
use sealbus_proto::publish::PublishError;
use sealbus_proto::subscribe::{Position, Selection};

use crate::member::HomeCopy;
use crate::names::is_foreign;
use crate::storm::choices::pick;
use crate::storm::deliveries::Guarantee;
use crate::storm::model::{Model, ModelFilter, ModelGrant, Published};
use crate::storm::report::StormReport;
use crate::{Backup, World};

pub(super) const READERS: [&str; 5] = ["ada", "bo", "cy", "nurse@clinic", "doctor@clinic"];
/// A reader that has grants throughout but subscribes only at the end, and so knows of every revocation.
pub(super) const AUDITOR: &str = "auditor";
/// A reader that gives its keys to the relay. It does not subscribe, since under `pairwise-mac` a reader can forge to
/// itself.
pub(super) const COLLUDER: &str = "mole";
pub(super) const PUBLISHERS: [&str; 4] = ["meter", "gauge", "probe", "dial"];
/// A publisher that may publish only for one site, so some views are out of its reach.
const LIMITED: &str = PUBLISHERS[1];
/// How soon a revocation must take effect. Relays cut off a revoked publisher's runs within a second, by their own
/// clocks.
const REVOCATION_DELAY: Duration = Duration::from_millis(1100);

/// The state of a storm in relay mode.
pub(super) struct RelayStorm<'a> {
    pub(super) world: World,
    pub(super) model: Model,
    pub(super) report: &'a mut StormReport,
    /// The weakest guarantee to which this storm's faults may lead.
    weakest: Guarantee,
    /// What subscribers can expect after the faults so far.
    pub(super) guarantee: Guarantee,
    pub(super) filters: BTreeMap<&'static str, ModelFilter>,
    /// The readers that have been without a grant.
    pub(super) interrupted: BTreeSet<&'static str>,
    /// The publishers that have been enrolled, each with the time of its revocation, if any.
    pub(super) publishers: BTreeMap<&'static str, Option<Time>>,
    /// The ids that were published after their publisher's revocation should have taken effect.
    pub(super) too_late: BTreeSet<usize>,
    pub(super) copies: Copies,
}

/// Earlier copies of a home, the relay's disk and the authority's database, for later faults to restore.
#[derive(Default)]
pub(super) struct Copies {
    pub(super) home: Option<(&'static str, HomeCopy)>,
    pub(super) disk: Option<Box<dyn FnOnce()>>,
    pub(super) authority: Option<Backup>,
}

impl<'a> RelayStorm<'a> {
    pub(super) fn begin(seed: u64, report: &'a mut StormReport) -> Self {
        use Guarantee::{Complete, CompleteWithoutNotices, LossReported, SafetyOnly};

        let mut world = World::new(seed, &StreamOptions::default());
        let weakest = pick(
            world.rng(),
            &[
                CompleteWithoutNotices,
                CompleteWithoutNotices,
                CompleteWithoutNotices,
                Complete,
                LossReported,
                LossReported,
                LossReported,
                SafetyOnly,
            ],
        );
        report.note(world.now(), "relay mode", weakest);
        let (model, filters, interrupted, publishers, too_late, copies) = Default::default();
        let mut storm = Self {
            world,
            model,
            report,
            weakest,
            guarantee: CompleteWithoutNotices,
            filters,
            interrupted,
            publishers,
            too_late,
            copies,
        };
        let lease = Duration::from_secs(pick(storm.world.rng(), &[8, 86_400, 86_400]));
        let options = StreamOptions { lease: Some(lease), retain_bytes: Some(16 << 20), ..StreamOptions::default() };
        storm.set_stream("lease", &options);
        (0..2).for_each(|_| storm.add_publisher());
        ["ada", COLLUDER].into_iter().for_each(|reader| storm.grant(reader, ModelGrant::unlimited(), true));
        for reader in READERS.into_iter().chain([AUDITOR]).skip(1) {
            let grant = ModelGrant::random(storm.world.rng());
            storm.grant(reader, grant, true);
        }
        let wrong = pick(storm.world.rng(), &[&READERS[..], &PUBLISHERS[..2]].concat());
        let years = storm.world.rng().i64(-60..60);
        storm.world.member(wrong).agent.clock_error = years * 365 * 86_400 * 1_000_000_000;
        storm.note("wrong clock", (wrong, years));
        storm.world.run_for(Duration::from_secs(4));
        READERS.into_iter().for_each(|reader| storm.subscribe(reader));
        storm
    }

    pub(super) fn note(&mut self, kind: &'static str, detail: impl std::fmt::Debug) {
        self.report.note(self.world.now(), kind, detail);
    }

    /// Weakens the guarantee to this one if the storm allows that, and returns whether it does.
    pub(super) fn weaken_to(&mut self, guarantee: Guarantee) -> bool {
        self.guarantee = if guarantee <= self.weakest { self.guarantee.max(guarantee) } else { self.guarantee };
        guarantee <= self.weakest
    }

    pub(super) fn policy(&self) -> u64 {
        self.world.state().stream(self.world.stream.0).expect("the stream").policy
    }

    pub(super) fn any_publisher(&mut self) -> &'static str {
        pick(self.world.rng(), &PUBLISHERS[..self.publishers.len()])
    }

    pub(super) fn subscribe(&mut self, reader: &'static str) {
        let filter = if reader == AUDITOR { ModelFilter::default() } else { ModelFilter::random(self.world.rng()) };
        let filters = crate::scope(&filter.text(), "").filter.into_iter().collect();
        let paths = if is_foreign(reader) { 1 } else { pick(self.world.rng(), &[1, 1, 1, 2]) };
        self.note("subscription", (reader, &filter, paths));
        let (selection, now) = (Selection { filters, ..Selection::default() }, self.world.now());
        self.world.member(reader).subscribe(Position::from_start(), selection, paths, now);
        self.filters.insert(reader, filter);
    }

    pub(super) fn publish_burst(&mut self) {
        for _ in 0..self.world.rng().u8(1..12) {
            let publisher = self.any_publisher();
            self.publish(publisher);
            if self.world.rng().u8(..3) == 0 {
                let pause = self.world.rng().u64(1..40);
                self.world.run_for(Duration::from_millis(pause));
            }
        }
        let longest = pick(self.world.rng(), &[20, 20, 20, 100, 100, 300, 1000, 20_000]);
        let pause = self.world.rng().u64(1..longest);
        self.world.run_for(Duration::from_millis(pause));
    }

    fn publish(&mut self, publisher: &'static str) {
        let reading = self.model.next_reading(self.world.rng());
        if self.world.member(publisher).is_stopped {
            return;
        }
        let is_allowed = publisher != LIMITED || reading.is_only_at("north");
        match self.world.publish(publisher, reading.event()) {
            Ok(()) => assert!(is_allowed, "{publisher} was allowed {reading:?}"),
            Err(error) => {
                return assert!(!is_allowed || error != PublishError::OutsideGrant, "{reading:?} was refused");
            }
        }
        if self.publishers[publisher].is_some_and(|revoked_at| self.world.now() > revoked_at + REVOCATION_DELAY) {
            self.too_late.insert(reading.id);
        }
        let run = self.world.members[publisher].runs.last().expect("it has published");
        let policy = run.events.last().expect("it has published").1;
        self.model.published.push(Published { reading, run: run.run, policies: policy..=policy, is_owed: false });
    }

    /// Marks the publisher's acknowledged events as owed to subscribers.
    pub(super) fn take_acknowledgements(&mut self, publisher: &str) {
        for run in &self.world.members[publisher].runs {
            let of_run = self.model.published.iter_mut().filter(|published| published.run == run.run);
            of_run.take(run.acknowledged).for_each(|published| published.is_owed = true);
        }
    }
}

/// Changes of policy, each made in both the world and the model.
impl RelayStorm<'_> {
    pub(super) fn set_stream(&mut self, kind: &'static str, options: &StreamOptions) {
        self.world.change(|draft, stream| draft.set_stream(stream, options).map(drop));
        self.note(kind, (&options.stack, options.lease, options.retain, options.retain_bytes, self.policy()));
    }

    pub(super) fn grant(&mut self, reader: &'static str, grant: ModelGrant, replace: bool) {
        self.world.grant_with(reader, Action::Subscribe, grant.scope(), |request| request.replace = replace);
        self.note("grant", (reader, &grant, replace, self.policy()));
        self.model.grant(reader, self.policy(), grant, replace);
    }

    pub(super) fn add_publisher(&mut self) {
        let publisher = PUBLISHERS[self.publishers.len()];
        self.world.grant(
            publisher,
            Action::Publish,
            crate::scope(if publisher == LIMITED { "site = 'north'" } else { "" }, ""),
        );
        self.publishers.insert(publisher, None);
    }
}
