//! The difference between two snapshots of one node. An empty one renews the lease.

use std::collections::BTreeMap;

use sealbus_model::{Domain, NodeId, RunId, SignerId, StreamId, Tag, Time, ViewId};
use serde::{Deserialize, Serialize};

use super::config::{NodeConfig, Snapshot, StreamAccess};
use super::edits::{Edits, edit_vec};
use super::head::PolicyHead;
use super::partitions::{Erasure, Generation};
use super::relay::{CarriedPublisher, CarriedReader, RelayAssignment};
use super::rights::{HeldKey, KnownPublisher};
use super::runs::ListedRun;
use super::stream::StreamInfo;
use crate::wire::partner::Export;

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
    /// If set, the keys, signers, runs and erasures in `access.read` are empty, and are the earlier ones with these edits.
    pub lists: Option<ReadEdits>,
    /// The same for the generations in `access.publish`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub generations: Option<Edits<Tag, Generation>>,
}

/// Changes to the long lists in a reader's rights.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReadEdits {
    pub keys: Edits<(ViewId, u32), HeldKey>,
    pub signers: Edits<NodeId, KnownPublisher>,
    pub runs: Edits<(SignerId, RunId), ListedRun>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub erasures: Edits<(u64, Tag), Erasure>,
}

/// A relay's new assignment for one stream.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AssignmentChange {
    pub assignment: RelayAssignment,
    /// If set, the readers, publishers and erasures in `assignment` are empty, and are the earlier ones with these edits.
    pub lists: Option<AssignmentEdits>,
}

/// Changes to the long lists in a relay's assignment.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AssignmentEdits {
    pub readers: Edits<NodeId, CarriedReader>,
    pub publishers: Edits<NodeId, CarriedPublisher>,
    pub erasures: Edits<(u64, Tag), Erasure>,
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

    /// Whether a stored copy of `base` can be brought up to date by it, and then holds no key or password that has been
    /// taken back. In that copy, a member's imported streams are among its own.
    pub fn leaves_secrets_of(&self, base: &Snapshot) -> bool {
        let NodeConfig { streams, imported, federation, carried, .. } = &base.config;
        if !streams.is_empty() || !imported.is_empty() || federation.is_some() {
            return self.is_renewal() && self.heard_at.is_empty();
        }
        let earlier = self.carried.keys().filter_map(|id| carried.get(*id));
        let mut assignments = earlier.chain(self.carried.values().flatten().map(|change| &change.assignment));
        self.streams.is_empty()
            && self.imported.is_empty()
            && self.general.as_ref().is_none_or(|general| general.federation.is_none())
            && assignments.all(|assignment| assignment.bridge.is_none())
    }

    /// The snapshot that follows `base`, which must be as the authority sent it. The two share every assignment, and
    /// every reader, that has not changed.
    pub fn apply(self, base: &Snapshot) -> Result<Snapshot, UnknownBase> {
        (self.base == (base.revision, base.issued_at)).then_some(()).ok_or(UnknownBase)?;
        let (revision, issued_at, head) = (self.revision, self.issued_at, self.head.clone().or(base.head.clone()));
        Ok(Snapshot { revision, issued_at, head, config: self.edit(base.config.clone()).ok_or(UnknownBase)? })
    }

    fn edit(self, mut config: NodeConfig) -> Option<NodeConfig> {
        if let Some(general) = self.general {
            config =
                NodeConfig { streams: config.streams, imported: config.imported, carried: config.carried, ..*general };
        }
        edit_vec(&mut config.streams, self.streams, |access| access.stream.id, AccessChange::apply)?;
        edit_vec(&mut config.imported, self.imported, |export| export.stream.id, replace)?;
        config.carried.edit(self.carried, AssignmentChange::apply)?;
        if self.heard_at.is_empty() {
            return Some(config);
        }
        let leased_at = |stream: &StreamInfo| self.heard_at.get(stream.name.domain()).copied().or(stream.leased_at);
        config.imported.iter_mut().for_each(|export| export.stream.leased_at = leased_at(&export.stream));
        for earlier in config.carried.clone().iter().filter(|one| leased_at(&one.stream) != one.stream.leased_at) {
            let stream = StreamInfo { leased_at: leased_at(&earlier.stream), ..earlier.stream.clone() };
            config.carried.insert(RelayAssignment { stream, ..earlier.clone() });
        }
        Some(config)
    }
}

impl AccessChange {
    fn apply(self, earlier: Option<StreamAccess>) -> Option<StreamAccess> {
        let Self { mut access, lists, generations } = self;
        if let Some(edits) = generations {
            let own = &mut access.publish.as_mut()?.partitions.as_mut()?.generations;
            *own = earlier.as_ref()?.publish.as_ref()?.partitions.as_ref()?.generations.clone();
            own.edit(edits, put)?;
        }
        let Some(lists) = lists else { return Some(access) };
        let (read, earlier) = (access.read.as_mut()?, earlier?.read?);
        (read.keys, read.signers, read.runs) = (earlier.keys, earlier.signers, earlier.runs);
        read.erasures = earlier.erasures;
        read.erasures.edit(lists.erasures, put)?;
        edit_vec(&mut read.keys, lists.keys, |key| (key.view, key.version), replace)?;
        edit_vec(&mut read.signers, lists.signers, |signer| signer.id, replace)?;
        edit_vec(&mut read.runs, lists.runs, |run| (run.publisher, run.run), replace)?;
        Some(access)
    }
}

impl AssignmentChange {
    fn apply(self, earlier: Option<&RelayAssignment>) -> Option<RelayAssignment> {
        let Self { assignment, lists: Some(edits) } = self else { return Some(self.assignment) };
        let RelayAssignment { mut readers, mut publishers, mut erasures, .. } = earlier?.clone();
        readers.edit(edits.readers, put)?;
        publishers.edit(edits.publishers, put)?;
        erasures.edit(edits.erasures, put)?;
        Some(RelayAssignment { readers, publishers, erasures, ..assignment })
    }
}

fn put<T>(new: T, _earlier: Option<&T>) -> Option<T> {
    Some(new)
}

fn replace<T>(new: T, _earlier: Option<T>) -> Option<T> {
    Some(new)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::link::{Lease, Uplink};
    use crate::wire;
    use crate::wire::stored::Stored;

    fn reader(number: u32) -> CarriedReader {
        let (id, (until, intervals, withdrawn, is_owner)) = (u128::from(number).to_be_bytes(), Default::default());
        CarriedReader { id: NodeId::from_bytes(id), until, intervals, withdrawn, is_owner, parts: Vec::new() }
    }

    /// A relay's snapshot with this many streams, each of which has this many readers.
    fn relay(streams: u32, readers: u32) -> Snapshot {
        let stored = include_bytes!("../../../../sealbus-cli/tests/frozen/0.1.0/admin/relay/lease");
        let mut snapshot = Snapshot::clone(&Lease::from_stored(stored).unwrap().snapshot);
        let model = snapshot.config.carried[0].clone();
        let assignment = |number| RelayAssignment {
            stream: StreamInfo { id: StreamId::from_bytes(u128::from(number).to_be_bytes()), ..model.stream.clone() },
            readers: (0..readers).map(reader).collect(),
            ..model.clone()
        };
        snapshot.config.carried = (0..streams).map(assignment).collect();
        snapshot
    }

    fn renewal(base: &Snapshot) -> Delta {
        let (head, general, streams, imported, carried, heard_at) = Default::default();
        let (base, revision, issued_at) =
            ((base.revision, base.issued_at), base.revision + 1, base.issued_at + Duration::from_secs(1));
        Delta { base, revision, issued_at, head, general, streams, imported, carried, heard_at }
    }

    /// A delta that gives a stream these settings, adds one reader and removes another.
    fn change(base: &Snapshot, stream: StreamInfo, [added, removed]: [u32; 2]) -> Delta {
        let assignment = RelayAssignment { stream, readers: Default::default(), ..base.config.carried[0].clone() };
        let readers = [(reader(added).id, Some(reader(added))), (reader(removed).id, None)].into();
        let lists = Some(AssignmentEdits { readers, publishers: Edits::new(), erasures: Edits::new() });
        Delta {
            carried: [(assignment.stream.id, Some(AssignmentChange { assignment, lists }))].into(),
            ..renewal(base)
        }
    }

    #[test]
    fn a_delta_copies_only_the_assignment_and_the_reader_that_it_changes() {
        let base = relay(300, 300);
        let (stream, before) = (base.config.carried[200].stream.clone(), &base.config.carried);
        assert_eq!(renewal(&base).apply(&base).unwrap().config.carried.not_shared_with(before).count(), 0);
        let after = change(&base, stream.clone(), [300, 0]).apply(&base).unwrap().config.carried;
        assert!(after.not_shared_with(before).map(|assignment| &assignment.stream).eq([&stream]));
        assert!(after[200].readers.not_shared_with(&before[200].readers).eq([&reader(300)]));
        assert_eq!(after[200].readers, (1..=300).map(reader).collect());
        assert_eq!(base, relay(300, 300));
    }

    #[test]
    fn a_delta_that_does_not_fit_is_refused_and_so_are_all_after_it() {
        let base = relay(2, 2);
        let known = base.config.carried[0].stream.clone();
        let unknown = StreamInfo { id: StreamId::from_bytes([9; 16]), ..known.clone() };
        let mut misfiled = change(&base, known, [2, 0]);
        misfiled.carried = [(base.config.carried[1].stream.id, misfiled.carried.pop_first().unwrap().1)].into();
        for delta in [renewal(&renewal(&base).apply(&base).unwrap()), change(&base, unknown, [2, 0]), misfiled] {
            let (mut uplink, _) = Uplink::open(0, None);
            uplink.set_base(&base.clone().into());
            assert_eq!([uplink.expand(delta), uplink.expand(renewal(&base))], [Err(UnknownBase), Err(UnknownBase)]);
        }
    }

    #[test]
    fn an_altered_delta_is_refused_or_leaves_the_lists_sorted() {
        let base = relay(3, 3);
        let (bytes, mut applied) = (wire::encode(&change(&base, base.config.carried[1].stream.clone(), [3, 0])), 0);
        for (at, bit) in (0..bytes.len()).flat_map(|at| [(at, 1), (at, 0x20)]) {
            let mut altered = bytes.clone();
            altered[at] ^= bit;
            let Ok(Ok(next)) = wire::decode::<Delta>(&altered).map(|delta| delta.apply(&base)) else { continue };
            assert_eq!(wire::decode(&wire::encode(&next)), Ok(next));
            applied += 1;
        }
        assert!(applied > 0);
    }

    #[test]
    fn renewals_follow_the_shortest_lease_as_deltas_change_it() {
        let (mut base, now) = (std::sync::Arc::new(relay(3, 1)), Time::from_unix_nanos(0));
        let (mut uplink, _) = Uplink::open(0, None);
        uplink.poll_send(now);
        uplink.set_base(&base);
        for (index, lease, expected) in [(0, 80, 20), (1, 40, 10), (2, 60, 10), (1, 400, 15)] {
            let stream = StreamInfo { lease: Duration::from_secs(lease), ..base.config.carried[index].stream.clone() };
            base = uplink.expand(change(&base, stream, [1, 2])).unwrap();
            uplink.handle(base.clone(), Some(1), now).unwrap();
            assert_eq!(uplink.poll_wait(now), Some(Duration::from_secs(expected)));
        }
    }
}
