//! Deciding what each subscriber of a relay's own log is sent next.

use std::ops::Range;

use sealbus_model::{NodeId, Time, ViewId};

use super::StreamRelay;
use super::access::Requester;
use super::cursor::{Behind, Cursor, PendingRead, ReadSource};
use super::runs::RunSummary;
use crate::log::{COPIES_START, Disk};
use crate::wire::data::{Bookmark, RelayError, Signal, SubscribeRequest};

impl<D: Disk> StreamRelay<D> {
    /// Admits a subscriber or a downstream relay, and returns its cursor and the answer to send. The cursor must be
    /// given back to `close_cursor`, or a blocking stream waits for it.
    pub fn accept_subscriber(
        &mut self,
        reader: NodeId,
        start: SubscribeRequest,
        now: Time,
    ) -> Result<(Cursor, Signal), RelayError> {
        let mut requester = Requester::new(reader, &start);
        self.access.check_requester(&mut requester, now)?;
        let has_earlier = self.has_events_before(start.since, |view, policy| requester.demand().wants(view, policy));
        self.cursors_made += 1;
        let (store, mut cursor) =
            (&self.store, Cursor::new(self.cursors_made, reader, requester, start, self.store.tables.clone()));
        (cursor.revision, cursor.backlog_end) = (store.layout.revision(), self.end().offset);
        let resumed = cursor.start.bookmark.and_then(|bookmark| Some((bookmark, store.resolve(bookmark)?)));
        (cursor.is_resumed, cursor.expirations) = (resumed.is_some(), store.expirations);
        cursor.position = match resumed {
            Some((_, (revision, position))) if revision == cursor.revision => position,
            Some((bookmark, (revision, position))) => {
                cursor.behind = Some(Behind { bookmark, revision, position });
                position.min(store.layout.start())
            }
            None => store.seek(cursor.start.since),
        };
        let own = store.bookmark(cursor.position.min(self.secured_position()));
        let (start, from) = cursor.behind.map_or((own, cursor.position), |old| (old.bookmark, old.bookmark.offset));
        let offset = self.next_offsets(&mut cursor).start;
        self.cursors.insert(cursor.id, (reader, offset));
        Ok((cursor, Signal::Subscribed { start, from, has_earlier }))
    }

    /// Whether the log holds events from before `since`, in a view for which `is_held` is true under their run's last
    /// policy.
    pub(crate) fn has_events_before(&self, since: Time, is_held: impl Fn(ViewId, u64) -> bool) -> bool {
        let has_events = |run: &RunSummary| {
            run.first_sealed_at < since
                && run.end.views.iter().any(|end| end.next > 0 && is_held(end.view, run.end.policy))
                && self.store.keeps(run.last_offset)
        };
        self.store.is_logged && self.store.tables().into_iter().flat_map(|table| table.all()).any(has_events)
    }

    /// The place after the last record.
    pub fn end(&self) -> Bookmark {
        self.store.bookmark(self.store.layout.position_of(self.store.end))
    }

    /// What to send this subscriber next, if anything. Pass it to [`Cursor::advance`].
    pub fn poll_read(&mut self, cursor: &mut Cursor, now: Time) -> Result<Option<PendingRead<D>>, RelayError> {
        self.access.check_requester(&mut cursor.requester, now)?;
        cursor.suspect.take().into_iter().for_each(|segment| self.suspect(segment, now));
        if cursor.revision != self.store.layout.revision() {
            return Err(RelayError::Repaired);
        }
        let (offsets, secured) = (self.next_offsets(cursor), self.secured_position());
        self.cursors.insert(cursor.id, (cursor.reader, offsets.start));
        let (source, offsets) = if cursor.behind.is_some_and(|behind| cursor.position >= behind.position) {
            (ReadSource::Rejoined(self.store.bookmark(cursor.position.min(secured))), offsets)
        } else if cursor.position >= cursor.backlog_end && !cursor.is_caught_up {
            (ReadSource::CaughtUp { is_unchecked: self.is_unchecked() }, offsets)
        } else if cursor.is_finished() || offsets.is_empty() {
            return Ok(None);
        } else {
            self.source_of(offsets, cursor, now)
        };
        Ok(Some(PendingRead { source, offsets, secured, erased: self.erasing.all.clone() }))
    }

    /// A sign of life for a subscriber that has been sent nothing for a while.
    pub fn idle_signal(&self, cursor: &Cursor) -> Signal {
        let (end, is_current) = (self.end().offset, cursor.revision == self.store.layout.revision());
        // One that does not follow has skipped whatever came after it began.
        let sent_to = if cursor.start.follow { end } else { cursor.backlog_end };
        let has_all = is_current && cursor.behind.is_none() && cursor.position >= end;
        Signal::Idle { resume: has_all.then_some(self.secured_position().min(sent_to)) }
    }

    pub fn close_cursor(&mut self, cursor: &Cursor) {
        self.cursors.remove(&cursor.id);
    }

    fn secured_position(&self) -> u64 {
        self.store.layout.position_of(self.store.secured)
    }

    /// Moves the cursor past what its subscriber had before a repair. Returns the offsets that come next, as far as they
    /// are consecutive and all in the backlog or all after it.
    fn next_offsets(&self, cursor: &mut Cursor) -> Range<u64> {
        let layout = &self.store.layout;
        if cursor.position < layout.start() {
            // The extents have been dropped, so these offsets stand for them. No record has any.
            return 2 * COPIES_START..2 * COPIES_START + (layout.start() - cursor.position);
        }
        for (at, extent) in layout.extents() {
            let end = at + extent.bytes();
            if let Some(behind) = cursor.behind.filter(|behind| extent.revision <= behind.revision) {
                cursor.position = cursor.position.max(end.min(behind.position));
            }
            if cursor.position < end {
                let limit = if cursor.position < cursor.backlog_end { cursor.backlog_end } else { self.end().offset };
                let offset_of = |position: u64| extent.offsets.start + (position - at);
                return offset_of(cursor.position)..offset_of(end.min(limit).max(cursor.position));
            }
        }
        0..0
    }

    /// Where the first of these offsets is to be read, and how many of them can be.
    fn source_of(&self, offsets: Range<u64>, cursor: &Cursor, now: Time) -> (ReadSource<D>, Range<u64>) {
        let store = &self.store;
        let is_in_memory = store.tail.start().is_some_and(|start| (start..store.end).contains(&offsets.start));
        let records = if is_in_memory { store.tail.read(offsets.clone()) } else { Vec::new() };
        let reader = store.readable_log().and_then(|log| log.reader(offsets.start..offsets.start + 1));
        match (records.is_empty(), reader) {
            (false, _) => (ReadSource::Memory(records), offsets),
            (true, Some(reader)) => (ReadSource::Disk(reader), offsets),
            // In memory, only a bookmark that is not ours leaves offsets with no record.
            (true, None) => {
                let kept = store.first_kept(offsets.clone()).filter(|_| !is_in_memory);
                let gone = offsets.start..kept.unwrap_or(offsets.end);
                (self.expired(&gone, cursor, now), gone)
            }
        }
    }

    /// What to read for a cursor whose next records are gone.
    fn expired(&self, gone: &Range<u64>, cursor: &Cursor, now: Time) -> ReadSource<D> {
        let store = &self.store;
        let went = |(publisher, run): &(NodeId, &RunSummary)| {
            (gone.contains(&run.last_offset) || gone.start >= 2 * COPIES_START)
                && store.summaries(*publisher, run.end.run).all(|part| !store.keeps(part.last_offset))
        };
        let all = store.tables().into_iter().flat_map(|table| table.by_publisher());
        let mut runs: Vec<&RunSummary> = all.filter(went).map(|(_, run)| run).collect();
        runs.sort_by_key(|run| run.last_offset);
        // Subscribers keep what it takes to verify a run only for so long.
        let horizon = now - self.access.late_arrival_window;
        let (recent, old): (Vec<_>, Vec<_>) = runs.into_iter().partition(|run| run.last_stored_at >= horizon);
        let forgotten_to = store.tables()[usize::from(gone.start >= COPIES_START)].forgotten_to;
        // A subscriber without a bookmark asks for whatever is left, and is owed only what expires while it reads.
        let is_overtaken = cursor.position > 0 && (!store.is_logged || store.expirations > cursor.expirations);
        let lacks_proof = |run: &&RunSummary| run.lacks_proof_for(cursor.requester().demand());
        let is_proved = gone.start >= forgotten_to && old.is_empty() && !recent.iter().any(lacks_proof);
        let is_accounted = !(cursor.is_resumed || is_overtaken) || is_proved;
        ReadSource::Expired { evidence: recent.into_iter().flat_map(RunSummary::evidence).collect(), is_accounted }
    }
}
