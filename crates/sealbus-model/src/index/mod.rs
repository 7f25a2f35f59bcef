//! The match index: which of many filters an event satisfies, without trying each.
//!
//! Each filter is compiled (`program`), and stored in a `tree` under conditions that it cannot hold without (`terms`).
//! An event visits only the branches whose conditions it meets, and the filters found there are then run in full. The
//! tree may offer too many, but the answer is always exactly that of [`Filter::matches`].

mod attributes;
mod program;
mod ranges;
mod terms;
mod tree;

use std::hash::RandomState;

use attributes::AttributeTable;
use program::Program;
use terms::Term;
use tree::{TermEntry, Tree};

use crate::{Filter, ParsedEvent};

/// A handle to a filter, valid for as long as the filter is in the index.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FilterSlot(u32);

/// A set of filters, each with an owner of type `T`, that finds those which match an event.
pub struct MatchIndex<T> {
    /// The filters by slot. `None` marks a slot that is in `free`.
    filters: Vec<Option<IndexedFilter<T>>>,
    free: Vec<u32>,
    attributes: AttributeTable,
    tree: Tree,
    /// The hasher of keys. It is randomly keyed, so that nobody can choose values that all fall into one branch.
    hasher: RandomState,
    /// How many times `find` and `scan` have run a filter in full.
    tried: u64,
}

/// A compiled filter, with its owner.
struct IndexedFilter<T> {
    program: Program,
    owner: T,
}

impl<T> Default for MatchIndex<T> {
    fn default() -> Self {
        let (filters, free, attributes, tree, hasher) = Default::default();
        Self { filters, free, attributes, tree, hasher, tried: 0 }
    }
}

impl<T> MatchIndex<T> {
    /// Adds a filter. `None` matches every event.
    pub fn insert(&mut self, filter: Option<&Filter>, owner: T) -> FilterSlot {
        let program = Program::compile(filter, &mut self.attributes);
        let terms = terms::of(&program, &self.hasher);
        let slot = self.free.pop().unwrap_or_else(|| {
            self.filters.push(None);
            self.filters.len() as u32 - 1
        });
        self.filters[slot as usize] = Some(IndexedFilter { program, owner });
        let term_of = |entry: &TermEntry| {
            let indexed = self.filters[entry.slot as usize].as_ref().expect("an entry goes with its filter");
            terms::nth(&indexed.program, entry.term, &self.hasher)
        };
        for (number, term) in (0..).zip(&terms) {
            self.tree.insert(entry(slot, number, term), &term.keys, &term_of);
        }
        FilterSlot(slot)
    }

    /// Removes a filter, and returns its owner. `None` if the slot is empty.
    pub fn remove(&mut self, FilterSlot(slot): FilterSlot) -> Option<T> {
        let IndexedFilter { program, owner } = self.filters.get_mut(slot as usize)?.take()?;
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

    /// Calls `found` with the owner of each filter that matches, once for each filter.
    pub fn find(&mut self, event: &ParsedEvent<'_>, mut found: impl FnMut(&T)) {
        let values = self.attributes.read(event);
        let mut candidates = Vec::new();
        self.tree.visit(&terms::Probe::new(&values, &self.hasher), &mut candidates);
        candidates.sort_unstable();
        candidates.dedup();
        self.tried += candidates.len() as u64;
        let indexed = candidates.iter().filter_map(|slot| self.filters[*slot as usize].as_ref());
        indexed.filter(|indexed| indexed.program.holds(&values, event)).for_each(|indexed| found(&indexed.owner));
    }

    /// Like `find`, but runs every filter, so that which ones are touched says nothing about the event.
    pub fn scan(&mut self, event: &ParsedEvent<'_>, mut found: impl FnMut(&T)) {
        let values = self.attributes.read(event);
        self.tried += (self.filters.len() - self.free.len()) as u64;
        let indexed = self.filters.iter().flatten();
        indexed.filter(|indexed| indexed.program.holds(&values, event)).for_each(|indexed| found(&indexed.owner));
    }

    /// Whether any of the filters in `slots` matches. It runs them all, even after a match.
    pub fn any_of(&mut self, slots: impl Iterator<Item = FilterSlot>, event: &ParsedEvent<'_>) -> bool {
        let values = self.attributes.read(event);
        let indexed = slots.filter_map(|FilterSlot(slot)| self.filters[slot as usize].as_ref());
        indexed.filter(|indexed| indexed.program.holds(&values, event)).count() > 0
    }

    /// How many times a filter has been run in full.
    pub fn tried(&self) -> u64 {
        self.tried
    }
}

fn entry(slot: u32, number: u16, term: &Term) -> TermEntry {
    TermEntry { slot, term: number, key_count: term.keys.len() as u8, span: term.span }
}
