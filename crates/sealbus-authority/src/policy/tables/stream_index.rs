//! How streams are indexed, and when each next needs attention.

use std::collections::BTreeSet;
use std::time::Duration;

use sealbus_model::{FilterRules, NodeId, StreamName, Time};

use super::prefix::PrefixRecord;
use super::publisher::PublisherTag;
use super::reader::ReaderTag;
use super::stream::{ForeignRotation, Stream};
use crate::state::Record;

/// The number of keys in one view at which scheduled rotation waits. Subscribers hold every key that retained data
/// needs.
pub const MAX_SCHEDULED_KEYS: usize = 1024;
/// The least time between two rotations of a stream for foreign members' new keys, which its owner does not order.
pub(in crate::policy) const FOREIGN_ROTATION_INTERVAL: Duration = Duration::from_secs(3600);

/// What a stream can be found by.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum StreamTag {
    Named(StreamName),
    /// A member that has a record as a reader or as a publisher.
    Member(NodeId),
    /// When it next needs attention.
    Due(Time),
    Lease(Duration),
    /// The highest number that a policy, a key or a view of it has had.
    Counter(u64),
    /// It is in broker mode, or a broker still holds its key.
    Brokered,
    OnCarrier,
    HasErasures,
    /// Its publishers apply the filter rules of format version 1.
    OldRules,
}

impl Record for Stream {
    type Tag = StreamTag;

    fn tags(&self) -> BTreeSet<StreamTag> {
        let flags = [
            (self.settings.broker.is_some() || self.keyed_broker.is_some(), StreamTag::Brokered),
            (self.settings.carrier.is_some(), StreamTag::OnCarrier),
            (self.latest_erasure() > 0, StreamTag::HasErasures),
            (self.rules == FilterRules::V1, StreamTag::OldRules),
        ];
        let (lease, counter) = (StreamTag::Lease(self.settings.lease), StreamTag::Counter(self.highest_counter()));
        let flags = flags.into_iter().filter_map(|(holds, tag)| holds.then_some(tag));
        let due = self.next_deadline().map(StreamTag::Due);
        [StreamTag::Named(self.name.clone()), lease, counter].into_iter().chain(due).chain(flags).collect()
    }

    fn further_tag_changes(old: Option<&Self>, new: Option<&Self>) -> Vec<(StreamTag, bool)> {
        let has = |stream: Option<&Self>, id| stream.is_some_and(|stream| stream.has_member(id));
        let moved = changed_members(old, new).into_iter().filter(|id| has(old, *id) != has(new, *id));
        moved.map(|id| (StreamTag::Member(id), has(new, id))).collect()
    }
}

impl Stream {
    /// When the oldest key in use reaches the age that the stream allows. `None` if no rotation is scheduled.
    pub(in crate::policy) fn rotation_time(&self) -> Option<Time> {
        let interval = self.settings.rotate_every?;
        let has_room = self.live().all(|(_, record, _)| record.keys.len() < MAX_SCHEDULED_KEYS);
        self.live().map(|(.., key)| key.made_at + interval).min().filter(|_| has_room)
    }

    /// When it may have the rotation that a foreign member's new keys call for. `None` if none is wanted.
    pub(in crate::policy) fn foreign_rotation_time(&self) -> Option<Time> {
        let ForeignRotation { is_wanted, last_at } = self.foreign_rotation;
        is_wanted.then(|| last_at.map_or(Time::MIN, |at| at + FOREIGN_ROTATION_INTERVAL))
    }

    /// The readers and publishers whose own deadlines have come by `now`.
    pub(crate) fn members_due(&self, now: Time) -> impl Iterator<Item = NodeId> {
        let end = now + Duration::from_nanos(1);
        let readers = self.readers.tagged_between(ReaderTag::Due(Time::MIN), ReaderTag::Due(end));
        let publishers = self.publishers.tagged_between(PublisherTag::Due(Time::MIN), PublisherTag::Due(end));
        readers.map(|(_, id, _)| *id).chain(publishers.map(|(_, id, _)| *id))
    }

    /// When a right runs out, a crossing ends, a cutoff stops waiting, or keys rotate.
    pub(crate) fn next_deadline(&self) -> Option<Time> {
        let mut readers = self.readers.tagged_between(ReaderTag::Due(Time::MIN), ReaderTag::Due(Time::MAX));
        let mut publishers = self.publishers.tagged_between(PublisherTag::Due(Time::MIN), PublisherTag::Due(Time::MAX));
        let of_members = [
            readers.next().and_then(|(.., reader)| reader.next_deadline()),
            publishers.next().and_then(|(.., publisher)| publisher.next_deadline()),
        ];
        of_members.into_iter().chain([self.rotation_time(), self.foreign_rotation_time()]).flatten().min()
    }
}

/// The members whose records as readers or as publishers differ between two versions of a stream.
pub(crate) fn changed_members(old: Option<&Stream>, new: Option<&Stream>) -> BTreeSet<NodeId> {
    let (Some(old), Some(new)) = (old, new) else { return old.or(new).into_iter().flat_map(Stream::members).collect() };
    let publishers = new.publishers.changes_since(&old.publishers).map(|(id, ..)| *id);
    new.readers.changes_since(&old.readers).map(|(id, ..)| *id).chain(publishers).collect()
}

/// The members that must hear of a change to a stream. `None` for all, as in any stream without partitions.
pub(crate) fn concerned_members(old: &Stream, new: &Stream) -> Option<BTreeSet<NodeId>> {
    (!differs_for_all(old, new)).then_some(())?;
    let mut members = changed_members(Some(old), Some(new));
    for (_, was, is) in new.prefixes.changes_since(&old.prefixes) {
        let Some(PrefixRecord { prefix, erased, .. }) = is.or(was) else { continue };
        members.extend(new.publishers_of(prefix).chain(new.readers_under(prefix)));
        // A wider reader finds generations in the headers.
        (*erased != was.and_then(|was| was.erased)).then(|| members.extend(new.readers_of(prefix)));
    }
    let publishers = new.publishers.changes_since(&old.publishers).filter_map(|(_, was, is)| is.or(was));
    let reached = BTreeSet::from_iter(publishers.flat_map(|one| &one.reach).flat_map(|reach| &reach.prefixes));
    members.extend(reached.into_iter().flat_map(|prefix| new.readers_of(prefix)));
    Some(members)
}

/// Whether a stream differs in more than some prefixes and members.
pub(crate) fn differs_for_all(old: &Stream, new: &Stream) -> bool {
    let shared = |stream: &Stream| {
        let (policy, policy_head, readers, publishers, prefixes, erased_at, has_had_runs, is_relay_fixed) =
            Default::default();
        Stream {
            policy,
            policy_head,
            readers,
            publishers,
            prefixes,
            erased_at,
            has_had_runs,
            is_relay_fixed,
            ..stream.clone()
        }
    };
    // Under `pairwise-mac` a publisher has a key for each reader.
    new.settings.partition_by.is_none() || new.settings.stack.is_pairwise() || shared(old) != shared(new)
}
