//! A sorted list whose copies share what they have in common, so that a snapshot costs what has changed in it.

use std::fmt;
use std::ops::Index;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// How many entries a chunk begins with. It is split when it has twice as many.
pub(super) const CHUNK: usize = 128;

/// An entry of a [`SortedList`].
pub trait Keyed {
    type Key: Ord + Copy;

    fn key(&self) -> Self::Key;
}

/// A run of consecutive entries. It is never empty.
type Chunk<T> = Arc<Vec<Arc<T>>>;

/// Entries in the order of their keys, with one for each key. It is encoded as a plain list, and is cheap to clone.
pub struct SortedList<T>(pub(super) Arc<Vec<Chunk<T>>>);

impl<T> SortedList<T> {
    pub fn len(&self) -> usize {
        self.0.iter().map(|chunk| chunk.len()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> + Clone {
        self.0.iter().flat_map(|chunk| chunk.iter().map(|entry| &**entry))
    }

    pub fn first(&self) -> Option<&T> {
        self.iter().next()
    }

    pub fn last(&self) -> Option<&T> {
        self.0.last()?.last().map(|entry| &**entry)
    }
}

impl<T: Keyed> SortedList<T> {
    pub fn get(&self, key: T::Key) -> Option<&T> {
        let (chunk, Ok(at)) = self.find(key) else { return None };
        Some(&self.0[chunk][at])
    }

    /// Adds an entry, in place of any with its key. Only its own chunk is copied.
    pub fn insert(&mut self, entry: T) {
        let (chunk, at) = self.find(entry.key());
        let chunks = Arc::make_mut(&mut self.0);
        let Some(entries) = chunks.get_mut(chunk).map(Arc::make_mut) else {
            return chunks.push(vec![entry.into()].into());
        };
        match at {
            Ok(at) => entries[at] = entry.into(),
            Err(at) => entries.insert(at, entry.into()),
        }
        if entries.len() >= 2 * CHUNK {
            let rest = entries.split_off(CHUNK);
            chunks.insert(chunk + 1, rest.into());
        }
    }

    /// The entries that `other` does not share, which include all that it lacks or has otherwise. Lists that were made
    /// apart share none.
    pub fn not_shared_with<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a T> {
        let is_shared =
            |own: &Chunk<T>| other.0.get(other.find(own[0].key()).0).is_some_and(|one| Arc::ptr_eq(one, own));
        let chunks = if Arc::ptr_eq(&self.0, &other.0) { &[] } else { self.0.as_slice() };
        let entries = chunks.iter().filter(move |own| !is_shared(own)).flat_map(|own| own.iter().map(|one| &**one));
        entries.filter(|own| other.get(own.key()).is_none_or(|one| !std::ptr::eq(one, *own)))
    }

    /// The chunk in which a key belongs, and its place in that: `Ok` if it is there.
    pub(super) fn find(&self, key: T::Key) -> (usize, Result<usize, usize>) {
        let chunk = self.0.partition_point(|chunk| chunk[0].key() <= key).saturating_sub(1);
        (chunk, self.0.get(chunk).map_or(Err(0), |entries| entries.binary_search_by_key(&key, |entry| entry.key())))
    }
}

/// Sorts the entries. Of those with one key, the last is kept.
impl<T: Keyed> FromIterator<T> for SortedList<T> {
    fn from_iter<I: IntoIterator<Item = T>>(entries: I) -> Self {
        let mut entries: Vec<Arc<T>> = entries.into_iter().map(Arc::new).collect();
        entries.reverse();
        entries.sort_by_key(|entry| entry.key());
        entries.dedup_by_key(|entry| entry.key());
        Self(Arc::new(entries.chunks(CHUNK).map(|chunk| chunk.to_vec().into()).collect()))
    }
}

impl<T> Index<usize> for SortedList<T> {
    type Output = T;

    fn index(&self, index: usize) -> &T {
        self.iter().nth(index).expect("the index is within the list")
    }
}

impl<T> Default for SortedList<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Clone for SortedList<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: PartialEq> PartialEq for SortedList<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.iter().eq(other.iter())
    }
}

impl<T: Eq> Eq for SortedList<T> {}

impl<T: fmt::Debug> fmt::Debug for SortedList<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

impl<T: Serialize> Serialize for SortedList<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Vec::from_iter(self.iter()).serialize(serializer)
    }
}

impl<'de, T: Keyed + Deserialize<'de>> Deserialize<'de> for SortedList<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::deserialize(deserializer).map(Self::from_iter)
    }
}
