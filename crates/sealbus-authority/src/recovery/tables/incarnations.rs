//! What is known of an authority's earlier incarnations.
//!
//! Each restore begins an incarnation, which is named by its time. Any backup can be restored again, so incarnations
//! fork, and the newest recovery copy need not hold every revocation.

use std::collections::BTreeMap;

use sealbus_model::Time;
use serde::{Deserialize, Serialize};

/// The incarnation that `init` begins.
pub(crate) const FIRST_INCARNATION: Time = Time::from_unix_nanos(0);

/// The latest that has been seen of each earlier incarnation.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Incarnations(BTreeMap<Time, LastSeen>);

/// The latest revision that is known of one incarnation, with its time.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct LastSeen {
    revision: u64,
    at: Time,
    /// Whether the incarnation was seen only in a backup, and so may have gone on for long after it.
    is_in_doubt: bool,
}

impl Incarnations {
    /// Whether this revision is later than any that has been seen of the incarnation.
    pub(in crate::recovery) fn is_newer(&self, incarnation: Time, revision: u64) -> bool {
        self.0.get(&incarnation).is_none_or(|seen| revision > seen.revision)
    }

    /// Records the backup that is being restored. Doubts from before it were told to the operator then, and are not
    /// raised again.
    pub(in crate::recovery) fn see_in_backup(&mut self, incarnation: Time, revision: u64, at: Time) {
        self.0.values_mut().for_each(|seen| seen.is_in_doubt = false);
        self.0.insert(incarnation, LastSeen { revision, at, is_in_doubt: true });
    }

    /// Records a recovery copy. `earlier` is what the copy's incarnation knew of those before it.
    pub(in crate::recovery) fn see_in_recovery_copy(
        &mut self,
        incarnation: Time,
        revision: u64,
        at: Time,
        earlier: &Self,
    ) {
        for (incarnation, seen) in
            earlier.0.iter().chain([(&incarnation, &LastSeen { revision, at, is_in_doubt: false })])
        {
            let known = self.0.entry(*incarnation).or_insert(*seen);
            *known = std::cmp::max_by_key(*known, *seen, |one| (one.revision, !one.is_in_doubt));
        }
    }

    /// The time after which revocations may have been lost. `None` if no incarnation is in doubt.
    pub(in crate::recovery) fn in_doubt_since(&self) -> Option<Time> {
        self.0.values().filter(|seen| seen.is_in_doubt).map(|seen| seen.at).min()
    }
}
