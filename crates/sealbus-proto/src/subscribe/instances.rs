//! Keeping a position small however many nodes of a reusable invite have come and gone.
//!
//! An authority numbers such nodes, or *instances*, in a row. So those whose runs have all been read fold into a few
//! ranges, which the invite's own history holds.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use sealbus_model::{NodeId, SignerId, Time};

use crate::relay::MAX_RUNS_PER_PUBLISHER;
use crate::wire::position::{EndedInstances, InstanceRange, Position, PublisherPosition, RunHistory};

/// The most ranges for one invite. Past it the oldest is forgotten, and an unknown run from then comes with a notice.
/// An authority lists the runs of as many nodes, so none that it lists is forgotten.
const MAX_RANGES: usize = 16_384;

impl Position {
    pub(crate) fn history(&self, signer: SignerId) -> Option<Cow<'_, RunHistory>> {
        let own = self.publishers.get(&signer).map(|known| Cow::Borrowed(&known.history));
        own.or_else(|| self.folded_history(signer).map(Cow::Owned))
    }

    /// The place in a node's runs, which is made or unfolded if need be.
    pub(super) fn publisher_mut(&mut self, signer: SignerId) -> &mut PublisherPosition {
        if signer.instance > 0 && !self.publishers.contains_key(&signer) {
            let others = || self.publishers.range(instances_of(signer.node));
            let is_full = self.publishers.len() > MAX_RUNS_PER_PUBLISHER && others().count() > MAX_RUNS_PER_PUBLISHER;
            let oldest = is_full.then(|| others().min_by_key(|(_, one)| one.latest())).flatten();
            self.fold(Vec::from_iter(oldest.map(|(id, _)| *id)));
            let history = self.folded_history(signer).unwrap_or_default();
            self.publishers.insert(signer, PublisherPosition { history, ..PublisherPosition::default() });
        }
        self.publishers.entry(signer).or_default()
    }

    /// Folds those of these nodes that are instances, and of whose runs none is open or unseen.
    pub(super) fn fold_ended(&mut self, signers: RangeInclusive<SignerId>) {
        let has_ended = |(id, known): &(&SignerId, &PublisherPosition)| {
            id.instance > 0 && known.runs.is_empty() && known.history.unseen.is_empty()
        };
        self.fold(self.publishers.range(signers).filter(has_ended).map(|(id, _)| *id).collect());
    }

    pub(super) fn fold_all_ended(&mut self) {
        let ends = self.publishers.first_key_value().zip(self.publishers.last_key_value());
        if let Some(((first, _), (last, _))) = ends {
            self.fold_ended(*first..=*last);
        }
    }

    /// Brings an invite's instances up to date with its ranges, after those have been merged with another machine's.
    pub(super) fn follow_ranges(&mut self, invite: NodeId) {
        for id in Vec::from_iter(self.publishers.range(instances_of(invite)).map(|(id, _)| *id)) {
            let Some((folded, known)) = self.folded_history(id).zip(self.publishers.get_mut(&id)) else { continue };
            known.history.merge(&folded);
            if known.runs.is_empty() && known.history.highest == folded.highest {
                self.publishers.remove(&id);
            }
        }
    }

    /// Whether nothing is remembered of this instance, though a run that it sealed then may have been read.
    pub(super) fn may_have_forgotten(&self, signer: SignerId, sealed_at: Time) -> bool {
        let through = self.ended_instances(signer).and_then(|ended| ended.forgotten_through);
        Some(sealed_at) <= through && self.history(signer).is_none()
    }

    fn ended_instances(&self, signer: SignerId) -> Option<&EndedInstances> {
        Some(&self.publishers.get(&signer.node.into()).filter(|_| signer.instance > 0)?.history.instances)
    }

    fn folded_history(&self, signer: SignerId) -> Option<RunHistory> {
        let &InstanceRange { highest, latest, .. } = find(&self.ended_instances(signer)?.ranges, signer.instance)?;
        Some(RunHistory { highest, evicted: Some((highest, latest)), ..RunHistory::default() })
    }

    /// `signers` must be in order.
    fn fold(&mut self, signers: Vec<SignerId>) {
        for own in signers.chunk_by(|one, next| one.node == next.node) {
            let range = |id: &SignerId| {
                let known = self.publishers.remove(id)?;
                let instances = id.instance..id.instance.saturating_add(1);
                Some(InstanceRange { instances, highest: known.history.highest, latest: known.latest() })
            };
            let ended = EndedInstances { ranges: own.iter().filter_map(range).collect(), forgotten_through: None };
            self.publishers.entry(own[0].node.into()).or_default().history.instances.merge(&ended);
        }
    }
}

impl PublisherPosition {
    /// The latest time at which anything that has been read was sealed.
    fn latest(&self) -> Time {
        let finished = self.history.finished.iter().map(|run| run.sealed_at);
        let earlier = self.history.evicted.map(|(_, latest)| latest).into_iter().chain(self.forgotten_through);
        self.runs.values().map(|run| run.sealed_at).chain(finished).chain(earlier).fold(Time::MIN, Time::max)
    }
}

impl EndedInstances {
    /// Adds another's ranges. Of an instance that both have, the one that has read further counts.
    pub(super) fn merge(&mut self, other: &Self) {
        // Ranges that end before the other's begin stay as they are. Those are most, since numbers rise.
        let first = other.ranges.iter().map(|one| one.instances.start).min().unwrap_or(u64::MAX);
        let own = self.ranges.split_off(self.ranges.partition_point(|one| one.instances.end <= first));
        let mut edges =
            Vec::from_iter(own.iter().chain(&other.ranges).flat_map(|one| [one.instances.start, one.instances.end]));
        edges.sort_unstable();
        edges.dedup();
        for pair in edges.windows(2) {
            let covering = [&own, &other.ranges].into_iter().filter_map(|ranges| find(ranges, pair[0]));
            let Some((highest, latest)) = covering.map(|one| (one.highest, one.latest)).max() else { continue };
            match self.ranges.last_mut().filter(|last| (last.instances.end, last.highest) == (pair[0], highest)) {
                Some(last) => (last.instances.end, last.latest) = (pair[1], last.latest.max(latest)),
                None => self.ranges.push(InstanceRange { instances: pair[0]..pair[1], highest, latest }),
            }
        }
        let mut times = Vec::from_iter(self.ranges.iter().map(|one| one.latest));
        let crowded_out = times.len().checked_sub(MAX_RANGES + 1).map(|last| *times.select_nth_unstable(last).1);
        self.ranges.retain(|one| Some(one.latest) > crowded_out);
        self.forgotten_through = self.forgotten_through.max(other.forgotten_through).max(crowded_out);
    }
}

impl RunHistory {
    /// A copy without the ranges that `earlier` has too. Merging it into that gives the whole.
    pub(crate) fn since(&self, earlier: Option<&Self>) -> Self {
        let is_known =
            |one: &InstanceRange| earlier.and_then(|old| find(&old.instances.ranges, one.instances.start)) == Some(one);
        let mut copy = self.clone();
        copy.instances.ranges.retain(|one| !is_known(one));
        copy
    }
}

fn find(ranges: &[InstanceRange], instance: u64) -> Option<&InstanceRange> {
    ranges
        .get(ranges.partition_point(|one| one.instances.end <= instance))
        .filter(|one| one.instances.contains(&instance))
}

fn instances_of(node: NodeId) -> RangeInclusive<SignerId> {
    SignerId { node, instance: 1 }..=SignerId { node, instance: u64::MAX }
}
