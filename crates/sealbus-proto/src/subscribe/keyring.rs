//! The keys that a running subscription has been given. After its grant is narrowed, they let it read on for a short
//! time, the crossing, while publishers switch to the narrower view.

use std::collections::BTreeMap;

use sealbus_crypto::ViewKey;
use sealbus_model::ViewId;

use crate::wire::snapshot::{AccessInterval, ReadRights};

/// The access intervals that a subscription may still read, with their keys. It is kept only in memory.
#[derive(Default, Clone)]
pub struct Keyring {
    intervals: Vec<AccessInterval>,
    keys: BTreeMap<(ViewId, u32), ViewKey>,
}

impl Keyring {
    /// Applies newer rights. Of the intervals that they withdraw, it keeps those that it had, until their crossing
    /// ends.
    pub fn follow(&mut self, read: &ReadRights) {
        let crossing = read.withdrawn.iter().filter(|one| one.withdrawal.is_crossing).map(|one| one.interval);
        self.intervals = crossing.filter(|interval| self.has(interval)).chain(read.intervals.iter().copied()).collect();
        let in_use = read.keys.iter().filter(|held| self.intervals.iter().any(|interval| held.is_used_in(interval)));
        let keys = in_use.filter_map(|held| {
            let name = (held.view, held.version);
            Some((name, held.key.as_ref().or(self.keys.get(&name))?.clone()))
        });
        self.keys = keys.collect();
    }

    pub(super) fn extend(&mut self, other: Self) {
        self.intervals.extend(other.intervals);
        self.keys.extend(other.keys);
    }

    pub(super) fn has(&self, interval: &AccessInterval) -> bool {
        self.intervals.iter().any(|own| own.is(interval))
    }

    pub(super) fn key(&self, view: ViewId, version: u32) -> Option<ViewKey> {
        self.keys.get(&(view, version)).cloned()
    }
}
