//! TODO

use std::time::Duration;

use sealbus_crypto::batch::BatchHeader;
use sealbus_model::{Time, ViewId};
use serde::{Deserialize, Serialize};

/// A member reads this view of whatever is sealed under the policy versions `from..to`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct AccessInterval {
    pub view: ViewId,
    pub from: u64,
    pub to: Option<u64>,
}

impl AccessInterval {
    pub fn covers(&self, policy: u64) -> bool {
        self.from <= policy && self.to.is_none_or(|to| policy < to)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.covers(other.from) || other.covers(self.from)
    }

    /// A hold stays the same hold when it is given an end.
    pub fn is(&self, other: &Self) -> bool {
        (self.view, self.from) == (other.view, other.from)
    }
}

/// A closed hold that shows more than the member's grants now do. Its keys are no longer handed out. The member still
/// follows its batches, so as to know whether it has missed any.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct WithdrawnInterval {
    #[serde(rename = "hold")]
    pub interval: AccessInterval,
    pub withdrawal: Withdrawal,
}

/// The narrowing that took a hold back.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Withdrawal {
    pub policy: u64,
    pub at: Time,
    /// Whether a subscription that was running then may still read it.
    pub is_crossing: bool,
    /// The policy version since which a grant that the member still has covers some of its events.
    pub owed_from: Option<u64>,
    /// The same, of the grants that a view which stands in for it does not include.
    pub short_from: Option<u64>,
    /// Whether a view stands in for it that may lack events which the narrowed grants still covered.
    pub is_partly_replaced: bool,
}

impl Withdrawal {
    /// How long publishers may take to hear of a change, and to begin sealing for the new grant.
    const SWITCH_TIME: Duration = Duration::from_secs(5);

    /// Whether a subscription that began under `began_policy` has lost something with a batch of this hold. One that
    /// began after the narrowing is owed only what its present grants cover.
    pub(crate) fn is_loss(&self, began_policy: u64, batch: &BatchHeader) -> bool {
        began_policy < self.policy
            || self.owed_from.is_some_and(|from| from <= batch.policy)
            || batch.sealed_at > self.at + Self::SWITCH_TIME
    }

    /// The same, for a subscription that reads the batch in a view that stands in for this hold's.
    pub(crate) fn is_partial_loss(&self, began_policy: u64, batch: &BatchHeader) -> bool {
        (began_policy < self.policy && self.is_partly_replaced)
            || self.short_from.is_some_and(|from| from <= batch.policy)
    }
}
