//! A node's end of the management link: renewing its lease, and learning the time.
//!
//! The input of an [`Uplink`] is the snapshots that the authority sends. Its outputs are requests for a new one, and a
//! [`Lease`] to save. A driver makes one for each connection, sends what [`Uplink::poll_send`] returns, passes each
//! snapshot to [`Uplink::handle`], and sleeps for at most [`Uplink::poll_wait`].

use std::sync::Arc;
use std::time::Duration;

use sealbus_model::Time;
use serde::{Deserialize, Serialize};

use crate::wire::management::ToAuthority;
use crate::wire::snapshot::Snapshot;
use crate::wire::stored::Stored;

/// A node renews its lease this often, or four times a lease if that is sooner.
pub const REFRESH_INTERVAL: Duration = Duration::from_secs(30);
/// A link whose authority takes longer than this to answer is dead.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// The largest difference between two clocks that is left uncorrected, since the measurement is no more exact.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(20);

/// A node's latest snapshot and clock correction. The node saves it, so that it can work while the authority is away.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Lease {
    pub snapshot: Arc<Snapshot>,
    /// Nanoseconds by which the authority's clock is ahead of this machine's.
    pub clock_offset: i64,
}

impl Stored for Lease {
    const KIND: [u8; 4] = *b"leas";
    const VERSION: u16 = 2;
}

impl Lease {
    /// Whether this lease is newer than `other`, by revision or by time. Either is enough, since a restore sets the
    /// revision back and a corrected clock sets the time back.
    pub fn supersedes(&self, other: &Self) -> bool {
        self.snapshot.revision > other.snapshot.revision || self.snapshot.issued_at > other.snapshot.issued_at
    }
}

/// The state of one connection to the authority. The times passed to it are this machine's own, uncorrected.
#[derive(Debug)]
pub struct Uplink {
    clock_offset: i64,
    interval: Duration,
    /// How many `Refresh` requests have been sent, which is also the number of the latest.
    requests: u64,
    last_request_at: Option<Time>,
    unanswered: bool,
    /// Whether `want_refresh` has been called since the latest request.
    wanted: bool,
}

impl Uplink {
    pub fn new(clock_offset: i64) -> Self {
        Self {
            clock_offset,
            interval: REFRESH_INTERVAL,
            requests: 0,
            last_request_at: None,
            unanswered: false,
            wanted: false,
        }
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

    /// Takes a snapshot, and returns the lease to save. `answers` is the request that the snapshot answers, if any.
    pub fn handle(&mut self, snapshot: Arc<Snapshot>, answers: Option<u64>, now: Time) -> Lease {
        if let Some(asked_at) = self.last_request_at.filter(|_| answers == Some(self.requests)) {
            self.unanswered = false;
            self.measure_clock(asked_at, snapshot.issued_at, now);
        }
        self.interval = snapshot.shortest_lease().map_or(REFRESH_INTERVAL, |lease| REFRESH_INTERVAL.min(lease / 4));
        Lease { snapshot, clock_offset: self.clock_offset }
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
