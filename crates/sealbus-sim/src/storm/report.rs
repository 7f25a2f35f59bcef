//! The record of one storm.

use std::collections::BTreeSet;

use sealbus_model::Time;

/// What happened in one storm.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// The kinds of upkeep and fault, and the mode.
    pub kinds: BTreeSet<&'static str>,
    pub delivered: usize,
    /// Events that were owed and did not come, each of which a notice stood for.
    pub missing: usize,
    pub(super) script: Vec<String>,
}

impl Record {
    pub(super) fn note(&mut self, now: Time, kind: &'static str, detail: impl std::fmt::Debug) {
        self.kinds.insert(kind);
        self.script.push(format!("{now} {kind} {detail:?}"));
    }
}
