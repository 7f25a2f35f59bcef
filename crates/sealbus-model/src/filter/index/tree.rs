//! Terms, filed by one key at each level. A branch divides only once it is crowded, which keeps the tree small.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasherDefault, Hasher};

use super::ranges::{Ranges, Span};
use super::terms::{Key, Probe, Term};

/// Entries that a branch lists before it divides.
const CROWD: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Entry {
    pub(super) slot: u32,
    pub(super) term: u16,
    pub(super) key_count: u8,
    pub(super) span: Option<Span>,
}

pub(super) enum Tree {
    List(Vec<Entry>),
    Divided(Box<Division>),
}

#[derive(Default)]
pub(super) struct Division {
    branches: HashMap<Key, Tree, BuildHasherDefault<Spread>>,
    /// Bit `n` is set if a branch has had a key that begins with those six bits.
    attributes: u64,
    /// The entries whose keys have all been met on the way here.
    ranges: Ranges,
    unconditional: BTreeSet<(u32, u16)>,
}

impl Default for Tree {
    fn default() -> Self {
        Self::List(Vec::new())
    }
}

impl Tree {
    pub(super) fn insert(&mut self, entry: Entry, keys: &[Key], term_of: &dyn Fn(&Entry) -> Term) {
        match (&mut *self, keys, entry.span) {
            (Self::List(list), ..) if list.len() < CROWD => {
                list.reserve_exact(1);
                list.push(entry);
            }
            (Self::List(list), ..) => {
                let (crowd, depth) = (std::mem::take(list), usize::from(entry.key_count) - keys.len());
                *self = Self::Divided(Box::default());
                for earlier in crowd {
                    let is_exhausted = usize::from(earlier.key_count) == depth;
                    let keys = if is_exhausted { Vec::new() } else { term_of(&earlier).keys.split_off(depth) };
                    self.insert(earlier, &keys, term_of);
                }
                self.insert(entry, keys, term_of);
            }
            (Self::Divided(division), [key, rest @ ..], _) => {
                division.attributes |= 1 << (key >> 58);
                division.branches.entry(*key).or_default().insert(entry, rest, term_of);
            }
            (Self::Divided(division), [], Some(span)) => division.ranges.insert(span, entry.slot, entry.term),
            (Self::Divided(division), [], None) => _ = division.unconditional.insert((entry.slot, entry.term)),
        }
    }

    /// Returns whether nothing is left.
    pub(super) fn remove(&mut self, entry: &Entry, keys: &[Key]) -> bool {
        let division = match self {
            Self::List(list) => {
                list.retain(|listed| listed != entry);
                return list.is_empty();
            }
            Self::Divided(division) => division,
        };
        match (keys, entry.span) {
            ([key, rest @ ..], _) => {
                if division.branches.get_mut(key).is_some_and(|branch| branch.remove(entry, rest)) {
                    division.branches.remove(key);
                }
            }
            ([], Some(span)) => division.ranges.remove(span, entry.slot, entry.term),
            ([], None) => _ = division.unconditional.remove(&(entry.slot, entry.term)),
        }
        division.branches.is_empty() && division.ranges.is_empty() && division.unconditional.is_empty()
    }

    /// Adds the slots of all that may match, some more than once.
    pub(super) fn visit(&self, probe: &Probe, slots: &mut Vec<u32>) {
        self.descend(probe, &probe.keys, slots);
    }

    /// `keys` are those of the probe that come after the ones that led here.
    fn descend(&self, probe: &Probe, keys: &[Key], slots: &mut Vec<u32>) {
        let division = match self {
            Self::List(list) => {
                let overlaps = |span: Span| probe.span(span.dimension).is_some_and(|own| own.within(&span).is_some());
                return slots
                    .extend(list.iter().filter(|entry| entry.span.is_none_or(overlaps)).map(|entry| entry.slot));
            }
            Self::Divided(division) => division,
        };
        slots.extend(division.unconditional.iter().map(|(slot, _)| slot));
        if !division.ranges.is_empty() {
            probe.spans().iter().for_each(|span| division.ranges.find(span, slots));
        }
        // An event with a long array can have far more keys than there are branches.
        if division.branches.len() < keys.len() / 8 {
            for (key, branch) in &division.branches {
                keys.binary_search(key).into_iter().for_each(|index| branch.descend(probe, &keys[index + 1..], slots));
            }
            return;
        }
        for (index, key) in keys.iter().enumerate().filter(|(_, key)| division.attributes >> (**key >> 58) & 1 == 1) {
            division.branches.get(key).into_iter().for_each(|branch| branch.descend(probe, &keys[index + 1..], slots));
        }
    }
}

/// Keys are hashes already, but for their top bits, which the table also looks at.
#[derive(Default)]
struct Spread(u64);

impl Hasher for Spread {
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
