//! When a right in a snapshot stops being usable.

use sealbus_model::Time;

use super::config::Snapshot;
use super::stream::StreamInfo;

/// The reason why a right that was held has ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Expiry {
    Revoked,
    GrantExpired(Time),
    LeaseEnded(Time),
    /// The authority's policy went backwards, as when its database is restored from a copy.
    Rewound,
}

/// The time for which a right lasts without a new snapshot: until the lease ends, or the grant does.
#[derive(Debug, Clone, Copy)]
pub struct Validity {
    lease_end: Time,
    until: Option<Time>,
}

impl Validity {
    pub fn new(snapshot: &Snapshot, stream: &StreamInfo, until: Option<Time>) -> Self {
        Self { lease_end: stream.lease_end(snapshot.issued_at), until }
    }

    /// Why a later snapshot lacks the right.
    pub fn cause_of_removal(&self, now: Time) -> Expiry {
        self.until.filter(|until| now >= *until).map_or(Expiry::Revoked, Expiry::GrantExpired)
    }

    pub fn check(&self, now: Time) -> Result<(), Expiry> {
        match self.until {
            Some(until) if now >= until => Err(Expiry::GrantExpired(until)),
            _ if now >= self.lease_end => Err(Expiry::LeaseEnded(self.lease_end)),
            _ => Ok(()),
        }
    }
}
