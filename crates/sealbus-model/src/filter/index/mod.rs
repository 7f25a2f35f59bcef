//! The match index: which of many filters an event satisfies, without trying each.
//!
//! Each filter is compiled, and filed in a tree under conditions that it cannot hold without. An event visits only the
//! branches whose conditions it meets, and the filters found there are then run in full. So the tree may offer too
//! many, but the answer is always exactly that of [`Filter::matches`].

mod attributes;
mod program;
mod ranges;
mod terms;
mod tree;

use std::hash::RandomState;

use attributes::Attributes;
use program::Program;
use terms::Term;
use tree::{Entry, Tree};

use crate::{Filter, Parsed};

/// Names a filter for as long as it is in the index.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Slot(u32);

pub struct Index<T> {
    filters: Vec<Option<Filed<T>>>,
    free: Vec<u32>,
    attributes: Attributes,
    tree: Tree,
    /// Keyed, so that nobody can choose values that all fall into one branch.
    hasher: RandomState,
    /// Filters that have been run in full.
    tried: u64,
}

struct Filed<T> {
    program: Program,
    owner: T,
}

impl<T> Default for Index<T> {
    fn default() -> Self {
        let (filters, free, attributes, tree, hasher) = Default::default();
        Self { filters, free, attributes, tree, hasher, tried: 0 }
    }
}

impl<T> Index<T> {
    /// `None` matches every event.
    pub fn insert(&mut self, filter: Option<&Filter>, owner: T) -> Slot {
        let program = Program::compile(filter, &mut self.attributes);
        let terms = terms::of(&program, &self.hasher);
        let slot = self.free.pop().unwrap_or_else(|| {
            self.filters.push(None);
            self.filters.len() as u32 - 1
        });
        self.filters[slot as usize] = Some(Filed { program, owner });
        let term_of = |entry: &Entry| {
            let filed = self.filters[entry.slot as usize].as_ref().expect("an entry goes with its filter");
            terms::nth(&filed.program, entry.term, &self.hasher)
        };
        for (number, term) in (0..).zip(&terms) {
            self.tree.insert(entry(slot, number, term), &term.keys, &term_of);
        }
        Slot(slot)
    }

    pub fn remove(&mut self, Slot(slot): Slot) -> Option<T> {
        let Filed { program, owner } = self.filters.get_mut(slot as usize)?.take()?;
        for (number, term) in (0..).zip(terms::of(&program, &self.hasher)) {
            self.tree.remove(&entry(slot, number, &term), &term.keys);
        }
        program.release(&mut self.attributes);
        self.free.push(slot);
        Some(owner)
    }

    pub fn is_empty(&self) -> bool {
        self.filters.len() == self.free.len()
    }

    /// Calls `found` once for each filter that matches.
    pub fn find(&mut self, event: &Parsed<'_>, mut found: impl FnMut(&T)) {
        let values = self.attributes.read(event);
        let mut candidates = Vec::new();
        self.tree.visit(&terms::Probe::new(&values, &self.hasher), &mut candidates);
        candidates.sort_unstable();
        candidates.dedup();
        self.tried += candidates.len() as u64;
        let filed = candidates.iter().filter_map(|slot| self.filters[*slot as usize].as_ref());
        filed.filter(|filed| filed.program.holds(&values, event)).for_each(|filed| found(&filed.owner));
    }

    /// Like `find`, but it runs every filter, so which ones are touched says nothing about the event.
    pub fn scan(&mut self, event: &Parsed<'_>, mut found: impl FnMut(&T)) {
        let values = self.attributes.read(event);
        self.tried += (self.filters.len() - self.free.len()) as u64;
        let filed = self.filters.iter().flatten();
        filed.filter(|filed| filed.program.holds(&values, event)).for_each(|filed| found(&filed.owner));
    }

    /// Whether any of these matches.
    pub fn any_of(&mut self, slots: impl Iterator<Item = Slot>, event: &Parsed<'_>) -> bool {
        let values = self.attributes.read(event);
        let filed = slots.filter_map(|Slot(slot)| self.filters[slot as usize].as_ref());
        filed.filter(|filed| filed.program.holds(&values, event)).count() > 0
    }

    /// How many times a filter has been run in full.
    pub fn tried(&self) -> u64 {
        self.tried
    }
}

fn entry(slot: u32, number: u16, term: &Term) -> Entry {
    Entry { slot, term: number, key_count: term.keys.len() as u8, span: term.span }
}
