//! A map of records with an index. Clones share all that has not changed, so copying one is free, and comparing two
//! costs only what differs.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::ops::{Bound, Deref, RangeBounds};
use std::sync::Arc;

use imbl::ordmap::DiffItem;
use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Deserializer};

/// A record that can be found by its *tags*, as well as by its key.
pub(crate) trait Record: Clone + PartialEq {
    type Tag: Clone + Debug + Ord;

    fn tags(&self) -> BTreeSet<Self::Tag> {
        BTreeSet::new()
    }

    /// The tags that come or go, each with whether it comes. They are beside those of `tags`, for a record that has too
    /// many to list at each change.
    fn further_tag_changes(_old: Option<&Self>, _new: Option<&Self>) -> Vec<(Self::Tag, bool)> {
        Vec::new()
    }
}

/// One key whose record differs between two maps, with the earlier record and the later.
pub(crate) type Difference<'a, K, V> = (&'a K, Option<&'a V>, Option<&'a V>);

/// Records by their keys. It dereferences to the map for reading.
#[derive(Debug, Clone)]
pub(crate) struct Records<K: Ord, V: Record> {
    records: OrdMap<K, Arc<V>>,
    /// Each tag with each key that has it. `None` is never stored, and comes before every key in a search.
    index: OrdSet<(V::Tag, Option<K>)>,
}

impl<K: Clone + Ord, V: Record> Records<K, V> {
    /// Adds or replaces a record. One that equals the present one changes nothing.
    pub(crate) fn insert(&mut self, key: K, record: impl Into<Arc<V>>) {
        let record = record.into();
        if self.records.get(&key) != Some(&record) {
            let old = self.records.insert(key.clone(), record.clone());
            self.retag(key, old.as_deref(), Some(&record));
        }
    }

    pub(crate) fn remove(&mut self, key: &K) -> Option<Arc<V>> {
        self.records.contains_key(key).then_some(())?;
        self.records.remove(key).inspect(|old| self.retag(key.clone(), Some(old), None))
    }

    /// Changes one record. `None` if there is none.
    pub(crate) fn update<T>(&mut self, key: &K, change: impl FnOnce(&mut V) -> T) -> Option<T> {
        let mut record = V::clone(self.records.get(key)?);
        let outcome = change(&mut record);
        self.insert(key.clone(), record);
        Some(outcome)
    }

    /// Changes one record, which is made if there is none.
    pub(crate) fn update_or_default<T>(&mut self, key: K, change: impl FnOnce(&mut V) -> T) -> T
    where
        V: Default,
    {
        let mut record = self.records.get(&key).map(|old| V::clone(old)).unwrap_or_default();
        let outcome = change(&mut record);
        self.insert(key, record);
        outcome
    }

    /// Changes each record for which `is_due` holds. It looks at them all.
    pub(crate) fn update_where(&mut self, is_due: impl Fn(&V) -> bool, mut change: impl FnMut(&K, &mut V)) {
        for (key, _) in self.records.clone().iter().filter(|(_, record)| is_due(record)) {
            self.update(key, |record| change(key, record));
        }
    }

    /// Removes each record for which `keep` does not hold. It looks at them all.
    pub(crate) fn retain(&mut self, keep: impl Fn(&K, &V) -> bool) {
        for (key, _) in self.records.clone().iter().filter(|(key, record)| !keep(key, record)) {
            self.remove(key);
        }
    }

    /// The records that have this tag, in the order of their keys.
    pub(crate) fn tagged(&self, tag: V::Tag) -> impl Iterator<Item = (&K, &V)> {
        let entries = self.index.range((tag.clone(), None)..).take_while(move |(other, _)| *other == tag);
        entries.filter_map(|(_, key)| self.entry_of(key))
    }

    /// The records with a tag from `first` up to and without `end`, in the order of those tags.
    pub(crate) fn tagged_between(
        &self,
        first: V::Tag,
        end: V::Tag,
    ) -> impl DoubleEndedIterator<Item = (&V::Tag, &K, &V)> {
        let end = end.max(first.clone());
        let entries = self.index.range((first, None)..(end, None));
        entries.filter_map(|(tag, key)| self.entry_of(key).map(|(key, record)| (tag, key, record)))
    }

    /// The first record with each tag in the range.
    pub(crate) fn one_of_each(&self, tags: impl RangeBounds<V::Tag>) -> Vec<(&K, &V)> {
        let (mut found, last_key) = (Vec::new(), self.records.get_max().map(|(key, _)| key.clone()));
        let mut after = tags.start_bound().cloned().map(|tag| (tag, None));
        while let Some((tag, key)) =
            self.index.range((after, Bound::Unbounded)).next().filter(|(tag, _)| tags.contains(tag))
        {
            found.extend(self.entry_of(key));
            after = Bound::Excluded((tag.clone(), last_key.clone()));
        }
        found
    }

    /// Each key whose record is not what it was in `before`, in order.
    pub(crate) fn changes_since<'a>(&'a self, before: &'a Self) -> impl Iterator<Item = Difference<'a, K, V>> {
        before.records.diff(&self.records).map(|item| match item {
            DiffItem::Add(key, new) => (key, None, Some(&**new)),
            DiffItem::Update { old: (key, old), new: (_, new) } => (key, Some(&**old), Some(&**new)),
            DiffItem::Remove(key, old) => (key, Some(&**old), None),
        })
    }

    /// Whether both have the very same record under this key, or neither has one. Equal records may not be the same.
    pub(crate) fn shares(&self, other: &Self, key: &K) -> bool {
        self.records.get(key).map(Arc::as_ptr) == other.records.get(key).map(Arc::as_ptr)
    }

    /// Whether the index is what the records call for.
    pub(crate) fn has_true_index(&self) -> bool {
        let rebuilt: Self = self.records.iter().map(|(key, record)| (key.clone(), record.clone())).collect();
        rebuilt.index.iter().eq(&self.index)
    }

    fn entry_of(&self, key: &Option<K>) -> Option<(&K, &V)> {
        self.records.get_key_value(key.as_ref()?).map(|(key, record)| (key, &**record))
    }

    fn retag(&mut self, key: K, old: Option<&V>, new: Option<&V>) {
        let [had, has] = [old, new].map(|record| record.map(V::tags).unwrap_or_default());
        let changes = had.symmetric_difference(&has).map(|tag| (tag.clone(), has.contains(tag)));
        for (tag, comes) in changes.chain(V::further_tag_changes(old, new)) {
            let entry = (tag, Some(key.clone()));
            if comes {
                self.index.insert(entry)
            } else {
                self.index.remove(&entry)
            };
        }
    }
}

impl<K: Ord, V: Record> Default for Records<K, V> {
    fn default() -> Self {
        Self { records: OrdMap::new(), index: OrdSet::new() }
    }
}

impl<K: Ord, V: Record> PartialEq for Records<K, V> {
    fn eq(&self, other: &Self) -> bool {
        self.records.ptr_eq(&other.records) || self.records == other.records
    }
}

impl<K: Ord, V: Record> Deref for Records<K, V> {
    type Target = OrdMap<K, Arc<V>>;

    fn deref(&self) -> &Self::Target {
        &self.records
    }
}

impl<K: Clone + Ord, V: Record> FromIterator<(K, Arc<V>)> for Records<K, V> {
    fn from_iter<I: IntoIterator<Item = (K, Arc<V>)>>(all: I) -> Self {
        let mut records = Self::default();
        all.into_iter().for_each(|(key, record)| records.insert(key, record));
        records
    }
}

impl<'de, K: Clone + Ord + Deserialize<'de>, V: Record + Deserialize<'de>> Deserialize<'de> for Records<K, V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(BTreeMap::<K, Arc<V>>::deserialize(deserializer)?.into_iter().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Record for u8 {
        type Tag = u8;

        fn tags(&self) -> BTreeSet<u8> {
            [self % 7, 100 + self % 3].into()
        }
    }

    #[test]
    fn lookups_and_differences_agree_with_a_plain_map() {
        let (mut rng, mut records, mut plain) = (fastrand::Rng::with_seed(1), Records::default(), BTreeMap::new());
        let mut versions = Vec::new();
        for step in 0..20_000 {
            let key = rng.u16(..3000);
            if rng.u8(..10) < if step < 12_000 { 7 } else { 1 } {
                let value = rng.u8(..);
                records.insert(key, value);
                plain.insert(key, value);
            } else {
                assert_eq!(records.remove(&key).as_deref(), plain.remove(&key).as_ref());
            }
            if rng.u8(..) == 0 || (500..520).contains(&(step % 4000)) {
                versions.push((records.clone(), plain.clone()));
            }
        }
        for (index, (new, new_plain)) in versions.iter().enumerate() {
            for (old, old_plain) in [&versions[index.saturating_sub(1)], &versions[rng.usize(..versions.len())]] {
                let keys: BTreeSet<&u16> = old_plain.keys().chain(new_plain.keys()).collect();
                let expected = keys.into_iter().map(|key| (key, old_plain.get(key), new_plain.get(key)));
                assert!(new.changes_since(old).eq(expected.filter(|(_, old, new)| old != new)));
            }
            let with = |tag| new_plain.iter().filter(move |(_, value)| value.tags().contains(&tag));
            assert!(new.tagged(3).eq(with(3)));
            assert!(new.tagged_between(2, 4).map(|(_, key, value)| (key, value)).eq(with(2).chain(with(3))));
            assert_eq!(new.one_of_each(0..7), Vec::from_iter((0..7).filter_map(|tag| with(tag).next())));
        }
    }
}
