//! The record of one storm.

use std::collections::BTreeSet;

use sealbus_model::Time;

/// A record of what happened in one storm.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct StormReport {
    /// The kinds of upkeep and fault, and the mode.
    pub kinds: BTreeSet<&'static str>,
    pub delivered: usize,
    /// How many events were owed and did not come, where the guarantee allowed that.
    pub missing: usize,
    /// A line for each step, to print on failure.
    pub(super) script: Vec<String>,
}

impl StormReport {
    pub(super) fn note(&mut self, now: Time, kind: &'static str, detail: impl std::fmt::Debug) {
        self.kinds.insert(kind);
        self.script.push(format!("{now} {kind} {detail:?}"));
    }
}
