//! The relay's state machine for one stream: it stores what publishers send, and gives each subscriber its views of
//! that.
//!
//! A relay holds no key and verifies no signature. It trusts the link to say who a member is, and subscribers trust it
//! for nothing.
//!
//! The inputs of [`StreamRelay`] are the stream's assignment, batches, subscription requests and the time. Its outputs
//! are acknowledgements, frames for subscribers, and jobs that use the disk. A driver:
//!
//! - For each publisher, gets an [`Ingress`] from [`StreamRelay::accept_publisher`], passes batches to
//!   [`StreamRelay::ingest`], and sends what [`Ingress::poll_acknowledgement`] returns.
//! - Runs each job from [`StreamRelay::poll_sync`], and passes the result to [`StreamRelay::handle_synced`].
//! - For each subscriber, gets a [`Cursor`] from [`StreamRelay::accept_subscriber`], and sends the frames that
//!   [`Cursor::advance`] makes of each [`StreamRelay::poll_read`].
//! - Calls [`StreamRelay::update`] with each snapshot, and [`StreamRelay::handle_tick`] every second.
//!
//! That is the work of an *origin*, a relay at which publishers attach. A relay further along a route keeps a
//! [`Mirror`], and a [`Forwarding`] for each connection that reads it.

mod access;
mod bucket;
mod cursor;
mod cutoff;
mod forwarding;
mod ingress;
mod mirror;
mod runs;
mod store;
mod tail;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::time::Duration;

use access::AccessTable;
use bytes::Bytes;
use cursor::ReadSource;
use sealbus_crypto::batch::Batch;
use sealbus_model::{NodeId, RunId, Time, ViewId};
use store::StreamStore;
use tail::{CACHE_BYTES, LINGER, QUEUE_BYTES};

use self::cutoff::StoringClock;
use crate::log::{Disk, SyncJob};
use crate::wire::data::{Bookmark, LogId, PolicyOffer, RelayError, Signal, SubscribeRequest};
use crate::wire::snapshot::{CutoffRequest, Overflow, PolicyHead, RelayAssignment, Retention, Snapshot};

pub use access::Requester;
pub use bucket::{MIN_BANDWIDTH, TokenBucket};
pub use cursor::{Cursor, PendingRead};
pub(crate) use cutoff::CUTOFF_GRACE;
pub use cutoff::CutoffJob;
pub use forwarding::{Forwarding, ForwardingStep};
pub use ingress::Ingress;
pub use mirror::{Mirror, MirroredBatch};
pub use runs::MAX_RUNS_PER_PUBLISHER;

/// The least step forward of the clock, between two ticks, that retention does not follow at once.
const MIN_CLOCK_JUMP: Duration = Duration::from_secs(300);

/// How many of the runs that were shown last keep their earlier connections out.
const MAX_SHOWN: usize = 1024;

/// The state of one stream at one relay: who may use it, what is stored, and how far each subscriber has read.
#[derive(Debug)]
pub struct StreamRelay<D> {
    access: AccessTable,
    /// The bandwidth limiter of each publisher, which all its runs share.
    buckets: BTreeMap<NodeId, TokenBucket>,
    cutoff_requests: Vec<CutoffRequest>,
    /// Each publisher's policy, encrypted to it, and the head under which those were made.
    policies: BTreeMap<NodeId, Bytes>,
    head: Option<PolicyHead>,
    ticked_at: Option<Time>,
    /// After the clock has jumped forward: by how much, and until when retention ignores that.
    clock_jump: Option<(Duration, Time)>,
    /// The end of the log when the clock was last set back, and by how much.
    set_back: (u64, Duration),
    /// When the authority issued the assignment.
    issued_at: Time,
    store: StreamStore<D>,
    /// For each open cursor, its reader and the offset that it has reached.
    cursors: BTreeMap<u64, (NodeId, u64)>,
    cursors_made: u64,
    /// The runs that were shown last, newest first, and how many have been in all.
    shown: VecDeque<(NodeId, RunId)>,
    times_shown: usize,
}

/// The outcome of offering a batch to a relay.
#[derive(Debug)]
pub enum Ingested {
    Taken,
    /// The queue is full and the stream blocks. Offer the batch again when a subscriber has moved on.
    NoRoom(Box<Batch>),
    /// The publisher is over its bandwidth. Offer the batch again after this long.
    TooSoon(Box<Batch>, Duration),
}

/// The reason why a relay could not take a batch.
#[derive(Debug, thiserror::Error)]
pub enum IngestError {
    #[error(transparent)]
    Refused(#[from] RelayError),
    #[error(transparent)]
    Disk(#[from] io::Error),
    /// The connection must be closed. A publisher that is still alive connects again.
    #[error("the run's last batches have been shown since this connection began")]
    Superseded,
}

impl<D: Disk> StreamRelay<D> {
    /// Opens the stream, and recovers its log from the disk. `fresh_id` must be random. `assignment` is part of
    /// `snapshot`.
    pub fn open(disk: D, fresh_id: LogId, assignment: &RelayAssignment, snapshot: &Snapshot) -> io::Result<Self> {
        let mut relay = Self {
            access: AccessTable::new(assignment, snapshot.issued_at, None),
            buckets: BTreeMap::new(),
            cutoff_requests: Vec::new(),
            policies: BTreeMap::new(),
            head: None,
            ticked_at: None,
            clock_jump: None,
            set_back: (0, Duration::ZERO),
            issued_at: snapshot.issued_at,
            store: StreamStore::open(disk, fresh_id)?,
            cursors: BTreeMap::new(),
            cursors_made: 0,
            shown: VecDeque::new(),
            times_shown: 0,
        };
        relay.update(assignment, snapshot)?;
        Ok(relay)
    }

    /// Applies a new assignment. The new rights apply even if the disk fails.
    pub fn update(&mut self, assignment: &RelayAssignment, snapshot: &Snapshot) -> io::Result<()> {
        if assignment.stream.bandwidth != self.access.stream.bandwidth {
            self.buckets.clear();
        }
        self.access = AccessTable::new(assignment, snapshot.issued_at, Some(&self.access));
        // A revoked subscriber that has stopped reading must not hold up a stream that blocks.
        self.cursors.retain(|_, (reader, _)| self.access.may_read_log(*reader));
        (self.policies, self.head) = (assignment.policies.clone(), snapshot.head.clone());
        (self.cutoff_requests, self.issued_at) = (assignment.cutoff_requests.clone(), snapshot.issued_at);
        // A relay that only passes the stream on keeps nothing on disk.
        let is_origin = assignment.feeds.iter().any(|feed| feed.upstream.is_empty()) || self.store.log.is_some();
        self.store.set_logged(is_origin && !assignment.stream.retention.time.is_zero())
    }

    /// Ends every right, for a stream that this relay no longer carries.
    pub fn withdraw(&mut self) {
        self.access.lease_end = Time::MIN;
    }

    /// Notes that the clock was set back by `step` after all that the log holds was stored. Call this after `open`.
    pub fn note_set_back(&mut self, step: Duration) {
        self.set_back = (self.store.end, step);
    }

    /// Returns a job for each cutoff that the authority is waiting for. Call this at once after `update`.
    pub fn poll_cutoffs(&mut self, now: Time) -> Vec<CutoffJob<D>> {
        self.read_clock(now);
        let clock = StoringClock { now, lead: now.since(self.issued_at), set_back: self.set_back };
        let job = |awaited| CutoffJob::new(self.access.stream.id, awaited, &self.store, clock);
        self.cutoff_requests.drain(..).map(job).collect()
    }

    /// Applies retention, and frees memory. Call this at least once a second.
    pub fn handle_tick(&mut self, now: Time) -> io::Result<()> {
        let slowest = self.slowest_cursor();
        self.store.tail.evict_while(|record, _| record.offset < slowest && now.distance(record.stored_at) >= LINGER);
        self.buckets.retain(|_, bucket| !bucket.wait(now - LINGER).is_zero());
        let retention = self.retention_at(now);
        self.store.maintain(&retention, now)
    }

    /// Notes any step that the clock has made since it was last read.
    fn read_clock(&mut self, now: Time) {
        let (last, retained) = (self.ticked_at.replace(now).unwrap_or(now), self.access.stream.retention.time);
        if last.since(now) >= CUTOFF_GRACE {
            self.set_back = (self.store.end, last.since(now));
        }
        // A jump is over once all that was stored before it is due anyway, or the clock has been set back again.
        self.clock_jump.take_if(|(_, until)| !(*until - retained - MIN_CLOCK_JUMP..*until).contains(&now));
        if now.since(last) >= MIN_CLOCK_JUMP && !retained.is_zero() {
            self.clock_jump =
                Some((now.since(last) + self.clock_jump.map_or(Duration::ZERO, |(by, _)| by), now + retained));
        }
    }

    /// The retention to apply. It is longer for a while after the clock has jumped forward, so that a wrong clock
    /// deletes nothing early.
    fn retention_at(&mut self, now: Time) -> Retention {
        self.read_clock(now);
        let retention = self.access.stream.retention;
        self.clock_jump.map_or(retention, |(by, _)| Retention { time: retention.time + by, ..retention })
    }

    /// What to tell a publisher when it connects, and when [`Self::policy`] has changed.
    pub fn offer_for(&self, publisher: NodeId, now: Time) -> Result<PolicyOffer, RelayError> {
        self.check_publisher(publisher, now)?;
        let last_run = self.store.runs.of(publisher).filter(|run| run.serial > 0).max_by_key(|run| run.serial);
        let last_run = last_run.and_then(|run| run.evidence().last());
        let sealed = self.policies.get(&publisher).cloned();
        Ok(PolicyOffer { version: self.policy(), sealed, head: self.head.clone(), last_run })
    }

    /// The stream's policy version, as far as this relay has heard.
    pub fn policy(&self) -> u64 {
        self.access.stream.policy
    }

    /// Admits a publisher's connection, if it has the right.
    pub fn accept_publisher(&self, publisher: NodeId, now: Time) -> Result<Ingress, RelayError> {
        self.check_publisher(publisher, now).map(|()| Ingress::new(publisher, self.times_shown))
    }

    pub fn check_publisher(&self, publisher: NodeId, now: Time) -> Result<(), RelayError> {
        self.access.check_publisher(publisher, now)
    }

    /// Checks that the requester may read, and brings its demand up to date.
    pub fn check_requester(&self, requester: &mut Requester, now: Time) -> Result<(), RelayError> {
        self.access.check_requester(requester, now)
    }

    /// Whether publishers wait for the slowest subscriber.
    pub fn blocks(&self) -> bool {
        let retention = &self.access.stream.retention;
        retention.time.is_zero() && retention.overflow == Overflow::Block
    }

    /// Stores one batch, unless it is a repeat. Either way, `ingress` then owes an acknowledgement for it.
    pub fn ingest(&mut self, ingress: &mut Ingress, batch: Batch, now: Time) -> Result<Ingested, IngestError> {
        self.check_publisher(ingress.publisher, now)?;
        let header = *batch.header();
        let is_own = (header.stream, header.signer, header.run)
            == (self.access.stream.id, ingress.publisher, *ingress.run.get_or_insert(header.run));
        if !is_own || !batch.is_whole() {
            return Err(RelayError::Malformed.into());
        }
        if self.shown.iter().take(self.times_shown - ingress.times_shown).any(|one| *one == (header.signer, header.run))
        {
            return Err(IngestError::Superseded);
        }
        let is_repeat =
            self.store.runs.get(header.signer, header.run).is_some_and(|run| header.number <= run.end.last_batch);
        if !is_repeat {
            let wait = self.buckets.get(&header.signer).map_or(Duration::ZERO, |bucket| bucket.wait(now));
            if !wait.is_zero() {
                return Ok(Ingested::TooSoon(batch.into(), wait));
            }
            if !self.make_room() {
                return Ok(Ingested::NoRoom(batch.into()));
            }
            if let Some(bandwidth) = self.access.stream.bandwidth {
                self.buckets.entry(header.signer).or_default().charge(batch.encoded().len(), bandwidth, now);
            }
            let retention = self.retention_at(now);
            self.store.append(batch, &retention, now)?;
        }
        ingress.owe(self.store.end, header.number);
        Ok(Ingested::Taken)
    }

    /// The last batches of a run without their ciphertext, and the offset that must be secured before they are shown.
    /// The run's present connections store no more, since what a dead process left in one would make the answer wrong.
    pub fn show_run(&mut self, publisher: NodeId, run: RunId) -> (Vec<Bytes>, u64) {
        self.shown.truncate(MAX_SHOWN - 1);
        self.shown.push_front((publisher, run));
        self.times_shown += 1;
        (self.store.runs.get(publisher, run).into_iter().flat_map(|run| run.evidence()).collect(), self.store.end)
    }

    /// The offset before which everything may be acknowledged: it is on disk, or the stream has no log.
    pub fn secured(&self) -> u64 {
        self.store.secured
    }

    /// Returns an fsync to run, if some of the log is not yet durable.
    pub fn poll_sync(&self) -> Option<SyncJob<D>> {
        self.store.log.as_ref().filter(|_| self.store.secured < self.store.end).map(|log| log.sync_job())
    }

    /// Records that the log is durable up to the offset that a [`SyncJob`] returned.
    pub fn handle_synced(&mut self, through: u64) {
        self.store.secured = self.store.secured.max(through);
    }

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
        let store = &self.store;
        let resumed =
            start.bookmark.filter(|mark| mark.log == store.id && mark.offset <= store.end).map(|mark| mark.offset);
        let sought = || store.tail.seek(start.since, store.end).or(store.log.as_ref().map(|log| log.seek(start.since)));
        let offset = resumed.or_else(sought).unwrap_or(0);
        let has_earlier = self.has_events_before(start.since, |view, policy| requester.demand().wants(view, policy));
        let bookmark = Bookmark { log: store.id, offset: offset.min(store.secured) };
        self.cursors_made += 1;
        let (id, backlog_end, is_resumed) = (self.cursors_made, store.end, resumed.is_some());
        self.cursors.insert(id, (reader, offset));
        let have = start.have.iter().map(|(signer, run, batches)| ((*signer, *run), *batches)).collect();
        let cursor =
            Cursor { id, reader, requester, have, start, offset, backlog_end, is_caught_up: false, is_resumed };
        Ok((cursor, Signal::Subscribed { start: bookmark, from: offset, has_earlier }))
    }

    /// Whether the log holds events from before `since`, in a view for which `is_held` is true under their run's last
    /// policy.
    pub(crate) fn has_events_before(&self, since: Time, is_held: impl Fn(ViewId, u64) -> bool) -> bool {
        let mut earlier =
            self.store.runs.all().filter(|run| run.first_sealed_at < since && run.last_offset >= self.store.start());
        self.store.log.is_some()
            && earlier.any(|run| run.end.views.iter().any(|end| end.next > 0 && is_held(end.view, run.end.policy)))
    }

    /// The place after the last record.
    pub fn end(&self) -> Bookmark {
        Bookmark { log: self.store.id, offset: self.store.end }
    }

    /// What to send this subscriber next, if anything. Pass it to [`Cursor::advance`].
    pub fn poll_read(&mut self, cursor: &mut Cursor, now: Time) -> Result<Option<PendingRead<D>>, RelayError> {
        self.access.check_requester(&mut cursor.requester, now)?;
        self.cursors.insert(cursor.id, (cursor.reader, cursor.offset));
        let store = &self.store;
        let source = if cursor.is_finished() {
            None
        } else if cursor.offset >= cursor.backlog_end && !cursor.is_caught_up {
            Some(ReadSource::CaughtUp)
        } else if cursor.offset >= store.end {
            None
        } else if cursor.offset < store.start() {
            Some(self.expired(cursor, store.start(), now))
        } else {
            let in_memory = store.tail.start().is_some_and(|start| start <= cursor.offset);
            let records = Some(store.tail.read(cursor.offset)).filter(|records| in_memory && !records.is_empty());
            let on_disk = || store.log.as_ref()?.fetch(cursor.offset).map(ReadSource::Disk);
            // Only a torn write, or a bookmark that is not ours, leaves offsets with no record.
            records.map(ReadSource::Memory).or_else(on_disk).or_else(|| Some(self.expired(cursor, store.end, now)))
        };
        Ok(source.map(|source| PendingRead { source, secured: store.secured }))
    }

    /// A sign of life for a subscriber that has been sent nothing for a while.
    pub fn idle_signal(&self, cursor: &Cursor) -> Signal {
        // One that does not follow has skipped whatever came after it began.
        let sent_to = if cursor.start.follow { self.store.end } else { cursor.backlog_end };
        Signal::Idle { resume: (cursor.offset >= self.store.end).then_some(self.store.secured.min(sent_to)) }
    }

    pub fn close_cursor(&mut self, cursor: &Cursor) {
        self.cursors.remove(&cursor.id);
    }

    /// What to read for a cursor whose records up to `to` are gone.
    fn expired(&self, cursor: &Cursor, to: u64, now: Time) -> ReadSource<D> {
        let mut runs: Vec<_> =
            self.store.runs.all().filter(|run| (cursor.offset..to).contains(&run.last_offset)).collect();
        runs.sort_by_key(|run| run.last_offset);
        // Subscribers keep what it takes to verify a run only for so long.
        let horizon = now - self.access.stream.late_arrival_window();
        let (recent, old): (Vec<_>, Vec<_>) = runs.into_iter().partition(|run| run.last_stored_at >= horizon);
        let is_complete = cursor.offset >= self.store.runs.forgotten_to && old.is_empty();
        ReadSource::Expired { to, evidence: recent.into_iter().flat_map(|run| run.evidence()).collect(), is_complete }
    }

    /// Evicts old records from memory, and returns whether there is room for another.
    fn make_room(&mut self) -> bool {
        let is_logged = self.store.log.is_some();
        let limit = if is_logged { CACHE_BYTES } else { QUEUE_BYTES };

        let evictable_to =
            if self.blocks() && self.store.tail.bytes() >= limit { self.slowest_cursor() } else { u64::MAX };
        self.store.tail.evict_while(|record, bytes| bytes >= limit && record.offset < evictable_to);
        self.store.tail.bytes() < limit
    }

    fn slowest_cursor(&self) -> u64 {
        self.cursors.values().map(|(_, offset)| *offset).min().unwrap_or(u64::MAX)
    }
}
