//! Ordering partitions to be erased, and following how far relays have come with that.

use std::collections::BTreeSet;

use sealbus_model::{Filter, NodeId, Prefix, StreamId, StreamName, Time, ViewId};
use sealbus_proto::wire::snapshot::Erasure;

use super::reconcile::next_head;
use super::streams::own_stream;
use super::tables::{OWNER, PolicyMark, PolicyStamp, PrefixRecord, RepeatedErasure, Stream, StreamTag};
use crate::identity::tables::Node;
use crate::state::{Change, Draft, PolicyError, State, require};

/// The most prefixes in one order.
const MAX_ORDERED: usize = 10_000;
/// The most erased prefixes of one stream, times its views. Relays are told the tags of each.
const MAX_ERASED_PATHS: usize = 1_000_000;
/// The most erasures that a head repeats. A recovery copy has them all.
const MAX_IN_HEAD: usize = 256;

impl Draft<'_> {
    /// Erases the prefixes that a filter names, for ever. Returns the policy version that relays must reach, and how
    /// many of the prefixes had not been erased before.
    pub fn erase(&mut self, name: &StreamName, filter: &Filter) -> Result<(u64, usize), PolicyError> {
        self.state.require_recovered()?;
        let stream = own_stream(self, name)?;
        let fields = stream.settings.partition_by.as_ref().ok_or_else(|| PolicyError::NotPartitioned(name.clone()))?;
        let named = fields.exact_prefixes(filter).filter(|named| !named.is_empty() && !filter.is_template());
        let mut named = Vec::from_iter(named.ok_or_else(|| PolicyError::NotAPrefix(fields.names().collect()))?);
        let has_empty = named.iter().flat_map(Prefix::values).any(String::is_empty);
        require(!has_empty, "no partition has an empty value, so there is nothing to erase; check the filter")?;
        require(named.len() <= MAX_ORDERED, "one order erases at most 10,000 prefixes; give the rest in another")?;
        named.dedup_by(|next, kept| kept.contains(next));
        let new = named.iter().filter(|prefix| stream.erased_by(prefix).is_none()).count();
        require(
            new == 0 || (stream.erased_below(Prefix::empty()).count() + new) * stream.views.len() <= MAX_ERASED_PATHS,
            "a stream's erased prefixes, times its views, are at most 1,000,000; let these events expire, or \
             remove the stream",
        )?;
        let (id, earlier) = (stream.id, named.iter().filter_map(|prefix| stream.erased_by(prefix)).max());
        let (policy, count) = erase(self, id, &named, None).unwrap_or_default();
        Ok((policy.max(earlier.unwrap_or(0)), count))
    }
}

impl State {
    /// The members that have been able to publish or read the prefixes that a filter names, and have a home in which a
    /// spool or a gateway may keep events.
    pub fn holders_of_partitions(&self, stream: &Stream, filter: &Filter) -> BTreeSet<NodeId> {
        let named =
            stream.settings.partition_by.as_ref().and_then(|fields| fields.exact_prefixes(filter)).unwrap_or_default();
        let all = named.iter().flat_map(|prefix| stream.publishers_of(prefix).chain(stream.readers_of(prefix)));
        // `admin` has a part in every stream, and seldom uses it.
        let is_idle_admin = |node: &Node| node.is_admin() && self.all_runs_of(stream.id, node.id).next().is_none();
        all.filter(|id| self.node(*id).is_none_or(|node| node.has_joined() && node.is_home() && !is_idle_admin(node)))
            .collect()
    }

    /// The relays that may hold a log of the stream, and have not confirmed the erasures up to this policy version.
    pub fn yet_to_erase(&self, stream: &Stream, policy: u64) -> Vec<NodeId> {
        let origins = self.routing(stream.id).map(|routing| routing.origins()).unwrap_or_default();
        origins.into_iter().filter(|id| stream.erased_at.get(id).is_none_or(|done| done.through < policy)).collect()
    }
}

impl Stream {
    /// The order for an erased prefix, as relays are told it. A view that began later has nothing of it.
    pub(crate) fn order_of(&self, record: &PrefixRecord) -> Option<Erasure> {
        let policy = record.erased?.policy;
        let began_before =
            |view: &ViewId| self.views[view].keys.values().next().is_some_and(|key| key.from_policy < policy);
        let views = self.views.keys().filter(|view| **view == ViewId::FULL || began_before(view));
        let paths = views.map(|view| self.locate(*view, &record.prefix).0).collect();
        Some(Erasure { policy, paths, seen: Prefix::default() })
    }
}

/// The domain's latest erasures, oldest first.
pub(crate) fn latest_erasures(state: &State) -> Vec<RepeatedErasure> {
    let of_stream = |stream: &Stream| -> Vec<(Time, RepeatedErasure)> {
        let latest = stream.erased_below(Prefix::empty()).rev().take(MAX_IN_HEAD);
        latest.filter_map(|one| Some((one.erased?.at, (stream.id, one.prefix.clone(), one.erased?.policy)))).collect()
    };
    let mut all = Vec::from_iter(state.streams_tagged(StreamTag::HasErasures).flat_map(of_stream));
    all.sort_by(|one, other| other.cmp(one));
    all.into_iter().take(MAX_IN_HEAD).rev().map(|(_, erasure)| erasure).collect()
}

/// Whether a head's erasures may follow others that it had no room for, and that this authority lacks.
pub(crate) fn may_lack_erasures(state: &State, latest: &[RepeatedErasure]) -> bool {
    let is_new = |(id, prefix, _): &RepeatedErasure| Some(state.stream(*id)?.erased_by(prefix).is_none());
    latest.len() >= MAX_IN_HEAD && latest.iter().find_map(is_new).unwrap_or(true)
}

/// Repeats an erasure from history that was lost.
///
/// During a recovery it keeps its number, by which relays know whether they have done it. Afterwards relays may have
/// passed that number, so it gets a new one.
pub(crate) fn repeat_erasure(draft: &mut Draft<'_>, (stream, prefix, policy): &RepeatedErasure) {
    erase(draft, *stream, std::slice::from_ref(prefix), draft.state.is_recovering().then_some(*policy));
}

/// Erases those of the prefixes that are not yet erased, under a new policy version unless one is given. Returns that
/// version and their number, or `None` if there are none.
fn erase(draft: &mut Draft<'_>, id: StreamId, prefixes: &[Prefix], policy: Option<u64>) -> Option<(u64, usize)> {
    let mut stream = draft.state.stream(id)?.clone();
    let new = Vec::from_iter(prefixes.iter().filter(|prefix| !prefix.is_empty() && stream.erased_by(prefix).is_none()));
    (!new.is_empty()).then_some(())?;
    stream.policy += 1;
    let stamp = PolicyStamp { policy: policy.unwrap_or(stream.policy), at: draft.now };
    let changed = PolicyMark { policy: stream.policy, head: next_head(&draft.state) };
    for prefix in &new {
        stream.update_prefix((ViewId::FULL, prefix), changed, |record| record.erased = Some(stamp));
    }
    draft.changes.push(Change::Erased { stream: stream.name.clone(), prefixes: new.len() as u64 });
    draft.state.streams.edit(OWNER).insert(id, stream);
    Some((stamp.policy, new.len()))
}
