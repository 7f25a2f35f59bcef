//! The difference between two snapshots of one node. An empty one renews the lease.

use std::collections::BTreeMap;

use sealbus_model::{Domain, NodeId, RunId, StreamId, Time, ViewId};
use serde::{Deserialize, Serialize};

use super::config::{NodeConfig, Snapshot, StreamAccess};
use super::head::PolicyHead;
use super::relay::{CarriedReader, RelayAssignment};
use super::rights::{HeldKey, KnownPublisher};
use super::runs::ListedRun;
use crate::wire::partner::Export;

/// Changes to a list that is sorted by a key. `None` removes the entry.
pub type Edits<K, V> = BTreeMap<K, Option<V>>;

/// What turns the last snapshot on a connection into the next.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Delta {
    /// The revision and the time of the snapshot to which it applies.
    pub base: (u64, Time),
    pub revision: u64,
    pub issued_at: Time,
    /// The head, if that has changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub head: Option<PolicyHead>,
    /// All of the config but `streams`, `imported` and `carried`, if any of that has changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub general: Option<Box<NodeConfig>>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub streams: Edits<StreamId, AccessChange>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub imported: Edits<StreamId, Export>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub carried: Edits<StreamId, AssignmentChange>,
    /// When each other domain was last heard from. The leases of its streams count from then.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub heard_at: BTreeMap<Domain, Time>,
}

/// A member's new access to one stream.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AccessChange {
    pub access: StreamAccess,
    /// If set, the keys, signers and runs in `access.read` are empty, and are the earlier ones with these edits.
    pub lists: Option<ReadEdits>,
}

/// Changes to the long lists in a reader's rights.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReadEdits {
    pub keys: Edits<(ViewId, u32), HeldKey>,
    pub signers: Edits<NodeId, KnownPublisher>,
    pub runs: Edits<(NodeId, RunId), ListedRun>,
}

/// A relay's new assignment for one stream.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AssignmentChange {
    pub assignment: RelayAssignment,
    /// If set, the readers in `assignment` are empty, and are the earlier ones with these edits.
    pub readers: Option<Edits<NodeId, CarriedReader>>,
}

/// The error for a delta that was not made for the snapshot in hand. A new connection brings a whole one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("it sent a change to a policy that this node does not have")]
pub struct UnknownBase;

impl Delta {
    /// Whether it changes nothing but the lease and the head.
    pub fn is_renewal(&self) -> bool {
        self.general.is_none() && self.streams.is_empty() && self.imported.is_empty() && self.carried.is_empty()
    }

    /// The snapshot that follows `base`, which must be as the authority sent it.
    pub fn apply(self, base: &Snapshot) -> Result<Snapshot, UnknownBase> {
        (self.base == (base.revision, base.issued_at)).then_some(()).ok_or(UnknownBase)?;
        let mut config = base.config.clone();
        if let Some(general) = self.general {
            config =
                NodeConfig { streams: config.streams, imported: config.imported, carried: config.carried, ..*general };
        }
        edit_with(&mut config.streams, self.streams, |access| access.stream.id, AccessChange::apply)?;
        edit(&mut config.imported, self.imported, |export| export.stream.id)?;
        edit_with(&mut config.carried, self.carried, |assignment| assignment.stream.id, AssignmentChange::apply)?;
        let imported = config.imported.iter_mut().map(|export| &mut export.stream);
        for stream in imported.chain(config.carried.iter_mut().map(|assignment| &mut assignment.stream)) {
            stream.leased_at = self.heard_at.get(stream.name.domain()).copied().or(stream.leased_at);
        }
        let head = self.head.or_else(|| base.head.clone());
        Ok(Snapshot { revision: self.revision, issued_at: self.issued_at, head, config })
    }
}

impl AccessChange {
    fn apply(self, earlier: Option<StreamAccess>) -> Result<StreamAccess, UnknownBase> {
        let Self { mut access, lists: Some(lists) } = self else { return Ok(self.access) };
        let (read, earlier) = access.read.as_mut().zip(earlier.and_then(|one| one.read)).ok_or(UnknownBase)?;
        (read.keys, read.signers, read.runs) = (earlier.keys, earlier.signers, earlier.runs);
        edit(&mut read.keys, lists.keys, |key| (key.view, key.version))?;
        edit(&mut read.signers, lists.signers, |signer| signer.id)?;
        edit(&mut read.runs, lists.runs, |run| (run.publisher, run.run))?;
        Ok(access)
    }
}

impl AssignmentChange {
    fn apply(self, earlier: Option<RelayAssignment>) -> Result<RelayAssignment, UnknownBase> {
        let Self { mut assignment, readers: Some(edits) } = self else { return Ok(self.assignment) };
        assignment.readers = earlier.ok_or(UnknownBase)?.readers;
        edit(&mut assignment.readers, edits, |reader| reader.id).map(|()| assignment)
    }
}

fn edit<K: Ord, T>(list: &mut Vec<T>, edits: Edits<K, T>, key: fn(&T) -> K) -> Result<(), UnknownBase> {
    edit_with(list, edits, key, |new, _| Ok(new))
}

/// Merges edits into a sorted list. `apply` makes an entry from its change and from the entry that it replaces.
/// Removing an entry that is not there changes nothing.
fn edit_with<K: Ord, T, C>(
    list: &mut Vec<T>,
    edits: Edits<K, C>,
    key: fn(&T) -> K,
    apply: fn(C, Option<T>) -> Result<T, UnknownBase>,
) -> Result<(), UnknownBase> {
    let mut earlier = std::mem::take(list).into_iter().peekable();
    for (edited, change) in edits {
        list.extend(std::iter::from_fn(|| earlier.next_if(|entry| key(entry) < edited)));
        let replaced = earlier.next_if(|entry| key(entry) == edited);
        list.extend(change.map(|change| apply(change, replaced)).transpose()?);
    }
    list.extend(earlier);
    Ok(())
}
