//! The steps of one pass over a source: comparing, asking for what is lacking, and putting that in the log.

use std::io;
use std::time::Duration;

use sealbus_model::{NodeId, Time};

use super::inventory::Inventory;
use super::stage::Stage;
use super::{DISK_PAUSE, Fetch, MAX_LISTED_SPANS, Repair, RepairStep, State, malformed, no_room};
use crate::log::Disk;
use crate::relay::handle::LogHandle;
use crate::relay::source::{Listing, WantedBatches};
use crate::wire::copy::{CopyRequest, MAX_SPANS, Span};
use crate::wire::management::CopyProgress;
use crate::wire::snapshot::CopySource;

/// How long the newest batches get to arrive from their publishers, and how long while those are still sending.
const ARRIVAL_WAIT: [Duration; 2] = [Duration::from_millis(300), Duration::from_secs(10)];

impl<D: Disk> Repair<D> {
    /// The inventory, brought up to date, with the offset to which it reaches.
    fn inventory(&mut self, log: &impl LogHandle<Disk = D>) -> io::Result<(&Inventory, u64)> {
        let (own, inventory) = (log.lock().store.readable_log().cloned(), self.inventory.as_mut());
        let (own, (inventory, ..)) = own.zip(inventory).ok_or_else(no_room)?;
        inventory.update(&own).map(|()| (&*inventory, own.end()))
    }

    /// Finds what is lacking of a listing. The newest batches first get time to arrive from their publishers.
    pub(super) fn compare(
        &mut self,
        source: &CopySource,
        listing: Listing,
        since: Time,
        log: &impl LogHandle<Disk = D>,
        now: Time,
    ) -> io::Result<(State<D>, Option<RepairStep>)> {
        if log.lock().staged.is_some() {
            return Ok((State::Comparing(listing, since), Some(RepairStep::Wait(DISK_PAUSE))));
        }
        let (inventory, _) = self.inventory(log)?;
        let mut lacking: Vec<Span> =
            listing.spans.iter().flat_map(|span| inventory.lacking(span)).take(2 * MAX_LISTED_SPANS).collect();
        (lacking.len() < 2 * MAX_LISTED_SPANS).then_some(()).ok_or_else(malformed)?;
        let (relay, waited) = (log.lock(), now.distance(since));
        lacking.retain(|span| source.is_whole || relay.access.has_publisher(span.signer));
        let is_expected = |span: &Span| {
            inventory.is_tail(span)
                && ((waited < ARRIVAL_WAIT[0] && listing.bytes_left == 0)
                    || (waited < ARRIVAL_WAIT[1] && relay.expects(span, now)))
        };
        Ok(match lacking.iter().any(is_expected) {
            true => (State::Comparing(listing, since), Some(RepairStep::Wait(ARRIVAL_WAIT[0] / 3))),
            false => (State::Lacking(Listing { spans: lacking, ..listing }), None),
        })
    }

    /// Asks for the next of the lacking spans. If there are none, it moves the mark past the listing.
    pub(super) fn request(
        &mut self,
        source: CopySource,
        mut listing: Listing,
        log: &impl LogHandle<Disk = D>,
    ) -> io::Result<(State<D>, Option<RepairStep>)> {
        let (known, mut relay) = (self.sources.entry(source.id).or_default(), log.lock());
        if listing.spans.is_empty() {
            let has_moved = known.mark.replace(listing.mark) != Some(listing.mark);
            known.completed_at.take_if(|_| has_moved);
            if listing.bytes_left > 0 {
                return if has_moved { Ok((State::Idle, None)) } else { Err(malformed()) };
            }
            relay.end_repair();
            return Ok((State::Ending(relay.store.end), None));
        }
        known.is_lacking = true;
        relay.takes_copies_from(source.id).then_some(()).ok_or_else(no_room)?;
        let mut spans: Vec<Span> = listing.spans.drain(..listing.spans.len().min(MAX_SPANS)).collect();
        let belongs_at_end = |span: &Span| {
            self.inventory.as_ref().is_some_and(|(own, ..)| own.is_tail(span) && !own.precedes_next_run(span))
        };
        let mut stage = None;
        // What comes before the mark has been dealt with.
        let reached = known.mark.filter(|mark| mark.opening == listing.mark.opening).map_or(0, |mark| mark.received);
        spans.iter_mut().for_each(|span| span.offsets.start = span.offsets.start.max(reached));
        if !known.is_following || relay.is_repairing || !spans.iter().all(belongs_at_end) {
            let here = spans.iter().map(|span| span.offsets.end.saturating_sub(span.offsets.start)).max().unwrap_or(0);
            let left = listing.bytes_left.saturating_add(here);
            relay.progress.insert(source.id, CopyProgress::Copying { done: known.copied_bytes, left });
            relay.is_repairing = true;
            let store = &relay.store;
            let (disk, base, runs) = (store.disk.clone(), store.layout.copies_end(), store.copied_runs.clone());
            drop(relay);
            stage = Some(Stage::begin(disk, base, runs)?);
        }
        let fetch = Fetch { wanted: WantedBatches::of(&spans), stage, waiting: None, is_overtaken: false };
        Ok((State::Fetching(listing, fetch.into()), Some(RepairStep::Send(source, CopyRequest::Fetch(spans)))))
    }

    /// Hands a stage's segment to the stream, and returns the offset of its end. `None` if there is nothing in it.
    pub(super) fn hand_over(
        &mut self,
        source: NodeId,
        stage: Option<Stage<D>>,
        log: &impl LogHandle<Disk = D>,
    ) -> io::Result<Option<u64>> {
        let Some(stage) = stage else { return Ok(None) };
        let ((inventory, end), layout) = (self.inventory(log)?, log.lock().store.layout.clone());
        let Some(staged) = stage.finish(source, inventory, (&layout, end))? else { return Ok(None) };
        Ok(Some(log.lock().staged.insert(staged).segment.end))
    }

    /// Completes the pass once all that it copied is durable, and is being served.
    pub(super) fn end_pass(
        &mut self,
        source: NodeId,
        end: u64,
        log: &impl LogHandle<Disk = D>,
        now: Time,
    ) -> io::Result<(State<D>, Option<RepairStep>)> {
        let mut relay = log.lock();
        if relay.store.secured < end || relay.store.layout.has_unpublished() {
            (relay.store.is_logged && !relay.writing.has_failed).then_some(()).ok_or_else(no_room)?;
            return Ok((State::Ending(end), Some(RepairStep::Wait(DISK_PAUSE))));
        }
        relay.progress.insert(source, CopyProgress::Complete);
        relay.failing_since.remove(&source);
        let known = self.sources.entry(source).or_default();
        (known.completed_at, known.is_lacking, known.copied_bytes) = (Some(now), false, 0);
        self.round.pop_front();
        Ok((State::Idle, None))
    }
}
