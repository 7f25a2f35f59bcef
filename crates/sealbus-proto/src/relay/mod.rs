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
//!   [`StreamRelay::ingest`], and sends what [`StreamRelay::poll_acknowledgement`] returns.
//! - Runs each job from [`StreamRelay::poll_write`] and [`StreamRelay::poll_check`], and passes its result back.
//! - Steps a [`Repair`], and answers other relays' with [`StreamRelay::serve_copy`].
//! - For each subscriber, gets a [`Cursor`] from [`StreamRelay::accept_subscriber`], and sends the frames that
//!   [`Cursor::advance`] makes of each [`StreamRelay::poll_read`].
//! - Calls [`StreamRelay::update`] when the assignment changes, [`StreamRelay::handle_status`] when the relay's status
//!   has, and [`StreamRelay::handle_tick`] at [`StreamRelay::deadline`].
//!
//! That is the work of an *origin*, a relay at which publishers attach. A relay further along a route keeps a
//! [`Mirror`], and a [`Forwarding`] for each connection that reads it.
//!
//! All of a relay's streams share its [`Schedule`], which says when each is ticked, and its [`Allowances`] and
//! [`FairQueue`]s, which say whose work is done next.

mod access;
mod bucket;
mod checkpoint;
mod copying;
mod cursor;
mod cutoff;
mod deadline;
mod erase_pass;
mod erasing;
mod fair_queue;
#[cfg(feature = "full")]
mod forwarding;
mod handle;
mod handshakes;
mod ingress;
#[cfg(feature = "full")]
mod mirror;
mod reading;
#[cfg(feature = "full")]
mod repair;
mod retention;
mod runs;
mod schedule;
mod scrub;
mod sharing;
mod source;
mod staged;
mod status;
mod store;
mod tables;
mod tail;
mod upkeep;
mod write;
mod writing;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use access::AccessTable;
use bytes::Bytes;
use erasing::{Erasing, for_storing};
use scrub::Scrub;
use sealbus_crypto::batch::{Batch, BatchKind};
use sealbus_model::{NodeId, RunId, StreamId, Time};
use staged::StagedCopy;
use store::StreamStore;
use tail::{CACHE_BYTES, QUEUE_BYTES};
use writing::Writing;

use self::cutoff::StoringClock;
use crate::log::Disk;
use crate::wire::copy::CopyMark;
use crate::wire::data::{LogId, PolicyOffer, RelayError};
use crate::wire::management::CopyProgress;
use crate::wire::snapshot::{Copying, CutoffRequest, Overflow, PolicyHead, RelayAssignment, Snapshot};

pub use access::Requester;
pub use bucket::{MIN_BANDWIDTH, TokenBucket};
pub use cursor::{Cursor, PendingRead};
pub(crate) use cutoff::CUTOFF_GRACE;
pub use cutoff::CutoffJob;
pub use fair_queue::{Capacity, FairQueue};
#[cfg(feature = "full")]
pub use forwarding::{Forwarding, ForwardingStep};
pub use handle::LogHandle;
pub use handshakes::{HandshakeStep, Handshakes, SourceAddress};
pub use ingress::Ingress;
#[cfg(feature = "full")]
pub use mirror::{Mirror, MirroredBatch};
#[cfg(feature = "full")]
pub use repair::{Repair, RepairStep};
pub use runs::MAX_RUNS_PER_PUBLISHER;
pub use schedule::Schedule;
pub use scrub::{CheckJob, Checked};
pub use sharing::{Allowances, INGEST_WEIGHT, SMALL_BYTES, TURN_BYTES, turn_capacity, turn_cost, turn_slice};
pub use source::CopyJob;
pub use status::RelayStatus;
pub use write::{WriteError, WriteJob, Written};

/// After how many rounds, of a second or more each, a log that cannot be moved here stops keeping runs from being shown.
const MAX_FAILED_ROUNDS: u64 = 30;
/// How many of the runs that were shown last keep their earlier connections out.
const MAX_SHOWN: usize = 1024;

/// The state of one stream at one relay: who may use it, what is stored, and how far each subscriber has read.
#[derive(Debug)]
pub struct StreamRelay<D> {
    stream: StreamId,
    access: AccessTable,
    /// Whether the relay has been told that it does not carry the stream.
    is_withdrawn: bool,
    /// The bandwidth limiter of each publisher, which all its runs share.
    buckets: BTreeMap<NodeId, TokenBucket>,
    cutoff_requests: Vec<CutoffRequest>,
    erasing: Erasing,
    /// The head under which the publishers' policies were made.
    head: Option<PolicyHead>,
    /// The relay's status, as the stream last took it in.
    status: RelayStatus,
    ticked_at: Time,
    deadline: Time,
    /// When the stream, or else its relay, last read the clock.
    clock_read_at: Option<Time>,
    /// After the clock has jumped forward: by how much, and until when retention ignores that.
    clock_jump: Option<(Duration, Time)>,
    /// When the first snapshot was issued, and how far ahead of that the clock was. Retention ignores that much until
    /// the authority has been heard from.
    first_lead: Option<(Time, Duration)>,
    /// The end of the log when the clock was last set back, and by how much.
    set_back: (u64, Duration),
    /// When the authority last vouched for the assignment.
    issued_at: Time,
    store: StreamStore<D>,
    /// For each open cursor, its reader and the offset that it has reached.
    cursors: BTreeMap<u64, (NodeId, u64)>,
    cursors_made: u64,
    /// The runs that were shown last, newest first, and how many have been in all.
    shown: VecDeque<(NodeId, RunId)>,
    times_shown: usize,
    /// A token of which each publisher's connection holds a clone.
    publishers_connected: Arc<()>,
    writing: Writing,
    scrub: Scrub,
    copying: Copying,
    /// A random value that is new each time that the log is opened.
    opening: LogId,
    /// How much of the log each copying relay has lately said that it keeps, and when it did.
    kept_by: BTreeMap<NodeId, (CopyMark, Time)>,
    /// How far the repair is with each source.
    progress: BTreeMap<NodeId, CopyProgress>,
    /// How many rounds of passes the repair has begun.
    rounds: u64,
    /// The round since which each failing source has failed.
    failing_since: BTreeMap<NodeId, u64>,
    /// Whether the assignment now covers batches that the repair may have passed over.
    wants_more_copies: bool,
    /// Whether the repair has more to add to the revision that is being made.
    is_repairing: bool,
    staged: Option<StagedCopy>,
}

/// The outcome of offering a batch to a relay.
#[derive(Debug)]
pub enum Ingested {
    Taken,
    /// The publisher's share of the queue is full. Offer the batch again after a write, or when a subscriber has moved on.
    NoRoom(Box<Batch>),
    /// The publisher is over its bandwidth. Offer the batch again after this long.
    TooSoon(Box<Batch>, Duration),
}

/// The reason why a relay could not take a batch.
#[derive(Debug, thiserror::Error)]
pub enum IngestError {
    #[error(transparent)]
    Refused(#[from] RelayError),
    /// The connection must be closed. A publisher that is still alive connects again.
    #[error("the run's last batches have been shown since this connection began")]
    Superseded,
}

impl<D: Disk> StreamRelay<D> {
    /// Opens the stream, and recovers its log from the disk. `fresh_id` must be random. It serves no one until `update`.
    pub fn open(disk: D, fresh_id: LogId, stream: StreamId) -> io::Result<Self> {
        let store = StreamStore::open(disk, fresh_id)?;
        Ok(Self {
            stream,
            access: AccessTable::empty(),
            is_withdrawn: false,
            buckets: BTreeMap::new(),
            cutoff_requests: Vec::new(),
            erasing: Erasing::default(),
            head: None,
            status: RelayStatus::default(),
            ticked_at: Time::MIN,
            deadline: Time::MAX,
            clock_read_at: None,
            clock_jump: None,
            first_lead: None,
            set_back: (0, Duration::ZERO),
            issued_at: Time::MIN,
            writing: Writing::new(store.closed_for),
            store,
            cursors: BTreeMap::new(),
            cursors_made: 0,
            shown: VecDeque::new(),
            times_shown: 0,
            publishers_connected: Arc::default(),
            scrub: Scrub::default(),
            copying: Copying::default(),
            opening: fresh_id,
            kept_by: BTreeMap::new(),
            progress: BTreeMap::new(),
            rounds: 0,
            failing_since: BTreeMap::new(),
            wants_more_copies: false,
            is_repairing: false,
            staged: None,
        })
    }

    /// Applies a new assignment, which is part of `snapshot`.
    pub fn update(&mut self, assignment: &RelayAssignment, snapshot: &Snapshot) {
        let RelayAssignment { stream, copying, .. } = assignment;
        if stream.bandwidth != self.access.bandwidth {
            self.buckets.clear();
        }
        let access = AccessTable::new(assignment, snapshot.issued_at, &self.access);
        let is_whole = |copying: &Copying, id| copying.sources.iter().any(|one| one.id == id && one.is_whole);
        self.wants_more_copies |= copying.sources.iter().any(|source| match source.is_whole {
            true => !is_whole(&self.copying, source.id),
            false => access.has_publisher_beyond(&self.access),
        });
        // A copier that had only some publishers' batches may now have to have all.
        self.kept_by.retain(|id, _| copying.copiers.contains(id) && copying.moving_since == self.copying.moving_since);
        (self.access, self.copying, self.is_withdrawn) = (access, copying.clone(), false);
        self.progress.retain(|id, _| copying.sources.iter().any(|source| source.id == *id && !source.is_paused));

        // A revoked subscriber that has stopped reading must not hold up a stream that blocks.
        self.cursors.retain(|_, (reader, _)| self.access.may_read_log(*reader));
        self.head = snapshot.head.clone();
        self.set_erasures(&assignment.erasures);
        (self.cutoff_requests, self.issued_at) = (assignment.cutoff_requests.clone(), snapshot.issued_at);
        let (store, is_origin) = (&mut self.store, assignment.feeds.iter().any(|feed| feed.upstream.is_empty()));
        let is_reopened = store.closed_for.take_if(|id| is_origin && copying.moving_since != Some(*id)).is_some();
        store.is_checkpoint_due |= is_reopened || store.retention.replace(stream.retention) != Some(stream.retention);
        // A relay that only passes the stream on keeps nothing on disk, unless it still has a log that was not moved.
        let keeps_log = is_origin || (store.is_logged && store.closed_for.is_none() && !store.is_empty());
        store.set_logged(keeps_log && !stream.retention.time.is_zero());
        self.tick_soon();
    }

    /// Ends every right, for a stream that this relay does not carry. Its log goes on expiring. The next write deletes
    /// it if it is empty, if it has been moved, or if the stream has been removed.
    pub fn withdraw(&mut self, snapshot: &Snapshot) {
        (self.copying, self.issued_at, self.is_withdrawn) = (Copying::default(), snapshot.issued_at, true);
        self.access.withdraw();
        self.tick_soon();
        if snapshot.config.removed.contains(&self.stream) || self.store.closed_for.is_some() || self.store.is_empty() {
            self.store.set_logged(false);
        }
    }

    /// Whether it is not carried and has nothing on disk, so that it can be dropped.
    pub fn is_spent(&self) -> bool {
        self.is_withdrawn && self.store.log.is_none() && self.writing.job_end.is_none()
    }

    /// Notes that the clock was set back by `step` after all that the log holds was stored. Call this after `open`.
    pub fn note_set_back(&mut self, step: Duration) {
        self.set_back = (self.store.end, step);
    }

    /// Returns a job for each cutoff that the authority is waiting for. Call this at once after `update`.
    pub fn poll_cutoffs(&mut self, now: Time) -> Vec<CutoffJob<D>> {
        self.read_clock(now);
        let clock = StoringClock { now, lead: now.since(self.issued_at), set_back: self.set_back };
        let job = |awaited| CutoffJob::new(self.stream, awaited, &self.store, clock);
        self.cutoff_requests.drain(..).map(job).collect()
    }

    /// What to tell a publisher when it connects, and when [`Self::policy_for`] has changed.
    pub fn offer_for(&self, publisher: NodeId, now: Time) -> Result<PolicyOffer, RelayError> {
        self.check_publisher(publisher, now)?;
        let known = self.store.tables().into_iter().rev().flat_map(|table| table.of(publisher));
        let last_run = known.filter(|run| run.serial > 0).max_by_key(|run| run.serial);
        let last_run = last_run.and_then(|run| run.evidence().last());
        let (version, sealed) = self.access.policy_for(publisher);
        Ok(PolicyOffer { version, sealed: sealed.cloned(), head: self.head.clone(), last_run })
    }

    /// The latest policy version that concerns a publisher, as far as this relay has heard.
    pub fn policy_for(&self, publisher: NodeId) -> u64 {
        self.access.policy_for(publisher).0
    }

    /// Admits a publisher's connection, if it has the right.
    pub fn accept_publisher(&self, publisher: NodeId, now: Time) -> Result<Ingress, RelayError> {
        self.check_publisher(publisher, now)
            .map(|()| Ingress::new(publisher, self.times_shown, self.publishers_connected.clone()))
    }

    pub fn check_publisher(&self, publisher: NodeId, now: Time) -> Result<(), RelayError> {
        self.access.check_publisher(publisher, now)?;
        self.store.closed_for.map_or(Ok(()), |_| Err(RelayError::NotCarried))
    }

    /// Checks that the requester may read, and brings its demand up to date.
    pub fn check_requester(&self, requester: &mut Requester, now: Time) -> Result<(), RelayError> {
        self.access.check_requester(requester, now)
    }

    /// Whether publishers wait for the slowest subscriber.
    pub fn blocks(&self) -> bool {
        let retention = self.retention();
        retention.time.is_zero() && retention.overflow == Overflow::Block
    }

    /// Stores one batch, unless it is a repeat. Either way, `ingress` then owes an acknowledgement for it.
    pub fn ingest(&mut self, ingress: &mut Ingress, batch: Batch, now: Time) -> Result<Ingested, IngestError> {
        self.check_publisher(ingress.publisher, now)?;
        let header = *batch.header();
        let is_own = (header.stream, header.signer, header.run)
            == (self.stream, ingress.publisher, *ingress.run.get_or_insert(header.run));
        if !is_own || !batch.is_storable() {
            return Err(RelayError::Malformed.into());
        }
        if self.shown.iter().take(self.times_shown - ingress.times_shown).any(|one| *one == (header.signer, header.run))
        {
            return Err(IngestError::Superseded);
        }
        let is_repeat =
            self.store.runs.get(header.signer, header.run).is_some_and(|run| header.number <= run.end.last_batch);
        if !is_repeat {
            if self.writing.is_refusing {
                return Err(RelayError::Storage.into());
            }
            if header.kind == BatchKind::Events && self.lacks_space_for(header.signer) {
                return Err(RelayError::DiskLow.into());
            }
            let wait = self.buckets.get(&header.signer).map_or(Duration::ZERO, |bucket| bucket.wait(now));
            if !wait.is_zero() {
                return Ok(Ingested::TooSoon(batch.into(), wait));
            }
            if !self.make_room(&batch, now) {
                return Ok(Ingested::NoRoom(batch.into()));
            }
            if let Some(bandwidth) = self.access.bandwidth {
                self.buckets.entry(header.signer).or_default().charge(batch.encoded().len(), bandwidth, now);
            }
            ingress.lacks_table |= self.store.append(for_storing(batch, &self.erasing.all), now, false);
            self.tick_soon();
        }
        ingress.owe(self.store.end, header.number);
        Ok(Ingested::Taken)
    }

    /// The round of repair that is under way, for [`Self::may_show_run`].
    pub fn round(&self) -> u64 {
        self.rounds
    }

    /// Whether a request to show a run that came in this round can be answered. While a log is being moved here, that takes
    /// a whole further round, since the run may be there.
    pub fn may_show_run(&self, asked_in: u64) -> bool {
        let has_copied = |id| self.rounds >= asked_in + 2 && self.progress_of(id) == CopyProgress::Complete;
        let is_given_up =
            |id| self.failing_since.get(&id).is_some_and(|since| self.rounds >= since + MAX_FAILED_ROUNDS);
        let mut moving = self.copying.sources.iter().filter(|source| source.is_moving && !source.is_paused);
        moving.all(|source| has_copied(source.id) || is_given_up(source.id))
    }

    /// The last batches of a run without their ciphertext, and the offset that must be secured before they are shown.
    /// The run's present connections store no more, since what a dead process left in one would make the answer wrong.
    pub fn show_run(&mut self, publisher: NodeId, run: RunId) -> (Vec<Bytes>, u64) {
        self.shown.truncate(MAX_SHOWN - 1);
        self.shown.push_front((publisher, run));
        self.times_shown += 1;
        (self.store.summaries(publisher, run).flat_map(|run| run.evidence()).collect(), self.store.end)
    }

    /// The offset before which everything may be acknowledged: it is on disk, or the stream has no log.
    pub fn secured(&self) -> u64 {
        self.store.secured
    }

    /// The offset after the last record, which counts all the bytes that the log has ever had.
    pub fn received(&self) -> u64 {
        self.store.end
    }

    /// Returns the newest batch that may now be acknowledged to a publisher. Fails if the disk cannot take its next.
    pub fn poll_acknowledgement(&self, ingress: &mut Ingress) -> Result<Option<u64>, RelayError> {
        match ingress.poll_acknowledgement(self.store.secured) {
            None if ingress.is_owed() && self.writing.is_refusing => Err(RelayError::Storage),
            batch => Ok(batch),
        }
    }

    /// Evicts old records from memory, and returns whether there is room for this batch.
    fn make_room(&mut self, batch: &Batch, now: Time) -> bool {
        let (limit, retention) = (if self.store.is_logged { CACHE_BYTES } else { QUEUE_BYTES }, self.retention_at(now));
        let is_held = self.blocks() && self.store.tail.bytes() >= limit;
        let evictable_to = self.evictable_to(if is_held { self.slowest_cursor() } else { u64::MAX });
        self.store.tail.evict_while(|record, bytes| bytes >= limit && record.offset < evictable_to);
        let has_queued = self.store.end > self.writing.job_end.unwrap_or(self.store.secured);
        self.store.tail.has_room_for(batch.header().signer)
            && (!has_queued || !self.wants_roll(&retention, now) || self.fits_past_segment(batch, &retention))
    }

    /// The offset before which records may leave memory, at most `limit`. They must have been written first.
    fn evictable_to(&self, limit: u64) -> u64 {
        self.store.secured.min(limit)
    }

    fn slowest_cursor(&self) -> u64 {
        self.cursors.values().map(|(_, offset)| *offset).min().unwrap_or(u64::MAX)
    }
}
