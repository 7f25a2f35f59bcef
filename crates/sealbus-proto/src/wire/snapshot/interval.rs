//! Access intervals: which view a member reads under which policy versions, and how a narrower grant withdraws one.

use std::time::Duration;

use sealbus_crypto::batch::BatchHeader;
use sealbus_model::{Time, ViewId};
use serde::{Deserialize, Serialize};

/// A range of policy versions, `from..to`, in which a member reads one view. `to` is `None` while it lasts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct AccessInterval {
    pub view: ViewId,
    pub from: u64,
    pub to: Option<u64>,
    /// The id of the [`Part`](super::Part) that lists its prefixes. Zero for the whole view.
    #[serde(default, skip_serializing_if = "is_whole")]
    pub part: u64,
}

fn is_whole(part: &u64) -> bool {
    *part == 0
}

impl AccessInterval {
    /// An interval on a whole view.
    pub fn whole(view: ViewId, from: u64, to: Option<u64>) -> Self {
        Self { view, from, to, part: 0 }
    }

    pub fn covers(&self, policy: u64) -> bool {
        self.from <= policy && self.to.is_none_or(|to| policy < to)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.covers(other.from) || other.covers(self.from)
    }

    /// Whether the two are the same interval, which it stays when it is given an end.
    pub fn is(&self, other: &Self) -> bool {
        (self.view, self.part, self.from) == (other.view, other.part, other.from)
    }
}

/// A closed access interval that shows more than the member's grants now do. Its keys are no longer handed out. The
/// member still follows its batches, so as to know whether it has missed any.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct WithdrawnInterval {
    #[serde(rename = "hold")]
    pub interval: AccessInterval,
    pub withdrawal: Withdrawal,
}

/// The narrowing of a member's grants that withdrew an access interval.
///
/// The authority may give the member a *stand-in*, or *substitute*: a narrower view of the same past batches.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Withdrawal {
    /// The policy version that the narrowing began.
    pub policy: u64,
    pub at: Time,
    /// Whether the crossing is still under way. That is the short time after a narrowing in which a subscription that
    /// was already running may go on reading the interval.
    pub is_crossing: bool,
    /// The policy version since which a grant that the member still has covers some of the interval's events. `None` if
    /// no such grant does.
    pub owed_from: Option<u64>,
    /// The same as `owed_from`, but counting only the grants that a stand-in does not include.
    pub short_from: Option<u64>,
    /// Whether a stand-in may lack events that the narrowed grants still covered.
    pub is_partly_replaced: bool,
}

impl Withdrawal {
    /// How long publishers may take to hear of a change, and to begin sealing for the new grant.
    pub(crate) const SWITCH_TIME: Duration = Duration::from_secs(2);

    /// Whether a subscription that began under `began_policy` loses something by being unable to open this batch. One
    /// that began after the narrowing is owed only what its present grants cover.
    pub(crate) fn is_loss(&self, began_policy: u64, batch: &BatchHeader) -> bool {
        began_policy < self.policy
            || self.owed_from.is_some_and(|from| from <= batch.policy)
            || batch.sealed_at > self.at + Self::SWITCH_TIME
    }

    /// The same as `is_loss`, for a subscription that reads the batch in a stand-in.
    pub(crate) fn is_partial_loss(&self, began_policy: u64, batch: &BatchHeader) -> bool {
        (began_policy < self.policy && self.is_partly_replaced)
            || self.short_from.is_some_and(|from| from <= batch.policy)
    }
}
