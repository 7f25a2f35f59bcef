//! The record of a view and its keys.

use std::collections::BTreeSet;
use std::sync::Arc;

use sealbus_crypto::{Stack, ViewKey};
use sealbus_model::{Time, View};
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Deserializer, Serialize};

use crate::state::{Record, Records};

/// The most views on one stream. A publisher seals a copy of an event for each that takes it.
pub const MAX_VIEWS: usize = 4096;

/// One view of a stream, with the keys under which it has been sealed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ViewRecord {
    pub(crate) view: View,
    pub(crate) created_at: Time,
    /// By their versions. The view has ended if its last key has. Only a row of an earlier format holds them.
    #[serde(default, skip_serializing, deserialize_with = "listed_keys")]
    pub(crate) keys: Records<u32, KeyVersion>,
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

/// What a key can be found by.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum KeyTag {
    Pairwise,
    /// The end of that range.
    Last,
}

impl Stored for ViewRecord {
    const KIND: [u8; 4] = *b"view";
}

impl Record for ViewRecord {
    type Tag = ();
}

impl Stored for KeyVersion {
    const KIND: [u8; 4] = *b"vkey";
}

impl Record for KeyVersion {
    type Tag = KeyTag;

    fn tags(&self) -> BTreeSet<KeyTag> {
        self.stack.is_pairwise().then_some(KeyTag::Pairwise).into_iter().collect()
    }
}

impl ViewRecord {
    pub(crate) fn last_key(&self) -> Option<&KeyVersion> {
        self.keys.get_max().map(|(_, key)| &**key)
    }

    /// The version of the last key for `pairwise-mac`, if there is one.
    pub(in crate::policy) fn last_pairwise_version(&self) -> Option<u32> {
        self.keys.tagged_between(KeyTag::Pairwise, KeyTag::Last).next_back().map(|(_, version, _)| *version)
    }

    /// The oldest key from which on a new reader can verify all that was sealed. Batches under `pairwise-mac` convince
    /// only the readers of their time.
    pub(in crate::policy) fn first_provable_key(&self) -> Option<&KeyVersion> {
        let first = self.last_pairwise_version().map_or(Some(0), |last| last.checked_add(1))?;
        self.keys.get_next(&first).map(|(_, key)| &**key)
    }
}

fn listed_keys<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Records<u32, KeyVersion>, D::Error> {
    Ok(Vec::<Arc<KeyVersion>>::deserialize(deserializer)?.into_iter().map(|key| (key.version, key)).collect())
}

/// A policy version, with the number of the head that brought it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct PolicyMark {
    pub(in crate::policy) policy: u64,
    pub(in crate::policy) head: u64,
}
