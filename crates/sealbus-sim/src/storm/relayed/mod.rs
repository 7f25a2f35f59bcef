//! A storm in relay mode, across two domains.

mod faults;
mod verdict;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sealbus_authority::{Draft, PolicyError, StreamOptions};
use sealbus_model::{Action, Principal, Time};
use sealbus_proto::publish::PublishError;
use sealbus_proto::subscribe::{Position, Selection};
use sealbus_proto::wire::snapshot::Expiry;

use self::faults::Copies;
use super::judge::Standard;
use super::model::{Limit, Model, Published, Rows};
use super::{Record, STACKS, pick, with_stack};
use crate::world::is_foreign;
use crate::{World, name};

const READERS: [&str; 5] = ["ada", "bo", "cy", "nurse@clinic", "doctor@clinic"];
/// It has grants throughout, but subscribes only at the end, and so knows of every revocation.
const AUDITOR: &str = "auditor";
/// It gives its keys to the relay, and does not subscribe, since under `pairwise-mac` a reader can forge to itself.
const MOLE: &str = "mole";
const PUBLISHERS: [&str; 4] = ["meter", "gauge", "probe", "dial"];
/// It may publish only for one site, so some views are out of its reach.
const LIMITED: &str = PUBLISHERS[1];
const ROUNDS: usize = 40;
/// Relays pin a revoked publisher's runs within a second, by their own clocks.
const REVOCATION_BITES: Duration = Duration::from_millis(1100);

struct Storm<'a> {
    world: World,
    model: Model,
    record: &'a mut Record,
    /// The lowest that this storm may bring `standard` to.
    worst: Standard,
    standard: Standard,
    filters: BTreeMap<&'static str, Rows>,
    /// The readers that have been without a grant.
    interrupted: BTreeSet<&'static str>,
    /// Those that have been enrolled, with when any was revoked.
    publishers: BTreeMap<&'static str, Option<Time>>,
    /// The ids that were published after revocation should have bitten.
    too_late: BTreeSet<usize>,
    copies: Copies,
}

pub(super) fn run(seed: u64, record: &mut Record) -> Result<(), String> {
    let mut storm = Storm::begin(seed, record);
    for _ in 0..ROUNDS {
        storm.flow();
        match storm.world.rng().u8(..10) {
            0..3 => storm.do_upkeep(),
            3..8 => storm.strike(),
            _ => storm.betray(),
        }
    }
    storm.calm();
    storm.judge()
}

impl<'a> Storm<'a> {
    fn begin(seed: u64, record: &'a mut Record) -> Self {
        use Standard::{Accounted, Complete, Flawless, Safe};

        let mut world = World::new(seed, &StreamOptions::default());
        let worst = pick(world.rng(), &[Flawless, Flawless, Flawless, Complete, Accounted, Accounted, Accounted, Safe]);
        record.note(world.now(), "relay mode", worst);
        let (model, filters, interrupted, publishers, too_late, copies) = Default::default();
        let mut storm = Self {
            world,
            model,
            record,
            worst,
            standard: Flawless,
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
        ["ada", MOLE].into_iter().for_each(|reader| storm.grant(reader, Limit::none(), true));
        for reader in READERS.into_iter().chain([AUDITOR]).skip(1) {
            let limit = Limit::random(storm.world.rng());
            storm.grant(reader, limit, true);
        }
        let wrong = pick(storm.world.rng(), &[&READERS[..], &PUBLISHERS[..2]].concat());
        let years = storm.world.rng().i64(-60..60);
        storm.world.member(wrong).agent.clock_error = years * 365 * 86_400 * 1_000_000_000;
        storm.note("wrong clock", (wrong, years));
        storm.world.run_for(Duration::from_secs(4));
        READERS.into_iter().for_each(|reader| storm.subscribe(reader));
        storm
    }

    fn note(&mut self, kind: &'static str, detail: impl std::fmt::Debug) {
        self.record.note(self.world.now(), kind, detail);
    }

    /// Whether this storm may do what lowers the standard to this. If so, it is lowered.
    fn lowers_to(&mut self, standard: Standard) -> bool {
        self.standard = if standard <= self.worst { self.standard.max(standard) } else { self.standard };
        standard <= self.worst
    }

    fn policy(&self) -> u64 {
        self.world.state().stream(self.world.stream.0).expect("the stream").policy
    }

    fn any_publisher(&mut self) -> &'static str {
        pick(self.world.rng(), &PUBLISHERS[..self.publishers.len()])
    }

    fn subscribe(&mut self, reader: &'static str) {
        let filter = if reader == AUDITOR { Rows::default() } else { Rows::random(self.world.rng()) };
        let filters = crate::scope(&filter.text(), "").filter.into_iter().collect();
        let paths = if is_foreign(reader) { 1 } else { pick(self.world.rng(), &[1, 1, 1, 2]) };
        self.note("subscription", (reader, &filter, paths));
        let (selection, now) = (Selection { filters, ..Selection::default() }, self.world.now());
        self.world.member(reader).subscribe(Position::from_start(), selection, paths, now);
        self.filters.insert(reader, filter);
    }

    fn flow(&mut self) {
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
        if self.publishers[publisher].is_some_and(|revoked_at| self.world.now() > revoked_at + REVOCATION_BITES) {
            self.too_late.insert(reading.id);
        }
        let run = self.world.members[publisher].runs.last().expect("it has published");
        let policy = run.events.last().expect("it has published").1;
        self.model.published.push(Published { reading, run: run.run, policies: policy..=policy, is_owed: false });
    }

    fn take_acknowledgements(&mut self, publisher: &str) {
        for run in &self.world.members[publisher].runs {
            let of_run = self.model.published.iter_mut().filter(|published| published.run == run.run);
            of_run.take(run.acknowledged).for_each(|published| published.is_owed = true);
        }
    }
}

/// The administrator.
impl Storm<'_> {
    fn do_upkeep(&mut self) {
        // The model knows policies by their versions, which a restored authority uses again.
        if self.standard == Standard::Safe {
            return;
        }
        let reader = pick(self.world.rng(), &[&READERS[..], &[AUDITOR]].concat());
        match self.world.rng().u8(..12) {
            0..5 if self.model.has_grant(reader) || !is_foreign(reader) => {
                let (limit, replace) = (Limit::random(self.world.rng()), self.world.rng().u8(..3) > 0);
                self.grant(reader, limit, replace);
            }
            5 | 6 if reader != AUDITOR && self.model.has_grant(reader) => {
                self.change(|draft| draft.revoke_grants_of(&Principal::Member(name(reader)), None).map(drop));
                self.model.revoke(reader, self.policy());
                self.interrupted.insert(reader);
                self.note("revoked reader", (reader, self.policy()));
            }
            7 => {
                self.world.rotate();
                self.note("rotation", self.policy());
            }
            8 | 9 => {
                let stack = pick(self.world.rng(), &STACKS);
                self.set_stream("stack", &with_stack(stack));
            }
            // Subscribers are told of what it then sends in vain.
            10 if self.publishers.len() < PUBLISHERS.len() && self.lowers_to(Standard::Complete) => {
                let publisher = self.any_publisher();
                if self.publishers[publisher].is_none() {
                    self.take_acknowledgements(publisher);
                    self.world.revoke(publisher);
                    self.publishers.insert(publisher, Some(self.world.now()));
                    self.note("revoked publisher", (publisher, self.policy()));
                    self.add_publisher();
                }
            }
            11 if self.lowers_to(Standard::Accounted) => {
                let (retain, retain_bytes) =
                    pick(self.world.rng(), &[(Some(Duration::ZERO), None), (None, Some(32 << 10))]);
                self.set_stream("short retention", &StreamOptions { retain, retain_bytes, ..StreamOptions::default() });
            }
            _ => {}
        }
    }

    fn change(&mut self, decide: impl FnOnce(&mut Draft<'_>) -> Result<(), PolicyError>) {
        self.world.change(|draft, _| decide(draft));
    }

    fn set_stream(&mut self, kind: &'static str, options: &StreamOptions) {
        self.world.change(|draft, stream| draft.set_stream(stream, options).map(drop));
        self.note(kind, (&options.stack, options.lease, options.retain, options.retain_bytes, self.policy()));
    }

    fn grant(&mut self, reader: &'static str, limit: Limit, replace: bool) {
        self.world.grant_with(reader, Action::Subscribe, limit.scope(), |request| request.replace = replace);
        self.note("grant", (reader, &limit, replace, self.policy()));
        self.model.grant(reader, self.policy(), limit, replace);
    }

    fn add_publisher(&mut self) {
        let publisher = PUBLISHERS[self.publishers.len()];
        self.world.grant(
            publisher,
            Action::Publish,
            crate::scope(if publisher == LIMITED { "site = 'north'" } else { "" }, ""),
        );
        self.publishers.insert(publisher, None);
    }

    /// Mends everything, ends the runs, and waits until whatever has not arrived is overdue.
    fn calm(&mut self) {
        self.note("calm", ());
        self.mend();
        self.world.run_for(Duration::from_secs(4));
        for reader in READERS {
            if self.world.expiry(reader) == Some(Expiry::Revoked) {
                self.world.restart_member(reader);
            }
        }
        self.publishers.keys().for_each(|publisher| self.world.end_run(publisher));
        self.subscribe(AUDITOR);
        self.world.run_for(Duration::from_secs(8));
        (0..3).for_each(|_| self.world.run_for(Duration::from_secs(40)));
    }
}
