//! The keys that a running subscription has been given. After its grant is narrowed, they let it read on for a short
//! time, the crossing, while publishers switch to the narrower view.

use std::collections::BTreeMap;

use sealbus_crypto::ViewKey;
use sealbus_model::ViewId;

use crate::wire::snapshot::{AccessInterval, HeldKey, HeldPrefix, ReadRights};

/// The access intervals that a subscription may still read, with their keys. It is kept only in memory.
#[derive(Default, Clone)]
pub struct Keyring {
    intervals: Vec<AccessInterval>,
    keys: BTreeMap<(ViewId, u32), ViewKey>,
    prefixes: BTreeMap<(ViewId, u32), Vec<HeldPrefix>>,
}

impl Keyring {
    /// Applies newer rights. Of the intervals that they withdraw, it keeps those that it had, until their crossing
    /// ends.
    pub fn follow(&mut self, read: &ReadRights) {
        let crossing = read.withdrawn.iter().filter(|one| one.withdrawal.is_crossing).map(|one| one.interval);
        self.intervals = crossing.filter(|interval| self.has(interval)).chain(read.intervals.iter().copied()).collect();
        let whole = || self.intervals.iter().filter(|interval| interval.part == 0);
        let in_use = read.keys.iter().filter(|held| whole().any(|interval| held.is_used_in(interval)));
        let keys = in_use.filter_map(|held| {
            let name = (held.view, held.version);
            Some((name, held.key.as_ref().or(self.keys.get(&name))?.clone()))
        });
        self.keys = keys.collect();
        let parts = || read.partitions.iter().flat_map(|partitions| &partitions.parts);
        let is_crossed = |view: ViewId, one: &HeldPrefix| {
            let period = AccessInterval::whole(view, one.from_policy, one.to_policy);
            let crossed = self
                .intervals
                .iter()
                .filter(|interval| !read.intervals.contains(interval) && interval.overlaps(&period));
            let mut own =
                crossed.flat_map(|interval| parts().filter(|part| (part.view, part.id) == (view, interval.part)));
            own.any(|part| part.prefixes.iter().any(|prefix| prefix.path == one.path))
        };
        let prefixes = read.keys.iter().map(|held| {
            let is_given = |one: &HeldPrefix| {
                held.prefixes.iter().any(|new| (new.path, &new.generations) == (one.path, &one.generations))
            };
            let earlier = self.prefixes.get(&(held.view, held.version)).into_iter().flatten();
            let mut kept = Vec::from_iter(earlier.filter(|one| !is_given(one) && is_crossed(held.view, one)).cloned());
            kept.sort_by(|one, other| (one.path, &one.generations).cmp(&(other.path, &other.generations)));
            kept.dedup_by(|one, other| (one.path, &one.generations) == (other.path, &other.generations));
            ((held.view, held.version), [kept, held.prefixes.clone()].concat())
        });
        self.prefixes = prefixes.filter(|(_, all)| !all.is_empty()).collect();
    }

    pub(super) fn extend(&mut self, other: Self) {
        self.intervals.extend(other.intervals);
        self.keys.extend(other.keys);
        other.prefixes.into_iter().for_each(|(name, all)| self.prefixes.entry(name).or_default().extend(all));
    }

    pub(super) fn has(&self, interval: &AccessInterval) -> bool {
        self.intervals.iter().any(|own| own.is(interval))
    }

    /// The key with all that the subscription has of it.
    pub(super) fn complete(&self, held: &HeldKey) -> HeldKey {
        let name = (held.view, held.version);
        let prefixes = self.prefixes.get(&name).cloned().unwrap_or_default();
        HeldKey { key: self.keys.get(&name).cloned(), prefixes, ..held.clone() }
    }
}
