//! What is checked once a storm for logs that must last is over.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sealbus_model::Event;
use sealbus_proto::subscribe::{Delivery, Notice, Position};

use super::{AUDITOR, LastingStorm, PLAIN, READERS, RELAYS, SPOOLED};
use crate::storm::choices::pick;

impl LastingStorm<'_> {
    pub(super) fn check(mut self) -> Result<(), String> {
        self.note("calm", ());
        self.await_whole_copies()?;
        self.world.end_run(PLAIN);
        // A spool may wait half a minute for the end of a run to be moved.
        self.world.run_for(Duration::from_secs(40));
        let copies = self.copy_relays();
        let may_have_log =
            |relay: &str| copies.contains(&relay) || self.successors.contains(&self.world.relays[relay].id());
        if let Some(relay) = RELAYS.iter().find(|one| !may_have_log(one) && self.has_events(one)) {
            return Err(format!("{relay} still has a log that has moved"));
        }
        let disks = self.world.relays.values().map(|relay| &relay.disk).chain(self.world.members[SPOOLED].spool_disk());
        if disks
            .into_iter()
            .any(|disk| disk.0.borrow().files.values().any(|(bytes, _)| bytes.windows(6).any(|one| one == b"secret")))
        {
            return Err("an event is on a disk in the clear".into());
        }
        let is_erased =
            |event: &Event| self.has_erased && event.content().windows(9).any(|text| text == br#""third":2"#);
        if self.has_erased && self.world.events_on_disks(AUDITOR).iter().any(is_erased) {
            return Err("an erased event is still on a disk".into());
        }
        READERS.into_iter().try_for_each(|(reader, filter)| self.check_reader(reader, !filter.is_empty()))?;

        let survivor = pick(self.world.rng(), &copies);
        self.note("last copy", survivor);
        let is_spared = |relay: &str| relay == survivor || (!copies.contains(&relay) && self.has_events(relay));
        for relay in RELAYS.into_iter().filter(|relay| !is_spared(relay)).collect::<Vec<_>>() {
            self.world.crash_relay_named(relay, true);
        }
        self.world.run_for(Duration::from_secs(2));
        self.world.subscribe(AUDITOR, Position::from_start(), None);
        self.world.run_for(Duration::from_secs(10));
        // Each gap is held while the other copies may yet come back.
        (0..2).for_each(|_| self.world.run_for(Duration::from_secs(35)));
        self.check_reader(AUDITOR, false)
    }

    fn has_events(&self, relay: &str) -> bool {
        self.world.relays[relay]
            .disk
            .0
            .borrow()
            .files
            .iter()
            .any(|(name, (bytes, _))| name.ends_with(".log") && bytes.len() > 8)
    }

    /// Checks that a reader has each event once and in order, or a gap for one that may be missing.
    fn check_reader(&mut self, reader: &str, is_narrow: bool) -> Result<(), String> {
        let deliveries = self.world.deliveries(reader);

        let notices: Vec<&Notice> = deliveries
            .iter()
            .filter_map(|one| if let Delivery::Notice(notice) = one { Some(notice) } else { None })
            .collect();
        let fail = |failure: String| Err(format!("{notices:?}\n{reader}: {failure}"));
        let (mut seen, mut last) = (BTreeSet::new(), BTreeMap::new());
        for received in
            deliveries.iter().filter_map(|one| if let Delivery::Event(received) = one { Some(received) } else { None })
        {
            let digits = received.event.content()[6..].iter().take_while(|byte| byte.is_ascii_digit());
            let id = digits.fold(0, |id, digit| id * 10 + usize::from(digit - b'0'));
            // One log keeps a publisher's runs in order too. Readers of several may get a later run first.
            let sequence = (self.published[id].0, (reader != AUDITOR).then_some(received.run));
            let may_repeat = reader != AUDITOR && sequence.0 == SPOOLED && self.repeatable.contains(&id);
            if !seen.insert(id) && !may_repeat {
                return fail(format!("event {id} of {} was repeated", sequence.0));
            } else if let Some(later) = last.insert(sequence, id).filter(|earlier| *earlier > id) {
                return fail(format!("event {id} of {} came after {later}", sequence.0));
            }
        }
        let is_due = |id: &usize| id.is_multiple_of(3) || !(is_narrow || (self.has_erased && id % 3 == 2));
        let missing: Vec<usize> = (0..self.published.len()).filter(|id| !seen.contains(id) && is_due(id)).collect();
        let is_spools_gap = |notice: &&Notice| match notice {
            Notice::Gap { publisher: Some(publisher), .. } => publisher.split('@').next() == Some(SPOOLED),
            _ => false,
        };
        let has_gap = notices.iter().any(is_spools_gap);
        if let Some(id) = missing.iter().find(|id| !self.excused.contains(id)) {
            return fail(format!("event {id} of {:?} was lost", self.published[*id]));
        } else if let Some(id) = missing.iter().find(|id| self.published[**id].0 == SPOOLED && !has_gap) {
            return fail(format!("event {id} was lost from the spool with no gap"));
        } else if let Some(notice) = notices.iter().find(|notice| notice.is_loss() && !self.may_have_gaps) {
            return fail(format!("a false alarm: {notice}"));
        }
        (self.report.delivered, self.report.missing) =
            (self.report.delivered + seen.len(), self.report.missing + missing.len());
        Ok(())
    }
}
