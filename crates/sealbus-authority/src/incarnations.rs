//! What is known of an authority's earlier lives. Each restore begins a life, which is named by its time. Any backup can
//! be restored again, so lives branch, and the newest keepsake need not hold every revocation.

use std::collections::BTreeMap;

use sealbus_model::Time;
use serde::{Deserialize, Serialize};

/// The one that `init` begins.
pub(super) const FIRST_INCARNATION: Time = Time::from_unix_nanos(0);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Incarnations(BTreeMap<Time, LastSeen>);

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct LastSeen {
    revision: u64,
    at: Time,
    /// It was seen only in a backup, and so may have gone on for long.
    is_in_doubt: bool,
}

impl Incarnations {
    pub(super) fn is_news(&self, incarnation: Time, revision: u64) -> bool {
        self.0.get(&incarnation).is_none_or(|seen| revision > seen.revision)
    }

    /// Doubts from before the backup were told to the operator then, and are not raised again.
    pub(super) fn see_in_backup(&mut self, incarnation: Time, revision: u64, at: Time) {
        self.0.values_mut().for_each(|seen| seen.is_in_doubt = false);
        self.0.insert(incarnation, LastSeen { revision, at, is_in_doubt: true });
    }

    /// `earlier` is what that life knew.
    pub(super) fn see_in_recovery_copy(&mut self, incarnation: Time, revision: u64, at: Time, earlier: &Self) {
        for (incarnation, seen) in
            earlier.0.iter().chain([(&incarnation, &LastSeen { revision, at, is_in_doubt: false })])
        {
            let known = self.0.entry(*incarnation).or_insert(*seen);
            *known = std::cmp::max_by_key(*known, *seen, |one| (one.revision, !one.is_in_doubt));
        }
    }

    /// Revocations after this time may have been lost.
    pub(super) fn in_doubt_since(&self) -> Option<Time> {
        self.0.values().filter(|seen| seen.is_in_doubt).map(|seen| seen.at).min()
    }
}
