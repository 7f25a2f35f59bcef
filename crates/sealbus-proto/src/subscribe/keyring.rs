//! The keys that a running subscription has been given, kept in memory while it crosses over to a narrower grant.

use std::collections::BTreeMap;

use sealbus_crypto::ViewKey;
use sealbus_model::ViewId;

use crate::wire::snapshot::{Hold, ReadRights};

/// The holds that a subscription may still read, with their keys.
#[derive(Default, Clone)]
pub struct Keyring {
    holds: Vec<Hold>,
    keys: BTreeMap<(ViewId, u32), ViewKey>,
}

impl Keyring {
    /// Takes up newer rights. Of the holds that they withdraw, it keeps those that it had, until their crossing ends.
    pub fn follow(&mut self, read: &ReadRights) {
        let crossing = read.withdrawn.iter().filter(|one| one.withdrawal.is_crossing).map(|one| one.hold);
        self.holds = crossing.filter(|hold| self.has(hold)).chain(read.holds.iter().copied()).collect();
        let in_use = read.keys.iter().filter(|held| self.holds.iter().any(|hold| held.is_used_in(hold)));
        let keys = in_use.filter_map(|held| {
            let name = (held.view, held.version);
            Some((name, held.key.as_ref().or(self.keys.get(&name))?.clone()))
        });
        self.keys = keys.collect();
    }

    pub(super) fn extend(&mut self, other: Self) {
        self.holds.extend(other.holds);
        self.keys.extend(other.keys);
    }

    pub(super) fn has(&self, hold: &Hold) -> bool {
        self.holds.iter().any(|own| own.is(hold))
    }

    pub(super) fn key(&self, view: ViewId, version: u32) -> Option<ViewKey> {
        self.keys.get(&(view, version)).cloned()
    }
}
