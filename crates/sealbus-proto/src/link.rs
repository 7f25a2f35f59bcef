//! A node's end of the management link: renewing its lease, and learning the time.
//!
//! The input of an [`Uplink`] is the snapshots that the authority sends. Its outputs are requests for a new one, and a
//! [`Lease`] to save. A driver makes one for each connection, sends what [`Uplink::poll_send`] returns, passes each
//! snapshot to [`Uplink::handle`], and sleeps for at most [`Uplink::poll_wait`].

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sealbus_model::Time;
use serde::{Deserialize, Serialize};

use crate::wire::management::ToAuthority;
#[cfg(feature = "full")]
use crate::wire::snapshot::{Delta, UnknownBase};
use crate::wire::snapshot::{Expiry, PolicyHead, RelayAssignment, Snapshot, SortedList};
use crate::wire::stored::Stored;

/// A node renews its lease this often, or four times a lease if that is sooner.
pub const REFRESH_INTERVAL: Duration = Duration::from_secs(30);
/// A link whose authority takes longer than this to answer is dead.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// The largest difference between two clocks that is left uncorrected, since the measurement is no more exact.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(20);
/// How far from the authority's a clock may be, once it has been corrected.
const CORRECTED_CLOCK_ERROR: Duration = Duration::from_secs(5);

/// A node's latest snapshot and clock correction. The node saves it, so that it can work while the authority is away.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Lease {
    pub snapshot: Arc<Snapshot>,
    /// Nanoseconds by which the authority's clock is ahead of this machine's.
    pub clock_offset: i64,
    /// When the machine started, by the authority's clock. `None` unless the lease was saved by its node.
    #[serde(default)]
    pub booted_at: Option<Time>,
    /// Whether an authority in recovery has since said that the snapshot lacks a revocation. No run may begin under it.
    #[serde(default)]
    pub is_behind: bool,
}

impl Stored for Lease {
    const KIND: [u8; 4] = *b"leas";
    const VERSION: u16 = 2;
}

impl Lease {
    /// Nanoseconds to add to the machine's clock, for a new process that has only this lease. The result is never
    /// earlier than the lease's time of issue, even if that clock has been reset.
    pub fn offset_at_start(&self, system_time: Time, uptime: Duration) -> i64 {
        // A clock that agrees with the time since the machine started has been corrected, and needs no offset.
        let is_corrected = self.booted_at.is_some_and(|at| system_time.distance(at + uptime) < CORRECTED_CLOCK_ERROR);
        let is_stale =
            is_corrected && Duration::from_nanos(self.clock_offset.unsigned_abs()) > CORRECTED_CLOCK_ERROR * 2;
        let least = self.snapshot.issued_at.unix_nanos().saturating_sub(system_time.unix_nanos());
        least.max(if is_stale { 0 } else { self.clock_offset })
    }

    /// Whether this lease is newer than `other`. Their heads decide. Under one head, a later revision or a later time
    /// is enough, since a corrected clock sets the time back.
    pub fn supersedes(&self, other: &Self) -> bool {
        let (own, other) = (&self.snapshot, &other.snapshot);
        match PolicyHead::rank_of(&own.head).cmp(&PolicyHead::rank_of(&other.head)) {
            Ordering::Equal => own.revision > other.revision || own.issued_at > other.issued_at,
            order => order.is_gt(),
        }
    }
}

/// The error for a snapshot whose head is older than one that the node holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("it offers an older policy than this node has heard, so it has been rolled back")]
pub struct OlderHead;

/// The wait between a lease's end and giving up. The process may have been asleep, with its authority up all along.
#[derive(Debug, Default)]
pub struct Reprieve {
    /// For each end that has been met lately, when the authority was first asked about it.
    asked_at: BTreeMap<Time, Time>,
}

/// What to do about a right that has ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReprieveStep {
    /// Ask the authority for a snapshot, use the right for nothing, and look again soon.
    Ask,
    /// The same, but it has been asked.
    Wait,
    GiveUp,
}

impl Reprieve {
    /// How many ends are remembered.
    const MAX_ENDS: usize = 1024;

    /// Decides about an expiry. `timeout` is how long the authority may take to answer, and `now` is monotonic.
    pub fn step(&mut self, expiry: Expiry, timeout: Duration, now: Time) -> ReprieveStep {
        let (Expiry::LeaseEnded(end) | Expiry::GrantExpired(end)) = expiry else { return ReprieveStep::GiveUp };
        match self.asked_at.get(&end) {
            Some(asked_at) if now.since(*asked_at) < timeout => ReprieveStep::Wait,
            Some(_) => ReprieveStep::GiveUp,
            None => {
                (self.asked_at.len() >= Self::MAX_ENDS).then(|| self.asked_at.pop_first());
                self.asked_at.insert(end, now);
                ReprieveStep::Ask
            }
        }
    }
}

/// The state of one connection to the authority. The times passed to it come from a monotonic clock.
#[derive(Debug)]
pub struct Uplink {
    /// The latest head that the node holds.
    head: Option<PolicyHead>,
    /// The last snapshot as the authority has it, to which the next delta applies.
    base: Option<Arc<Snapshot>>,
    clock_offset: i64,
    interval: Duration,
    /// The streams that the node last carried, and the shortest of their leases.
    carried: (SortedList<RelayAssignment>, Option<Duration>),
    /// How many `Refresh` requests have been sent, which is also the number of the latest.
    requests: u64,
    last_request_at: Option<Time>,
    unanswered: bool,
    /// Whether `want_refresh` has been called since the latest request.
    wanted: bool,
}

impl Uplink {
    /// Begins a connection, and returns the message to send first. `head` is the latest that the node holds.
    pub fn open(clock_offset: i64, head: Option<PolicyHead>) -> (Self, ToAuthority) {
        let uplink = Self {
            head: head.clone(),
            base: None,
            clock_offset,
            interval: REFRESH_INTERVAL,
            carried: Default::default(),
            requests: 0,
            last_request_at: None,
            unanswered: false,
            wanted: false,
        };
        (uplink, ToAuthority::Head(head))
    }

    /// Asks for a snapshot made after this call. Returns the number of the request that will bring it.
    pub fn want_refresh(&mut self) -> u64 {
        self.wanted = true;
        self.requests + 1
    }

    /// Returns a `Refresh` request if one is due and the last one has been answered.
    pub fn poll_send(&mut self, now: Time) -> Option<ToAuthority> {
        let due = self.wanted || self.last_request_at.is_none_or(|last| now.distance(last) >= self.interval);
        (due && !self.unanswered).then(|| {
            (self.wanted, self.unanswered, self.last_request_at) = (false, true, Some(now));
            self.requests += 1;
            ToAuthority::Refresh { request: self.requests }
        })
    }

    /// How long until `poll_send` has something, or until the link counts as dead. `None` if it already does.
    pub fn poll_wait(&self, now: Time) -> Option<Duration> {
        let waited = self.last_request_at.map_or(self.interval, |last| now.distance(last));
        if self.unanswered { ANSWER_TIMEOUT.checked_sub(waited) } else { Some(self.interval.saturating_sub(waited)) }
    }

    /// Takes the answer of an authority that is in recovery.
    pub fn handle_recovering(&mut self) {
        self.unanswered = false;
    }

    /// Keeps a snapshot, as it came, for the next delta.
    pub fn set_base(&mut self, snapshot: &Arc<Snapshot>) {
        self.base = Some(snapshot.clone());
    }

    /// The snapshot that a delta stands for. After an error, connect again.
    #[cfg(feature = "full")]
    pub fn expand(&mut self, delta: Delta) -> Result<Arc<Snapshot>, UnknownBase> {
        let snapshot = delta.apply(&*self.base.take().ok_or(UnknownBase)?)?;
        Ok(self.base.insert(snapshot.into()).clone())
    }

    /// Takes a snapshot, and returns the lease to save. `answers` is the request that the snapshot answers, if any.
    /// After an error, connect again, which shows the authority the later head.
    pub fn handle(&mut self, snapshot: Arc<Snapshot>, answers: Option<u64>, now: Time) -> Result<Lease, OlderHead> {
        if PolicyHead::rank_of(&snapshot.head) < PolicyHead::rank_of(&self.head) {
            return Err(OlderHead);
        }
        self.head.clone_from(&snapshot.head);
        if let Some(asked_at) = self.last_request_at.filter(|_| answers == Some(self.requests)) {
            self.unanswered = false;
            self.measure_clock(asked_at, snapshot.issued_at, now);
        } else {
            // Only an answer measures the clock, so ask for one if the authority's seems to have been set.
            let own_time = Time::from_unix_nanos(now.unix_nanos().saturating_add(self.clock_offset));
            self.wanted |= snapshot.issued_at.distance(own_time) > ANSWER_TIMEOUT;
        }
        self.interval =
            self.shortest_lease(&snapshot).map_or(REFRESH_INTERVAL, |lease| REFRESH_INTERVAL.min(lease / 4));
        Ok(Lease { snapshot, clock_offset: self.clock_offset, booted_at: None, is_behind: false })
    }

    /// The shortest lease in a snapshot. A relay's streams are gone through only if some lease has changed.
    fn shortest_lease(&mut self, snapshot: &Snapshot) -> Option<Duration> {
        let (config, (earlier, shortest)) = (&snapshot.config, &mut self.carried);
        let lease = |assignment: &RelayAssignment| assignment.stream.lease;
        let is_kept = |new: &RelayAssignment| earlier.get(new.stream.id).map(lease) == Some(lease(new));
        if config.carried.len() != earlier.len() || !config.carried.not_shared_with(earlier).all(is_kept) {
            *shortest = config.carried.iter().map(lease).min();
        }
        *earlier = config.carried.clone();
        let federation = config.federation.as_ref().and_then(|federation| federation.shortest_lease);
        config.streams.iter().map(|access| access.stream.lease).chain(*shortest).chain(federation).min()
    }

    /// Updates the clock offset. The authority read its clock between the request and the answer, which bounds the
    /// offset on both sides.
    fn measure_clock(&mut self, asked_at: Time, authority_time: Time, answered_at: Time) {
        let offset_if_read_at = |local: Time| authority_time.unix_nanos().saturating_sub(local.unix_nanos());
        let possible = offset_if_read_at(answered_at + CLOCK_TOLERANCE)..=offset_if_read_at(asked_at - CLOCK_TOLERANCE);
        if possible.contains(&0) {
            self.clock_offset = 0;
        } else if !possible.contains(&self.clock_offset) {
            self.clock_offset = possible.start().midpoint(*possible.end());
        }
    }
}
