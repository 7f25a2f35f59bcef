//! The state of a storm in relay mode, and the steps that keep its world and its model in agreement.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sealbus_authority::{State, StreamOptions};
use sealbus_model::{Action, Time};
use sealbus_proto::publish::PublishError;
use sealbus_proto::subscribe::{Position, Selection};
use sealbus_proto::wire::snapshot::PolicyHead;

use crate::member::HomeCopy;
use crate::names::{is_foreign, member_of, name};
use crate::storm::choices::pick;
use crate::storm::deliveries::Guarantee;
use crate::storm::model::{Model, ModelFilter, ModelGrant, PARTITION_BY};
use crate::storm::report::StormReport;
use crate::world::RELAY;
use crate::{Backup, World};

pub(super) const READERS: [&str; 5] = ["ada", "bo", "cy", "nurse@clinic", "doctor@clinic"];
/// Readers that have grants throughout, and subscribe from now at some point.
pub(super) const LATECOMERS: [&str; 2] = ["di", "ed"];

/// A reader that has grants throughout but subscribes only at the end, and so knows of every revocation.
pub(super) const AUDITOR: &str = "auditor";
/// A reader that gives its keys to the relay. It does not subscribe, since under `pairwise-mac` a reader can forge to
/// itself.
pub(super) const COLLUDER: &str = "mole";
/// A reader's second node, which it has from the start.
pub(super) const SPARE: &str = "bo#2";
/// A node that a reader is given during the storm. Only its keys are checked.
pub(super) const NEW_NODE: &str = "cy#2";
/// The role whose holders read their own site, and the template that says so.
pub(super) const STAFF: (&str, &str) = ("staff", "site = $member.site");
pub(super) const PUBLISHERS: [&str; 4] = ["meter", "gauge", "probe", "dial"];
/// A publisher that may publish only for one site, so some views are out of its reach.
const LIMITED: &str = PUBLISHERS[1];
/// The relays of the stream's own domain. A storm has the first one, two or three, each linked to all the others.
const RELAYS: [&str; 3] = [RELAY, "second", "third"];

/// How soon a revocation must take effect. Relays cut off a revoked publisher's runs within a second, by their own
/// clocks.
const REVOCATION_DELAY: Duration = Duration::from_millis(1100);

/// The state of a storm in relay mode.
pub(super) struct RelayStorm<'a> {
    pub(super) world: World,
    pub(super) model: Model,
    pub(super) report: &'a mut StormReport,
    /// The weakest guarantee to which this storm's faults may lead.
    pub(super) weakest: Guarantee,
    /// What subscribers can expect after the faults so far.
    pub(super) guarantee: Guarantee,
    pub(super) filters: BTreeMap<&'static str, ModelFilter>,
    /// The id of the first event that each subscriber is owed. A latecomer has none until it has found its place.
    pub(super) first_ids: BTreeMap<&'static str, usize>,
    pub(super) relays: &'static [&'static str],
    /// Every grant to a reader, by its number.
    pub(super) grants: BTreeMap<u64, (&'static str, ModelGrant)>,
    /// The grants and the members that were revoked, each with the head that first said so.
    pub(super) revocations: Vec<(Revoked, PolicyHead)>,
    /// The authority's state before it was restored or rolled back, until that has been dealt with.
    pub(super) lost_state: Option<State>,
    /// Whether some process may have had the wrong time.
    pub(super) has_wrong_clock: bool,
    pub(super) has_dropped_log: bool,
    /// How many times the authority has lost history.
    pub(super) losses: u8,
    /// The publishers that have been enrolled, each with the time of its revocation, if any.
    pub(super) publishers: BTreeMap<&'static str, Option<Time>>,
    /// The ids that were published after their publisher's revocation should have taken effect.
    pub(super) too_late: BTreeSet<usize>,
    pub(super) copies: Copies,
    /// The nodes for which a refill has been ordered.
    pub(super) refilled: BTreeSet<&'static str>,
}

/// Something that must never come back.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Revoked {
    Grant(u64),
    Member(&'static str),
    Node(&'static str),
    /// A value of `kv`, or one unit of it.
    Prefix(u8, Option<u8>),
}

/// Earlier copies of a home, the relay's disk and the authority's database, for later faults to restore.
#[derive(Default)]
pub(super) struct Copies {
    pub(super) home: Option<(&'static str, HomeCopy)>,
    pub(super) disk: Option<Box<dyn FnOnce()>>,
    pub(super) authority: Option<Backup>,
}

impl<'a> RelayStorm<'a> {
    pub(super) fn begin(seed: u64, is_partitioned: bool, report: &'a mut StormReport) -> Self {
        use Guarantee::{Complete, CompleteWithoutNotices, LossReported};
        let partition_by = is_partitioned.then(|| PARTITION_BY.parse().ok());
        let mut world = World::new(seed, &StreamOptions { partition_by, ..StreamOptions::default() });
        world.authority.commits = Some(Vec::new());
        let weakest = pick(world.rng(), &[CompleteWithoutNotices, Complete, LossReported]);
        let relays = &RELAYS[..world.rng().usize(1..=RELAYS.len())];
        report.note(world.now(), if is_partitioned { "partitions" } else { "relay mode" }, (weakest, relays));
        for (index, relay) in relays.iter().enumerate().skip(1) {
            world.add_relay(relay);
            relays[..index].iter().for_each(|other| world.link(relay, other));
        }
        let model = Model::new(is_partitioned);
        let (filters, first_ids, grants, revocations, lost_state, has_wrong_clock, publishers, too_late, copies) =
            Default::default();
        let guarantee = CompleteWithoutNotices;
        let mut storm = Self {
            world,
            model,
            report,
            weakest,
            guarantee,
            filters,
            first_ids,
            relays,
            grants,
            revocations,
            lost_state,
            has_wrong_clock,
            has_dropped_log: false,
            losses: 0,
            publishers,
            too_late,
            copies,
            refilled: BTreeSet::new(),
        };
        let lease = Duration::from_secs(pick(storm.world.rng(), &[8, 86_400, 86_400, 86_400]));
        let options = StreamOptions { lease: Some(lease), retain_bytes: Some(16 << 20), ..StreamOptions::default() };
        storm.set_stream("lease", &options);
        (0..2).for_each(|_| storm.add_publisher());
        ["ada", COLLUDER].into_iter().for_each(|reader| storm.grant(reader, ModelGrant::unlimited(), true));
        for reader in READERS.into_iter().chain(LATECOMERS).chain([AUDITOR]).skip(1) {
            let grant = storm.model.random_grant(storm.world.rng());
            storm.grant(reader, grant, true);
            (!is_foreign(reader)).then(|| storm.attach(reader));
        }
        storm.world.grant_role(STAFF.0, Action::Subscribe, crate::scope(STAFF.1, ""));
        storm.world.add_node(SPARE);
        let wrong = pick(storm.world.rng(), &[&READERS[..], &PUBLISHERS[..2]].concat());
        let years = storm.world.rng().i64(-60..60);
        storm.world.step_clock(wrong, years * 365 * 86_400);
        storm.world.restart_member(wrong);
        storm.note("wrong clock", (wrong, years));
        storm.world.run_for(Duration::from_secs(4));
        READERS.into_iter().chain([SPARE]).for_each(|reader| storm.subscribe(reader));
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

    /// Whether the storm may have faults that cost events.
    pub(super) fn may_lose(&self) -> bool {
        self.weakest == Guarantee::LossReported
    }

    pub(super) fn policy(&self) -> u64 {
        self.world.state().stream(self.world.stream.0).expect("the stream").policy
    }

    pub(super) fn any_publisher(&mut self) -> &'static str {
        pick(self.world.rng(), &PUBLISHERS[..self.publishers.len()])
    }

    pub(super) fn subscribe(&mut self, reader: &'static str) {
        let filter =
            if reader == AUDITOR { ModelFilter::default() } else { self.model.random_filter(self.world.rng()) };
        let filters = crate::scope(&filter.text(), "").filter.into_iter().collect();
        let paths = if is_foreign(reader) || self.relays.len() > 1 { 1 } else { pick(self.world.rng(), &[1, 1, 1, 2]) };
        self.note("subscription", (reader, &filter, paths));
        let position = (!LATECOMERS.contains(&reader)).then(Position::from_start);
        // What a stream no longer retains when a subscription begins is not owed to it.
        let first_id = if self.has_dropped_log { self.model.published.len() } else { 0 };
        self.first_ids.extend(position.as_ref().map(|_| (reader, first_id)));
        let member = self.world.members.get_mut(reader).expect("a reader");
        member.subscribe(position, Selection { filters, ..Selection::default() }, paths, &self.world.env);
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

    pub(super) fn publish(&mut self, publisher: &'static str) {
        let reading = self.model.next_reading(self.world.rng());
        let is_allowed = match self.prefixes_of(publisher) {
            Some(own) => own.passes(&reading),
            None => publisher != LIMITED || reading.is_only_at("north"),
        };
        let patience = Duration::from_millis(pick(self.world.rng(), &[0, 20, 300, 300]));
        match self.world.offer(publisher, &reading.event(), patience) {
            Ok(true) => assert!(is_allowed, "{publisher} was allowed {reading:?}"),
            outcome => {
                return assert!(!is_allowed || outcome != Err(PublishError::OutsideGrant), "{reading:?} was refused");
            }
        }
        if self.publishers[publisher].is_some_and(|revoked_at| self.world.now() > revoked_at + REVOCATION_DELAY) {
            self.too_late.insert(reading.id);
        }
        for reader in LATECOMERS.into_iter().filter(|reader| self.world.members[*reader].is_placed()) {
            self.first_ids.entry(reader).or_insert(reading.id);
        }
        self.model.note_published(reading, &self.world.members[publisher].runs);
    }

    /// Gives the model the grants that were in force under each policy that the authority has made since the last call.
    pub(super) fn follow_grants(&mut self) {
        for state in self.world.authority.commits.replace(Vec::new()).into_iter().flatten() {
            let policy = state.stream(self.world.stream.0).expect("the stream").policy;
            let new_node = self.world.members.contains_key(NEW_NODE).then_some(NEW_NODE);
            for reader in READERS.into_iter().chain(LATECOMERS).chain([AUDITOR, COLLUDER, SPARE]).chain(new_node) {
                self.model.set_grants(reader, policy, self.grants_of(reader, &state));
            }
        }
    }

    /// The grants that a node holds in this state, of those to its member and the one to its role.
    fn grants_of(&self, node: &str, state: &State) -> Vec<ModelGrant> {
        let id = self.world.members.get(node).map(|own| own.agent.identity.id);
        let record = state.nodes_named(&name(node)).find(|record| Some(record.id) == id);
        if node.contains('#') && record.is_none() {
            return Vec::new();
        }
        let in_force = state.grants(Time::MIN).filter_map(|grant| self.grants.get(&grant.id));
        let own = in_force.filter(|(holder, _)| *holder == member_of(node)).map(|(_, grant)| grant.clone());
        let staff = record.filter(|record| record.roles.iter().any(|role| role.local() == STAFF.0));
        own.chain(staff.and_then(|record| Some(ModelGrant::of_site(record.profile.attributes.get("site")?)))).collect()
    }
}

/// Changes of policy, each made in both the world and the model.
impl RelayStorm<'_> {
    pub(super) fn set_stream(&mut self, kind: &'static str, options: &StreamOptions) {
        self.world.change(|draft, stream| draft.set_stream(stream, options).map(drop));
        self.note(kind, (&options.stack, options.lease, options.retain, options.retain_bytes, self.policy()));
    }

    pub(super) fn grant(&mut self, reader: &'static str, grant: ModelGrant, replace: bool) {
        self.note("grant", (reader, &grant, replace, self.policy()));
        let before = self.grant_numbers();
        self.narrow(|world| {
            world.grant_with(reader, Action::Subscribe, grant.scope(), |request| request.replace = replace)
        });
        // A grant that the reader already has gets no number. One that nobody heard of leaves its number free.
        if let Some(number) = self.grant_numbers().difference(&before).next() {
            self.revocations.retain(|(revoked, _)| *revoked != Revoked::Grant(*number));
            self.grants.insert(*number, (reader, grant));
        }
        self.follow_grants();
    }

    /// Makes a change, and records the grants that it ends.
    pub(super) fn narrow(&mut self, change: impl FnOnce(&mut World)) {
        self.follow_grants();
        let before = self.grant_numbers();
        change(&mut self.world);
        before.difference(&self.grant_numbers()).for_each(|number| self.note_revoked(Revoked::Grant(*number)));
    }

    fn grant_numbers(&self) -> BTreeSet<u64> {
        self.world.state().grants(Time::MIN).map(|grant| grant.id).collect()
    }

    pub(super) fn note_revoked(&mut self, revoked: Revoked) {
        self.revocations.push((revoked, self.world.state().head().clone().expect("every commit has a head")));
    }

    /// Attaches a member at a random choice of the relays, which may be none.
    pub(super) fn attach(&mut self, member: &'static str) {
        if self.relays.len() > 1 {
            let relays: Vec<&str> = self.relays.iter().copied().filter(|_| self.world.rng().bool()).collect();
            self.world.attach(member, &relays);
            self.note("attachment", (member, relays));
        }
    }

    pub(super) fn add_publisher(&mut self) {
        self.follow_grants();
        let (publisher, before) = (PUBLISHERS[self.publishers.len()], self.grant_numbers());
        // A node in memory leaves no word of a run that its authority missed, so it is in no storm whose relays lie.
        if publisher != LIMITED && !self.may_lose() && !self.world.authority.is_down() && self.world.rng().bool() {
            self.world.add_container(publisher);
            self.note("reusable invite", publisher);
        }
        let usual = || String::from(if publisher == LIMITED { "site = 'north'" } else { "" });
        let filter = self.prefixes_of(publisher).map_or_else(usual, |own| own.text());
        self.world.grant(publisher, Action::Publish, crate::scope(&filter, ""));
        if self.model.is_partitioned {
            self.world.member(publisher).max_lanes = pick(self.world.rng(), &[60, usize::MAX, usize::MAX]);
        }
        // The number may be that of a reader's grant which nobody heard of.
        self.grant_numbers().difference(&before).for_each(|number| _ = self.grants.remove(number));
        self.publishers.insert(publisher, None);
        self.attach(publisher);
        // A publisher that is in no backup cannot tell a restored authority of the runs that a relay hides.
        self.may_lose().then(|| self.copies.authority = None);
    }
}
