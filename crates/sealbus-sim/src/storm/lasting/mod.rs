//! A storm for logs that must last: copies that are wiped, damaged and moved, and a publisher with a spool.
//!
//! No relay lies here, and no two copies are harmed at once. So nothing that was acknowledged may be lost.

mod checks;
mod faults;

use std::collections::BTreeSet;
use std::time::Duration;

use sealbus_authority::StreamOptions;
use sealbus_model::{Action, Event, NodeId, Time};
use sealbus_proto::subscribe::Position;

use crate::World;
use crate::storm::choices::pick;
use crate::storm::report::StormReport;
use crate::world::RELAY;

const ROUNDS: usize = 30;
const RELAYS: [&str; 4] = [RELAY, "second", "third", "fourth"];
/// The publisher with a spool, and the one without.
const SPOOLED: &str = "meter";
const PLAIN: &str = "gauge";
/// The readers that follow the stream throughout, with their grants' filters.
const READERS: [(&str, &str); 3] = [("ada", ""), ("bo", "id < 0 OR third = 0"), ("nurse@clinic", "")];
/// A reader that subscribes at the end, when one copy is all that is left.
const AUDITOR: &str = "auditor";
/// A reader that comes and goes, so that the policy changes.
const VISITOR: &str = "visitor";
/// The longest outage. Subscribers and spools wait for a relay only somewhat longer.
const LONGEST_OUTAGE: Duration = Duration::from_secs(12);

/// The state of such a storm.
struct LastingStorm<'a> {
    world: World,
    report: &'a mut StormReport,
    /// Each event's publisher, by its id, and when that took it.
    published: Vec<(&'static str, Time)>,
    /// The ids that may be missing: those that overflowed, or were not yet safe when their process was killed.
    excused: BTreeSet<usize>,
    /// The ids that a live reader may get twice. A relay may have passed them on and crashed before it stored them, and
    /// their spool was killed before it could send them again.
    repeatable: BTreeSet<usize>,
    /// The ids that the publisher without a spool has given its present run.
    in_run: Vec<usize>,
    /// The relays that a drain has named. One may keep the log that it was given, beside the copies.
    successors: BTreeSet<NodeId>,
    /// Whether a publisher has been killed, or a spool has overflowed. Only then may there be a notice of loss.
    may_have_gaps: bool,
    /// Whether this storm kills publishers.
    kills: bool,
    /// Whether the partition of the events whose ids leave 2 when divided by 3 has been erased.
    has_erased: bool,
    healed_at: Time,
}

pub(super) fn run(seed: u64, report: &mut StormReport) -> Result<(), String> {
    let is_partitioned = seed % 10 >= 7;
    let mut storm = LastingStorm::begin(seed, is_partitioned, report);
    for _ in 0..ROUNDS {
        storm.publish_burst();
        storm.inject_fault()?;
        (is_partitioned && storm.world.rng().u8(..ROUNDS as u8 / 2) == 0).then(|| storm.erase());
        (storm.world.now().since(storm.healed_at) >= LONGEST_OUTAGE).then(|| storm.heal());
    }
    storm.check()
}

impl<'a> LastingStorm<'a> {
    fn begin(seed: u64, is_partitioned: bool, report: &'a mut StormReport) -> Self {
        let partition_by = is_partitioned.then(|| "third".parse().ok());
        let mut world = World::new(seed, &StreamOptions { partition_by, ..StreamOptions::default() });
        for (index, relay) in RELAYS.iter().enumerate().skip(1) {
            world.add_relay(relay);
            RELAYS[..index].iter().for_each(|other| world.link(relay, other));
        }
        world.settle();
        let (copies, lease) = (world.rng().u8(1..=3), Duration::from_secs(pick(world.rng(), &[6, 86_400])));
        // A cap makes segments small. This one is never reached.
        let retain_bytes = Some(pick(world.rng(), &[0, 4 << 20]));
        let options = StreamOptions { copies: Some(copies), lease: Some(lease), retain_bytes, ..Default::default() };
        world.change(|draft, stream| draft.set_stream(stream, &options).map(drop));
        [SPOOLED, PLAIN].into_iter().for_each(|member| world.grant(member, Action::Publish, crate::scope("", "")));
        for (reader, filter) in READERS.into_iter().chain([(AUDITOR, "")]) {
            let filter = if is_partitioned { filter.trim_start_matches("id < 0 OR ") } else { filter };
            world.grant(reader, Action::Subscribe, crate::scope(filter, ""));
        }
        world.run_for(Duration::from_secs(3));
        READERS.into_iter().for_each(|(reader, _)| world.subscribe(reader, Position::from_start(), None));
        let (spool_bytes, kills) = (pick(world.rng(), &[64 << 10, 64 << 20, 64 << 20]), world.rng().bool());
        world.give_spool(SPOOLED, spool_bytes);
        report.note(world.now(), "lasting logs", (copies, lease, retain_bytes, spool_bytes, kills));
        let (published, excused, in_run, healed_at) = (Vec::new(), BTreeSet::new(), Vec::new(), world.now());
        Self {
            world,
            report,
            published,
            excused,
            in_run,
            repeatable: BTreeSet::new(),
            successors: BTreeSet::new(),
            may_have_gaps: false,
            kills,
            has_erased: false,
            healed_at,
        }
    }

    fn note(&mut self, kind: &'static str, detail: impl std::fmt::Debug) {
        self.report.note(self.world.now(), kind, detail);
    }

    fn publish_burst(&mut self) {
        for _ in 0..self.world.rng().u8(1..16) {
            let (publisher, id) = (pick(self.world.rng(), &[SPOOLED, SPOOLED, PLAIN]), self.published.len());
            let padding = "x".repeat(pick(self.world.rng(), &[0, 0, 100, 8000]));
            let event = Event::json(format!(r#"{{"id":{id},"third":{},"secret":"{padding}"}}"#, id % 3)).expect("JSON");
            let is_taken = match publisher {
                SPOOLED => {
                    self.world.spool(publisher, event).inspect(|has_room| self.note_overflow(id, *has_room)).is_some()
                }
                _ => self.offer(&event, id),
            };
            self.published.extend(is_taken.then(|| (publisher, self.world.now())));
            let pause = pick(self.world.rng(), &[0, 0, 0, 10, 40]);
            self.world.run_for(Duration::from_millis(pause));
        }
        let longest = pick(self.world.rng(), &[20, 100, 300, 1000, 3000]);
        let pause = self.world.rng().u64(1..longest);
        self.world.run_for(Duration::from_millis(pause));
    }

    fn erase(&mut self) {
        let filter = crate::scope("third = 2", "").filter.expect("it tests something");
        self.world.change(|draft, stream| draft.erase(stream, &filter).map(drop));
        self.has_erased = true;
        self.note("erasure of copies", ());
    }

    fn note_overflow(&mut self, id: usize, has_room: bool) {
        if !has_room {
            self.excused.insert(id);
            (!std::mem::replace(&mut self.may_have_gaps, true)).then(|| self.note("spool overflow", id));
        }
    }

    /// Offers an event to the publisher without a spool, and returns whether that took it.
    fn offer(&mut self, event: &Event, id: usize) -> bool {
        let runs = self.world.members[PLAIN].runs.len();
        let is_taken = self.world.offer(PLAIN, event, Duration::from_millis(100)) == Ok(true);
        (self.world.members[PLAIN].runs.len() != runs).then(|| self.in_run.clear());
        self.in_run.extend(is_taken.then_some(id));
        is_taken
    }
}
