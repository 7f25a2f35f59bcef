//! Changing the sorted lists of a snapshot.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::list::{Keyed, SortedList};

/// Changes to a list that is sorted by a key. `None` removes the entry.
pub type Edits<K, V> = BTreeMap<K, Option<V>>;

impl<T: Keyed> SortedList<T> {
    pub fn remove(&mut self, key: T::Key) {
        let (chunk, Ok(at)) = self.find(key) else { return };
        let chunks = Arc::make_mut(&mut self.0);
        Arc::make_mut(&mut chunks[chunk]).remove(at);
        if chunks[chunk].is_empty() {
            chunks.remove(chunk);
        }
    }

    pub fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        self.clone().iter().filter(|entry| !keep(entry)).for_each(|entry| self.remove(entry.key()));
    }

    /// Applies edits. `apply` makes an entry from its change and from the entry that it replaces. Returns `None` if
    /// that fails, or gives an entry with another key.
    pub(super) fn edit<C>(&mut self, edits: Edits<T::Key, C>, apply: fn(C, Option<&T>) -> Option<T>) -> Option<()> {
        for (key, change) in edits {
            match change {
                Some(change) => self.insert(apply(change, self.get(key)).filter(|entry| entry.key() == key)?),
                None => self.remove(key),
            }
        }
        Some(())
    }
}

/// Like [`SortedList::edit`], for a short list that is not shared.
pub(super) fn edit_vec<K: Ord, T, C>(
    list: &mut Vec<T>,
    edits: Edits<K, C>,
    key: fn(&T) -> K,
    apply: fn(C, Option<T>) -> Option<T>,
) -> Option<()> {
    let mut earlier = std::mem::take(list).into_iter().peekable();
    for (edited, change) in edits {
        list.extend(std::iter::from_fn(|| earlier.next_if(|entry| key(entry) < edited)));
        let replaced = earlier.next_if(|entry| key(entry) == edited);
        if let Some(change) = change {
            list.push(apply(change, replaced).filter(|entry| key(entry) == edited)?);
        }
    }
    list.extend(earlier);
    Some(())
}

#[cfg(test)]
mod tests {
    use super::super::list::CHUNK;
    use super::*;
    use crate::wire;

    impl Keyed for (u32, u32) {
        type Key = u32;

        fn key(&self) -> u32 {
            self.0
        }
    }

    #[test]
    fn a_list_agrees_with_a_map_and_shares_all_that_was_not_edited() {
        let mut model: BTreeMap<u32, u32> = (0..600).map(|key| (3 * key, 0)).collect();
        let (mut list, mut random) = (SortedList::from_iter(model.clone().into_iter().rev()), 1_u32);
        for step in 1..12_000 {
            random = random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            // It first grows, so that chunks split, and is then emptied.
            let (key, earlier) = (if step < 6000 { (random >> 8) % 2000 } else { step * 7 % 2000 }, list.clone());
            let (is_added, was) = (step < 6000 && step % 5 != 0, model.remove(&key).map(|value| (key, value)));
            if is_added {
                model.insert(key, step);
                list.insert((key, step));
            } else {
                list.remove(key);
            }
            assert_eq!(Vec::from_iter(list.not_shared_with(&earlier)), Vec::from_iter(list.get(key)));
            assert_eq!(Vec::from_iter(earlier.not_shared_with(&list).copied()), Vec::from_iter(was));
            assert!(step % 100 != 0 || list.iter().copied().eq(model.clone()));
            assert!(list.0.iter().all(|chunk| chunk.len() < 2 * CHUNK));
        }
        assert!(list.is_empty());
    }

    #[test]
    fn a_plain_list_in_any_order_decodes() {
        let list: SortedList<(u32, u32)> = wire::decode(&wire::encode(&[(2, 0), (1, 0), (2, 1)])).unwrap();
        assert_eq!(wire::encode(&list), wire::encode(&vec![(1, 0), (2, 1)]));
    }
}
