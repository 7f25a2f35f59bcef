//! The tree of terms, which branches on one key at each level. A leaf splits only once it is full, which keeps the tree
//! small.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasherDefault, Hasher};

use super::ranges::{Ranges, Span};
use super::terms::{Key, Probe, Term};

/// The most entries in a leaf. One more makes it an inner node.
const MAX_LEAF_ENTRIES: usize = 8;

/// A reference to one term of a filter. Its keys are not stored, and are computed again when its leaf splits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct TermEntry {
    pub(super) slot: u32,
    /// The term's number within its filter.
    pub(super) term: u16,
    pub(super) key_count: u8,
    pub(super) span: Option<Span>,
}

/// A subtree of terms, which all have the keys on the way to it.
pub(super) enum Tree {
    Leaf(Vec<TermEntry>),
    Inner(Box<InnerNode>),
}

/// A node that branches on its terms' next key, and holds the terms that have no further key.
#[derive(Default)]
pub(super) struct InnerNode {
    branches: HashMap<Key, Tree, BuildHasherDefault<KeyHasher>>,
    /// Bit `n` is set if a branch has had a key that begins with those six bits.
    attributes: u64,
    /// The terms with no further key that have a range.
    ranges: Ranges,
    /// The terms with no further key and no range, each as its slot and number.
    unconditional: BTreeSet<(u32, u16)>,
}

impl Default for Tree {
    fn default() -> Self {
        Self::Leaf(Vec::new())
    }
}

impl Tree {
    /// Adds an entry. `keys` are those of its term that are not on the way here, and `term_of` recomputes an earlier
    /// entry's term.
    pub(super) fn insert(&mut self, entry: TermEntry, keys: &[Key], term_of: &dyn Fn(&TermEntry) -> Term) {
        match (&mut *self, keys, entry.span) {
            (Self::Leaf(list), ..) if list.len() < MAX_LEAF_ENTRIES => {
                list.reserve_exact(1);
                list.push(entry);
            }
            (Self::Leaf(list), ..) => {
                let (entries, depth) = (std::mem::take(list), usize::from(entry.key_count) - keys.len());
                *self = Self::Inner(Box::default());
                for earlier in entries {
                    let is_exhausted = usize::from(earlier.key_count) == depth;
                    let keys = if is_exhausted { Vec::new() } else { term_of(&earlier).keys.split_off(depth) };
                    self.insert(earlier, &keys, term_of);
                }
                self.insert(entry, keys, term_of);
            }
            (Self::Inner(node), [key, rest @ ..], _) => {
                node.attributes |= 1 << (key >> 58);
                node.branches.entry(*key).or_default().insert(entry, rest, term_of);
            }
            (Self::Inner(node), [], Some(span)) => node.ranges.insert(span, entry.slot, entry.term),
            (Self::Inner(node), [], None) => _ = node.unconditional.insert((entry.slot, entry.term)),
        }
    }

    /// Removes an entry, and returns whether the subtree is then empty.
    pub(super) fn remove(&mut self, entry: &TermEntry, keys: &[Key]) -> bool {
        let node = match self {
            Self::Leaf(list) => {
                list.retain(|listed| listed != entry);
                return list.is_empty();
            }
            Self::Inner(node) => node,
        };
        match (keys, entry.span) {
            ([key, rest @ ..], _) => {
                if node.branches.get_mut(key).is_some_and(|branch| branch.remove(entry, rest)) {
                    node.branches.remove(key);
                }
            }
            ([], Some(span)) => node.ranges.remove(span, entry.slot, entry.term),
            ([], None) => _ = node.unconditional.remove(&(entry.slot, entry.term)),
        }
        node.branches.is_empty() && node.ranges.is_empty() && node.unconditional.is_empty()
    }

    /// Adds to `slots` every filter that may match, some more than once.
    pub(super) fn visit(&self, probe: &Probe, slots: &mut Vec<u32>) {
        self.descend(probe, &probe.keys, slots);
    }

    /// Searches this subtree. `keys` are those of the probe that come after the ones that led here.
    fn descend(&self, probe: &Probe, keys: &[Key], slots: &mut Vec<u32>) {
        let node = match self {
            Self::Leaf(list) => {
                let overlaps =
                    |span: Span| probe.span(span.dimension).is_some_and(|own| own.intersection(&span).is_some());
                return slots
                    .extend(list.iter().filter(|entry| entry.span.is_none_or(overlaps)).map(|entry| entry.slot));
            }
            Self::Inner(node) => node,
        };
        slots.extend(node.unconditional.iter().map(|(slot, _)| slot));
        if !node.ranges.is_empty() {
            probe.spans().iter().for_each(|span| node.ranges.find(span, slots));
        }
        // An event with a long array can have far more keys than there are branches.
        if node.branches.len() < keys.len() / 8 {
            for (key, branch) in &node.branches {
                keys.binary_search(key).into_iter().for_each(|index| branch.descend(probe, &keys[index + 1..], slots));
            }
            return;
        }
        for (index, key) in keys.iter().enumerate().filter(|(_, key)| node.attributes >> (**key >> 58) & 1 == 1) {
            node.branches.get(key).into_iter().for_each(|branch| branch.descend(probe, &keys[index + 1..], slots));
        }
    }
}

/// A cheap hasher for keys. They are hashes already, except in their top bits, which the hash table also uses and which
/// this fills.
#[derive(Default)]
struct KeyHasher(u64);

impl Hasher for KeyHasher {
    fn write(&mut self, _: &[u8]) {
        unreachable!("only keys are hashed");
    }

    fn write_u64(&mut self, key: u64) {
        self.0 = key ^ key << 32;
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
