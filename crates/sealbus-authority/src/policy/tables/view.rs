//! The record of a view and its keys.

use sealbus_crypto::{Stack, ViewKey};
use sealbus_model::{Time, View};
use serde::{Deserialize, Serialize};

/// The most views on one stream. A publisher seals a copy of each event for each.
pub const MAX_VIEWS: usize = 256;

/// One view of a stream, with the keys under which it has been sealed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ViewRecord {
    pub(crate) view: View,
    pub(crate) created_at: Time,
    /// Oldest first. The view has ended if its last key has.
    pub(crate) keys: Vec<KeyVersion>,
}

/// One key of a view, with the stack that it is for and the policy versions under which it seals.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct KeyVersion {
    pub(crate) version: u32,
    pub(crate) stack: Stack,
    pub(crate) key: ViewKey,
    pub(crate) made_at: Time,
    pub(crate) from_policy: u64,
    /// When it stopped sealing. `None` for the present key.
    pub(crate) end: Option<PolicyStamp>,
}

/// A policy version, with when it was made. As an end, it is the first version under which something does not hold.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct PolicyStamp {
    pub(crate) policy: u64,
    pub(crate) at: Time,
}

impl ViewRecord {
    /// The oldest key from which on a new reader can verify all that was sealed. Batches under `pairwise-mac` convince
    /// only the readers of their time.
    pub(in crate::policy) fn first_provable_key(&self) -> Option<&KeyVersion> {
        self.keys.iter().rev().take_while(|key| !key.stack.is_pairwise()).last()
    }
}
