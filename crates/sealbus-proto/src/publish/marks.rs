//! Signing the batches that have no events. Each signs the run's whole table, and shows as little of it as will do.

use std::collections::BTreeSet;
use std::time::Duration;

use sealbus_crypto::batch::{Audience, BatchHeader, BatchKind, ChunkHeader, SMALL_TABLE};
use sealbus_model::{TagPath, Time, ViewId};

use super::counts::withheld_of;
use super::partitions::reach_of;
use super::run::PublisherRun;
use super::view_writer::ViewWriter;
use crate::wire::data::HEARTBEAT_INTERVAL;

/// The most lanes that one batch shows. A reader of one lane has its relay read that many.
const PAGE_LANES: usize = 128;
/// What each lane adds to the least time between two showings of the whole table.
const PAUSE_PER_LANE: Duration = Duration::from_micros(100);

impl PublisherRun {
    /// Takes a relay's word that it lacks the run's table. A heartbeat will show all of it.
    pub fn handle_table_wanted(&mut self) {
        self.is_table_wanted = true;
    }

    /// Whether a heartbeat is due to show the whole table. One relay cannot make the run do little else.
    pub(super) fn is_table_due(&self, now: Time) -> bool {
        let pause = HEARTBEAT_INTERVAL.max(PAUSE_PER_LANE * self.table.lane_count() as u32);
        self.is_table_wanted && now.distance(self.table_shown_at) >= pause
    }

    pub(super) fn sign_heartbeat(&mut self, now: Time) {
        let (marks, audience) = (self.commit_table(Vec::new(), now), self.audience());
        let hides_marks = marks > SMALL_TABLE && self.is_relayed && self.rate.is_none() && self.next.number > 0;
        if self.is_table_due(now) {
            (self.is_table_wanted, self.table_shown_at) = (false, now);
        } else if hides_marks || self.table.lane_count() > SMALL_TABLE {
            return self.sign_leaves(
                BatchKind::Heartbeat,
                &audience,
                &Vec::from_iter(0..if hides_marks { 0 } else { marks }),
            );
        }
        self.sign_pages(BatchKind::Heartbeat, &audience, marks, (marks..self.table.leaves()).collect());
    }

    /// Signs a switch, with the last marks of the views that end there.
    pub(super) fn sign_switch(&mut self, previous: u64, last_marks: Vec<ChunkHeader>, audience: &Audience, now: Time) {
        let (marked_at, marks) = (self.marked_at, self.commit_table(last_marks, now));
        let under = |path: &TagPath| self.table.leaves_under(path);
        let mut lanes = match audience.changed.iter().find(|(_, path)| path.is_empty()) {
            Some((_, whole)) => Vec::from_iter(under(whole)),
            None => audience.changed.iter().flat_map(|(_, path)| under(path)).collect(),
        };
        // A reader whose access changes must also close its lanes that lie beyond the publisher's prefixes.
        let mut from = marks;
        for own in BTreeSet::from_iter(self.views.iter().flat_map(|view| &view.prefixes).map(|prefix| prefix.path)) {
            let within = under(&own);
            lanes.extend((!own.is_empty()).then_some(from..=*within.start()).into_iter().flatten());
            from = if own.is_empty() { self.table.leaves() } else { *within.end() };
        }
        lanes.extend(from..self.table.leaves());
        lanes.sort_unstable();
        lanes.dedup();
        self.sign_pages(BatchKind::Switch { previous }, audience, marks, lanes);
        // Most readers of a partitioned stream are not sent the switch, so it stands for no heartbeat.
        self.marked_at = if self.partitions.is_some() { marked_at } else { now };
    }

    pub(super) fn sign_end(&mut self, now: Time) {
        let (marks, audience) = (self.commit_table(Vec::new(), now), self.audience());
        let has_ending = self.table.leaves() - marks > PAGE_LANES;
        has_ending.then(|| self.sign_pages(BatchKind::Ending, &audience, 0, (marks..self.table.leaves()).collect()));
        self.sign_leaves(
            BatchKind::End,
            &audience,
            &Vec::from_iter(0..if has_ending { marks } else { self.table.leaves() }),
        );
    }

    /// Commits the table with a mark for each present view after `marks`, and returns how many marks it has.
    fn commit_table(&mut self, mut marks: Vec<ChunkHeader>, now: Time) -> usize {
        marks.extend(self.writers.iter().rev().map(ViewWriter::mark));
        marks.sort_by_key(|mark| mark.view);
        self.table.commit(marks);
        self.withheld = withheld_of(self.view_counts());
        self.withheld.extend((self.opaque > 0).then_some((ViewId::FULL, self.opaque)));
        (self.marked_at, self.next.sealed_at) = (now, now);
        self.table.marks().len()
    }

    fn audience(&self) -> Audience {
        Audience { reach: reach_of(self.views.iter()), changed: Vec::new() }
    }

    /// Signs as many batches as it takes to show these lanes. The first also shows this many marks.
    fn sign_pages(&mut self, kind: BatchKind, audience: &Audience, marks: usize, lanes: Vec<usize>) {
        let (first, rest) = lanes.split_at(lanes.len().min(PAGE_LANES));
        self.sign_leaves(kind, audience, &Vec::from_iter((0..marks).chain(first.iter().copied())));
        rest.chunks(PAGE_LANES).for_each(|page| self.sign_leaves(kind, audience, page));
    }

    fn sign_leaves(&mut self, kind: BatchKind, audience: &Audience, shown: &[usize]) {
        let (Ok(batch) | Err(batch)) =
            self.table.sign(BatchHeader { kind, ..self.next }, audience, shown, &self.sealer.signers);
        self.window.push(batch, None);
        self.next.number += 1;
    }
}
