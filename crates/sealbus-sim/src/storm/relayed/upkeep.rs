//! What the administrator does during a storm in relay mode.

use std::time::Duration;

use sealbus_authority::StreamOptions;
use sealbus_model::Principal;

use super::state::{AUDITOR, PUBLISHERS, READERS, RelayStorm, Revoked};
use crate::names::{is_foreign, name};
use crate::storm::choices::{STACKS, pick, with_stack};
use crate::storm::deliveries::Guarantee;
use crate::storm::model::ModelGrant;

impl RelayStorm<'_> {
    /// Makes one random change of grants, keys, stack or retention.
    pub(super) fn do_upkeep(&mut self) {
        if self.lost_state.is_some() {
            return self.end_recovery();
        }
        self.follow_grants();
        let reader = pick(self.world.rng(), &[&READERS[..], &[AUDITOR]].concat());
        match self.world.rng().u8(..14) {
            0..5 if self.model.has_grant(reader) || !is_foreign(reader) => {
                let (grant, replace) = (ModelGrant::random(self.world.rng()), self.world.rng().u8(..3) > 0);
                self.grant(reader, grant, replace);
            }
            5 | 6 if reader != AUDITOR && self.model.has_grant(reader) => {
                let who = Principal::Member(name(reader));
                self.narrow(|world| world.change(|draft, _| draft.revoke_grants_of(&who, None).map(drop)));
                self.note("revoked reader", (reader, self.policy()));
            }
            7 => {
                self.world.rotate();
                self.note("rotation", self.policy());
            }
            8 | 9 => {
                let stack = pick(self.world.rng(), &STACKS);
                self.set_stream("stack", &with_stack(stack));
            }
            // Subscribers get notices about what a revoked publisher still sends, so the guarantee weakens.
            10 if self.publishers.len() < PUBLISHERS.len() && self.weaken_to(Guarantee::Complete) => {
                let publisher = self.any_publisher();
                if self.publishers[publisher].is_none() {
                    self.model.take_acknowledgements(&self.world.members[publisher].runs);
                    self.world.revoke(publisher);
                    self.note_revoked(Revoked::Member(publisher));
                    self.publishers.insert(publisher, Some(self.world.now()));
                    self.note("revoked publisher", (publisher, self.policy()));
                    self.add_publisher();
                }
            }
            11 if self.weaken_to(Guarantee::LossReported) => {
                let (retain, retain_bytes) =
                    pick(self.world.rng(), &[(Some(Duration::ZERO), None), (None, Some(32 << 10))]);
                self.has_dropped_log |= retain.is_some();
                self.set_stream("short retention", &StreamOptions { retain, retain_bytes, ..StreamOptions::default() });
            }
            12 if !is_foreign(reader) => self.attach(reader),
            13 if self.weaken_to(Guarantee::Complete) => {
                let publisher = self.any_publisher();
                // A run that moves is split between two logs, and a reader waits only so long for the first.
                (!self.weaken_to(Guarantee::LossReported)).then(|| self.world.exit(publisher));
                self.publishers[publisher].is_none().then(|| self.attach(publisher));
            }
            _ => {}
        }
    }
}
