//! A node's few public keys of one kind.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// Public keys by their algorithms' names. It is encoded as a map, and held as a sorted slice, since an authority holds
/// two for each node and a map makes room for eleven keys.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "BTreeMap<String, Bytes>", into = "BTreeMap<String, Bytes>")]
pub struct NamedKeys(Box<[(String, Bytes)]>);

impl NamedKeys {
    pub fn get(&self, name: &str) -> Option<&Bytes> {
        self.0.iter().find(|(other, _)| other == name).map(|(_, key)| key)
    }

    pub fn insert(&mut self, name: String, key: Bytes) {
        *self = std::mem::take(self).0.into_iter().chain([(name, key)]).collect();
    }
}

impl FromIterator<(String, Bytes)> for NamedKeys {
    fn from_iter<I: IntoIterator<Item = (String, Bytes)>>(keys: I) -> Self {
        BTreeMap::from_iter(keys).into()
    }
}

impl From<BTreeMap<String, Bytes>> for NamedKeys {
    fn from(keys: BTreeMap<String, Bytes>) -> Self {
        Self(keys.into_iter().collect())
    }
}

impl From<NamedKeys> for BTreeMap<String, Bytes> {
    fn from(keys: NamedKeys) -> Self {
        keys.0.into_iter().collect()
    }
}
