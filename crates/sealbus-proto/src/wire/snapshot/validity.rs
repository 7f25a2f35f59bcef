//! TODO

use sealbus_model::Time;

use super::config::Snapshot;
use super::stream::StreamFacts;

/// Why a right that was held no longer is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Expiry {
    Revoked,
    GrantExpired(Time),
    LeaseEnded(Time),
    /// The authority's policy went backwards, as when its database is restored from a copy.
    Rewound,
}

/// How long a right lasts without further word from the authority.
#[derive(Debug, Clone, Copy)]
pub struct Validity {
    lease_end: Time,
    until: Option<Time>,
}

impl Validity {
    pub fn new(snapshot: &Snapshot, stream: &StreamFacts, until: Option<Time>) -> Self {
        Self { lease_end: stream.lease_end(snapshot.issued_at), until }
    }

    pub fn check(&self, now: Time) -> Result<(), Expiry> {
        match self.until {
            Some(until) if now >= until => Err(Expiry::GrantExpired(until)),
            _ if now >= self.lease_end => Err(Expiry::LeaseEnded(self.lease_end)),
            _ => Ok(()),
        }
    }
}
